"""A piece is an unbroken stretch of a call: the whole of a plain one, or one step of a generator."""

from __future__ import annotations

import threading
from typing import TYPE_CHECKING, Any

from graphprof.capture.lanes import FAILED, PARTIAL, RECORD, RESUMED, WINDOW_SIZE, Frame, Lane, Stream
from graphprof.capture.paths import Place

if TYPE_CHECKING:
    from graphprof.capture.recorder import Recorder

RETURNED = 0
YIELDED = PARTIAL | 16  # The bit above the flags is not logged.


class Piece:
    """This one records nothing.

    Creating a piece changes no state, and `close` is safe at any point of `open` or of an earlier `close`, so
    an interrupt leaves the books consistent wherever it lands.
    """

    __slots__ = ()
    place: Any = None

    def open(self) -> None:
        pass

    def close(self, outcome: int, result: Any = None, stream: Stream | None = None) -> None:
        pass


UNRECORDED = Piece()


class FramedPiece(Piece):
    """A piece that is the context's frame while it lasts. `before` is the frame that it hides."""

    __slots__ = ("before", "caller", "frame", "recorder", "token")
    recorder: Recorder
    before: Frame
    caller: Frame
    frame: Any
    token: Any

    def leave(self) -> None:
        variable = self.recorder.frame
        try:
            variable.reset(self.token)
        except (TypeError, ValueError, RuntimeError):  # Interrupted, or collected in another context.
            if variable.get() is self.frame:
                variable.set(self.before)


class Continuation(FramedPiece):
    """The running call goes on through another of its model's methods. If it `nests`, it does so in its lane."""

    __slots__ = ("nests",)

    def __init__(self, recorder: Recorder, before: Frame, caller: Frame, method: str, nests: bool) -> None:
        self.recorder, self.before, self.caller, self.nests, self.token = (recorder, before, caller, nests, None)
        self.frame = (caller[0].with_method(method), caller[1], caller[2], caller[3])

    def open(self) -> None:
        lane = self.caller[1]
        if self.nests and lane.anchor is self.before and lane.thread == threading.get_ident():
            lane.top = lane.anchor = self.frame
        self.token = self.recorder.frame.set(self.frame)

    def close(self, outcome: int, result: Any = None, stream: Stream | None = None) -> None:
        lane = self.caller[1]
        if lane.top is self.frame:
            lane.top, lane.anchor = self.caller, self.before
        self.leave()


class TimedPiece(FramedPiece):
    __slots__ = ("lane", "outer", "place")

    def __init__(self, recorder: Recorder, before: Frame, caller: Frame, place: Place, lane: Lane) -> None:
        self.recorder, self.before, self.caller = recorder, before, caller
        self.place, self.lane = place, lane
        self.frame = self.token = None
        self.outer = caller if lane is caller[1] else None

    def open(self) -> None:
        lane = self.lane
        if self.outer is None:
            lane.run.open[lane.serial] = lane
        lane.top = lane.anchor = self.frame = (self.place, lane, lane.clock(), self.outer)
        self.token = self.recorder.frame.set(self.frame)

    def close(self, outcome: int, result: Any = None, stream: Stream | None = None) -> None:
        lane, recorder, outer = self.lane, self.recorder, self.outer
        end, run = lane.clock(), lane.run
        with recorder.lock:
            if self.frame is not None and lane.top is not outer and lane.top is not None:
                flags = outcome & FAILED if stream is None else self._note_part(stream, outcome)
                lane.log += (self.place.slot | flags, self.frame[2], end)
                lane.top, lane.anchor = outer, outer and self.before
            self.leave()
            if outer is None:
                recorder.finish_lane(lane, outcome == YIELDED)
        if run.ended and not run.open:
            run.books.fold_if_due()
        elif (len(lane.log) if outer else run.window.size()) > WINDOW_SIZE:
            recorder.relieve(run)

    def _note_part(self, stream: Stream, outcome: int) -> int:
        flags = outcome & FAILED | (PARTIAL | RESUMED if stream.parts else PARTIAL)
        if not stream.parts:
            stream.path = self.place.path
        stream.parts += 1
        stream.caller = self.caller
        lane, early = self.lane, not stream.yielded
        stream.whole[0] += 1
        stream.first_item[0] += early
        stream.ended, stream.yielded = not outcome & PARTIAL, outcome == YIELDED or not early
        lane.run.window.parts.append((stream, lane.serial, len(lane.log) // RECORD, early))
        if outcome == YIELDED and self.outer is None and lane.host is None:
            stream.run = lane.run
        elif stream.ended and stream.run is not None:
            if stream.run is not lane.run:  # It was begun as a root, and finished inside some call.
                self.recorder.end_run(stream.run)
            stream.run = None
        return flags
