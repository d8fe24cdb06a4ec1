"""The part that runs in a process pool's worker.

The worker sends its export along with each task's outcome. Unpickling that delivers the export and gives the plain
outcome, so neither the pool's own code nor the user's ever sees it.
"""

from __future__ import annotations

import copyreg
import functools
import multiprocessing.pool
import os
import pickle
import threading
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures.process import _process_chunk
from contextlib import ExitStack
from multiprocessing.reduction import ForkingPickler
from types import FunctionType
from typing import Any, NamedTuple

from graphprof.discovery.functions import FUNCTION_CALL, holder_of, name_of
from graphprof.options import Options
from graphprof.patching.process import lock, patch_everywhere
from graphprof.remote.export import Job
from graphprof.remote.exporter import Exporter
from graphprof.tracing.objects import Function
from graphprof.tracing.span import ROOT

IDLE_S = 10
_MAPS = (multiprocessing.pool.mapstar, multiprocessing.pool.starmapstar)  # type: ignore[attr-defined]


class Task(NamedTuple):
    """What a pool gives a worker: a call of the user's function, or of the pool's own that maps it over a chunk."""

    function: Any
    args: Sequence[Any]
    kwargs: dict[str, object]

    def _is_executors_map(self) -> bool:
        return type(self.function) is functools.partial and self.function.func is _process_chunk

    def _is_pools_map(self) -> bool:
        return any(self.function is function for function in _MAPS)

    def holder(self) -> Any:
        """It holds the user's function, and all that this can reach."""
        if not (self._is_executors_map() or self._is_pools_map()):
            return holder_of(self.function, (self.args, self.kwargs))
        function, chunk = self.args[0] if self._is_pools_map() else (self.function.args[0], self.args[0])
        calls = [(item,) for item in chunk] if self.function is _MAPS[0] else chunk
        holder = holder_of(function, (calls[0] if type(calls[0]) in (tuple, list) else (), {}))
        vars(holder)["chunk"] = calls[1:]
        return holder

    def run(self, function: Function) -> object:
        """With `function` in place of the user's."""
        if self._is_pools_map():
            return self.function((function, self.args[0][1]))
        return (
            self.function.func(function, *self.args)
            if self._is_executors_map()
            else function(*self.args, **self.kwargs)
        )


class Parcel(NamedTuple):
    pid: int
    job: Job  # All the calls of the task: one for each item, if it is a chunk of a map.
    description: bytes  # Pickled once, since most tasks have the same.
    is_lasting: bool  # The same description then stands for the same models.
    began_ns: int  # When the worker took the task,
    ended_ns: int  # and when it had packed this.


def _function_in(holder: object) -> Any:
    """A partial is new with each task, but its function is not. Its arguments are in the holder, as the task's are."""
    function = vars(holder)[FUNCTION_CALL]
    return function.func if type(function) is functools.partial else function


