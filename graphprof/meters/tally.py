"""What one metered call counts, and where it keeps it until its run ends."""

from __future__ import annotations

from threading import get_ident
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

Tensor, _STRIDED = torch.Tensor, torch.strided


class Tally:
    """One path's figures in one run."""

    __slots__ = ("calls", "input_shape", "ops", "output_bytes", "output_shape", "peak_bytes", "values")

    def __init__(self, input_shape: str) -> None:
        self.calls = self.output_bytes = self.peak_bytes = 0
        self.input_shape = input_shape
        self.output_shape = ""
        self.values: Values | None = None
        self.ops: dict[tuple[str, str, bool], list[Any]] = {}  # Each holds the fields of an OpCount.

    def take(self) -> Metering:
        """What has been counted since this was last asked."""
        ops = tuple([OpCount(*fields) for fields in self.ops.values()])
        taken = self.calls, ops, self.output_bytes, self.peak_bytes, self.input_shape, self.output_shape, self.values
        self.calls, self.output_bytes, self.ops, self.values = 0, 0, {}, None
        return Metering(*taken)


class MeteredRun:
    def __init__(self) -> None:
        self.tallies: dict[int, Tally] = {}
        self.live = LiveBytes()
        self.open = 0
        self.failed = False


class MeteredPiece(FramedPiece):
    """It stands where a timed call's lane does, in the frames of the calls below it."""

    __slots__ = (
        "anchor",
        "base",
        "births",
        "last_child",
        "outer",
        "peak",
        "place",
        "resumed",
        "run",
        "session",
        "tally",
    )
    top = thread = None
    anchor: Frame | None  # While it runs.
    outer: MeteredPiece | None
    last_child: int
    run: MeteredRun
    session: Session

    def __init__(self, caller: Frame, place: Place, args: Any, kwargs: Any, stream: Stream | None) -> None:
        outer = caller[1]
        self.session = session = outer.session
        self.recorder = session.recorder
        self.before = self.caller = caller
        self.place = place
        self.last_child = NO_PARENT
        self.frame = self.token = self.anchor = None
        self.resumed = stream is not None and stream.parts > 0
        if outer is session:
            self.outer, self.run = None, (stream and stream.metered) or MeteredRun()
        else:
            self.outer, self.run = outer, outer.run
            outer.last_child = place.node
        tallies = self.run.tallies
        self.tally = tallies.get(place.path) or tallies.setdefault(place.path, Tally(describe_arguments(args, kwargs)))

    def is_open(self, frame: Frame) -> bool:
        return self.anchor is not None

    def open(self) -> None:
        run = self.run
        self.peak = now = run.live.now
        self.base = now if self.outer else 0
        self.births = run.live.births
        run.open += 1
        if not self.resumed:
            self.tally.calls += 1
        self.anchor = self.frame = frame = (self.place, self, 0, None)
        if get_ident() != self.session.home:
            self.session.watch()
        self.token = self.recorder.frame.set(frame)

    def close(self, outcome: int, result: Any = None, stream: Stream | None = None) -> None:
        self.leave()
        if self.anchor is None:
            return
        run, tally, session = self.run, self.tally, self.session
        self.anchor = self.frame = self.token = None  # The frame refers back to this piece.
        run.open -= 1
        if get_ident() != session.home:
            session.unwatch()
        if stream is not None:
            stream.parts += 1
            stream.caller = self.caller
        peak, above = self.peak, self
        while above is not None and above.anchor is None:  # Itself, and any callers that it has outlived.
            if peak - above.base > above.tally.peak_bytes:
                above.tally.peak_bytes = peak - above.base
            above = above.outer  # type: ignore[assignment]
        if above is not None and peak > above.peak:
            above.peak = peak
        if type(result) is Tensor and result.layout is _STRIDED and not (result.is_nested or session.scan):
            tally.output_shape = tally.output_shape or shape_text(result.dtype, result.shape)
            tally.output_bytes += run.live.made_since(self.births, (result,))
        elif result is not None or not (outcome & (FAILED | PARTIAL) or stream):
            with unwatched():
                self._measure(result)
        if self.outer is None or not run.open:
            self._settle(outcome, stream)

    def _settle(self, outcome: int, stream: Stream | None) -> None:
        run, meter, is_root = self.run, self.session.meter, self.outer is None
        if is_root and outcome & FAILED:
            run.failed = True
        if is_root and stream is not None and outcome & PARTIAL:
            stream.metered = run
            meter.late.add(run)
        elif run.open:
            meter.late.add(run)
        else:
            meter.commit(run)

    def _measure(self, result: Any) -> None:
        tally, scan = self.tally, self.session.scan
        tally.output_shape = tally.output_shape or ("" if result is None else describe(result))
        arrays = list({id(array): array for array in arrays_in(result)}.values())
        tally.output_bytes += self.run.live.made_since(self.births, [a for a in arrays if isinstance(a, Tensor)])
        tally.output_bytes += sum([array.nbytes for array in arrays if not isinstance(array, Tensor)])
        if scan:
            tally.values = add_values([tally.values, scan(arrays)])
