"""Metered runs: each executed op and allocated byte goes to the call that was running."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from graphprof.capture import threads
from graphprof.capture.discovery import Found
from graphprof.capture.lanes import Frame
from graphprof.capture.recorder import Recorder, sessions
from graphprof.capture.shapes import arrays_in, describe_array
from graphprof.core.merge import add_meterings
from graphprof.core.recording import Metering, Weight
from graphprof.meters.dispatch import Op, unwatched, watch_ops
from graphprof.meters.memory import AllocatorPeak
from graphprof.meters.tally import MeteredPiece, MeteredRun
from graphprof.meters.values import Scanner
from graphprof.meters.weights import census, weight_ids

Tensor, Parameter = torch.Tensor, torch.nn.Parameter
_ONLY_TENSORS = {Tensor}


class Session:
    """One `with profiler.metering()` block."""

    top = anchor = None
    piece = MeteredPiece

    def __init__(self, meter: Meter) -> None:
        self.meter = meter
        self.recorder = meter.recorder
        self.home = threading.get_ident()  # This thread is watched for the whole block.
        self.active = True
        self.scan = Scanner(meter.scan_budget) if meter.scan_budget else None
        self._current = meter.recorder.frame.get
        self._usage = meter.usage
        self._threads: dict[int, list[Any]] = {}  # The depth of nesting and the open watch, by thread.

    @property
    def session(self) -> Session:
        return self

    def still_active(self) -> bool:
        """A thread that outlives the block stops being watched when it next asks."""
        if not self.active and (watch := self._threads.pop(threading.get_ident(), None)):
            watch[1].close()
        return self.active

    def is_open(self, frame: Frame) -> bool:
        return False

    def run_unwatched(self, function: Callable[[], None]) -> None:
        """Run another request's code on the watched thread, at its full speed."""
        stack = self._threads[self.home][1]
        stack.close()
        try:
            function()
        finally:
            if self.active:
                stack.enter_context(watch_ops(self._on_op))

    def watch(self) -> None:
        watch = self._threads.get(threading.get_ident())
        if watch is None:
            watch = self._threads[threading.get_ident()] = [0, ExitStack()]
            watch[1].enter_context(watch_ops(self._on_op))
        watch[0] += 1

    def unwatch(self) -> None:
        if watch := self._threads.get(threading.get_ident()):
            watch[0] -= 1
            if not watch[0]:
                self._threads.pop(threading.get_ident())[1].close()

    @contextmanager
    def watching(self) -> Iterator[None]:
        if self.active:
            self.watch()
        try:
            yield
        finally:
            self.unwatch()

    def _use(self, arguments: Any, piece: MeteredPiece) -> None:
        """A parameter that discovery could not see belongs to the node that uses it."""
        for argument in arguments:
            if id(argument) in self._usage:
                self._usage[id(argument)] = True
            elif type(argument) is list:
                self._use(argument, piece)
            elif type(argument) is Parameter and id(argument) not in self.meter.strays:
                self.meter.strays[id(argument)] = argument
                self.meter.stray_users[id(argument)] = piece.place.node

    def _on_op(self, op: Op, args: tuple[Any, ...], kwargs: dict[str, Any], out: Any) -> None:
        piece = self._current()[1]
        if piece.session is not self or piece is self or not self.active:
            if (
                piece is self
                and not op.is_free
                and any(id(getattr(arg, "_base", None)) in self._usage or id(arg) in self._usage for arg in args)
            ):
                self.meter.outside_ops.add(op.name)
            return  # Another request's op, or one outside every model.
        self._use((*args, *kwargs.values()) if kwargs and not op.is_view else args[: op.operands], piece)
        if op.is_view:
            return

        run, meter = piece.run, self.meter
        tensors = (out,) if type(out) is Tensor else _tensors(out)
        if (now := run.live.note(tensors, op.allocates)) > piece.peak:
            piece.peak = now
        if tensors and tensors[0].is_cuda:
            meter.allocator.after_op(tensors[0].get_device())
        if op.is_free:
            meter.saw_tensors = True
            return

        cost = op.rule(args, kwargs, out) if op.rule else None
        shape, known = describe_array(tensors[0]) if tensors else "", cost is not None
        row = piece.tally.ops.setdefault((op.name, shape, known), [op.name, shape, 0, 0, 0, known, piece.last_child])
        row[2] += 1
        if cost is not None:
            row[3] += cost[0]
            row[4] += cost[1]
        if op.is_attention:
            meter.attention = True
        if not run.open:  # Plain code that outlived its call.
            meter.late.add(run)


def _tensors(out: Any) -> Any:
    return out if type(out) is tuple and _ONLY_TENSORS.issuperset(map(type, out)) else arrays_in(out)


class Meter:
    """What all metered runs of one profiler have counted."""

    def __init__(self, recorder: Recorder, nodes: Sequence[Found], roots: Sequence[int], scan_budget: int) -> None:
        self.recorder, self.nodes, self.scan_budget = recorder, nodes, scan_budget
        self.roots = roots
        self.usage: dict[int, bool] = {}  # Whether an op has used each parameter, by id.
        self.open_sessions = 0
        self.allocator = AllocatorPeak()
        self.reset()

    def reset(self) -> None:
        """In place, since a block may be open."""
        self.meterings: dict[int, Metering] = {}
        self.weights: tuple[Weight, ...] | None = None
        self.attention = self.saw_tensors = False
        self.outside_ops: set[str] = set()
        self.strays: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self.stray_users: dict[int, int] = {}
        self.allocator.peak = None
        self.late: set[MeteredRun] = set()  # Those with work that no closing call will commit.
        self.expect(self.nodes)

    def expect(self, nodes: Sequence[Found]) -> None:
        self.usage.update(dict.fromkeys(weight_ids(nodes), False))

    @contextmanager
    def session(self) -> Iterator[None]:
        if any(session.meter is self and session.active for session in sessions.get()):
            yield
            return
        if any(recorder.running() for recorder in list(threads.recorders)):
            raise RuntimeError("metering cannot start inside a call or section that is being timed")
        self.allocator.begin()
        torch.clear_autocast_cache()  # A cached cast would hide that its parameter is used.
        session = Session(self)
        tokens = [
            sessions.set((*sessions.get(), session)),
            self.recorder.frame.set((self.recorder.table.top, session, 0, None)),
        ]
        self.open_sessions += 1
        try:
            with session.watching(), threads.sparing_other_tasks(session):
                yield
        finally:
            session.active = False
            self.open_sessions -= 1
            for token in tokens:
                token.var.reset(token)
            self.weigh()

    def commit(self, run: MeteredRun) -> None:
        """A run that raised is left out, since part of a run would lower every per-run figure."""
        with self.recorder.lock:
            for path, tally in () if run.failed else list(run.tallies.items()):
                before, frozen = self.meterings.get(path), tally.take()
                self.meterings[path] = add_meterings([before, frozen]) if before else frozen

    def weigh(self) -> None:
        while self.late:
            self.commit(self.late.pop())
        with self.recorder.lock:
            keys = self.recorder.table.keys
            ran = {keys[path][1] for path in self.meterings}
        if self.nodes:
            with unwatched():
                strays = [(self.stray_users[key], weight) for key, weight in self.strays.items()]
                self.weights = census(self.nodes, [*self.roots, *sorted(ran)], strays, self.usage if ran else {}, ran)
