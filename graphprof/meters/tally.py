"""What one metered call counts, and where it keeps it until its run ends."""

from __future__ import annotations

import threading
from typing import TYPE_CHECKING, Any

import torch

from graphprof.capture.lanes import FAILED, PARTIAL, Frame, Stream
from graphprof.capture.paths import Place
from graphprof.capture.pieces import FramedPiece
from graphprof.capture.shapes import arrays_in, describe, describe_arguments, shape_text
from graphprof.core.merge import add_values
from graphprof.core.recording import NO_PARENT, Metering, OpCount, Values
from graphprof.meters.dispatch import unwatched
from graphprof.meters.memory import LiveBytes

if TYPE_CHECKING:
    from graphprof.meters.meter import Session

Tensor = torch.Tensor


class Tally:
    """One path's figures in one run."""

    __slots__ = ("calls", "input_shape", "ops", "output_bytes", "output_shape", "peak_bytes", "values")

    def __init__(self, input_shape: str) -> None:
        self.calls = self.output_bytes = self.peak_bytes = 0
        self.input_shape, self.output_shape = input_shape, ""
        self.values: Values | None = None
        self.ops: dict[tuple[str, str, bool], list[Any]] = {}  # Each holds the fields of an OpCount.

    def take(self) -> Metering:
        """What has been counted since this was last asked."""
        ops = tuple(map(OpCount._make, self.ops.values()))
        taken = (
            self.calls,
            ops,
            self.output_bytes,
            self.peak_bytes,
            self.input_shape,
            self.output_shape,
            self.values,
            0,
        )
        self.calls, self.output_bytes, self.ops, self.values = 0, 0, {}, None
        return Metering._make(taken)


class MeteredRun:
    def __init__(self) -> None:
        self.tallies: dict[int, Tally] = {}
        self.live = LiveBytes()
        self.open = 0
        self.failed = False


class MeteredPiece(FramedPiece):
    """It stands where a timed call's lane does, in the frames of the calls below it."""

    __slots__ = (
        "base",
        "births",
        "last_child",
        "outer",
        "peak",
        "place",
        "resumed",
        "run",
        "running",
        "session",
        "tally",
    )
    top = anchor = None
    outer: MeteredPiece | None
    last_child: int
    run: MeteredRun

    def __init__(
        self, session: Session, caller: Frame, place: Place, args: Any, kwargs: Any, stream: Stream | None
    ) -> None:
        self.recorder, self.before, self.caller = session.recorder, caller, caller
        self.session, self.place, self.last_child, self.running = session, place, NO_PARENT, False
        self.frame = self.token = None
        outer = caller[1]
        if outer is session:
            self.outer, self.run = None, (stream and stream.metered) or MeteredRun()
        else:
            self.outer, self.run = outer, outer.run
            outer.last_child = session.recorder.table.keys[place.path][1]
        self.resumed = bool(stream and stream.parts)
        tallies = self.run.tallies
        self.tally = tallies.get(place.path) or tallies.setdefault(place.path, Tally(describe_arguments(args, kwargs)))

    def is_open(self, frame: Frame) -> bool:
        return self.running

    def open(self) -> None:
        run = self.run
        self.peak, self.births = run.live.now, run.live.births
        self.base = self.peak if self.outer else 0
        run.open += 1
        self.tally.calls += not self.resumed
        self.running = True
        if threading.get_ident() != self.session.home:
            self.session.watch()
        self.frame = (self.place, self, 0, None)
        self.token = self.recorder.frame.set(self.frame)

    def close(self, outcome: int, result: Any = None, stream: Stream | None = None) -> None:
        self.leave()
        if not self.running:
            return
        run, tally, session, outer = self.run, self.tally, self.session, self.outer
        self.running, self.frame, self.token = False, None, None  # The frame refers back to this piece.
        run.open -= 1
        if threading.get_ident() != session.home:
            session.unwatch()
        if stream is not None:
            stream.parts += 1
            stream.caller = self.caller
        above: MeteredPiece | None = self
        while above is not None and not above.running:  # Itself, and any callers that it has outlived.
            if self.peak - above.base > above.tally.peak_bytes:
                above.tally.peak_bytes = self.peak - above.base
            above = above.outer
        if above is not None and self.peak > above.peak:
            above.peak = self.peak
        if type(result) is Tensor and result.layout is torch.strided and not (result.is_nested or session.scan):
            tally.output_shape = tally.output_shape or shape_text(result.dtype, result.shape)
            tally.output_bytes += run.live.made_since(self.births, (result,))
        elif result is not None or not (outcome & (FAILED | PARTIAL) or stream):
            with unwatched():
                self._measure(result)
        if outer is None and outcome & FAILED:
            run.failed = True
        if outer is None and stream is not None and outcome & PARTIAL:
            stream.metered = run
            session.meter.late.add(run)
        elif not run.open:
            session.meter.commit(run)
        elif outer is None:
            session.meter.late.add(run)

    def _measure(self, result: Any) -> None:
        tally, scan = self.tally, self.session.scan
        tally.output_shape = tally.output_shape or ("" if result is None else describe(result))
        arrays = list({id(array): array for array in arrays_in(result)}.values())
        tally.output_bytes += self.run.live.made_since(self.births, [a for a in arrays if isinstance(a, Tensor)])
        tally.output_bytes += sum([array.nbytes for array in arrays if not isinstance(array, Tensor)])
        if scan:
            tally.values = add_values([tally.values, scan(arrays)])
