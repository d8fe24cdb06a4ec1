"""The metered runs of `summary` and `profile`, and the state that all runs start from.

A first run may set a model up: it loads a part, or fills a lazy layer. Later runs should profit from that. It may also
leave something that changes their work, such as a cached answer or a longer history. That is undone before each run.
"""

from __future__ import annotations

import inspect
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import ExitStack

from torch import nn

from graphprof.attachment import Attachment
from graphprof.core.merge import add_meterings
from graphprof.core.recording import Gap, Metering
from graphprof.discovery.adapters import ENTRIES
from graphprof.discovery.nodes import Found
from graphprof.discovery.places import owner_of
from graphprof.meters.tally import MeteredCall
from graphprof.oneshot.inputs import Arguments
from graphprof.oneshot.state.caches import CacheKeys, with_items
from graphprof.oneshot.state.keeper import Keeper
from graphprof.oneshot.state.randomness import SavedGenerator
from graphprof.oneshot.state.saved import Saved, SavedAttributes, SavedTensor, restore_all
from graphprof.patching.registrations import when_weights_are_made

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


def _prompts(meterings: Meterings) -> int:
    """In tokens. They show a growing conversation where no op does, as with a remote model."""
    return max((metering.generations.prompt_tokens for metering in meterings.values()), default=0)


def _is_entered_otherwise(model: object) -> bool:
    """Whether one of its methods is running."""
    frame = inspect.currentframe()
    while frame and (frame.f_code.co_name not in ENTRIES or owner_of(frame) is not model):
        frame = frame.f_back
    return frame is not None and frame.f_code.co_name != "__call__"


