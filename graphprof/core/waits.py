"""A request's wait for a call that it shared with others, as in a batch. The call is recorded under one of them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:  # It imports networkx, which a worker process has no use for.
    from graphprof.core.analysis import Analysis

WAIT_TRACK = "shared call"  # In a kept run, a wait is a span without children on a track of this name.


def whole_speeds(analysis: Analysis, speeds: Sequence[float]) -> list[float]:
    """How much faster each path is with all that it calls, given how much faster each one's own work is."""
    before = analysis.call_tree.sum_below(cost.critical_ns for cost in analysis.own)
    scaled = (round(cost.critical_ns / speed) for cost, speed in zip(analysis.own, speeds, strict=True))
    after = analysis.call_tree.sum_below(scaled)
    return [old / new if new else math.inf if old else own for old, new, own in zip(before, after, speeds, strict=True)]
