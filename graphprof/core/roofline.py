"""What bounds each op and each path: the one place where explained time is divided among its causes.

A call of an op needs at least the time to do its arithmetic at the compute roof, the time to move its bytes at the
memory roof, and the fixed cost of a call. The longest of the three is its cause. An op's measured time is divided in
proportion to what its calls need. If they need only a sliver of it, no cause is claimed.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from math import ceil
from typing import Literal, NamedTuple, get_args

from msgspec.structs import astuple, replace

from graphprof.core.record import Record, add_up
from graphprof.core.recording import Explanation, OpCount, OpTime, Path, Roof

Cause = Literal["compute", "memory", "overhead", "python", "waiting"]
CAUSES: tuple[Cause, ...] = get_args(Cause)
COMPILED = "compiled kernels"  # The one op that stands for all that a compiler has fused.
CALL_NS = 5_000  # About what it costs to dispatch an op and allocate its result, or to launch a kernel.
_LAYER_NS = 10_000  # About what the Python in a call of a torch module costs, on either side of it.
_FAR = 10  # An op that takes this many times what it needs is held back by something else.
# The margin is wider for a call's fixed cost, and where the page faults of a large new result add to writing it.
_VERY_FAR, _LARGE_BYTES = 30, 8 << 20
_SAMPLING = 0.1  # The most of the time in Python that is put down to the sampler's interruptions.
_SAME_MACHINE = 1.5  # Two measurements of one machine's roof differ by less than this factor.
# Products whose result is in another dtype than their arithmetic.
_INT8 = re.compile(r"quantized[._](?!.*fp16).*|onednn\.q.*|_int_mm|bitsandbytes\.int8_.*|torchao\.int_.*")


class Split(Record, frozen=True):
    """Nanoseconds by cause."""

    compute: float = 0
    memory: float = 0
    overhead: float = 0
    python: float = 0
    waiting: float = 0
    unexplained: float = 0  # In large ops that are far below both roofs, or whose counts or roofs are unknown.
    at_roof: float = 0  # What the ops would take at the roofs, or what they took if that was less.

    @property
    def ns(self) -> float:
        return self.compute + self.memory + self.overhead + self.python + self.waiting + self.unexplained

    def scaled_to(self, ns: float) -> Split:
        """In the same proportions. A time too short to measure is Python's."""
        return Split(*(part * ns / self.ns for part in astuple(self))) if self.ns > 0 else Split(python=ns)

    @property
    def bound(self) -> Cause | None:
        cause = max(CAUSES, key=self.__getattribute__)
        return cause if getattr(self, cause) > self.unexplained else None

    @property
    def roof_pct(self) -> float | None:
        return min(100 * self.at_roof / self.ns, 100.0) if self.at_roof > 0 and self.ns > 0 else None


class OpSplit(NamedTuple):
    """One op on one path, over all the explained calls. The dtype and roof are those of its largest calls."""

    name: str
    calls: float
    split: Split
    macs: float = 0
    other_flops: float = 0
    moved_bytes: float | None = None
    dtype: str = ""
    roof: Roof | None = None

    def part(self, share: float) -> OpSplit:
        split, moved = self.split.scaled_to(share * self.split.ns), self.moved_bytes and share * self.moved_bytes
        work = share * self.macs, share * self.other_flops, moved
        return OpSplit(self.name, share * self.calls, split, *work, self.dtype, self.roof)


def dtype_of(op: OpCount) -> str:
    """That of its products. An op without any is held against float32, as no machine has a faster unit for it."""
    if not op.macs:
        return "float32"
    if _INT8.fullmatch(op.name):
        return "int8"
    return "float8" if op.name.startswith("_scaled_mm") else op.output_shape.partition("[")[0]


class Roofs:
    """A recording's roofs. Where merged reports disagree on one, they are of different machines, and it is unknown."""

    def __init__(self, roofs: Iterable[Roof]) -> None:
        alike: dict[tuple[str, str], list[Roof]] = {}
        for roof in roofs:
            alike.setdefault((roof.device, roof.dtype), []).append(roof)
        self._roofs = {key: _agreed(group) for key, group in alike.items()}

    def of(self, device: str, dtype: str) -> Roof | None:
        return self._roofs.get((device, dtype))


def _agreed(roofs: Sequence[Roof]) -> Roof | None:
    computes, bandwidths = [roof.macs_per_s for roof in roofs], [roof.bytes_per_s for roof in roofs]
    if all(0 < max(rates) < _SAME_MACHINE * min(rates) for rates in (computes, bandwidths)):
        return replace(roofs[0], macs_per_s=max(computes), bytes_per_s=max(bandwidths))
    return None