class MeteredRuns:
    """`run` runs the model on the input with the given index, and `first` is that with index 0."""

    def __init__(self, attachment: Attachment, keeper: Keeper, run: Callable[[int], None], first: Arguments) -> None:
        self._attachment, self._keeper, self._run = attachment, keeper, run
        self._first_input = first
        self._known_nodes = len(attachment.catalog.nodes)
        self._first: Meterings = {}
        self._others: list[Meterings] = []
        self._changing: dict[tuple[int, type], Saved] = {}  # What runs have been seen to change.
        self._must_watch_again = self._first_is_unlike_the_rest = False
        self._hidden_caches: list[str] = []
        attachment.on_found = self._keep_found

    def _keep_found(self, model: object) -> None:
        """The search that took it in may have found others too."""
        nodes = self._attachment.catalog.nodes
        self._keeper.add(models_of([node for node in nodes if not node.is_temporary]))
        self._keeper.add_temporary(models_of([node for node in nodes if node.is_temporary]))
        # Weights may also be copied, and a method other than `forward` may have begun unseen.
        call = self._attachment.tracer.current.get().state
        self._first_is_unlike_the_rest |= not (
            isinstance(model, nn.Module)
            and isinstance(call, MeteredCall)
            and not call.run.live.made_since(0, model.parameters())
            and not _is_entered_otherwise(model)
        )

    def _note_weights(self) -> None:
        self._first_is_unlike_the_rest = True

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
        is_alike = self._calls(later) == self._calls(self._first) and _prompts(later) == _prompts(self._first)
        return is_alike and first * (1 - _SET_UP_SHARE) <= _macs(later) <= first

    def _catch_up(self) -> None:
        self._attachment.catch_up()
        self._keeper.add(models_of(self._attachment.catalog.nodes))

    def count(self) -> None:
        """All of `summary`: one run, or two if the first may have made weights, which are no part of a run's memory."""
        with ExitStack() as stack:
            stack.callback(when_weights_are_made(self._note_weights))
            self._first = kept = self._meter(0)
        self._check_for_an_old_answer()
        found = any(node.model() is not None for node in self._attachment.catalog.nodes[self._known_nodes :])
        if self._keeper.original.has_lazy_parameters or (found and self._first_is_unlike_the_rest):
            self._catch_up()
            if self._repeats_the_first(second := self._meter(0)):
                kept = self._instead_of_the_first(second)
            self._hand_over(kept)
        else:
            self._attachment.meter.meterings = kept

    def _instead_of_the_first(self, later: Meterings) -> Meterings:
        """A model that was found halfway through its first call has been seen whole since."""
        if not self._others:
            self._attachment.gaps -= {gap for gap in self._attachment.gaps if gap.kind == "found_late"}
        return later

    def _hand_over(self, meterings: Meterings) -> None:
        self._attachment.meter.meterings = meterings
        self._attachment.meter.weigh()  # Which weights ran depends on them.

    def settle(self) -> None:
        """Make the first run, and choose the state that the others start from."""
        keys = CacheKeys(self._first_input)
        before = keys.caches_in(self._stages())
        self._keeper.begin()
        self._first = self._meter(0)
        self._check_for_an_old_answer()
        self._choose_start(keys)
        standing = self._keeper.standing().items()
        caches = {name.rpartition(".")[2]: name for name, change in standing if keys.is_cache(change, self._is_model)}
        caches = {name: name for name, _ in keys.caches_in(self._stages()) - before} | caches
        self._hidden_caches = sorted(caches.values())

    def _check_for_an_old_answer(self) -> None:
        """The program may have run this input before, and so no torch model has run now."""
        keys, nodes = self._attachment.tracer.paths.snapshot(), self._attachment.catalog.nodes
        if _macs(self._first) or any(nodes[keys[path].node].is_module for path in self._first):
            return
        if any(node.is_module for node in nodes):
            for name, _ in CacheKeys(self._first_input).caches_in(self._stages()):
                text = f"No torch model ran, and {name} has an entry for this input: empty it, or pass a new input."
                self._attachment.gaps.add(Gap("cached_answer", nodes[0].name, text, ("compute", "memory"), ("time",)))

    def _stages(self) -> list[object]:
        nodes = self._attachment.catalog.nodes
        return [model for node in nodes if not node.level and (model := node.model()) is not None]

    def _choose_start(self, keys: CacheKeys) -> None:
        keeper = self._keeper
        assert keeper.start is not None
        if not (changes := keeper.changes(keeper.start)) and not self._must_watch_again:
            return
        self._catch_up()
        built = {id(owner) for owner, saved in changes if self._is_building(saved)}
        emptied = set(map(id, keys.take_out_answers(changes, self._is_model)))
        with keeper.trying() as warm:
            try:
                is_repeated = self._repeats_the_first(self._meter(0))
            except Exception:
                if not emptied:
                    raise
                is_repeated, built = False, set()  # It cannot do without what was taken out, so all of it goes back.
            changing = keeper.restore(warm)
            if is_repeated:
                keeper.start = warm
                self._note(changing)
                return
        kept = [
            c for c in changes if id(c.owner) in built and (id(c.saved) not in emptied or self._is_building(c.saved))
        ]
        keeper.start.forget(kept)
        self._go_back()

    def _is_model(self, value: object) -> bool:
        return issubclass(type(value), nn.Module) or self._attachment.catalog.index_of(value) is not None

    def _is_building(self, saved: Saved) -> bool:
        was_lazy = isinstance(saved, SavedAttributes | SavedTensor) and type(saved.thing) is not saved.cls
        return was_lazy or any(map(self._is_model, with_items(saved.gained())))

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
        if self._hidden_caches:
            return True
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
                self._attachment.gaps.update(map(self._cache_gap, self._hidden_caches))
            else:
                self._attachment.gaps.add(self._gap(last))
        counted = [kept, *self._others]
        paths = dict.fromkeys(path for meterings in counted for path in meterings)
        totals = {path: add_meterings([one[path] for one in counted if path in one]) for path in paths}
        self._hand_over(totals)

    def _remedy(self) -> str:
        return "time real requests with Profiler" if self._others else "pass varied data as inputs="

    def _cache_gap(self, name: str) -> Gap:
        text = (
            f"The first run stored something under its input in {name}, which graphprof cannot empty, so the times "
            f"may be those of a cached answer: {self._remedy()}."
        )
        return Gap("changing_work", "", text, estimates=("time",))

    def _gap(self, last: Meterings) -> Gap:
        before, after, unit = _macs(self._first), _macs(last), "MACs"
        if before == after:
            before, after, unit = _prompts(self._first), _prompts(last), "prompt tokens"
        if before == after:
            before, after, unit = self._calls(self._first).total(), self._calls(last).total(), "calls of stages"
        text = (
            f"The same input took {before:,} {unit} in the first run and {after:,} in the last, as with a cache, "
            "a conversation or sampling, so the times may not be those of the first run, whose work is counted: "
            f"{self._remedy()}."
        )
        return Gap("changing_work", "", text, estimates=("time",))
