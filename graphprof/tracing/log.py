"""The log of spans, and the flush that folds it into aggregates.

All that has been flushed is one immutable value. A flush computes the next value and then swaps it in, and a
reader computes one for itself. So an interrupt loses nothing, and a signal handler can read in the middle of a flush.
"""

from __future__ import annotations

import math
import threading
from collections.abc import Iterable
from functools import reduce
from typing import NamedTuple

from graphprof.tracing.aggregates import Aggregates
from graphprof.tracing.backlog import Backlog, HeldRun, Intake
from graphprof.tracing.devices import DeviceClock
from graphprof.tracing.fold import Folded
from graphprof.tracing.records import flagged, records_of
from graphprof.tracing.span import ROOT, UNTIMED, Span

FLUSH_AFTER_RUN = 2_500  # Spans in the log that make a flush due when a run has ended,
FLUSH_INSIDE_RUN = 3_000  # and when any span has.
_MOST_PER_FLUSH = 3_200
_MOST_UNFLUSHED = 50_000  # Past this a thread waits for another's flush, or the log could outgrow the flushes.


class _Flushed(NamedTuple):
    aggregates: Aggregates = Aggregates()
    backlog: Backlog = Backlog()
    # The last flush took this many spans from the log, beginning with this one.
    taken: int = 0
    first_taken: Span | None = None


class Log:
    def __init__(self, clock: DeviceClock, keep_runs: int) -> None:
        self.spans: list[Span] = []  # In the order that they began. Any thread may append.
        self.clock, self._keep_runs = clock, keep_runs
        self.clear()

    def clear(self) -> None:
        """For a new log, or one that no other thread is using."""
        self.spans.clear()
        self.clock.clear()
        self._flushed = _Flushed()
        self._lock = threading.RLock()
        self._is_busy = False

    def can_flush(self) -> bool:
        """Not while another thread flushes or reads: a reader may be waiting for the device."""
        return (not self._is_busy or len(self.spans) > _MOST_UNFLUSHED) and not self.clock.is_capturing()

    def flush(self) -> None:
        with self._lock:
            try:
                self._is_busy = True
                before = self._flushed
                intake, taken, now_ns = self._next_intake(before, wait=False)
                aggregates = _plus(before.aggregates, intake.release(now_ns, _MOST_PER_FLUSH))
                self._commit(before, aggregates, intake, taken)
            finally:
                self._is_busy = False

    def read(self, own_run: int) -> tuple[Aggregates, list[HeldRun]]:
        """The finished runs, and so far the caller's own and those whose root is not running. Also the kept runs."""
        with self._lock:
            before = self._flushed
            if not (self.spans or before.backlog.open or before.backlog.held or before.backlog.due):
                return before.aggregates, _in_order(before.backlog)
            intake, _, now_ns = self._whole_intake(before)
        running = intake.open["run"][intake.open["flags"] & (ROOT | UNTIMED) == ROOT].tolist()
        so_far = intake.in_flight - {*running, *intake.growing} | intake.in_flight & {own_run}
        return _plus(before.aggregates, intake.release(now_ns, math.inf, so_far)), _in_order(intake.backlog())

    def reset(self, own_run: int) -> None:
        """Runs in flight are dropped. The caller's own goes on from now, as does work that has outlived its root."""
        with self._lock:
            before = self._flushed
            intake, taken, now_ns = self._whole_intake(before)
            parts = intake.release(now_ns, math.inf, intake.in_flight)
            dropped = set(intake.open["run"][flagged(intake.open, ROOT)].tolist()) - {own_run}
            intake.drop(dropped)
            self._commit(before, _plus(before.aggregates, parts).emptied(dropped), intake, taken)
            self.clock.reset()

    def _whole_intake(self, flushed: _Flushed) -> tuple[Intake, list[Span], int]:
        was_busy = self._is_busy
        try:
            self._is_busy = True
            return self._next_intake(flushed, wait=True)
        finally:
            self._is_busy = was_busy

    def _next_intake(self, flushed: _Flushed, wait: bool) -> tuple[Intake, list[Span], int]:
        """With `wait`, it holds the whole log, and waits for the device to reach every span."""
        self._drop_taken(flushed)
        taken = self.spans[: None if wait else _MOST_PER_FLUSH]
        spans = [*flushed.backlog.open, *taken]
        records = records_of(spans)
        later = self.spans[len(taken) :]
        now_ns = self.clock.to_device_times(spans, records, later, wait)
        growing = {span.run.id for span in later}
        return Intake(flushed.backlog, spans, records, growing, self._keep_runs), taken, now_ns

    def _commit(self, before: _Flushed, aggregates: Aggregates, intake: Intake, taken: list[Span]) -> None:
        if self._flushed is before:  # Unless a signal handler has flushed or reset meanwhile.
            self._flushed = _Flushed(aggregates, intake.backlog(), len(taken), taken[0] if taken else None)
            self._drop_taken(self._flushed)
            self.clock.forget(before.backlog.open, taken, keep=self._flushed.backlog.open)

    def _drop_taken(self, flushed: _Flushed) -> None:
        if self.spans and self.spans[0] is flushed.first_taken:
            del self.spans[: flushed.taken]


def _plus(aggregates: Aggregates, parts: Iterable[Folded]) -> Aggregates:
    return reduce(Aggregates.plus, parts, aggregates)


def _in_order(backlog: Backlog) -> list[HeldRun]:
    return [backlog.kept[run] for run in sorted(backlog.kept)]
