"""The fold: from records to each one's net time and its part in the critical path.

It needs only ids and times, so it does not matter which thread, task or device a record came from.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from graphprof.tracing.records import Ints, Mask, Records, flagged, overlapping_runs
from graphprof.tracing.span import FLUSH, ROOT, SUSPENDED


class Edges(NamedTuple):
    """Rows of children, each with the row of its parent."""

    child: Ints
    parent: Ints


class Folded(NamedTuple):
    records: Records
    edges: Edges
    total_ns: Ints
    net_ns: Ints  # The span less the union of its children.
    critical_ns: Ints  # Its own time that the root waited for.
    waited_ns: Ints  # How long its parent waited for it.


def fold(records: Records) -> Folded:
    records = _without_flushes(records)
    start = records["start"].copy()
    end = np.maximum(records["end"], start)
    total = end - start
    is_step = flagged(records, SUSPENDED) | (records["step"] > 0)
    edges = child, parent = _edges(records, is_step)

    # Lay the parents end to end on one axis, with each child clipped to its own. Siblings are then
    # neighbours, and one running maximum gives the union of every parent's children.
    low, high = start[parent], end[parent]
    shift = np.cumsum(total + 1)[parent] - high
    begins = np.minimum(np.maximum(start[child], low), high) + shift
    ends = np.minimum(np.maximum(end[child], low), high) + shift
    order = np.argsort(begins, kind="stable")
    child, parent, begins, ends = child[order], parent[order], begins[order], ends[order]
    reached = np.maximum.accumulate(np.concatenate(([0], ends)))[:-1]
    net = total - _sum_by(parent, np.maximum(ends - np.maximum(begins, reached), 0), total)

    # Nobody waited for a child that outlived its parent, unless it feeds the later steps of a stream.
    awaited = (end[child] <= end[parent]) | is_step[parent]
    crowded = np.zeros(len(records), bool)
    crowded[parent[begins < reached]] = True
    rivals = np.flatnonzero(crowded[parent] & awaited)
    awaited[rivals] = _last_to_end(begins[rivals], ends[rivals])
    waits = (ends - begins) * awaited

    own = total - _sum_by(parent, waits, total)
    of_roots = total * flagged(records, ROOT)
    waited = of_roots + _sum_by(child, waits, total)
    critical = _critical(own, waited, of_roots, total, Edges(child, parent), waits)
    return Folded(records, edges, total, net, critical, waited)


def _sum_by(rows: Ints, amounts: Ints, like: Ints) -> Ints:
    sums = np.zeros_like(like)
    np.add.at(sums, rows, amounts)
    return sums


def _without_flushes(records: Records) -> Records:
    """A run's clock stands still while a flush works inside it, unless other threads or tasks carry the run on."""
    is_flush = flagged(records, FLUSH)
    if not is_flush.any():
        return records
    flushes, records = records.compress(is_flush), records.compress(~is_flush)
    flushes = flushes.take(np.argsort(flushes["start"]))
    for run in set(flushes["run"].tolist()) - overlapping_runs(records):
        own, rows = flushes[flushes["run"] == run], records["run"] == run
        ends = np.maximum.accumulate(np.maximum(own["end"], own["start"]))
        starts = np.maximum(own["start"], np.concatenate(([0], ends[:-1])))
        lengths = ends - starts
        before = np.cumsum(lengths) - lengths
        for field in ("start", "end"):
            times = records[field][rows]
            last = np.maximum(starts.searchsorted(times, "right") - 1, 0)
            records[field][rows] = times - before[last] - np.minimum(np.maximum(times - starts[last], 0), lengths[last])
    return records


def _edges(records: Records, is_step: Mask) -> Edges:
    """A record whose parent was folded earlier has no edge."""
    by_id = np.argsort(records["id"], kind="stable")
    ids = records["id"][by_id]
    at = np.minimum(np.searchsorted(ids, records["parent"]), len(ids) - 1)
    child = np.flatnonzero(ids[at] == records["parent"])
    parent = by_id[at[child]]
    if not (in_stream := is_step[parent]).any():
        return Edges(child, parent)
    to_steps = _edges_to_steps(records, child[in_stream], np.flatnonzero(is_step))
    return Edges(np.append(child[~in_stream], to_steps.child), np.append(parent[~in_stream], to_steps.parent))


def _edges_to_steps(records: Records, children: Ints, steps: Ints) -> Edges:
    """A stream's child belongs to the step that began it, and to each later step that it lasts into."""
    start, end = (records[field] - records["start"].min() for field in ("start", "end"))
    # NumPy orders complex numbers by one part and then the other: here by id and then by time.
    keys = records["id"][steps] + 1j * start[steps]
    order = np.argsort(keys, kind="stable")
    keys, stream = keys[order], records["parent"][children]
    first = np.maximum(np.searchsorted(keys, stream + 1j * start[children], "right") - 1, np.searchsorted(keys, stream))
    counts = np.maximum(np.searchsorted(keys, stream + 1j * end[children]) - first, 1)
    positions = np.arange(counts.sum()) + np.repeat(first - (np.cumsum(counts) - counts), counts)
    return Edges(np.repeat(children, counts), steps[order][positions])


def _last_to_end(begins: Ints, ends: Ints) -> Mask:
    """Walk back through siblings: the last to end, then the last to end before that one began, and so on."""
    order = np.lexsort((-begins, ends))
    before = np.minimum(np.searchsorted(ends[order], begins[order], "right"), np.arange(len(order))) - 1
    steps, picked, position = before.tolist(), [], len(order) - 1
    while position >= 0:
        picked.append(position)
        position = steps[position]
    chosen = np.zeros(len(order), bool)
    chosen[order[picked]] = True
    return chosen


def _critical(own: Ints, waited: Ints, of_roots: Ints, total: Ints, edges: Edges, waits: Ints) -> Ints:
    """The root waited for as much of a span as its parent did, times the same share of that parent.

    Each round settles one more level, so calls that never overlap need one.
    """
    length = np.maximum(total, 1).astype(float)
    share = waited / length
    for _ in range(len(own)):
        settled = (of_roots + np.bincount(edges.child, waits * share[edges.parent], len(own))) / length
        if np.array_equal(settled, share):
            break
        share = settled
    return np.rint(own * share).astype(np.int64)
