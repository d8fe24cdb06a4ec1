"""The options that all doors share, checked. `Profiler` says what each one means."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable, Mapping

from msgspec import Struct

from graphprof.core.errors import check_count
from graphprof.discovery.adapters import names_of

_SCANNED_VALUES = 100_000_000


class Options(Struct, frozen=True):
    name: str | None
    dependencies: Mapping[str, object]
    stages: tuple[str, ...]
    methods: tuple[str, ...]
    layers: int | None
    shapes: bool
    scan_budget: int
    optimizer: object
    flops_per_mac: int
    keep_runs: int
    device: object
    clock: Callable[[], int]


def checked_options(
    *,
    name: str | None = None,
    dependencies: Mapping[str, object] | None = None,
    stages: Iterable[str] = (),
    methods: Iterable[str] = (),
    layers: int | None = None,
    shapes: bool = False,
    values: bool | int = False,
    optimizer: object = None,
    flops_per_mac: int = 2,
    keep_runs: int = 20,
    device: object = None,
    clock: Callable[[], int] | None = None,
) -> Options:
    if name is not None and (not isinstance(name, str) or not name):
        raise TypeError(f"name must be text, not {name!r}")
    if dependencies is not None and not isinstance(dependencies, Mapping):
        raise TypeError(f"dependencies must map names to models, not be a {type(dependencies).__name__}")
    if layers is not None:
        check_count("layers", layers, 0)
    if not isinstance(values, bool):
        check_count("values", values, 1)
    if optimizer is not None and not hasattr(optimizer, "param_groups"):
        raise TypeError(f"optimizer must be a torch optimizer, not a {type(optimizer).__name__}")
    if type(flops_per_mac) is not int or flops_per_mac not in (1, 2):
        raise ValueError(f"flops_per_mac must be 1 or 2, not {flops_per_mac!r}")
    check_count("keep_runs", keep_runs, 0)
    if clock is not None and not (callable(clock) and isinstance(clock(), int)):
        raise TypeError("clock must be a function that gives whole nanoseconds, like time.perf_counter_ns")
    return Options(
        name=name,
        dependencies=dependencies or {},
        stages=names_of("stages", stages),
        methods=names_of("methods", methods),
        layers=layers,
        shapes=bool(shapes),
        scan_budget=_SCANNED_VALUES if values is True else int(values),
        optimizer=optimizer,
        flops_per_mac=flops_per_mac,
        keep_runs=keep_runs,
        device=device,
        clock=clock or time.perf_counter_ns,
    )
