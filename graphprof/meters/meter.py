"""Metered runs: each executed op and allocated byte goes to the call that was running."""

from __future__ import annotations

import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from graphprof.capture import threads
from graphprof.capture.discovery import Found
from graphprof.capture.lanes import FAILED, PARTIAL, Frame, Stream
from graphprof.capture.paths import Place
from graphprof.capture.pieces import FramedPiece
from graphprof.capture.recorder import Recorder, sessions
from graphprof.capture.shapes import arrays_in, describe, describe_arguments, describe_array, shape_text
from graphprof.core.merge import add_meterings, add_values
from graphprof.core.recording import NO_PARENT, Metering, OpCount, Values, Weight
from graphprof.meters.dispatch import Op, unwatched, watch_ops
from graphprof.meters.memory import AllocatorPeak, LiveBytes
from graphprof.meters.values import Scanner
from graphprof.meters.weights import census, weight_ids

Tensor = torch.Tensor


class _Tally:
    """One path's figures in one run."""

    __slots__ = ("calls", "input_shape", "ops", "output_bytes", "output_shape", "peak_bytes", "values")

    def __init__(self, input_shape: str) -> None:
        self.calls = self.output_bytes = self.peak_bytes = 0
        self.input_shape, self.output_shape = input_shape, ""
        self.values: Values | None = None
        self.ops: dict[tuple[str, str, bool], list[int]] = {}

    def freeze(self) -> Metering:
        ops = tuple([OpCount(key[0], key[1], *row[:3], key[2], row[3]) for key, row in self.ops.items()])  # type: ignore[call-arg, arg-type]
        shapes = self.input_shape, self.output_shape
        return Metering(self.calls, ops, self.output_bytes, self.peak_bytes, *shapes, self.values)


class _Run:
    def __init__(self) -> None:
        self.tallies: dict[int, _Tally] = {}
        self.live = LiveBytes()
        self.open = 0
        self.failed = False


class _MeteredPiece(FramedPiece):
    __slots__ = (
        "base",
        "births",
        "last_child",
        "outer",
        "peak",
        "place",
        "run",
        "running",
        "session",
        "tally",
    )
    top = anchor = None

    def __init__(
        self, session: Session, caller: Frame, place: Place, args: Any, kwargs: Any, stream: Stream | None
    ) -> None:
        self.recorder, self.before, self.caller = session.meter.recorder, caller, caller
        self.frame = self.token = None
        self.session, self.place = session, place
        self.outer: _MeteredPiece | None = caller[1] if type(caller[1]) is _MeteredPiece else None
        self.run: _Run = self.outer.run if self.outer else (stream and stream.metered) or _Run()
        if self.outer:
            self.outer.last_child = self.recorder.table.keys[place.path][1]
        tallies = self.run.tallies
        self.tally = tallies.get(place.path) or tallies.setdefault(
            place.path, _Tally(describe_arguments(args, kwargs))
        )
        self.last_child = NO_PARENT
        self.running = False

    def is_open(self, frame: Frame) -> bool:
        return self.running

    def open(self) -> None:
        live = self.run.live
        self.peak = live.now
        self.base = live.now if self.outer else 0
        self.births = live.births
        self.run.open += 1
        self.running = True
        self.session.watch()
        self.frame = (self.place, self, 0, None)
        self.token = self.recorder.frame.set(self.frame)

    def close(self, outcome: int, result: Any = None, stream: Stream | None = None) -> None:
        self.leave()
        if not self.running:
            return
        self.running = False
        run, tally, session = self.run, self.tally, self.session
        run.open -= 1
        try:
            if stream is None or not stream.parts:
                tally.calls += 1
            if stream is not None:
                stream.parts += 1
                stream.folded += 1
                stream.caller = self.caller
            tally.peak_bytes = max(tally.peak_bytes, self.peak - self.base)
            if self.outer is not None:
                self.outer.peak = max(self.outer.peak, self.peak)
            if result is not None or not (outcome & (FAILED | PARTIAL) or stream):
                self._measure(result)
        finally:
            session.unwatch()
        run.failed |= self.outer is None and bool(outcome & FAILED)
        if stream is not None and self.outer is None and outcome & PARTIAL:
            stream.metered = run
            session.meter.late.add(run)
        elif not run.open:
            session.meter.commit(run)

    def _measure(self, result: Any) -> None:
        tally, scan = self.tally, self.session.scan
        if type(result) is Tensor and result.layout is torch.strided and not result.is_nested and not scan:
            tally.output_shape = tally.output_shape or shape_text(result.dtype, result.shape)
            tally.output_bytes += self.run.live.made_since(self.births, [result])
            return
        with unwatched():
            tally.output_shape = tally.output_shape or ("" if result is None else describe(result))
            arrays = list({id(array): array for array in arrays_in(result)}.values())
            tally.output_bytes += self.run.live.made_since(
                self.births, [a for a in arrays if isinstance(a, Tensor)]
            )
            tally.output_bytes += sum([array.nbytes for array in arrays if not isinstance(array, Tensor)])
            if scan:
                tally.values = add_values([tally.values, scan(arrays)])


