"""Running models in a given mode without leaving a mark on them."""

from __future__ import annotations

import gc
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor, nn

from graphprof.discovery.kinds import Kinds
from graphprof.meters.dispatch import before_write, unwatched
from graphprof.oneshot.state.modes import overrides_train, set_flag, switch
from graphprof.oneshot.state.randomness import rewinding
from graphprof.oneshot.state.saved import Saved, restore_all
from graphprof.oneshot.state.snapshot import Change, Snapshot
from graphprof.oneshot.state.threads import OtherThreads
from graphprof.tracing.objects import ref


class Keeper:
    """Sets the mode of the models that it is given, at any time, and later puts back all that they were."""

    def __init__(self, training: bool | None, ignored: Sequence[object]) -> None:
        self._training, self._ignored, self._kinds = training, ignored, Kinds()
        self._models: dict[int, object] = {}
        self._flags: list[tuple[nn.Module, bool]] = []
        self._switched: list[tuple[nn.Module, bool]] = []
        self._others, self._lock = OtherThreads(), threading.RLock()
        self._others.note_reach()
        self.original = Snapshot(self._kinds, ignored)
        self.start: Snapshot | None = None  # What each run starts from.
        self._trial: Snapshot | None = None
        self._temporary: Keeper | None = None

    def add(self, models: Iterable[object]) -> None:
        with self._lock, unwatched():
            new = [model for model in models if id(model) not in self._models]
            self._models.update(zip(map(id, new), new, strict=True))
            self.original.add(new)
            self._set_mode([model for model in new if issubclass(type(model), nn.Module)])
            for snapshot in filter(None, (self.start, self._trial)):
                snapshot.add(new)

    def add_temporary(self, models: Iterable[object]) -> None:
        """For models that may have been made for one run, which must not be kept alive past `release_temporary`."""
        with self._lock:
            self._temporary = self._temporary or Keeper(self._training, self._ignored)
            self._temporary.add(model for model in models if id(model) not in self._models)

    def release_temporary(self) -> bool:
        """Put them back. Gives whether any live on. Those are kept as the others are, with nothing copied yet."""
        if not self._temporary:
            return False
        self._temporary._put_back()
        references, self._temporary = [ref(model) for model in self._temporary._models.values()], None
        if any(reference() is not None for reference in references):
            gc.collect()  # One that only a reference cycle holds would be counted again with each run.
        self.add(lasting := [model for reference in references if (model := reference()) is not None])
        return bool(lasting)

    def _set_mode(self, modules: list[Any]) -> None:
        if (training := self._training) is None:
            return
        # A frozen TorchScript module has no flag.
        wrong = [module for module in modules if getattr(module, "training", training) != training]
        if not overrides_train(modules):
            for module in wrong:
                self._flags.append((module, not training))
                set_flag(module, training)
        elif wrong:
            self._flags += [(module, module.training) for module in modules if hasattr(module, "training")]
            inner = {id(child) for module in modules for child in module.children()}
            wrong_ids = set(map(id, wrong))
            for top in modules:
                if id(top) not in inner and not wrong_ids.isdisjoint(map(id, top.modules())):
                    self._switched.append((top, top.training))
                    switch(top, training)

    def _snapshots(self) -> list[Snapshot]:
        temporary = self._temporary.original if self._temporary else None
        return [snapshot for snapshot in (self.original, self.start, self._trial, temporary) if snapshot]

    def begin(self) -> None:
        """Runs start from the present state."""
        self.start = self._snapshot()

    def _snapshot(self) -> Snapshot:
        snapshot = Snapshot(self._kinds, self._ignored)
        snapshot.add(self._models.values())
        return snapshot

    @contextmanager
    def trying(self) -> Iterator[Snapshot]:
        """Gives a snapshot of the present state, which can become `start`."""
        self._trial = self._snapshot()
        try:
            yield self._trial
        finally:
            self._trial = None

    def is_shared(self) -> bool:
        """Whether another thread has one of the models at hand."""
        return self._others.hold(self._models.values())

    def changes(self, snapshot: Snapshot) -> list[Change]:
        return snapshot.changes(self._others.in_use)[0]

    def standing(self) -> dict[str, Change]:
        """The changes that will not be undone, because of a connection or because another thread may have made them."""
        may_stand = self.original.has_plain_models or threading.active_count() > 1 or self._others.ran()
        return self.original.changes(self._others.in_use)[1] if may_stand else {}

    def restore(self, snapshot: Snapshot) -> list[Saved]:
        """Gives what had changed."""
        changed = [change.saved for change in self.changes(snapshot)]
        restore_all(changed)
        return changed

    def _before_write(self, target: Any) -> None:
        if type(target) in (list, tuple):
            for tensor in target:
                self._before_write(tensor)
        elif isinstance(target, Tensor):
            with self._lock, torch._C.DisableTorchFunction():
                for saved in [saved for snapshot in self._snapshots() for saved in snapshot.uncopied_under(target)]:
                    with unwatched():
                        saved.copy(to_host=True)  # A GPU may have no room for it.

    @contextmanager
    def preserving(self) -> Iterator[None]:
        before_write.append(self._before_write)
        try:
            with rewinding(self._others):
                try:
                    yield
                finally:
                    self.start = None
                    self._put_back()
        finally:
            before_write.remove(self._before_write)

    def _put_back(self) -> None:
        if self._temporary:
            self._temporary._put_back()
        for module, training in self._switched:  # It may have done what no snapshot covers.
            with suppress(Exception):
                switch(module, training)
        for module, training in self._flags:  # First, so that most modules then show no change.
            set_flag(module, training)
        self.restore(self.original)
