"""Which records are ready for the fold. The critical path is found from a run's end, so a run waits until then."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from graphprof.tracing.fold import Folded, fold
from graphprof.tracing.records import RECORD, Ints, Records, flagged, group_starts, is_among, joined, overlapping_runs
from graphprof.tracing.span import CUT, FLUSH, NEW_TRACK, OPEN, RESUMED, ROOT, UNTIMED, Span, Track

# A long run is folded in parts, so that no flush is long. That changes no figure, unless its calls overlap: then
# the critical path is found part by part, so such a run is held for longer.
PART_SPANS, OVERLAPPING_PART_SPANS = 1_000, 15_000
KEPT_SPANS = 60_000
_DUE_SHARE = 0.8  # Of the budget, so that parts are added up faster than they are made.


class HeldRun(Struct, frozen=True, gc=False):
    """The finished records of one run, as chunks of bytes."""

    waiting: tuple[bytes, ...] = ()
    folded: tuple[bytes, ...] = ()  # Kept for the timeline.
    parts: tuple[Folded, ...] = ()  # They stay out of the figures until the run ends, unless it is too long to keep.
    tracks: tuple[Track, ...] = ()  # One for each record that has a new track.
    waiting_spans: int = 0
    spans: int = 0
    has_root: bool = False  # Calls that begin after their run has been folded come without one.
    overlaps: bool = False
    cut_ns: int = 0  # Where its last part ended,
    cut_ids: tuple[int, ...] = ()  # and the spans that were open then.
    dropped: bool = False  # It was in flight at a reset.

    def records(self) -> Records:
        return joined(self.folded + self.waiting)


class Backlog(NamedTuple):
    """It never changes. Each step gives a new one, so a step that is interrupted leaves no trace."""

    open: Sequence[Span] = ()
    held: Mapping[int, HeldRun] = {}
    kept: Mapping[int, HeldRun] = {}  # The last finished runs, whole.
    due: Sequence[Folded] = ()  # Parts that a later flush is to add to the figures, in this order.


class Intake:
    """One step of a backlog: take in more spans, then release the runs and parts that are to be folded."""

    def __init__(self, backlog: Backlog, spans: Sequence[Span], records: Records, growing: set[int], keep: int) -> None:
        """`spans` begin with the backlog's open ones. The `growing` runs have more spans in the log."""
        self._held, self._kept, self._keep = dict(backlog.held), dict(backlog.kept), keep
        self._due = list(backlog.due)
        is_open = records["end"] == OPEN
        self._open_spans = [spans[row] for row in np.flatnonzero(is_open).tolist()]
        self.open, self.growing = records.compress(is_open), growing
        self.in_flight = growing.union(self.open["run"].tolist())

        self._overlapping = overlapping_runs(records)

        finished = ~(is_open | flagged(records, UNTIMED))
        roots = set(records["run"][finished & flagged(records, ROOT)].tolist())
        latest = sorted(roots - self.in_flight)[-keep:] if keep else []
        holds = is_among(records["run"], [*self.in_flight, *self._held, *latest])
        self._hold(spans, records, np.flatnonzero(finished & holds), roots)
        self._ready = [records.compress(finished & ~holds).tobytes()]

    def _hold(self, spans: Sequence[Span], records: Records, rows: Ints, roots: set[int]) -> None:
        rows = rows[np.argsort(records["run"][rows], kind="stable")]
        records, nothing = records.take(rows), HeldRun()
        starts = group_starts(records["run"])
        with_track = np.flatnonzero(flagged(records, NEW_TRACK))
        tracks = tuple([spans[row].track for row in rows[with_track].tolist()])
        bounds, data = [*starts.tolist(), len(rows)], records.tobytes()
        track_bounds = np.searchsorted(with_track, bounds).tolist()
        for at, run in enumerate(records["run"][starts].tolist()):
            held, start, end = self._held.get(run, nothing), bounds[at], bounds[at + 1]
            self._held[run] = replace(
                held,
                waiting=(*held.waiting, data[start * RECORD.itemsize : end * RECORD.itemsize]),
                tracks=held.tracks + tracks[track_bounds[at] : track_bounds[at + 1]],
                waiting_spans=held.waiting_spans + end - start,
                spans=held.spans + end - start,
                has_root=held.has_root or run in roots,
                overlaps=held.overlaps or run in self._overlapping,
            )

    def release(self, now_ns: int, budget: float, also: Collection[int] = ()) -> list[Folded]:
        """Fold the finished runs, and up to now the long ones and those in `also`, until `budget` spans are reached."""
        for run in also:
            self._held.setdefault(run, HeldRun())
        finished, to_fold = {}, budget - len(self._ready[0]) // RECORD.itemsize
        for run, held in list(self._held.items()):
            limit = OVERLAPPING_PART_SPANS if held.overlaps else PART_SPANS
            if run in self.in_flight and run not in also and held.waiting_spans < limit:
                continue
            if run in self.in_flight:
                self._cut(run, held, now_ns, run in also)
            else:
                finished[run] = replace(self._held.pop(run), parts=())
                if held.cut_ids or held.parts:
                    self._due += (*held.parts, *_folded_part(held, b""))
                elif not held.dropped:
                    self._ready += held.waiting
            if (to_fold := to_fold - held.waiting_spans) <= 0:
                break
        self._keep_latest(finished)
        released = [fold(records)] if len(records := joined(self._ready)) else []
        while self._due and budget > 0:
            released.append(self._due.pop(0))
            budget -= len(released[-1].records) * _DUE_SHARE
        return released

    def _cut(self, run: int, held: HeldRun, now_ns: int, is_wanted: bool) -> None:
        """Each span that is still open gives a piece, which ends now."""
        pieces = self.open[(self.open["run"] == run) & (self.open["start"] <= now_ns) & ~flagged(self.open, UNTIMED)]
        pieces["end"] = now_ns
        pieces["flags"] = pieces["flags"] & (ROOT | NEW_TRACK | FLUSH) | CUT
        parts, whole = (*held.parts, *_folded_part(held, pieces.tobytes())), held.spans <= KEPT_SPANS
        if is_wanted or not whole:
            self._due += parts
        self._held[run] = HeldRun(
            folded=held.folded + held.waiting if whole else (),
            parts=parts if whole and not is_wanted else (),
            tracks=held.tracks if whole else (),
            spans=held.spans,
            has_root=held.has_root,
            cut_ns=now_ns,
            cut_ids=tuple(pieces["id"].tolist()),
            dropped=held.dropped,
        )

    def _keep_latest(self, finished: Mapping[int, HeldRun]) -> None:
        earlier, self._kept, room = self._kept, {}, KEPT_SPANS
        for run, held in sorted({**finished, **earlier}.items(), reverse=True):
            if len(self._kept) == self._keep or room < held.spans <= KEPT_SPANS:
                break
            if held.has_root and held.spans <= room and not held.dropped:
                self._kept[run] = held
                room -= held.spans

    def drop(self, runs: Collection[int]) -> None:
        """Forget these runs in flight, what they record later too, and the timelines so far."""
        self._kept = {}
        for run in runs:
            self._held[run] = replace(self._held.get(run, HeldRun()), dropped=True)

    def backlog(self) -> Backlog:
        return Backlog(self._open_spans, self._held, self._kept, self._due)


def _folded_part(held: HeldRun, pieces: bytes) -> list[Folded]:
    """What a run has recorded since it was last cut."""
    part = joined((*held.waiting, pieces))
    rest = is_among(part["id"], held.cut_ids) & (part["start"] <= held.cut_ns)
    part["start"][rest] = held.cut_ns
    part["flags"][rest] |= RESUMED
    return [fold(part)] if len(part) and not held.dropped else []
