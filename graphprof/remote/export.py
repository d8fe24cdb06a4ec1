"""What one process sends home. Its times are by its own clock, so only their differences mean anything there."""

from __future__ import annotations

import sys
import time
from collections.abc import Mapping
from typing import NamedTuple

from msgspec import Struct, field
from msgspec.structs import replace

from graphprof.core.recording import Generations, Metering, Recording
from graphprof.options import Options
from graphprof.tracing.paths import PathKey
from graphprof.tracing.span import Track


class Context(NamedTuple):
    """The call that sent a job."""

    process: str
    run: int
    span: int
    is_metered: bool


class Call(Struct, gc=False):
    """A finished span."""

    id: int
    parent: int
    path: int
    start: int
    end: int
    flags: int
    step: int
    track: Track | None  # None if it is its parent's, or the root's.
    sent_ns: int | None  # For a request to another process: when it left this one,
    inputs: tuple[int, ...]  # and the ids of the requests whose answers are its arguments.


class Job(Struct):
    """One run of the process, or as much of it as has finished since the last export."""

    calls: list[Call] = field(default_factory=list)
    meterings: list[tuple[int, Metering]] = field(default_factory=list)  # With their paths.
    generations: list[tuple[int, Generations]] = field(default_factory=list)
    context: Context | None = None
    arrived_ns: int | None = None  # None until its root call has been exported.

    def add(self, other: Job) -> None:
        self.calls += other.calls
        self.meterings += other.meterings
        self.generations += other.generations

    def paths(self) -> set[int]:
        return {*(call.path for call in self.calls), *(path for path, _ in self.meterings)}


class Description(Struct):
    """What the numbers in a process's jobs stand for."""

    paths: list[PathKey]
    recording: Recording  # For its nodes, weights and gaps.


class Export(Struct):
    now_ns: int
    jobs: Mapping[int, Job]  # By run.
    open_runs: frozenset[int]  # Their roots, or requests that they sent, have not ended.
    description: Description | None  # None if the last one still holds.


def portable(options: Options) -> Options:
    """The options that apply in another process. A clock goes along if it can be imported there."""
    clock = options.clock
    module = sys.modules.get(getattr(clock, "__module__", None) or "")
    if getattr(module, getattr(clock, "__name__", ""), None) is not clock:
        clock = time.perf_counter_ns
    device = "cpu" if str(options.device) == "cpu" else None
    return replace(
        options, name=None, dependencies={}, stages=(), methods=(), optimizer=None, device=device, clock=clock
    )
