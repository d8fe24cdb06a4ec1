"""One model under observation: its nodes, their wrappers, the tracer and the meter. Every door is built on this."""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from functools import partial
from types import FrameType
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from graphprof.core.recording import NO_PARENT, Gap, Recording, Run, Timing
from graphprof.discovery import roots
from graphprof.discovery.catalog import Catalog
from graphprof.discovery.changes import change_finder, count_replacements
from graphprof.discovery.describe import describe_nodes
from graphprof.discovery.devices import GpuFinder
from graphprof.discovery.entries import PatchedEntries
from graphprof.discovery.machine import configuration
from graphprof.discovery.section_names import SectionNames
from graphprof.discovery.watch import Watch
from graphprof.options import Options
from graphprof.patching import queues, threads
from graphprof.patching.compilers import guarded_classes, hide_from_torchscript
from graphprof.patching.labels import begin_label
from graphprof.patching.overhead import recording_costs
from graphprof.patching.process import lock, raise_recursion_limit
from graphprof.patching.registrations import when_weights_are_made
from graphprof.patching.sections import Section
from graphprof.patching.underway import record_underway
from graphprof.patching.wrappers import keep_from_compiler, wrap
from graphprof.tracing.batches import partly_metered, without_waits
from graphprof.tracing.devices import DeviceClock
from graphprof.tracing.objects import Function
from graphprof.tracing.paths import Site, used_paths
from graphprof.tracing.phases import with_phases
from graphprof.tracing.timeline import timelines_of
from graphprof.tracing.tracer import Tracer

if TYPE_CHECKING:
    from graphprof.meters.explanations import Explanations
    from graphprof.meters.meter import Meter


