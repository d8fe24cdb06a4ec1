"""The timed runs of `profile`, and the explained runs of `explain`.

Recording a call takes a microsecond or more, which adds up in a model of many small layers. So the model is timed
in passes. The first has wrappers only as deep as they cost nothing to speak of, and gives the latency. Each later
one goes deeper, and gives only how the time of the pass before it divides. That needs runs that all call
the same nodes. If they do not, every figure comes from one full pass, whose footer tells what recording cost.
"""

from __future__ import annotations

import gc
import math
import time
from bisect import insort
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from itertools import cycle
from typing import NamedTuple

from graphprof.attachment import Attachment
from graphprof.core.errors import check_count
from graphprof.core.recording import Gap, Run, Timing
from graphprof.oneshot.passes import CallTree
from graphprof.oneshot.progress import Progress

_WARMUP, _MAX_TIME_S = 3, 5.0
_LEAST_RUNS, _STEADY_RUNS, _MOST_RUNS = 3, 15, 1_000
_STEADY_ERROR = 0.01
_EXPLAINED_NS = 1e9
_DEEPER_SHARE, _DEEPER_RUNS = 0.25, 10  # A deeper pass has this share of the runs, or this many if that is more.


class Workload(NamedTuple):
    prepare: Callable[[], None]  # Comes before each run, and is not timed.
    run: Callable[[int, bool], None]  # Takes an input's index, and whether to time the root from outside.
    items: Sequence[int]  # The inputs to time. Each pass goes round them, so that all passes see the same data.
    only_once: bool = False  # The model remembers its inputs. Then there is one pass, and the warm-up has input 0.


class Schedule(NamedTuple):
    warmup: int | None
    repeats: int | None
    budget_ns: float
    explains: bool = False  # Whether explained runs follow the timed ones,
    roofs: object = None  # and the `roofs` option for those.

    @classmethod
    def checked(cls, warmup: int | None, repeats: int | None, max_time_s: float | None) -> Schedule:
        if warmup is not None:
            check_count("warmup", warmup, 0)
        if repeats is not None:
            check_count("repeats", repeats, 1)
        is_number = isinstance(max_time_s, int | float) and max_time_s > 0
        if max_time_s is not None and (repeats is not None or not is_number):
            raise ValueError("max_time_s must be a number above 0, and applies only when repeats is left out")
        return cls(warmup, repeats, (max_time_s or _MAX_TIME_S) * 1e9)


def time_runs(
    attachment: Attachment, workload: Workload, schedule: Schedule
) -> tuple[Mapping[int, Timing], tuple[Run, ...]]:
    """The timings by path, and the kept runs of the deepest pass."""
    with closing(Progress()) as progress:
        to_explain = workload.items
        if schedule.explains and workload.only_once:  # An input that has been timed is spent.
            kept = len(to_explain) - (len(to_explain) + 2) // 4
            workload, to_explain = workload._replace(items=to_explain[:kept]), to_explain[kept:]
            schedule = schedule._replace(repeats=kept)
        timed = _Timer(attachment, workload, schedule, progress).measure()
        if schedule.explains:
            _explain(attachment, workload._replace(items=to_explain), schedule, progress)
        return timed


def _explain(attachment: Attachment, workload: Workload, schedule: Schedule, progress: Progress) -> None:
    """Each input runs once, and all run again until the sampler has had time to see something."""
    if not workload.items:
        text = "The model remembers its inputs, and none was left to explain it with: pass four or more."
        attachment.gaps.add(Gap("not_explained", "", text))
    attachment.patch()
    with attachment.explaining(schedule.roofs):
        if gc.isenabled():  # A full collection that is due would pass for the Python of whichever call it fell in.
            gc.collect()
        end_ns, done = time.perf_counter_ns() + min(_EXPLAINED_NS, schedule.budget_ns / 5), 0
        for _ in range(1 if workload.only_once else schedule.repeats or _MOST_RUNS):
            for item in workload.items:
                progress.show(f"explained run {(done := done + 1)}")
                workload.prepare()
                workload.run(item, False)
            if time.perf_counter_ns() > end_ns:
                break


