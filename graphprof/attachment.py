"""An instrumented model with its meters, and the recording that they make. Every door is built on this."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import TYPE_CHECKING

from msgspec.structs import replace

from graphprof.core.recording import NO_PARENT, Recording, Run, Timing
from graphprof.discovery.describe import describe_nodes
from graphprof.discovery.machine import configuration
from graphprof.discovery.nodes import Found
from graphprof.instrumentation import Instrumentation
from graphprof.options import Options
from graphprof.patching.overhead import recording_costs
from graphprof.patching.process import lock
from graphprof.tracing.batches import partly_metered, without_waits
from graphprof.tracing.paths import used_paths
from graphprof.tracing.phases import with_phases
from graphprof.tracing.timeline import timelines_of

if TYPE_CHECKING:
    from graphprof.meters.explain.explanations import Explanations
    from graphprof.meters.meter import Meter


class Attachment(Instrumentation):
    def __init__(self, options: Options, *, on_class: bool = False) -> None:
        super().__init__(options, on_class=on_class)
        self._meter: Meter | None = None
        self._explanations: Explanations | None = None
        self._final: Recording | None = None
        self.tracer.after_fork = self._forget_meter

    def _on_new_nodes(self, new: Sequence[Found]) -> None:
        super()._on_new_nodes(new)
        if any(node.is_temporary for node in new):
            self._weigh_if_metering()
        if self._meter:
            self._meter.expect_weights(new)

    def _forget_meter(self) -> None:
        self._meter = self._explanations = None

    @contextmanager
    def metering(self, *, watch: bool = True) -> Iterator[None]:
        """watch: give rows to the models that run in it and that no search has found."""
        from graphprof.meters.meter import Meter
        from graphprof.meters.session import Session

        if isinstance(self.tracer.listener(), Session):
            yield
            return
        with lock:
            meter = self._meter = self._meter or Meter(self.catalog.nodes, self.catalog.roots, self.tracer.paths)
        session = Session(meter, self.tracer.current, self._options.scan_budget, self.watch.on_stray if watch else None)
        with (
            self.watch.block() if watch else nullcontext(),
            self.tracer.listening(session),
            meter.block(session.on_export, lambda thing: self.catalog.index_of(thing) is not None),
        ):
            try:
                yield
            finally:
                self._weigh_if_metering()

    def explaining(self, roofs: object = None) -> AbstractContextManager[None]:
        from graphprof.meters.explain.explanations import Explanations

        with lock:
            self._explanations = self._explanations or Explanations(self.tracer, self._find_gpus)
        return self._explanations.block(roofs)

    @property
    def meter(self) -> Meter:
        """There is one once `metering` has been entered."""
        assert self._meter is not None
        return self._meter

    def _weigh_if_metering(self) -> None:
        if self._meter and self._meter.open_blocks and self.tracer.active:
            self._meter.weigh()

    def reset_timings(self) -> None:
        self.tracer.log.reset(self.tracer.timed_run())
        self.tracer.paths.generations.clear()

    def reset(self) -> None:
        self.reset_timings()
        super().reset()
        self.tracer.partly_metered.clear()
        if self._meter:
            self._meter.reset()
        if self._explanations:
            self._explanations.reset()

    def detach(self) -> None:
        """Close, and keep what a later report needs of the models."""
        try:
            self._weigh_if_metering()
            self._final = self._describe()
        finally:
            self.close()

    def _describe(self) -> Recording:
        """The part of a recording that needs the live models."""
        nodes, optimizer_bytes = describe_nodes(self.catalog.nodes[:], self.catalog.roots), None
        if self._options.optimizer is not None:
            from graphprof.meters.weights import census

            optimizer_bytes = census.optimizer_bytes(self._options.optimizer)
        return Recording(
            nodes,
            tuple(self.catalog.roots),
            flops_per_mac=self._options.flops_per_mac,
            optimizer_bytes=optimizer_bytes,
            configuration=configuration(nodes),
        )

    def timed(self, *, with_timeline: bool = True) -> tuple[Mapping[int, Timing], tuple[Run, ...]]:
        """The timings by path, and the kept runs."""
        aggregates, kept = self.tracer.log.read(self.tracer.timed_run())
        if not len(aggregates.sums):
            return {}, ()
        clock = self._options.clock
        timeline = timelines_of(kept, clock) if with_timeline else ()
        costs = recording_costs(clock).plus(self.tracer.log.clock.span_cost_ns())
        timings = with_phases(self.tracer.paths, aggregates.timings(costs))
        return without_waits(self.tracer.paths.snapshot(), timings, timeline)

    def recording(self, timings: Mapping[int, Timing], timeline: tuple[Run, ...]) -> Recording:
        meter = self._meter
        self._weigh_if_metering()
        explained = self._explanations.by_path() if self._explanations else {}
        # Each of these may grow meanwhile, and refers only to those read after it.
        meterings, keys = dict(meter.meterings) if meter else {}, self.tracer.paths.snapshot()
        recording = self._final or self._describe()
        self.gaps.update(partly_metered(recording.nodes[node].name) for node in list(self.tracer.partly_metered))
        paths, timeline = used_paths(keys, timings, meterings, timeline, explained)
        root_paths = [path for path in paths if path.parent == NO_PARENT]
        recording = replace(
            recording,
            paths=paths,
            timeline=timeline,
            runs=sum(path.timing.calls for path in root_paths),
            metered_runs=sum(path.metering.calls for path in root_paths),
            gaps=tuple(sorted(self.gaps | self.tracer.log.clock.gaps())),
        )
        recording = self._explanations.completed(recording) if self._explanations else recording
        return meter.completed(recording) if meter else recording
