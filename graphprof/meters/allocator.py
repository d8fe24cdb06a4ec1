"""What a device's allocator held at most."""

from __future__ import annotations

import torch


class AllocatorPeak:
    """The CUDA allocator's peak, without resetting the statistics that the program may be reading.

    An op's scratch memory is gone when it returns, so its peak is taken as what was allocated before it plus
    all that it allocated, and never more than the allocator's own high-water mark.
    """

    def __init__(self) -> None:
        self.peak: int | None = None
        self._before: dict[int, dict[str, int]] = {}

    def begin(self) -> None:
        devices = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
        self._before = {device: self._read(device) for device in devices}

    @staticmethod
    def _read(device: int) -> dict[str, int]:
        return torch.cuda.memory_stats_as_nested_dict(device)["allocated_bytes"]["all"]

    def after_op(self, device: int) -> None:
        before, after = self._before.get(device, {"current": 0, "allocated": 0}), self._read(device)
        self._before[device] = after
        during = min(before["current"] + after["allocated"] - before["allocated"], after["peak"])
        self.peak = max(self.peak or 0, during)
