"""The metered runs of `summary` and `profile`, and the state that all runs start from.

A first run may set a model up: it loads a part, or fills a lazy layer. Later runs should profit from that. It may also
leave something that changes their work, such as a cached answer or a longer history. That is undone before each run.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn

from graphprof.attachment import Attachment
from graphprof.core.merge import add_meterings
from graphprof.core.recording import Gap, Metering
from graphprof.discovery.nodes import Found
from graphprof.oneshot.randomness import SavedGenerator
from graphprof.oneshot.saved import Saved, SavedAttributes, SavedItems, SavedTensor, restore_all
from graphprof.oneshot.snapshot import Change
from graphprof.oneshot.state import Keeper

Meterings = dict[int, Metering]  # By path.
_SET_UP_SHARE = 0.01  # A first run may do this much more than later ones, as when it makes a table of positions.


def models_of(nodes: Sequence[Found]) -> list[object]:
    """Each node's own object and all that has its weights."""
    models = [module for node in nodes for _, module in node.modules()]
    others = [node for node in nodes if not node.is_module]
    models += [model for node in others if (model := node.model()) is not None]
    return models + [parameter for node in others for _, parameter in node.parameters()]


def _macs(meterings: Meterings) -> int:
    return sum(op.macs for metering in meterings.values() for op in metering.ops)


def _with_items(values: list[Any]) -> list[object]:
    inside = [item for value in values if type(value) in (list, tuple) for item in value]
    return values + inside + [item for value in values if type(value) is dict for item in value.values()]


def _is_log(saved: Saved) -> bool:
    """Whether a change may be a mere count or record of calls, and no sign that something was set up."""
    if isinstance(saved, SavedItems):
        return not any(map(callable, _with_items(saved.gained())))
    return isinstance(saved, SavedAttributes) and {int, float}.issuperset(map(type, saved.gained()))


