"""Reading the critical path: the time that the root waited for.

The recorder finds it call by call, and leaves each path's own part in `Timing.critical_ns`. Only a new root
needs it worked out again, and by then the single calls are gone.
"""

from __future__ import annotations

from collections.abc import Collection

from graphprof.core.analysis import Analysis


def critical_below(analysis: Analysis) -> list[int]:
    """For each path, the critical time of it and all that it calls."""
    return analysis.call_tree.sum_below(cost.critical_ns for cost in analysis.own)


def is_critical(critical_ns: int, total_ns: int) -> bool:
    """Calls differ from run to run, so they are on the critical path if most of their time was."""
    return 2 * critical_ns > total_ns


def critical_from(analysis: Analysis, roots: Collection[int]) -> dict[int, int]:
    """The own critical time of each path in the subtrees of `roots`, if those were the roots. Parents come first."""
    timings = analysis.timings
    critical = {path: timings[path].critical_ns for path in analysis.call_tree.subtrees(roots)}
    if sum(critical.values()) == sum(timings[root].total_ns for root in roots):
        return critical
    # The old root did not always wait for the new ones: share their time out by what each caller waited for.
    for path in critical:
        if path in roots:
            critical[path] = timings[path].total_ns
        inherited = critical[path]
        for child in analysis.children[path]:
            waited = inherited * timings[child].waited_ns // max(timings[path].total_ns, 1)
            critical[child] = min(waited, critical[path])
            critical[path] -= critical[child]
    return critical
