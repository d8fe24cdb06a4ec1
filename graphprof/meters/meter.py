"""What all the metered runs of one profiler have counted."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch
from msgspec.structs import replace
from torch import Tensor

from graphprof.core.merge import add_meterings
from graphprof.core.recording import Gap, Metering, Recording, Weight
from graphprof.discovery.nodes import Found
from graphprof.meters.allocator import AllocatorPeak
from graphprof.meters.dispatch import unwatched
from graphprof.meters.elsewhere import OtherWorkers
from graphprof.meters.patterns import Training
from graphprof.meters.stated import StatedCosts
from graphprof.meters.tally import MeteredRun
from graphprof.meters.unseen import OnExport, UnseenWork, on_exports
from graphprof.meters.weights.census import census, weight_ids
from graphprof.meters.weights.mixtures import Choices
from graphprof.tracing.paths import PathTable


class Meter:
    def __init__(self, nodes: Sequence[Found], roots: Sequence[int], paths: PathTable) -> None:
        self._nodes, self._roots, self._paths = nodes, roots, paths
        self._lock = threading.RLock()
        self.open_blocks = 0
        self.on_commit: Callable[[MeteredRun, int, Metering], None] | None = None  # Is given each path's figures.
        self.allocator, self.training = AllocatorPeak(), Training()
        self.reset()

    def reset(self) -> None:
        """In place, since a block may be open."""
        self.meterings: dict[int, Metering] = {}  # By path.
        self.weights: tuple[Weight, ...] | None = None
        self.attention = self.saw_tensors = self.other_workers = False
        self.choices = Choices()
        self.stated = StatedCosts(self._nodes)
        self.outside_ops: set[str] = set()  # Those on the model's parameters that ran in no call.
        self.strays: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
        self.stray_users: dict[int, int] = {}
        self.allocator.peak = None
        self.training.reset()
        self.unfinished: set[MeteredRun] = set()  # Those with work that no ending call may commit.
        self.usage: dict[int, bool] = {}  # Whether an op has used each parameter, by id.
        self.unseen = UnseenWork(self._nodes)
        self.gaps: list[Gap] = []
        self.expect_weights()

    @contextmanager
    def block(self, on_export: OnExport, is_model: Callable[[object], bool]) -> Iterator[None]:
        """What each metering block needs besides its session."""
        self.allocator.begin()
        workers = OtherWorkers(is_model)
        torch.clear_autocast_cache()  # A cached cast would hide that its parameter is used.
        stop_exports = on_exports(on_export)
        self.open_blocks += 1
        try:
            yield
        finally:
            stop_exports()
            self.open_blocks -= 1
            self.other_workers |= workers.may_have_run()
            if not self.open_blocks:
                self.stated.release()

    def expect_weights(self, new: Sequence[Found] = ()) -> None:
        """The parameters of `new` nodes are unused, though they may have the ids of freed ones."""
        self.usage = {key: self.usage.get(key, False) for key in weight_ids(self._nodes)}
        self.usage.update(dict.fromkeys(weight_ids(new), False))
        self.unseen.forget_weights()

    def commit(self, run: MeteredRun) -> None:
        """A run that raised is left out, since part of a run would lower every per-run figure."""
        with self._lock:
            self.unfinished.discard(run)
            for path, tally in () if run.failed else list(run.tallies.items()):
                before, taken = self.meterings.get(path), tally.take()
                self.meterings[path] = add_meterings([before, taken]) if before else taken
                if self.on_commit:
                    self.on_commit(run, path, taken)

    def weigh(self) -> None:
        for run in list(self.unfinished):
            self.commit(run)
        metered, keys = list(self.meterings), self._paths.snapshot()
        ran = {keys[path].node for path in metered}
        starts = [*self._roots, *sorted(node for node in ran if not self._nodes[node].vacant)]
        with unwatched():
            strays = [(self.stray_users[key], weight) for key, weight in self.strays.items()]
            usage, unseen = self.unseen.gaps(self.usage)
            gaps = set(unseen)
            self.weights = census(self._nodes, starts, strays, usage, ran, self.weights or (), self.choices, gaps)
            self.gaps = sorted(gaps)
            self.weights += self.stated.weights(starts)

    def completed(self, recording: Recording) -> Recording:
        """With what the meter knows besides the figures of each path."""
        unknown = self._of_unknown_compute(recording) | self.unseen.in_numpy
        opaque = dict.fromkeys(() if recording.runs else self.unseen.negligible(recording), False)
        opaque |= dict.fromkeys(unknown, True)
        nodes = tuple(replace(n, opaque=opaque[at]) if at in opaque else n for at, n in enumerate(recording.nodes))
        recording = self.stated.completed(replace(recording, nodes=nodes))
        return replace(
            recording,
            paths=self.training.completed(recording.paths),
            weights=self.weights,
            outside_ops=tuple(sorted(self.outside_ops)),
            gaps=(*recording.gaps, *self.gaps),
            attention=self.attention,
            other_workers=self.other_workers,
            allocator_peak_bytes=self.allocator.peak,
        )

    def _of_unknown_compute(self, recording: Recording) -> set[int]:
        """The models that must compute though no op was seen in them. Without torch, that may be any node."""
        nodes, paths, computes = recording.nodes, recording.paths, dict(self.stated.computes)
        with_ops = {at for at, path in enumerate(paths) if path.metering.ops}
        used_torch = self.saw_tensors or with_ops or any(node.mode for node in nodes)
        if not used_torch and any(path.metering.calls for path in paths):
            return {at for at in range(len(nodes)) if computes.get(at) is not False}
        for at in reversed(range(len(paths))):
            if at in with_ops:
                with_ops.add(paths[at].parent)
        seen = {path.node for at, path in enumerate(paths) if at in with_ops}
        return {at for at, must in computes.items() if must and at not in seen}