class MeteredRuns:
    """`run` runs the model on the input with the given index."""

    def __init__(self, attachment: Attachment, keeper: Keeper, run: Callable[[int], None]) -> None:
        self._attachment, self._keeper, self._run = attachment, keeper, run
        self._known_nodes = len(attachment.catalog.nodes)
        self._first: Meterings = {}
        self._others: list[Meterings] = []
        self._changing: dict[tuple[int, type], Saved] = {}  # What runs have been seen to change.
        self._must_watch_again = False
        attachment.on_found = self._keep_found

    def _keep_found(self, model: object) -> None:
        """The search that took it in may have found others too."""
        nodes = self._attachment.catalog.nodes
        self._keeper.add(models_of([node for node in nodes if not node.is_temporary]))
        self._keeper.add_temporary(models_of([node for node in nodes if node.is_temporary]))

    def _meter(self, item: int) -> Meterings:
        self._attachment.patch()
        with self._attachment.metering():
            self._run(item)
        self._must_watch_again = self._keeper.release_temporary()
        meter = self._attachment.meter
        meterings, meter.meterings = meter.meterings, {}
        return meterings

    def _calls(self, meterings: Meterings) -> Counter[int]:
        """Of the stages that were there from the start. Other work that no op shows may lie in them."""
        keys, nodes = self._attachment.tracer.paths.snapshot(), self._attachment.catalog.nodes
        calls = Counter[int]()
        for path, metering in meterings.items():
            if (node := keys[path].node) < self._known_nodes and not nodes[node].level and not nodes[node].vacant:
                calls[node] += metering.calls
        return calls

    def _repeats_the_first(self, later: Meterings) -> bool:
        first = _macs(self._first)
        return first * (1 - _SET_UP_SHARE) <= _macs(later) <= first and self._calls(later) == self._calls(self._first)

    def _catch_up(self) -> None:
        self._attachment.catch_up()
        self._keeper.add(models_of(self._attachment.catalog.nodes))

    def count(self) -> None:
        """All of `summary`: one run, or two if the first may have made weights, which are no part of a run's memory."""
        self._first = kept = self._meter(0)
        found = self._attachment.catalog.nodes[self._known_nodes :]
        if self._keeper.original.has_lazy_parameters or any(node.model() is not None for node in found):
            self._catch_up()
            if self._repeats_the_first(second := self._meter(0)):
                kept = self._instead_of_the_first(second)
            self._hand_over(kept)
        else:
            self._attachment.meter.meterings = kept

    def _instead_of_the_first(self, later: Meterings) -> Meterings:
        """A model that was found halfway through its first call has been seen whole since."""
        if not self._others:
            self._attachment.gaps -= {gap for gap in self._attachment.gaps if gap.kind == "found late"}
        return later

    def _hand_over(self, meterings: Meterings) -> None:
        self._attachment.meter.meterings = meterings
        self._attachment.meter.weigh()  # Which weights ran depends on them.

    def settle(self) -> None:
        """Make the first run, and choose the state that the others start from."""
        keeper = self._keeper
        keeper.begin()
        self._first = self._meter(0)
        assert keeper.start is not None
        if not (changes := keeper.changes(keeper.start)) and not self._must_watch_again:
            return
        self._catch_up()
        with keeper.trying() as warm:
            is_repeated = self._repeats_the_first(self._meter(0))
            changing = keeper.restore(warm)
            if is_repeated and not self._only_filled_caches(changes):
                keeper.start = warm
                self._note(changing)
                return
        built = {id(owner) for owner, saved in changes if self._is_building(saved)}
        keeper.start.forget(c for c in changes if id(c.owner) in built and not self._is_cache(c.saved))
        self._go_back()

    def _is_model(self, value: object) -> bool:
        return issubclass(type(value), nn.Module) or self._attachment.catalog.index_of(value) is not None

    def _is_building(self, saved: Saved) -> bool:
        was_lazy = isinstance(saved, SavedAttributes | SavedTensor) and type(saved.thing) is not saved.cls
        return was_lazy or any(map(self._is_model, _with_items(saved.gained())))

    def _is_cache(self, saved: Saved) -> bool:
        """A dict that has gained results. Models, weights, compiled functions and CUDA graphs are none."""
        gained = saved.gained() if isinstance(saved, SavedItems) and isinstance(saved.thing, dict) else []
        return bool(gained) and not any(
            callable(value) or self._is_model(value) or issubclass(type(value), nn.Parameter | torch.cuda.CUDAGraph)
            for value in _with_items(gained)
        )

    def _only_filled_caches(self, changes: list[Change]) -> bool:
        """Then a later run may be skipping work that no op shows, as that of a torch module would."""
        others = [saved for owner, saved in changes if isinstance(owner, nn.Module) or not self._is_cache(saved)]
        return len(others) < len(changes) and all(map(_is_log, others))

    def _note(self, changed: list[Saved]) -> None:
        # A model's own random stream goes on, as the global ones do.
        self._changing.update({(id(s.thing), type(s)): s for s in changed if type(s) is not SavedGenerator})

    def _go_back(self) -> None:
        assert self._keeper.start is not None
        self._note(self._keeper.restore(self._keeper.start))

    def meter(self, items: Sequence[int]) -> None:
        """Count more inputs. That also shows what they change, before a timed run does so unwatched."""
        for item in items:
            self._others.append(self._meter(item))
            self._go_back()
            if self._must_watch_again:
                self._meter(item)
                self._go_back()

    def remembers(self) -> bool:
        """Whether the first input, given again, saves most of its work although all that we can see is put back."""
        again = self._meter(0)
        self._go_back()
        return _macs(again) < _macs(self._first) / 2 or self._calls(again) < self._calls(self._first)

    def prepare(self) -> bool:
        """Before a timed run. It touches only what changes, so as not to push the model out of the CPU's caches."""
        restore_all(self._changing.values())
        return bool(self._changing)

    def finish(self, *, check: bool) -> None:
        """Hand the counts to the meter. With `check`, first see that a last run does the work of the first."""
        kept = self._first
        if check:
            self.prepare()
            if self._repeats_the_first(last := self._meter(0)):
                kept = self._instead_of_the_first(last)
            else:
                self._attachment.gaps.add(self._gap(last))
        counted = [kept, *self._others]
        paths = dict.fromkeys(path for meterings in counted for path in meterings)
        totals = {path: add_meterings([one[path] for one in counted if path in one]) for path in paths}
        self._hand_over(totals)

    def _gap(self, last: Meterings) -> Gap:
        before, after, unit = _macs(self._first), _macs(last), "MACs"
        if before == after:
            before, after, unit = self._calls(self._first).total(), self._calls(last).total(), "calls of stages"
        remedy = "time real requests with Profiler" if self._others else "pass varied data as inputs="
        text = (
            f"The same input took {before:,} {unit} in the first run and {after:,} in the last, as with a cache or "
            f"sampling, so the times may not be those of the first run, whose work is counted: {remedy}."
        )
        return Gap("changing_work", "", text, estimates=("time",))
