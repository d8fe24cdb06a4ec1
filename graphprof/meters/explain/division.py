"""Dividing the net time of explained calls into ops, Python and waiting, from what each thread did and when.

A thread's time is cut into segments, each of which is one call's. An op belongs to the segment that it began in.
The rest of a segment is Python, but for the time that the thread was blocked. A call's waiting is then the net time
that no thread of its own was busy for, so waiting for its children or for its helpers is none.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from math import ceil
from typing import NamedTuple

from msgspec import Struct, field
from msgspec.structs import replace

from graphprof.core.merge import add_explanations
from graphprof.core.recording import Explanation, OpTime, Sample
from graphprof.meters.explain.blocked import NOTICEABLE_NS
from graphprof.meters.explain.optimes import Executed
from graphprof.tracing.span import Listener


class Costs(NamedTuple):
    """What explaining adds, and is taken out again."""

    event_ns: float = 0  # For each event of torch's profiler,
    outside_ns: float = 0  # and the part of that which lies outside the event.
    between_ns: float = 0  # From one op's event to the next in a bare loop: that part, and the call of the op.
    inner_ns: float = 0  # For each call, to its own time,
    outer_ns: float = 0  # and to its caller's.


class Call(Struct, gc=False, eq=False):
    """One span. Its net time runs while it is open and no child of it is."""

    path: int
    parent: Call | None
    block: Listener
    is_first: bool = True  # Not a later step of a generator.
    is_open: bool = True
    is_lost: bool = False  # Some of its ops could not be recorded.
    open_children: int = 0
    since: int = 0
    net_ns: int = 0
    children: int = 0
    unread: int = 0  # Segments that have yet to be added.
    op_ns: float = 0
    device_ns: int = 0
    python_ns: float = 0
    doubt_ns: float = 0
    ours_ns: float = 0  # Neither work nor waiting: what explaining cost, and the wait for a processor.
    ops: dict[str, list[int]] = field(default_factory=dict)  # Calls and nanoseconds.

    def is_running(self) -> bool:
        return self.is_open and self.block.active

    def change(self, stop: int, resume: int, children: int = 0) -> None:
        """Before the time between `stop` and `resume`, which is graphprof's own, and after it with more `children`."""
        if self.is_open and not self.open_children:
            self.net_ns += max(stop - self.since, 0)
        self.open_children += children
        self.children += children > 0
        self.since = resume


class Segment(Struct, gc=False):
    call: Call
    start: int
    end: int = 0
    blocked_ns: int = 0
    unhindered: float = 1.0  # The rest of it went to other threads and programs, such as the sampler.
    is_net: bool = True  # Not if the call had a child running all the while.


def add_segments(threads: Iterable[tuple[Sequence[Segment], Sequence[Executed]]], costs: Costs) -> None:
    """Add each thread's segments, and the ops in them, to their calls."""
    busy: list[tuple[int, int, Call]] = []
    for segments, ops in threads:
        at = 0
        for segment in segments:
            while at < len(ops) and ops[at].start < segment.start:
                at += 1
            first = at
            while at < len(ops) and ops[at].start < segment.end:
                at += 1
            busy += _add_segment(segment, ops[first:at], costs)
    reached: dict[int, int] = {}  # Ops that ran at once, on several threads, take their time once.
    for start, end, call in sorted(busy, key=lambda op: op[0]):
        before = reached.get(id(call), start)
        call.op_ns += max(end - max(start, before), 0)
        reached[id(call)] = max(before, end)


def _add_segment(segment: Segment, ops: Sequence[Executed], costs: Costs) -> list[tuple[int, int, Call]]:
    """Gives when the outermost ops ran."""
    call, busy, events, gaps, reached = segment.call, [], 0, [], segment.start
    kept = segment.unhindered
    call.unread -= 1
    for op in ops:
        tally = call.ops.setdefault(op.name, [0, 0])
        tally[0] += 1
        own_ns = max(op.own_ns, 0) * kept
        tally[1] += op.device_ns or ceil(max(own_ns - op.events * costs.event_ns + costs.outside_ns, own_ns / 2))
        call.device_ns += op.device_ns
        events += op.events
        if op.is_outermost:
            gaps.append(op.start - reached)
            reached = min(op.end, segment.end)
            busy.append((op.start, op.start + round((reached - op.start) * kept), call))
    if not segment.is_net:
        return []
    gaps.append(segment.end - reached)
    length = segment.end - segment.start
    between, inside, blocked = sum(gaps) * kept, (length - sum(gaps)) * kept, segment.blocked_ns * kept
    # The clock does not tell whether the thread was blocked in an op, as for torch's own threads, or between two.
    most = min(blocked, sum(gap for gap in gaps if gap >= NOTICEABLE_NS) * kept)
    # To parse an op's arguments and wrap its result is part of the op, although its event leaves that out.
    calling = min(len(busy) * costs.between_ns, between - most)
    ours_between = min(len(busy) * costs.outside_ns, calling)
    ours_inside = min(events * costs.event_ns - len(busy) * costs.outside_ns, inside / 2)
    call.doubt_ns += most - min(max(blocked - inside, 0), most)
    call.python_ns += between - most - calling
    call.op_ns += calling - ours_between - ours_inside
    hindered = (length - (segment.blocked_ns if call.children else 0)) * (1 - kept)  # A wait may be for children.
    call.ours_ns += ours_between + ours_inside + max(hindered, 0)
    return busy


class PathSum:
    """The finished calls of one path."""

    def __init__(self) -> None:
        self._calls = 0
        self._op_ns = self._python_ns = self._wait_ns = self._doubt_ns = 0.0
        self._ops: dict[str, list[int]] = {}
        self._sampled = Explanation()

    def add(self, call: Call, costs: Costs) -> None:
        net = call.net_ns
        op = max(min(call.op_ns, net), call.device_ns)  # The host does other things while kernels run.
        python = min(call.python_ns, max(net - op, 0))
        wait = net - op - python - call.ours_ns
        wait = wait if wait >= NOTICEABLE_NS else 0
        self._calls += call.is_first
        self._op_ns += op
        self._python_ns += python - costs.inner_ns - call.children * costs.outer_ns
        self._wait_ns += wait
        self._doubt_ns += min(call.doubt_ns, wait)
        for name, (calls, ns) in call.ops.items():
            tally = self._ops.setdefault(name, [0, 0])
            tally[0] += calls
            tally[1] += ns

    def add_samples(self, samples: tuple[Sample, ...]) -> None:
        self._sampled = add_explanations([self._sampled, Explanation(samples=samples)])

    def explanation(self, *, has_op_threads: bool) -> Explanation:
        """Where ops may have been blocked on threads of their own, the samples settle the doubt."""
        python, wait, samples = max(self._python_ns, 0), self._wait_ns, self._sampled.samples
        if has_op_threads and (sampled := sum(sample.python_ns + sample.wait_ns for sample in samples)):
            likely = (python + wait) * sum(sample.wait_ns for sample in samples) / sampled
            moved = min(max(wait - likely, 0), self._doubt_ns)
            python, wait = python + moved, wait - moved
        ops = tuple(OpTime(name, calls, ns) for name, (calls, ns) in self._ops.items())
        parts = {"op_ns": round(max(self._op_ns, 0)), "python_ns": round(python), "wait_ns": round(wait)}
        return replace(self._sampled, calls=self._calls, ops=ops, **parts)
