"""One model's nodes and their wrappers, kept up to date as the model changes."""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from types import FrameType
from typing import Any, TypeVar

from msgspec.structs import replace

from graphprof.core.recording import NO_PARENT, Gap
from graphprof.discovery import roots
from graphprof.discovery.catalog import Catalog
from graphprof.discovery.changes import change_finder, count_replacements
from graphprof.discovery.describe import describe_nodes
from graphprof.discovery.devices import GpuFinder
from graphprof.discovery.entries import PatchedEntries
from graphprof.discovery.nodes import Found
from graphprof.discovery.section_names import SectionNames
from graphprof.discovery.watch import Watch
from graphprof.options import Options
from graphprof.patching import queues, threads
from graphprof.patching.compilers import guarded_classes, hide_from_torchscript
from graphprof.patching.labels import begin_label
from graphprof.patching.process import lock, raise_recursion_limit
from graphprof.patching.registrations import when_weights_are_made
from graphprof.patching.sections import Section
from graphprof.patching.underway import record_underway
from graphprof.patching.wrappers import keep_from_compiler, wrap
from graphprof.tracing.devices import DeviceClock
from graphprof.tracing.objects import Function
from graphprof.tracing.paths import Site
from graphprof.tracing.tracer import Tracer

Self = TypeVar("Self", bound="Instrumentation")


class Instrumentation:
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
        self.gaps: set[Gap] = set()
        self._undo = ExitStack()
        with lock:
            self._undo.callback(threads.follow(self.tracer))
            self._undo.callback(queues.follow(self.tracer))
            self._undo.callback(hide_from_torchscript())
        self.tracer.label = self._label

    @classmethod
    def of(cls: type[Self], model: object, options: Options) -> Self:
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
                self._on_new_nodes(new)

    def _on_new_nodes(self, new: Sequence[Found]) -> None:
        self._find_gpus.reset()
        self.describe_nodes()

    def _before_request(self) -> None:
        if changed := self._find_changes():
            # The request must go on, even if another thread is changing the model or a new part cannot be patched.
            with suppress(RuntimeError, TypeError, ValueError):
                self.catch_up(set(changed))

    def _label(self, index: int) -> Callable[[], None] | None:
        node = self.catalog.nodes[index]
        return None if node.level else begin_label(node.name)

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

    def describe_nodes(self) -> None:
        """Note what the models are like now, in case one is gone by the time of the report."""
        describe_nodes(self.catalog.nodes[:], self.catalog.roots)

    def reset(self) -> None:
        with lock:
            self._sections.reset()
        self.gaps.clear()
        if self._is_live:
            self.watch.restart()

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
