"""What one metered call counts, and where it keeps it until its run ends."""

from __future__ import annotations

from collections import defaultdict

import torch
from msgspec import Struct

from graphprof.core.merge import add_values
from graphprof.core.recording import NO_PARENT, Generations, Metering, OpCount, Patterns, Values
from graphprof.meters.dispatch import unwatched
from graphprof.meters.memory import LiveBytes, tensors_held
from graphprof.meters.values import Scanner
from graphprof.tracing.shapes import arrays_in, describe, shape_text

Tensor, _STRIDED = torch.Tensor, torch.strided
_NO_GENERATIONS = Generations()


OpKey = tuple[str, str, bool, bool, str]  # An `OpCount`'s name, output shape, `known`, `outside` and device.


class OpTally(Struct, gc=False):
    after: int
    calls: int = 0
    macs: int = 0
    other_flops: int = 0
    moved_bytes: int | None = 0

    def add(self, macs: int, other_flops: int, moved_bytes: int | None) -> None:
        self.calls += 1
        self.macs += macs
        self.other_flops += other_flops
        self.moved_bytes = None if moved_bytes is None or self.moved_bytes is None else self.moved_bytes + moved_bytes


class Tally:
    """One path's figures in one run."""

    __slots__ = (
        "calls",
        "generations",
        "input_shape",
        "moves",
        "ops",
        "output_bytes",
        "output_shape",
        "patterns",
        "peak_bytes",
        "values",
    )

    def __init__(self, input_shape: str) -> None:
        self.calls = self.output_bytes = self.peak_bytes = 0
        self.input_shape = input_shape
        self.output_shape = ""
        self.values: Values | None = None
        self.ops: dict[OpKey, OpTally] = {}
        self.moves: dict[OpKey, OpTally] = {}
        self.patterns: defaultdict[str, int] = defaultdict(int)  # By field of `Patterns`.
        self.generations = _NO_GENERATIONS

    def take(self) -> Metering:
        """What has been counted since this was last asked."""
        taken = Metering(
            self.calls,
            _counts(self.ops) if self.ops else (),
            self.output_bytes,
            self.peak_bytes,
            self.input_shape,
            self.output_shape,
            self.values,
            moves=_counts(self.moves) if self.moves else (),
            patterns=Patterns(**self.patterns),
            generations=self.generations,
        )
        self.patterns.clear()
        self.generations = _NO_GENERATIONS
        self.calls, self.output_bytes, self.ops, self.moves, self.values = 0, 0, {}, {}, None
        return taken


def _counts(rows: dict[OpKey, OpTally]) -> tuple[OpCount, ...]:
    counts = [
        OpCount(name, shape, op.calls, op.macs, op.other_flops, known, op.after, outside, op.moved_bytes, device)
        for (name, shape, known, outside, device), op in rows.items()
    ]
    return tuple(counts)


class MeteredRun:
    def __init__(self) -> None:
        self.tallies: dict[int, Tally] = {}
        self.live = LiveBytes()
        self.open_calls = 0
        self.failed = False


class MeteredCall:
    """What the meter keeps on a span."""

    __slots__ = (
        "base",
        "births",
        "caller",
        "has_exported",
        "is_open",
        "is_replay",
        "last_child",
        "macs",
        "moved_bytes",
        "node",
        "peak",
        "run",
        "tally",
    )

    def __init__(
        self, node: int, caller: MeteredCall | None, run: MeteredRun, tally: Tally, is_replay: bool = False
    ) -> None:
        """is_replay: a checkpoint is running it again, in a backward pass that is outside every call."""
        self.is_replay = is_replay
        self.node, self.caller, self.run, self.tally = node, caller, run, tally
        self.last_child = NO_PARENT
        self.macs = self.moved_bytes = 0  # So far, with its finished children. A generation reads them between steps.
        self.peak, self.births = run.live.now, run.live.births
        self.base = run.live.now if caller else 0
        self.is_open, self.has_exported = True, False
        run.open_calls += 1
        if caller and not is_replay:
            caller.last_child = node

    def close(self) -> None:
        self.is_open = False
        self.run.open_calls -= 1
        if self.caller:
            self.caller.macs += self.macs
            self.caller.moved_bytes += self.moved_bytes
        call = None if self.is_replay else self
        while call and not call.is_open:  # Itself, and any callers that it has outlived.
            call.tally.peak_bytes = max(call.tally.peak_bytes, self.peak - call.base)
            call = call.caller
        if call and self.peak > call.peak:
            call.peak = self.peak

    def note_later_peak(self, live_bytes: int) -> None:
        """For its backward pass, whose memory counts towards the root's peak alone."""
        root = self
        while root.caller:
            root = root.caller
        root.tally.peak_bytes = max(root.tally.peak_bytes, live_bytes)

    def measure(self, result: object, scan: Scanner | None) -> None:
        tally, live = self.tally, self.run.live
        if type(result) is Tensor and result.layout is _STRIDED and not (result.is_nested or scan):
            tally.output_shape = tally.output_shape or shape_text(result.dtype, result.shape)
            tally.output_bytes += live.made_since(self.births, (result,))
            return
        with unwatched():
            tally.output_shape = tally.output_shape or ("" if result is None else describe(result))
            arrays = list({id(array): array for array in arrays_in(result)}.values())
            tally.output_bytes += live.made_since(self.births, tensors_held(result))
            tally.output_bytes += sum([array.nbytes for array in arrays if not isinstance(array, Tensor)])
            if scan:
                tally.values = add_values([tally.values, scan(arrays)])
