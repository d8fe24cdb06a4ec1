"""Finding the models that no search does, such as globals, by seeing them run inside a call."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from types import FrameType
from typing import Any
from weakref import WeakValueDictionary

from graphprof.core.recording import NO_PARENT
from graphprof.discovery.adapters import ENTRIES
from graphprof.discovery.catalog import Catalog
from graphprof.discovery.places import lasting_place, local_name, owner_of
from graphprof.patching import lookups, modulecalls
from graphprof.patching.process import Undo, lock
from graphprof.tracing.objects import Ref, is_module_class, ref, state_of
from graphprof.tracing.span import Span
from graphprof.tracing.tracer import Tracer

_Role = tuple[int, str, type]  # A caller, the name of its variable, and the class of what that held.
WATCHED_RUNS = 3  # Few, since watching slows a model of many small layers down by some percent.
_PACKED = ("torch.ao.", "torch.jit.")  # Their weights are not parameters.


class Watch:
    """It is on inside `block`, and for some runs after `restart`.

    catch_up: searches some nodes again, and patches what they now hold.
    on_found: is given the new model, and the frames of its methods that are already running.
    """

    def __init__(
        self,
        tracer: Tracer,
        catalog: Catalog,
        catch_up: Callable[[Sequence[int]], None],
        on_found: Callable[[Any, Sequence[FrameType]], None],
    ) -> None:
        self._tracer, self._catalog, self._catch_up, self._on_found = tracer, catalog, catch_up, on_found
        self._holders: dict[int, tuple[Ref, int]] | None = None  # Each known module by its id, with its node.
        self._refused: dict[int, Ref] = {}
        self._placeless: dict[_Role, list[tuple[Ref, Span]]] = {}  # With the root call that each was found in.
        self._replaced: WeakValueDictionary[int, object] = WeakValueDictionary()
        self._blocks = self._runs_left = 0
        self._stops: list[Undo] = []

    @contextmanager
    def block(self) -> Iterator[None]:
        self._switch(blocks=1)
        try:
            yield
        finally:
            self._switch(blocks=-1)

    def restart(self) -> None:
        self._runs_left = WATCHED_RUNS
        if self._tracer.after_request is None:
            self._switch()

    def _after_request(self) -> None:
        self._runs_left -= 1
        if self._runs_left > 0:
            modulecalls.resume()
        else:
            self._switch()

    def close(self) -> None:
        self._switch()
        self._holders, self._refused, self._placeless = None, {}, {}

    def _switch(self, blocks: int = 0) -> None:
        with lock:
            self._blocks += blocks
            counts_runs = self._tracer.active and self._runs_left > 0
            self._tracer.after_request = self._after_request if counts_runs else None
            if counts_runs or (self._tracer.active and self._blocks):
                self._stops = self._stops or [modulecalls.observe(self._on_call), lookups.observe(self._on_lookup)]
                modulecalls.resume()
            else:
                while self._stops:
                    self._stops.pop()()

    def forget(self) -> None:
        """The catalog has changed."""
        self._holders = None

    def _node_of(self, thing: object) -> int | None:
        if thing is None:  # What a dead reference gives.
            return None
        if (index := self._catalog.index_of(thing)) is not None:
            return index
        if (holders := self._holders) is None:
            nodes = enumerate(self._catalog.nodes[:])
            holders = self._holders = {id(held()): (held, at) for at, node in nodes for _, held in node.held_modules}
        known = holders.get(id(thing))
        return known[1] if known and known[0]() is thing else None

    def _on_call(self, module: Any) -> None:
        if self._node_of(module) is None and sys._getframe(2).f_code.co_name == "_wrapped_call_impl":
            self._consider(module, sys._getframe(3))

    def _on_lookup(self, model: object) -> None:
        """What an opaque model runs, as a classifier its booster, is part of it."""
        running = self._tracer.current.get().route.model
        if self._node_of(model) is None and (running == NO_PARENT or not self._is_opaque(running)):
            self._consider(model, sys._getframe(2))

    def _is_opaque(self, index: int) -> bool:
        return bool(self._catalog.searcher.kinds[type(self._catalog.nodes[index].model())].adapter.opaque)

    def on_stray(self, weight: object) -> None:
        """An op has used a parameter that no node holds. Its module may have been entered without `__call__`."""
        frame = sys._getframe(1)
        owners: list[Any] = [owner_of(at) for at in self._frames_in_call(frame) if at.f_code.co_name in ENTRIES]
        for owner in owners:
            if is_module_class(type(owner)) and any(weight is own for own in owner.parameters()):
                self._consider(owner, frame)
                break

    def _frames_in_call(self, frame: FrameType | None) -> list[FrameType]:
        """From `frame` out to the method of the known model that is running, outermost first."""
        frames = []
        while frame and not (module := frame.f_globals.get("__name__", "")).startswith("graphprof.patching."):
            if not module.startswith("graphprof."):
                frames.append(frame)
                if self._node_of(owner_of(frame)) is not None:
                    break
            frame = frame.f_back
        return frames[::-1]

    def _consider(self, module: Any, frame: FrameType) -> None:
        span = self._tracer.current.get()
        if span.route.site is None or self._refused.get(id(module), bool)() is module or not self._has_weights(module):
            return
        with self._tracer.pause(span):
            frames = self._frames_in_call(frame)
            model = next((owner for owner in map(owner_of, frames) if self._is_around(owner, module)), module)
            caller = self._node_of(owner_of(frames[0])) if frames else None
            inside = frames if caller is None else frames[1:]
            if caller is None:
                caller = self._catalog.roots[0] if span.route.model == NO_PARENT else span.route.model
            # The request must go on, even if another thread is changing the model or a part cannot be patched.
            with lock, suppress(RuntimeError, TypeError, ValueError):
                if self._node_of(module) is None:  # Another thread may have been first.
                    self._add(model, caller, frames, span.root())
        if self._node_of(module) is None:
            self._refused[id(module)] = ref(module)
            return
        if self._runs_left > 0:  # A model that is made for each request keeps the watch on.
            self.restart()
        self._on_found(model, inside)

    def _has_weights(self, module: Any) -> bool:
        """New ones, that is. An activation or a slice of a known model is often made anew for each call."""
        if not is_module_class(type(module)):
            return True
        return "_is_replica" not in state_of(module) and any(
            (inner._parameters or inner._buffers or type(inner).__module__.startswith(_PACKED))
            and self._node_of(inner) is None
            for inner in module.modules()
        )

    def _is_around(self, thing: Any, module: object) -> bool:
        is_new = is_module_class(type(thing)) and self._node_of(thing) is None
        return is_new and any(inner is module for inner in thing.modules()) and self._catalog.is_new_model(thing)

    def _add(self, model: object, caller: int, frames: Sequence[FrameType], root: Span) -> None:
        catalog = self._catalog
        self._catch_up([at for at, node in enumerate(catalog.nodes) if at == caller or not node.level])
        if self._node_of(model) is None:  # It is in no attribute that has been set since the last search.
            place = lasting_place(model, frames, catalog.searcher.kinds)
            name = place or local_name(model, frames)
            earlier = None if place else self._made_for_an_earlier_run(model, (caller, name, type(model)), root)
            catalog.add_seen(caller, name, model, is_temporary=place is None, replaces=earlier)
            self._catch_up([caller])

    def _made_for_an_earlier_run(self, model: object, role: _Role, root: Span) -> object:
        """One that had the same role may only be waiting for the collector. If it runs again, it is no such model."""
        if self._replaced.pop(id(model), None) is model:
            return None
        others = [(held, span) for held, span in self._placeless.get(role, ()) if held() is not None]
        ended = next((pair for pair in others if not pair[1].is_running()), None)
        self._placeless[role] = [*(pair for pair in others if pair is not ended), (ref(model), root)]
        if (earlier := ended[0]() if ended else None) is not None:
            self._replaced[id(earlier)] = earlier
        return earlier
