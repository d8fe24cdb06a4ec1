"""The recording: a tree of call paths with aggregates on it. Plain values only; docs/formats.md lists them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeVar

from graphprof.core.durations import Durations

NO_PARENT = -1
Record = TypeVar("Record", bound=tuple[Any, ...])


def maker(record: type[Record]) -> Callable[[Iterable[Any]], Record]:
    """Builds a named tuple from all its fields without entering Python, for those made once per node or op."""
    return partial(tuple.__new__, record)


def columns(records: Sequence[Record], record: type[Record]) -> list[tuple[Any, ...]]:
    """The records field by field, also when there are none."""
    return list(zip(*records, strict=True)) or [()] * len(record._fields)  # type: ignore[attr-defined]


class Node(NamedTuple):
    """One model object, stage or section."""

    name: str
    type: str
    declares: tuple[int, ...] = ()
    device: str = "cpu"
    details: str = ""
    mode: str = ""
    opaque: bool = False  # It computes outside torch, where the meters cannot see.


class Weight(NamedTuple):
    """One distinct parameter or buffer. The first name and node are its owner's."""

    names: tuple[str, ...]
    nodes: tuple[int, ...]
    kind: str  # trainable, frozen or buffer
    shape: str
    elements: int
    bytes: int
    pruned: int = 0
    used: bool = True


class Timing(NamedTuple):
    calls: int = 0
    errors: int = 0
    total_ns: int = 0
    net_ns: int = 0
    critical_ns: int = 0  # Own time that the root waited for.
    waited_ns: int = 0  # Total time that the direct caller waited for.
    streams: int = 0
    first_item_ns: int = 0
    durations: Durations = Durations()


class OpCount(NamedTuple):
    """The executions of one op with one output shape, summed over the metered runs."""

    name: str
    output_shape: str
    calls: int
    macs: int
    other_flops: int
    known: bool = True
    after: int = NO_PARENT  # The node last called before the op first ran, which places it among the rows.


class Values(NamedTuple):
    """Statistics of scanned outputs. `mean` to `max` cover the finite elements."""

    state: str
    elements: int = 0
    zeros: int = 0
    nans: int = 0
    infs: int = 0
    mean: float | None = None
    variance: float | None = None
    min: float | None = None
    max: float | None = None


class Metering(NamedTuple):
    calls: int = 0
    ops: tuple[OpCount, ...] = ()
    output_bytes: int = 0
    peak_bytes: int = 0
    input_shape: str = ""
    output_shape: str = ""
    values: Values | None = None
    runs: int = 0  # At a root that `focus` made: the metered runs of the root that it was under.
    under: str = ""  # That root's name, if there were several.


class Path(NamedTuple):
    """The calls of one node under one chain of callers. A parent comes before its children."""

    parent: int
    node: int
    shapes: str = ""
    timing: Timing = Timing()
    metering: Metering = Metering()


class Track(NamedTuple):
    """A thread, a task, or one job in a thread pool. A run numbers its pools from 1."""

    name: str
    pool: int = 0
    workers: int = 0
    queued_ns: int = 0


class Run(NamedTuple):
    """One kept root call as columns with an entry per span. Parents precede children.

    The root is first. A generator has a span for each step, so as a root it has several.
    """

    started_ns: int  # Since the Unix epoch; the spans count from here.
    process: int
    tracks: tuple[Track, ...]
    path: tuple[int, ...]
    parent: tuple[int, ...]
    start_ns: tuple[int, ...]
    end_ns: tuple[int, ...]
    net_ns: tuple[int, ...]
    track: tuple[int, ...]
    failed: tuple[bool, ...]

    @property
    def roots(self) -> list[int]:
        return [span for span, parent in enumerate(self.parent) if parent == NO_PARENT]

    @property
    def duration_ns(self) -> int:
        return sum(self.end_ns[span] - self.start_ns[span] for span in self.roots)


class Recording(NamedTuple):
    nodes: tuple[Node, ...]
    roots: tuple[int, ...]
    paths: tuple[Path, ...] = ()
    runs: int = 0
    metered_runs: int = 0
    weights: tuple[Weight, ...] | None = None
    timeline: tuple[Run, ...] = ()
    flops_per_mac: int = 2
    outside_ops: tuple[str, ...] = ()  # Ops on the model's parameters that ran in no call.
    attention: bool = False
    made_up_input: bool = False
    optimizer_bytes: int | None = None
    allocator_peak_bytes: int | None = None
    overhead_ns: int | None = None  # What recording one call cost on the machine.
    configuration: tuple[tuple[str, str], ...] = ()
    rank_ns: tuple[tuple[int, ...], ...] = ()  # For each rank, each node's total time.
