"""The latency in percent, divided by call path and cause, and the findings that take their shares from it."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator
from functools import cached_property
from typing import Literal, NamedTuple

from graphprof.core.analysis import Analysis
from graphprof.core.roofline import CAUSES, Cause, OpSplit, split_ops

Kind = Literal["bottleneck", "loop", "padding", "autograd", "training"]
LEAST_PCT = 10  # A smaller share is not worth a finding.
MUCH, MOST, NEARLY_ALL = 0.33, 0.5, 0.8
NO_ROOF, UNKNOWN = "unexplained", "unknown"  # Beside the causes: ops that no roof explains, and calls never explained.


class Finding(NamedTuple):
    """One conclusion. `share_pct` is the part of the latency that it is about, or None where that was not measured."""

    node: str
    cause: Cause
    share_pct: float | None
    text: str
    kind: Kind = "bottleneck"

    def __str__(self) -> str:
        return self.text


def of_roof(pct: float, is_given: bool, what: str) -> str:
    whose = "the given" if is_given else "this machine's"
    return f", at {pct:.0f}% of {whose} {what}" if pct < 100 else f", at or above {whose} {what}"


class Latency:
    """A path's share is its critical time in the timed runs, and divides among the causes as its explained time did."""

    def __init__(self, analysis: Analysis) -> None:
        self.analysis = analysis
        self.paths = analysis.recording.paths
        self.roofs = analysis.roofs
        self.explained_runs = sum(self.paths[path].explanation.calls for path in analysis.root_paths)
        self.is_explained = self.explained_runs > 0
        self.is_known = self.is_explained or analysis.root_ns > 0

    def words(self, pct: float) -> str:
        about = "about " * bool(self.analysis.marks.of_whole("time"))
        return f"{about}{pct:.0f}% of the {'latency' if self.analysis.root_ns else 'explained time'}"

    def left(self, paths: Iterable[int], causes: Collection[str] | None = None) -> float:
        """The share that no finding has taken yet."""
        parts = (part for path in paths for part in self._left[path].items())
        return sum(pct for cause, pct in parts if causes is None or cause in causes)

    def take(self, paths: Collection[int], causes: Collection[str] | None = None, most: float = 100.0) -> float:
        """Where more than `most` is left, each part gives in proportion."""
        left = self.left(paths, causes)
        kept = 1 - max(most, 0) / left if left > max(most, 0) else 0
        for parts in (self._left[path] for path in paths):
            parts.update({cause: pct * kept for cause, pct in parts.items() if causes is None or cause in causes})
        return left * (1 - kept)

    def ops(self, paths: Iterable[int], cause: str) -> Iterator[tuple[OpSplit, float]]:
        """Those with time that is left under a cause, each with that share, and cut down to the part that is left."""
        for path in paths:
            if left := self._left[path].get(cause):
                pct_per_ns = left / self._explained_ns[path][cause]
                for op in split_ops(self.paths[path], self.roofs):
                    if ns := getattr(op.split, cause):
                        yield op.part(pct_per_ns / self._pct_per_ns[path]), ns * pct_per_ns

    def below(self, paths: Iterable[int]) -> list[int]:
        """With all that they called."""
        found = list(self.analysis.call_tree.outermost(list(paths)))
        for path in found:
            found += self.analysis.children[path]
        return found

    def name(self, path: int) -> str:
        return self.analysis.recording.nodes[self.paths[path].node].name

    @cached_property
    def _explained_ns(self) -> list[dict[str, float]]:
        """By cause."""
        analysis = self.analysis
        explained = (at for at, path in enumerate(self.paths) if path.explanation.calls and at not in analysis.apart)
        divided: list[dict[str, float]] = [{} for _ in self.paths]
        for at in explained:
            split = analysis.explained_splits[at]
            divided[at] = {cause: ns for cause in (*CAUSES, NO_ROOF) if (ns := getattr(split, cause)) > 0}
        return divided

    @cached_property
    def _shares(self) -> list[float]:
        if root_ns := self.analysis.root_ns:
            return [100 * cost.critical_ns / root_ns for cost in self.analysis.own]
        times = [sum(parts.values()) for parts in self._explained_ns]
        whole = sum(times) or 1
        return [100 * ns / whole for ns in times]

    @cached_property
    def inclusive(self) -> list[float]:
        """Each path's share with all that it called. Where nothing was timed, that of the FLOPs."""
        analysis = self.analysis
        if self.is_known:
            return [part / 1e6 for part in analysis.call_tree.sum_below(round(1e6 * pct) for pct in self._shares)]
        return [100 * flops / (analysis.whole.flops or 1) for flops in analysis.flops_below]

    @cached_property
    def _pct_per_ns(self) -> list[float]:
        return [pct / (sum(parts.values()) or 1) for pct, parts in zip(self._shares, self._explained_ns, strict=True)]

    @cached_property
    def _left(self) -> list[dict[str, float]]:
        return [
            {cause: ns * rate for cause, ns in parts.items()} or {UNKNOWN: pct}
            for parts, rate, pct in zip(self._explained_ns, self._pct_per_ns, self._shares, strict=True)
        ]
