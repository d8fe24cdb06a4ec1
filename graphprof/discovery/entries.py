"""Keeping a wrapper on each entry of a catalog, as entries come and go and other libraries patch them too."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Collection, Iterator, MutableMapping
from functools import partial
from itertools import count
from types import FrameType

from graphprof.discovery.adapters import Adapter
from graphprof.discovery.catalog import Catalog
from graphprof.discovery.nodes import Entry
from graphprof.discovery.places import owner_of
from graphprof.patching import generation
from graphprof.patching.adapted import wrap_pipe, wrap_reading_usage
from graphprof.patching.compilers import is_forward_checked
from graphprof.patching.methods import Patch, patch
from graphprof.patching.usage import UsageSite
from graphprof.patching.wrappers import wrap
from graphprof.tracing.objects import Function, Ref
from graphprof.tracing.paths import Site
from graphprof.tracing.tracer import Tracer


class _Patched:
    """An entry's first patch and, if someone has displaced that, one more on top of theirs."""

    __slots__ = ("entry", "first", "later")

    def __init__(self, entry: Entry, first: Patch) -> None:
        self.entry, self.first = entry, first
        self.later: Patch | None = None

    def remove(self) -> None:
        if self.later:
            self.later.remove()
        self.first.remove()


def _noting_wrap(
    wrappers: MutableMapping[Site, Function], tracer: Tracer, site: Site, function: Function, owner: Ref | None
) -> Function:
    wrapper = wrappers[site] = wrap(tracer, site, function, owner)
    return wrapper


class PatchedEntries:
    def __init__(self, tracer: Tracer, catalog: Catalog, on_class: bool) -> None:
        self._tracer, self._catalog, self._on_class = tracer, catalog, on_class
        self._patched: dict[tuple[int, int, str, str], _Patched] = {}
        self._library_patches: dict[object, Callable[[], None]] = {}  # What undoes each adapter's `patch`.
        self._sites: dict[tuple[int, str], Site] = {}
        self._later_wrappers: weakref.WeakValueDictionary[Site, Function] = weakref.WeakValueDictionary()
        generation.tracers.append(tracer)

    def patches(self) -> Iterator[tuple[int, Patch]]:
        """The outermost patch of each entry, with its node."""
        return ((patched.entry.node, patched.later or patched.first) for patched in self._patched.values())

    def update(self, leave: Collection[int], guarded: Collection[int]) -> None:
        """Compiled code checks the instances of the classes whose ids are `guarded`."""
        nodes = self._catalog.nodes
        for kind in list(self._catalog.searcher.kinds.values()):
            if (patch_library := kind.adapter.patch) and patch_library not in self._library_patches:
                self._library_patches[patch_library] = patch_library()
        # The first patch on a method is its innermost: a kept method's, then a stage's, then the model's own.
        entries = [entry for node in nodes for entry in node.kept]
        entries += [entry for node in sorted(nodes, key=lambda node: node.type != "stage") for entry in node.entries]
        wanted = {
            (entry.node, id(entry.holder), entry.attribute, entry.method): entry
            for entry in entries
            if entry.node not in leave and not nodes[entry.node].vacant
        }
        for key in [key for key in reversed(self._patched) if key not in wanted]:
            self._patched.pop(key).remove()
        for key, entry in wanted.items():
            if (patched := self._patched.get(key)) is not None:
                self._put_back_on_top(patched, guarded)
            elif first := self._patch(entry, self.site(entry.node, entry.method), guarded):
                self._patched[key] = _Patched(entry, first)

    def remove_all(self) -> None:
        if self._tracer in generation.tracers:
            generation.tracers.remove(self._tracer)
        while self._patched:
            self._patched.popitem()[1].remove()
        while self._library_patches:
            self._library_patches.popitem()[1]()

    def _put_back_on_top(self, patched: _Patched, guarded: Collection[int]) -> None:
        if patched.later and patched.later.is_displaced():
            patched.later.remove()
            patched.later = None
        if patched.later is None and patched.first.is_displaced():
            # An earlier wrapper may still run under the new one. By another name, it goes on with the same call.
            sites = (self.site(patched.entry.node, f"{patched.entry.method} {number}") for number in count(2))
            site = next(site for site in sites if site not in self._later_wrappers)
            patched.later = self._patch(patched.entry, site, guarded, is_later=True)

    def _adapter_of(self, node: int) -> Adapter:
        return self._catalog.searcher.kinds[type(self._catalog.nodes[node].model())].adapter

    def site(self, node: int, method: str) -> Site:
        if (site := self._sites.get((node, method))) is None:
            nodes, is_root = self._catalog.nodes, node in self._catalog.roots
            if read_usage := self._adapter_of(node).read_usage:
                site = UsageSite(node, method, is_root, lambda: nodes[node].model(), read_usage)
            else:
                site = Site(node, method, is_model=nodes[node].type != "stage", is_root=is_root)
            self._sites[node, method] = site
        return site

    def site_of(self, frame: FrameType) -> Site | None:
        """That of the entry method which is running in a frame."""
        index, method = self._catalog.index_of(owner_of(frame)), frame.f_code.co_name
        if index is not None and any(entry.method == method for entry in self._catalog.nodes[index].entries):
            return self.site(index, method)
        return None

    def _patch(self, entry: Entry, site: Site, guarded: Collection[int], is_later: bool = False) -> Patch | None:
        tracer, adapter = self._tracer, self._adapter_of(entry.node)
        holder, attribute = entry.holder(), entry.attribute
        is_pipe = attribute in self._catalog.searcher.kinds[type(holder)].adapter.pipes or attribute in adapter.pipes
        pipe = partial(wrap_pipe, declared_by=lambda node: self._catalog.nodes[node].declares)
        wrap_entry: Callable[..., Function] = pipe if is_pipe else wrap_reading_usage if adapter.read_usage else wrap
        wrapping = (
            partial(_noting_wrap, self._later_wrappers, tracer, site) if is_later else partial(wrap_entry, tracer, site)
        )
        is_guarded = id(type(holder)) in guarded
        if is_guarded and attribute == "forward" and is_forward_checked(holder):
            attribute = "_call_impl"
        is_needless = partial(tracer.is_inside, site) if entry.is_relay else None
        on_class = self._on_class or is_guarded or self._catalog.nodes[entry.node].is_temporary
        return patch(holder, attribute, wrapping, on_class=on_class, is_needless=is_needless)