class _Attached(Exporter):
    """It stays on while tasks for one function and profiler follow each other, since attaching takes milliseconds.

    It comes off before any other task, and when the worker has been idle for a while.
    """

    waiting: _Attached | None = None  # The one that is between two tasks.

    def __init__(self, holder: object, key: Hashable, options: Options) -> None:
        function = _function_in(holder)
        super().__init__(holder, name_of(function), options)
        self._key, self._thread, self._pickled = key, threading.get_ident(), b""
        self._others: set[int] = set()  # The paths of all but the task's function.
        self.is_expected = False  # The task that is being unpickled is a traced one.
        # Models that come with a task are new objects each time.
        own = {FUNCTION_CALL, *function.__code__.co_varnames} if key else None
        self._globals = vars(holder_of(function)).keys() - own if own else set()
        heads = {self.catalog.nodes[child].name.partition(".")[0] for child in self.catalog.nodes[0].declares}
        self.is_lasting = bool(key) and heads <= self._globals

    @classmethod
    def for_task(cls, holder: object, profilers: Hashable, options: Options) -> _Attached:
        function = _function_in(holder)
        key = (profilers, function) if type(function) is FunctionType else None
        with lock:
            last, cls.waiting = cls.waiting, None
        if last and last._key == key and not last._brings_models(holder):
            vars(last.model).update(vars(holder))
            return last
        if last:
            last.close()
        attached = cls(holder, key, options)
        with ExitStack() as on_error:
            on_error.callback(attached.close)
            attached._start()
            on_error.pop_all()
        return attached

    def _brings_models(self, holder: object) -> bool:
        arguments = vars(holder).keys() - self._globals - {FUNCTION_CALL}
        return any(self.catalog.searcher.is_model(vars(holder)[name]) for name in arguments)

    def _start(self) -> None:
        self.patch()
        self.watch_first_runs()
        if self.is_lasting:
            self.follow_changes()
            self._undo.callback(patch_everywhere(ForkingPickler, "loads", self._loads))

    def _loads(self, original: Function) -> Any:
        def loads(*args: object, **kwargs: object) -> object:
            self.is_expected = False
            try:
                return original(*args, **kwargs)
            finally:
                if not self.is_expected and threading.get_ident() == self._thread:
                    self._close_if_waiting()

        return staticmethod(loads)

    def _close_if_waiting(self) -> None:
        with lock:
            if _Attached.waiting is self:
                _Attached.waiting = None
                self.close()

    def finish_task(self, began_ns: int) -> Parcel:
        with ExitStack() as stack:
            stack.callback(self.close)
            export = self.export()
            if export.description:
                self._pickled = pickle.dumps(export.description)
                self._others = {at for at, path in enumerate(export.description.paths) if path.node}
            if self.is_lasting:
                for name in vars(self.model).keys() - self._globals:
                    delattr(self.model, name)
                self.expire(IDLE_S, self._close_if_waiting)
                _Attached.waiting = self
                stack.pop_all()
        # What a worker's own threads call outside any task is no work for the caller.
        whole = Job()
        for job in export.jobs.values():
            if not any(call.flags & ROOT and call.path in self._others for call in job.calls):
                whole.add(job)
        return Parcel(os.getpid(), whole, self._pickled, self.is_lasting, began_ns, self.tracer.host())


class Traced:
    """What the pool calls in a worker in place of a task's function.

    prepare: is called in the worker first. deliver: is called at home with the parcel, or with why there is none, and
    with the task's outcome, which it must give back.
    """

    def __init__(
        self,
        function: Function,
        profilers: Hashable,
        options: Options,
        is_metered: bool,
        prepare: Function,
        deliver: Function,
    ) -> None:
        self._function, self._profilers, self._options, self._is_metered = function, profilers, options, is_metered
        self._prepare, self._deliver = prepare, deliver

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state)
        if waiting := _Attached.waiting:
            waiting.is_expected = True

    def __call__(self, /, *args: object, **kwargs: object) -> object:
        task, outcome = Task(self._function, args, kwargs), _Outcome(self._deliver)
        try:
            with ExitStack() as stack:
                try:
                    function = self._attach(task, stack, outcome)
                except Exception as error:  # The task must run all the same.
                    stack.close()
                    outcome.parcel, function = repr(error), None
                outcome.value = task.run(function) if function else self._function(*args, **kwargs)
        except BaseException as error:
            outcome.raise_with(error)
            raise
        return outcome

    def _attach(self, task: Task, stack: ExitStack, outcome: _Outcome) -> Function:
        began_ns, holder = self._options.clock(), task.holder()
        self._prepare()
        attached = _Attached.for_task(holder, self._profilers, self._options)
        stack.callback(outcome.fill, functools.partial(attached.finish_task, began_ns))
        if self._is_metered:
            stack.enter_context(attached.metering())
        return attached.as_root_call(attached.model, vars(attached.model)[FUNCTION_CALL])


class _Outcome:
    """It is unpickled as its value."""

    def __init__(self, deliver: Function) -> None:
        self._deliver = deliver
        self.parcel: Parcel | str = ""
        self.value: object = None

    def fill(self, pack: Callable[[], Parcel]) -> None:
        try:
            self.parcel = pack()
        except Exception as error:
            self.parcel = repr(error)

    def __reduce__(self) -> tuple[object, ...]:
        return self._deliver, (self.parcel, self.value)

    def __repr__(self) -> str:
        """A pool shows it when the value cannot be pickled."""
        return repr(self.value)

    def raise_with(self, error: BaseException) -> None:
        """The first time that the error is pickled, it is as this outcome."""

        def reduce_once(protocol: int) -> tuple[object, ...]:
            self.value = vars(error).pop("__reduce_ex__") and error
            return self.__reduce__()

        # A registered reducer, such as tblib's, comes first and would try to pickle ours.
        if type(error) not in copyreg.dispatch_table and type(error) not in vars(ForkingPickler)["_extra_reducers"]:
            vars(error)["__reduce_ex__"] = reduce_once