class Session:
    """One `with profiler.metering()` block."""

    top = anchor = None

    def __init__(self, meter: Meter) -> None:
        self.meter = meter
        self.session = self
        self.active = True
        self.scan = Scanner(meter.scan_budget) if meter.scan_budget else None
        self._current = meter.recorder.frame.get
        self._untouched = meter.untouched
        self._threads: dict[int, list[Any]] = {}  # The depth of nesting and the open watch, by thread.

    def piece(
        self, caller: Frame, place: Place, args: Any, kwargs: Any, stream: Stream | None
    ) -> _MeteredPiece:
        return _MeteredPiece(self, caller, place, args, kwargs, stream)

    def still_active(self) -> bool:
        """A thread that outlives the block stops being watched when it next asks."""
        if not self.active and (watch := self._threads.pop(threading.get_ident(), None)):
            watch[1].close()
        return self.active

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

    def _on_op(self, op: Op, args: tuple[Any, ...], kwargs: dict[str, Any], out: Any) -> None:
        piece = self._current()[1]
        if type(piece) is not _MeteredPiece or piece.session is not self or not self.active:
            return  # Another request's op, or one outside every model.
        if self._untouched:
            self._untouched.difference_update(map(id, args))
        if op.is_view:
            return
        for arg in (*args, *kwargs.values()) if kwargs else args:
            if type(arg) is list:
                self._untouched.difference_update(map(id, arg))
        if kwargs:
            self._untouched.difference_update(map(id, kwargs.values()))

        live, meter = piece.run.live, self.meter
        outputs = (out,) if type(out) is Tensor else arrays_in(out)
        for tensor in outputs:
            live.note(tensor, op.allocates)
        if live.now > piece.peak:
            piece.peak = live.now
        if meter.allocator and outputs and outputs[0].is_cuda:
            meter.allocator.after_op(outputs[0].get_device())
        if op.is_free:
            return

        cost = op.rule(args, kwargs, out) if op.rule else None
        key = op.name, describe_array(outputs[0]) if outputs else "", cost is not None
        macs, other_flops = cost or (0, 0)
        row = piece.tally.ops.setdefault(key, [0, 0, 0, piece.last_child])
        row[0] += 1
        row[1] += macs
        row[2] += other_flops
        if op.is_attention:
            meter.attention = True
        if not piece.run.open:  # Plain code that outlived its call.
            meter.late.add(piece.run)


class Meter:
    """What all metered runs of one profiler have counted."""

    def __init__(self, recorder: Recorder, nodes: Sequence[Found], scan_budget: int) -> None:
        self.recorder, self.nodes, self.scan_budget = recorder, nodes, scan_budget
        self.meterings: dict[int, Metering] = {}
        self.weights: tuple[Weight, ...] | None = None
        self.untouched = weight_ids(nodes)
        self.attention = False
        self.allocator: AllocatorPeak | None = None
        self.late: set[_Run] = set()  # Those with work that no closing call will commit.
        self.open_sessions = 0

    def expect(self, nodes: Sequence[Found]) -> None:
        self.untouched |= weight_ids(nodes)

    @contextmanager
    def session(self) -> Iterator[None]:
        if any(session.meter is self and session.active for session in sessions.get()):
            yield
            return
        if any(recorder.running() for recorder in list(threads.recorders)):
            raise RuntimeError("metering cannot start inside a call or section that is being timed")
        if torch.cuda.is_initialized() and self.allocator is None:
            self.allocator = AllocatorPeak()
        torch.clear_autocast_cache()  # A cached cast would hide that its parameter is used.
        session = Session(self)
        tokens = [
            sessions.set((*sessions.get(), session)),
            self.recorder.frame.set((self.recorder.table.top, session, 0, None)),
        ]
        self.open_sessions += 1
        try:
            with session.watching():
                yield
        finally:
            session.active = False
            self.open_sessions -= 1
            for token in tokens:
                token.var.reset(token)  # type: ignore[attr-defined]
            self.weigh()

    def commit(self, run: _Run) -> None:
        """A run that raised is left out, since part of a run would lower every per-run figure."""
        with self.recorder.lock:
            for path, tally in () if run.failed else list(run.tallies.items()):
                before, frozen = self.meterings.get(path), tally.freeze()
                self.meterings[path] = add_meterings([before, frozen]) if before else frozen
                tally.calls, tally.output_bytes, tally.ops, tally.values = 0, 0, {}, None

    def weigh(self) -> None:
        while self.late:
            self.commit(self.late.pop())
        with self.recorder.lock:
            ran = {self.recorder.table.keys[path][1] for path in self.meterings}
        if self.nodes:
            with unwatched():
                self.weights = census(self.nodes, self.untouched if ran else (), ran)
