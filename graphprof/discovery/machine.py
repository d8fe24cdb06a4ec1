"""The versions, threads and hardware that a recording is made with."""

from __future__ import annotations

import os
import platform
import sys
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path

from graphprof.core.recording import Node
from graphprof.tracing.accelerator import Accelerator
from graphprof.tracing.torchstate import loaded_torch


def _processor() -> str:
    with suppress(OSError), Path("/proc/cpuinfo").open(encoding="utf-8") as lines:
        for line in lines:
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()


@cache
def _machine() -> dict[str, str]:
    return {
        "graphprof": sys.modules["graphprof"].__version__,
        "python": platform.python_version(),
        "system": platform.system(),
        "cpu": _processor(),
        "cores": str(os.cpu_count()),
    }


def configuration(nodes: Sequence[Node]) -> tuple[tuple[str, str], ...]:
    settings = dict(_machine())
    if torch := loaded_torch():
        settings.update(torch=str(torch.__version__), threads=str(torch.get_num_threads()))
        if accelerator := Accelerator.of(torch):
            settings.update(_accelerator_settings(accelerator, {node.device for node in nodes}))
    return tuple(settings.items())


def _accelerator_settings(accelerator: Accelerator, devices: set[str]) -> dict[str, str]:
    kind, places = accelerator.kind, [device.partition(":") for device in devices]
    indexes = [int(index or 0) for own_kind, _, index in places if own_kind == kind]
    if not indexes or not accelerator.may_be_in_use():  # Not so in a forked child.
        return {}
    version = getattr(accelerator.torch.version, kind, None)
    return {"gpu": " / ".join(sorted(set(map(accelerator.name, indexes)))), **({kind: version} if version else {})}