class _Timer:
    def __init__(self, attachment: Attachment, workload: Workload, schedule: Schedule, progress: Progress) -> None:
        self._attachment, self._workload, self._schedule, self._progress = attachment, workload, schedule, progress
        self._clock = attachment.tracer.host
        self._items = cycle([0] if workload.only_once else workload.items)

    def measure(self) -> tuple[Mapping[int, Timing], tuple[Run, ...]]:
        attachment, budget_ns = self._attachment, self._schedule.budget_ns
        self._warm_up()
        attachment.catch_up()
        attachment.patch()
        attachment.follow_changes()
        self._begin_pass()
        first = sorted(self._once(f"timed run {done + 1}") for done in range(len(self._workload.items)))
        first_ns = sum(first)
        trial, _ = attachment.timed(with_timeline=False)
        tree = self._tree()
        # A device's events slow a run down, so there the latency always comes from runs without any.
        clocks = attachment.tracer.log.clock
        depths = [] if self._workload.only_once else sorted({*tree.plan(trial), *[0] * clocks.is_on_device()})
        if not depths:
            self._main_pass(first, budget_ns - first_ns)
            return attachment.timed()

        attachment.patch(leave=tree.nodes_only_below(depths[0], trial))
        self._begin_pass()
        with clocks.synchronizing():
            runs = self._main_pass([], budget_ns * (1 - _DEEPER_SHARE) - first_ns, from_outside=depths[0] == 0)
        passes, timeline = [attachment.timed(with_timeline=False)[0]], tuple[Run, ...]()
        for leave in (*(tree.nodes_only_below(depth, trial) for depth in depths[1:]), ()):
            attachment.patch(leave=leave)
            for _ in range(2):
                self._begin_pass()
                self._deeper_pass(runs, budget_ns * _DEEPER_SHARE / len(depths))
                timings, timeline = attachment.timed(with_timeline=not leave)
                if not self._tree().has_stalled(timings, passes[0]):
                    break
            passes.append(timings)

        tree = self._tree()
        if tree.take_other_branches(trial, passes):
            self._begin_pass()
            self._main_pass([], budget_ns / 2)
            return attachment.timed()
        combined = passes.pop()
        for depth, shallower in zip(reversed(depths), reversed(passes), strict=True):
            combined = tree.combine(shallower, combined, depth)
        return combined, timeline

    def _begin_pass(self) -> None:
        self._attachment.reset_timings()
        self._items = cycle(self._workload.items)

    def _tree(self) -> CallTree:
        return CallTree(self._attachment.tracer.paths.snapshot(), self._attachment.catalog.nodes)

    def _once(self, label: str, from_outside: bool = False) -> int:
        self._progress.show(label)
        self._workload.prepare()
        start = self._clock()
        self._workload.run(next(self._items), from_outside)
        return self._clock() - start

    def _warm_up(self) -> None:
        """With no patch on, so that what compiles itself now does so as it would without graphprof."""
        self._attachment.patch(leave=range(len(self._attachment.catalog.nodes)))
        self._attachment.catalog.remove_stand_ins()
        warmup, spent_ns = self._schedule.warmup, 0
        for done in range(_WARMUP if warmup is None else warmup):
            spent_ns += self._once(f"warm-up run {done + 1}")
            if warmup is None and spent_ns > self._schedule.budget_ns / 5:
                break

    def _main_pass(self, durations: list[int], budget_ns: float, from_outside: bool = False) -> int:
        """Gives how many runs it had, with the `durations` so far."""
        repeats, end_ns = self._schedule.repeats, self._clock() + budget_ns
        while len(durations) < repeats if repeats else not _is_enough(durations, self._clock() > end_ns):
            label = f"timed run {len(durations) + 1}" + (f" of {repeats}" if repeats else "")
            insort(durations, self._once(label, from_outside))
        return len(durations)

    def _deeper_pass(self, main_runs: int, budget_ns: float) -> None:
        runs = max(min(main_runs, _DEEPER_RUNS), int(main_runs * _DEEPER_SHARE))
        runs += -runs % len(self._workload.items)
        for done in range(runs):
            budget_ns -= self._once(f"timing layers, run {done + 1} of {runs}")
            if budget_ns < 0 and not self._schedule.repeats:
                break


def _is_enough(ordered: list[int], out_of_time: bool) -> bool:
    """Steady means that the median's standard error, about 0.93 IQR / sqrt(n), is within 1% of it."""
    count = len(ordered)
    if count < _STEADY_RUNS:
        return out_of_time and count >= _LEAST_RUNS
    error = 0.93 * (ordered[3 * count // 4] - ordered[count // 4]) / math.sqrt(count)
    return out_of_time or count >= _MOST_RUNS or error <= _STEADY_ERROR * ordered[count // 2]
