"""Spans as rows of numbers, which is how they wait for the fold and how they are folded."""

from __future__ import annotations

import struct
from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from graphprof.tracing.span import NEW_TRACK, ROOT, Span

RECORD = np.dtype([(field, np.int64) for field in ("id", "parent", "run", "path", "start", "end", "flags", "step")])
Records = NDArray[np.void]
Ints = NDArray[np.int64]
Mask = NDArray[np.bool_]
# A flag that only records have: the call ran on the host while the device did earlier work.
HOST_ONLY = 1 << 30
_pack = struct.Struct("8n").pack


def records_of(spans: Iterable[Span]) -> Records:
    # A span's flags are final once it has its end, so the end is read first.
    return joined([_pack(s.id, s.parent.id, s.run.id, s.route.path, s.start, s.end, s.flags, s.step) for s in spans])


def joined(chunks: Iterable[bytes]) -> Records:
    return np.frombuffer(bytearray().join(chunks), RECORD)


def flagged(records: Records, flags: int) -> Mask:
    """Which records have any of the flags."""
    return records["flags"] & flags != 0


def overlapping_runs(records: Records) -> set[int]:
    """Those with calls on more than one thread or task."""
    return set(records["run"][records["flags"] & (NEW_TRACK | ROOT) == NEW_TRACK].tolist())


def group_starts(ordered: Ints) -> Ints:
    """Where each run of equal values begins."""
    return np.flatnonzero(np.concatenate(([len(ordered) > 0], ordered[1:] != ordered[:-1])))


def is_among(values: Ints, wanted: Iterable[int]) -> Mask:
    """As `np.isin`, whose fixed cost is ten times as high."""
    ordered = np.array([-1, *sorted(wanted)])
    return ordered[ordered.searchsorted(values, "right") - 1] == values
