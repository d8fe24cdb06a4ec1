"""The least that a recorder or a meter written in Python has to do, to show what bounds a ratio."""

import collections
import contextlib
import itertools
import time
import weakref
from contextvars import ContextVar
from types import MethodType

import torch

from graphprof.meters.dispatch import watch_ops

_current, _ids, _log = ContextVar("span", default=0), itertools.count(), collections.deque(maxlen=12_000)


@contextlib.contextmanager
def patched(modules, wrap):
    """One wrapper for each class, which is the cheapest way."""
    wrappers = {cls: wrap(cls.forward) for cls in set(map(type, modules))}
    for module in modules:
        vars(module)["forward"] = MethodType(wrappers[type(module)], module)
    yield
    for module in modules:
        del vars(module)["forward"]


def in_a_context_variable(module):
    """Knows each call's parent on any thread or task, and keeps its times. It knows no error, and adds nothing up."""
    forward, clock = type(module).forward, time.perf_counter_ns

    def wrapper(*args, **kwargs):
        parent, own = _current.get(), next(_ids)
        token, start = _current.set(own), clock()
        try:
            return forward(*args, **kwargs)
        finally:
            _log.extend((own, parent, start, clock()))
            _current.reset(token)

    module.forward = MethodType(wrapper, module)


def raw_facts(model, x):
    """Notes shapes, op costs, storages and weights, and checks the buffers. It builds no tree and no table."""
    modules, log, used = [model], [], set()
    for module in modules:
        modules += module._modules.values()

    def note(value):
        if type(value) is torch.Tensor:
            log.append((value.dtype, value.shape))

    def wrap(forward):
        def wrapper(self, *args, **kwargs):
            note(args and args[0])
            result = forward(self, *args, **kwargs)
            note(result)
            return result

        return wrapper

    def on_op(op, args, kwargs, out):
        used.update(map(id, args))
        first = out[0] if type(out) is tuple else out
        if not op.is_view and type(first) is torch.Tensor:
            storage = first.untyped_storage()
            cost = op.rule and op.rule(args, kwargs, out)
            log.append((weakref.ref(storage, log.append), storage.nbytes(), first.dtype, first.shape, cost))

    buffers = [(buffer, buffer.clone()) for m in modules for buffer in m._buffers.values() if buffer is not None]
    with patched(modules, wrap), watch_ops(on_op):
        model(x)
    weights = [w for m in modules for w in (*m._parameters.values(), *m._buffers.values()) if w is not None]
    log += [(w.dtype, w.shape, w.nbytes, w.requires_grad, id(w) in used) for w in weights]
    log += [torch.equal(*pair) for pair in buffers]
    log.clear()
