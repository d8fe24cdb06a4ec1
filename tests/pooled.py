"""What the workers of the process pools in the tests run. A spawned worker imports it."""

import copyreg
import multiprocessing.pool
import multiprocessing.queues
import multiprocessing.reduction
import os
import pickle
import queue
import threading
import weakref

import torch

from graphprof.remote import tasks

SHARED = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Linear(8, 4))
loaded = ticks = None


def start(shared_ticks):
    global loaded, ticks
    loaded, ticks = torch.nn.Linear(8, 2), shared_ticks
    tasks.IDLE_S = 3600  # So that no stall of the machine detaches a worker.
    torch.set_num_threads(1)  # OpenMP's threads do not survive a fork.


def clock():
    """One fake time for all processes, which each of them reads with an offset of its own."""
    return ticks.value + os.getpid() * 10**12


class Slow:
    def predict(self, seconds):
        with ticks.get_lock():
            ticks.value += seconds * 10**9
        return seconds


SLOW = Slow()


def slow(seconds):
    return SLOW.predict(seconds)


def shared(rows):
    return tuple(SHARED(torch.ones(rows, 8)).shape)


def own(rows):
    return tuple(loaded(torch.ones(rows, 8)).shape)


def hidden(rows):
    return tuple(globals()["loaded"](torch.ones(rows, 8)).shape)


def given(model, rows):
    return tuple(model(torch.ones(rows, 8)).shape)


_last = {"wrapper": None, "input": lambda: None}


def remembered(x):
    """Whether the model has the wrapper that it had for the last task, and that task's input if it is alive."""
    wrapper, earlier = vars(SHARED)["forward"], dict(_last)
    SHARED(x)
    _last.update(wrapper=wrapper, input=weakref.ref(x))
    return wrapper is earlier["wrapper"], earlier["input"]()


def failing(rows):
    SHARED(torch.ones(rows, 8))
    error = KeyError("no such row")
    error.rows = rows
    raise error


class RegisteredError(Exception):
    """It is pickled as tblib pickles all errors."""


copyreg.pickle(RegisteredError, lambda error: (RegisteredError, error.args, vars(error)))


def failing_registered(_):
    raise RegisteredError("no such row")


def answer_once(receive, send):
    send(len(torch.nn.Linear(8, 2)(torch.ones(receive(), 8))))


def dispatch_modes():
    return torch._C._len_torch_dispatch_stack()


def unpicklable(_):
    return threading.Lock()


def patches(_=None):
    homes = [threading.Thread.start, queue.Queue._put, multiprocessing.pool.Pool.apply_async]
    homes += [multiprocessing.queues.Queue.put, multiprocessing.process.BaseProcess.start]
    found = [function.__qualname__ for function in homes if hasattr(function, "__wrapped__")]
    found += [] if multiprocessing.reduction.ForkingPickler.loads is pickle.loads else ["loads"]
    return found + [name for name in vars(SHARED) if name == "forward"] + [*vars(SLOW)]