def as_timed(path: Path) -> Explanation:
    """Explained calls that took longer than the timed ones are cut down to those, and their Python first.

    Where the timed calls took longer, they waited for a processor or were cold, which is no op's time.
    """
    found, timing = path.explanation, path.timing
    if not (found.calls and timing.calls):
        return found
    whole, timed = found.op_ns + found.python_ns + found.wait_ns, timing.net_ns * found.calls / timing.calls
    if not 0 < timed < whole:
        return found
    sampling = min(whole - timed, _SAMPLING * found.python_ns)
    part = timed / (whole - sampling)
    op_ns, python_ns, wait_ns = (round(part * ns) for ns in (found.op_ns, found.python_ns - sampling, found.wait_ns))
    ops = tuple(replace(op, ns=ceil(part * op.ns)) for op in found.ops)
    return replace(found, op_ns=op_ns, python_ns=python_ns, wait_ns=wait_ns, ops=ops)


def split_path(path: Path, roofs: Roofs, layer_calls: int = 0, has_unseen_kernels: bool = False) -> Split:
    """How the net time of all the path's explained calls divides. `layer_calls` are its own and those that it made.

    The few lines of Python round each op and each torch module are part of the overhead of calling it.
    """
    split = _as_measured(path, roofs)
    calling = min(split.python, CALL_NS * sum(op.calls for op in path.explanation.ops) + _LAYER_NS * layer_calls)
    split = replace(split, python=split.python - calling, overhead=split.overhead + calling)
    return replace(split, python=0, unexplained=split.unexplained + split.python) if has_unseen_kernels else split


def _as_measured(path: Path, roofs: Roofs) -> Split:
    explanation, ops = as_timed(path), split_ops(path, roofs)
    if ops:  # Their own times may add up to more than `op_ns`, as on several threads.
        in_ops = add_up([op.split for op in ops]).scaled_to(explanation.op_ns)
        return replace(in_ops, python=in_ops.python + explanation.python_ns, waiting=explanation.wait_ns)
    if any(op.macs for op in _counted(path)):  # They ran unseen, as those of ONNX Runtime do.
        return Split(waiting=explanation.wait_ns, unexplained=explanation.python_ns + explanation.op_ns)
    return Split(python=explanation.python_ns, waiting=explanation.wait_ns, unexplained=explanation.op_ns)


def split_ops(path: Path, roofs: Roofs) -> list[OpSplit]:
    """Each explained call is taken to do the work of the metered calls on its path."""
    counts: dict[str, list[OpCount]] = {}
    for op in _counted(path):
        counts.setdefault(op.name, []).append(op)
    scale = path.explanation.calls / path.metering.calls if path.metering.calls > 0 else 0
    return [_split_op(timed, counts.get(timed.name, ()), scale, roofs) for timed in as_timed(path).ops]


def _counted(path: Path) -> list[OpCount]:
    return [op for op in (*path.metering.ops, *path.metering.moves) if not op.outside]


def _split_op(timed: OpTime, counts: Sequence[OpCount], scale: float, roofs: Roofs) -> OpSplit:
    needs = [_need(op, roofs) for op in counts if scale]
    if needs and None not in needs:
        need = add_up([need for need in needs if need])
        at_roof = min(need.at_roof * scale, timed.ns)  # Operands that are in a cache can beat the memory roof.
    else:  # Such as a view.
        need, at_roof, scale = Split(overhead=CALL_NS * timed.calls / (scale or 1)), 0, scale or 1
    is_large = any((op.moved_bytes or 0) > _LARGE_BYTES * op.calls for op in counts)
    most = _FAR * need.compute + (_VERY_FAR if is_large else _FAR) * need.memory + _VERY_FAR * need.overhead
    if timed.ns >= most * scale or need.ns <= 0:
        split = Split(unexplained=timed.ns, at_roof=at_roof)
    else:
        part = timed.ns / need.ns
        split = Split(need.compute * part, need.memory * part, need.overhead * part, at_roof=at_roof)
    if not needs:
        return OpSplit(timed.name, timed.calls, split)
    largest = max(counts, key=lambda op: (op.macs, op.moved_bytes or 0))
    macs, other_flops, moved = sum(op.macs for op in counts), sum(op.other_flops for op in counts), moved_bytes(counts)
    work = scale * macs, scale * other_flops, None if moved is None else scale * moved
    dtype = dtype_of(largest)
    return OpSplit(timed.name, timed.calls, split, *work, dtype, roofs.of(largest.device, dtype))


def _need(op: OpCount, roofs: Roofs) -> Split | None:
    """The least time for the calls, under their cause."""
    if (roof := roofs.of(op.device, dtype_of(op))) is None or op.moved_bytes is None or not op.known:
        return None
    compute = 1e9 * (op.macs + op.other_flops / 2) / roof.macs_per_s
    memory = 1e9 * op.moved_bytes / roof.bytes_per_s
    at_roof = max(compute, memory)
    if at_roof < CALL_NS * op.calls:
        return Split(overhead=CALL_NS * op.calls, at_roof=at_roof)
    return Split(compute=compute, at_roof=at_roof) if compute >= memory else Split(memory=memory, at_roof=at_roof)


def moved_bytes(ops: Iterable[OpCount]) -> int | None:
    """None if that of any is unknown."""
    amounts = [op.moved_bytes for op in ops]
    return None if None in amounts else sum(filter(None, amounts))