class Attachment:
    """It records nothing until `patch` is called.

    on_class: patch torch modules through their classes. That is slower, but a deleted one is freed at once.
    """

    def __init__(self, options: Options, *, on_class: bool = False) -> None:
        self._options = options
        self.catalog = Catalog(options.clock, options.layers)
        self._find_gpus = GpuFinder(self.catalog.nodes)
        clocks = DeviceClock(options.clock, options.device, self._find_gpus)
        self.tracer = Tracer(clocks, shapes=options.shapes, keep_runs=options.keep_runs)
        self._sections = SectionNames(self.catalog)
        self._entries = PatchedEntries(self.tracer, self.catalog, on_class)
        self.watch = Watch(self.tracer, self.catalog, self.catch_up, self._found_running)
        self.on_found: Callable[[Any], None] | None = None  # Is given each torch model that the watch finds.
        self._is_live = False
        self._unpatched: Collection[int] = ()
        self._find_changes: Callable[[], list[int]] = list
        self._meter: Meter | None = None
        self._explanations: Explanations | None = None
        self.gaps: set[Gap] = set()
        self._final: Recording | None = None
        self._undo = ExitStack()
        with lock:
            self._undo.callback(threads.follow(self.tracer))
            self._undo.callback(queues.follow(self.tracer))
            self._undo.callback(hide_from_torchscript())
        self.tracer.after_fork, self.tracer.label = self._forget_meter, self._label

    @classmethod
    def of(cls, model: object, options: Options) -> Attachment:
        attachment = cls(options)
        catalog = attachment.catalog
        try:
            roots.add_roots(catalog, model, options.name, options.methods)
            roots.add_dependencies(catalog, options.dependencies)
            catalog.search()
            for stage in options.stages:
                roots.add_stage(catalog, stage)
            roots.require_entries(catalog)
            attachment._options = replace(options, dependencies={})  # They are held weakly from now on.
            attachment._undo.callback(raise_recursion_limit(catalog.depth()))
        except BaseException:
            attachment.close()
            raise
        return attachment

    def patch(self, *, leave: Collection[int] = ()) -> None:
        """Put wrappers on all nodes but those to `leave`, whose time then goes to their callers."""
        with lock:
            self._unpatched = leave
            self._update_patches()

    def _update_patches(self) -> None:
        keep_from_compiler()
        guarded = guarded_classes()
        self.catalog.place_stand_ins(self.tracer.id, guarded)
        self.tracer.paths.nodes = len(self.catalog.nodes)
        self._entries.update(self._unpatched, guarded)
        if self.tracer.before_request:
            self._find_changes = change_finder(self.catalog, self._entries.patches())

    def follow_changes(self) -> None:
        """From now on, look for replaced sub-models and displaced wrappers as each request begins."""
        self._find_changes = change_finder(self.catalog, self._entries.patches())
        self.tracer.before_request = self._before_request
        self._undo.callback(count_replacements())

    def watch_first_runs(self) -> None:
        """Also those after a reset, and after any model has been built."""
        self._is_live = True
        self.watch.restart()
        self._undo.callback(when_weights_are_made(self.watch.restart))

    def _found_running(self, model: object, frames: Sequence[FrameType]) -> None:
        if self.on_found:
            self.on_found(model)
        underway = [(frame, site) for frame in frames if (site := self._entries.site_of(frame))]
        if underway and not record_underway(self.tracer, underway):
            name = self.catalog.nodes[underway[0][1].node].name
            text = f"The first call of {name} began before it was found: name it in dependencies={{...}}."
            self.gaps.add(Gap("found_late", name, text, ("compute" if self.tracer.listener() else "time",)))

    def add_root(self, model: object, name: str | None, build: Hashable) -> int:
        with self._changing():
            self.catalog.vacate_dead()
            index = self.catalog.add_root(model, name, build)
            self.catalog.search()
        return index

    def catch_up(self, nodes: Collection[int] | None = None) -> None:
        """Find the sub-models that some nodes, or all, have loaded or replaced."""
        with self._changing():
            self.catalog.search_again(range(len(self.catalog.nodes)) if nodes is None else nodes)
            for stage in self._options.stages:
                with suppress(ValueError):  # What had the method is gone, at least for now.
                    roots.add_stage(self.catalog, stage)

    @contextmanager
    def _changing(self) -> Iterator[None]:
        with lock:
            before = set(self.catalog.nodes)
            yield
            self.watch.forget()
            if self.tracer.active:
                self._update_patches()
            if new := [node for node in self.catalog.nodes if node not in before]:
                self._find_gpus.reset()
                self.describe_nodes()
            if any(node.is_temporary for node in new):
                self._weigh_if_metering()
            if self._meter:
                self._meter.expect_weights(new)

    def _before_request(self) -> None:
        if changed := self._find_changes():
            # The request must go on, even if another thread is changing the model or a new part cannot be patched.
            with suppress(RuntimeError, TypeError, ValueError):
                self.catch_up(set(changed))

    def _label(self, index: int) -> Callable[[], None] | None:
        node = self.catalog.nodes[index]
        return None if node.level else begin_label(node.name)

    def _forget_meter(self) -> None:
        self._meter = self._explanations = None

    def as_root_call(self, root: object, function: Function, method: str = "from outside") -> Function:
        """For a call of a root that passes no wrapper of its own."""
        index = self.catalog.index_of(root)
        assert index is not None
        return wrap(self.tracer, self._entries.site(index, method), partial(function))

    def section(self, name: str) -> Section:
        if not self.tracer.active:
            return Section(self.tracer, Site(NO_PARENT, name, is_model=False))
        with lock:
            claim = self._sections.claim(name)
        return Section(self.tracer, claim.site, claim)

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
        from graphprof.meters.explanations import Explanations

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
        with lock:
            self._sections.reset()
        self.gaps.clear()
        if self._is_live:
            self.watch.restart()
        self.tracer.partly_metered.clear()
        if self._meter:
            self._meter.reset()
        if self._explanations:
            self._explanations.reset()

    def close(self) -> None:
        """Take every patch off, and let go of the models."""
        self.tracer.stop()
        with lock:
            self.watch.close()
            self.on_found = None
            self._entries.remove_all()
            self.catalog.remove_stand_ins()
            self._undo.close()
            self.catalog.forget_models()
            self._find_changes = list
            self._find_gpus.reset()
            self._options = replace(self._options, optimizer=None)

    def detach(self) -> None:
        """Close, and keep what a later report needs of the models."""
        try:
            self._weigh_if_metering()
            self._final = self._describe()
        finally:
            self.close()

    def describe_nodes(self) -> None:
        """Note what the models are like now, in case one is gone by the time of the report."""
        describe_nodes(self.catalog.nodes[:], self.catalog.roots)

    def _describe(self) -> Recording:
        """The part of a recording that needs the live models."""
        nodes, optimizer_bytes = describe_nodes(self.catalog.nodes[:], self.catalog.roots), None
        if self._options.optimizer is not None:
            from graphprof.meters import weights

            optimizer_bytes = weights.optimizer_bytes(self._options.optimizer)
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
