"""What the devices' allocators held at most."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch

from graphprof.meters.memory import parts_of
from graphprof.tracing.accelerator import Accelerator


class _Stats(NamedTuple):
    current: int
    peak: int
    # Totals since the process began, without the allocator's rounding.
    requested: int = 0
    freed: int = 0


def _bytes_of(tensors: Sequence[torch.Tensor]) -> int:
    parts = [part for tensor in tensors for part in parts_of(tensor) if part.layout is torch.strided]
    return sum(part.numel() * part.element_size() for part in parts)


class AllocatorPeak:
    """The sum of each device's peak, without resetting the statistics that the program may be reading.

    An op that raises torch's own peak has reached exactly that. Any other held what is allocated after it, and its
    scratch memory: all that it asked for besides its results, and has freed.
    """

    def __init__(self) -> None:
        self._accelerator = Accelerator.of(torch)
        self._before: dict[int, _Stats | None] = {}
        self._peaks: dict[int, int] = {}
        self.peak: int | None = None  # Set it to None to begin again.

    def begin(self) -> None:
        self._before = {index: self._read(index) for index in self._accelerator.in_use()} if self._accelerator else {}

    def _read(self, index: int) -> _Stats | None:
        """None where the allocator keeps no statistics, as a pluggable one does not."""
        assert self._accelerator
        module = self._accelerator.module
        try:
            if not hasattr(module, "memory_stats_as_nested_dict"):  # MPS
                return _Stats(current := module.current_allocated_memory(), current)
            stats = module.memory_stats_as_nested_dict(index)
            held, asked = stats["allocated_bytes"]["all"], stats["requested_bytes"]["all"]
            return _Stats(held["current"], held["peak"], asked["allocated"], asked["freed"])
        except (AttributeError, KeyError, RuntimeError):
            return None

    def note(self, results: Sequence[torch.Tensor], are_new: bool) -> None:
        """An op has given these."""
        if self._accelerator and (index := self._accelerator.index_of(results[0].device)) is not None:
            self.after_op(index, _bytes_of(results) if are_new else 0)

    def after_op(self, index: int, result_bytes: int = 0) -> None:
        if index in self._before and self._before[index] is None:
            return
        before, after = self._before.get(index), self._read(index)
        self._before[index] = after
        if after is None:
            return
        during = after.current
        if before and after.peak > before.peak:
            during = after.peak
        elif before:
            scratch = after.requested - before.requested - result_bytes
            during = min(during + max(min(scratch, after.freed - before.freed), 0), after.peak)
        if self.peak is None:
            self._peaks = {}
        self._peaks[index] = max(self._peaks.get(index, 0), during)
        self.peak = sum(self._peaks.values())
