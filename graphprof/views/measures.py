"""The costs that the page divides up: time, FLOPs and parameters. Time is critical time, so shares never pass 100%."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from graphprof.core.analysis import Analysis, Share
from graphprof.core.critical import critical_below
from graphprof.core.marks import Mark
from graphprof.core.metrics import METRICS, Metric
from graphprof.views.units import MISSING, SIGNS, human


class Part(NamedTuple):
    """Some of a measure. `size` is from 0 to 1, and the texts carry their marks."""

    size: float
    percent: str
    amount: str


@dataclass
class Measure:
    name: str
    note: str  # What the amounts are.
    total_metric: Metric
    net_metric: Metric
    total_of: Callable[[Share], float]
    net_of: Callable[[Share], float]
    whole: Share
    in_unit: Callable[[float], float]

    @cached_property
    def whole_amount(self) -> float:
        return self.total_of(self.whole)

    def size(self, share: Share) -> float:
        return self.total_of(share) / self.whole_amount if share.in_runs else 0.0

    def total(self, share: Share) -> Part:
        """Of the share with all that it calls."""
        known = self.total_metric.read(share) is not None
        is_all = not share.mixed and share.top == self.whole.top
        return self.part(self.total_of(share) if known else None, self.total_metric.mark(share), is_all)

    def net(self, share: Share) -> Part:
        known = self.net_metric.read(share) is not None
        return self.part(self.net_of(share) if known else None, self.net_metric.mark(share))

    def part(self, amount: float | None, mark: Mark, is_all: bool = False) -> Part:
        if amount is None:
            return Part(0.0, MISSING, MISSING)
        size = amount / self.whole_amount
        sign = "" if is_all else SIGNS[self.total_metric.percent_mark(mark, self.whole)]
        shown = human(self.in_unit(amount), self.total_metric.unit)
        return Part(size, f"{sign}{human(100 * size, '%')}%", SIGNS[mark] + shown)


def measures_of(analysis: Analysis) -> list[Measure]:
    """Those that were measured and are not zero."""
    critical_ns, whole = critical_below(analysis), analysis.whole
    lone_root = len({analysis.node_of[path] for path in analysis.root_paths}) == 1
    runs = whole.calls if lone_root and whole.calls else 1
    found = [
        Measure(
            "critical time" if analysis.overlaps else "time",
            "Times are the mean for one run." if lone_root else "Times are for all runs together.",
            METRICS["total_s"],
            METRICS["net_s"],
            lambda share: sum(critical_ns[path] for path in share.top),
            lambda share: share.net.critical_ns,
            whole,
            lambda ns: ns / 1e9 / runs,
        ),
        Measure(
            "FLOPs",
            "FLOPs are for one run.",
            METRICS["flops"],
            METRICS["net_flops"],
            lambda share: share.flops * share.in_runs,
            lambda share: share.net.flops * share.in_runs,
            whole,
            lambda flops: flops / analysis.run_unit,
        ),
        Measure(
            "parameters",
            "A shared weight counts once in a total, and is in the net of its first holder.",
            METRICS["params"],
            METRICS["net_params"],
            lambda share: share.size("params"),
            lambda share: share.net.params,
            whole,
            float,
        ),
    ]
    return [measure for measure in found if measure.whole_amount]
