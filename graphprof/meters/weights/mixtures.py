"""Mixtures of experts: how much of each weight one token leaves idle.

A block is a module with experts, which are a list of modules or weights stacked along their first dimension. The number
that a token is sent to is what the block or its router states, or else what the router was seen to choose.
Where no name tells, a block is known by a choice among as many as it has experts, made before any of those has run.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from functools import lru_cache
from typing import Any

from torch import nn

from graphprof.meters.weights.held import BUFFER, Doubt, Held

_EXPERTS = re.compile(r"(?!.*shared).*(experts|expert_?(list|layers|modules|networks|mlps))$", re.IGNORECASE)
_ROUTER = re.compile(r"router|routing|(w_?|moe_|expert_)?gat(e|ing)(_?(net|network|layer))?$|router_gate")
_MIXTURE = re.compile(r"(MoE|Moe|MOE|MixtureOfExperts)(Block|Layer)?$")
_PER_TOKEN = re.compile(
    r"""(moe_|router_)?(top_?)?k|top_k_experts|(num|n)_(selected|active|activated)(_experts)?
    |(num_|n_)?experts_per_tok(en)?""",
    re.VERBOSE,
)
_PER_TOKEN_IN_CONFIG = re.compile(rf"(?!(top_?)?k$)({_PER_TOKEN.pattern})", re.VERBOSE)  # `top_k` is for sampling.
_COUNT = re.compile(r"(moe_)?(num|n)_(local_|routed_)?experts?|num_router_classes")
_UNKNOWN = Doubt(
    "mixture",
    "is a mixture of experts whose active parameters are unknown; "
    "if each token goes to a fixed number of equal experts, state it as the block's `top_k`.",
)
_NEVER_STACKED = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)
_MOST_ORDERED = 256  # Each of these choices costs a look at every weight.
CHOOSING_OPS = frozenset(("topk", "argmax", "max"))


class Choices:
    """What each node was seen to choose, as how many (`k`) out of how many (`count`)."""

    def __init__(self) -> None:
        self._seen: dict[tuple[int, int], set[int | None]] = {}
        self._last_call: dict[tuple[int, int], object] = {}
        self._order: list[tuple[int, int]] = []  # The node and count of the first choices.
        self._used_before: dict[int, int] = {}  # By a weight's id: the first of those that came after its use.

    def note(
        self, op: str, args: tuple[Any, ...], out: Any, node: int, call: object, usage: Mapping[int, bool]
    ) -> None:
        scores = args[0]
        if scores.is_nested or not scores.dim() or (op == "max" and (type(out) is not tuple or any(args[2:]))):
            return  # No index comes of it, or it only steadies a softmax.
        dim = args[2:3] if op == "topk" else args[1:2]
        key = node, scores.shape[dim[0] if dim and dim[0] is not None else -1]
        # Two best-of-all choices in one call may be a top-2.
        k = args[1] if op == "topk" else None if self._last_call.get(key) is call else 1
        self._seen.setdefault(key, set()).add(k)
        if (place := len(self._order)) < _MOST_ORDERED:
            self._used_before = {at: place for at, used in list(usage.items()) if used} | self._used_before
            self._order.append(key)
        if op != "topk":
            self._last_call[key] = call

    def counts(self) -> set[int]:
        return {count for _, count in list(self._seen) if count > 1}

    def came_between(self, nodes: set[int], count: int, scoring: Held, weights: list[Held]) -> bool:
        """Whether one of the nodes chose among `count` after `scoring` was used, and before the weights that were."""
        end = len(self._order)
        first = self._used_before.get(id(scoring.tensor), end)
        last = min((self._used_before.get(id(held.tensor), end) for held in weights), default=0)
        was_chosen = any(node in nodes and among == count for node, among in self._order[first:last])
        return was_chosen and any(held.used for held in weights)

    def among(self, nodes: Iterable[int], count: int) -> set[int | None]:
        return {k for node in nodes for k in self._seen.get((node, count), ())}


@lru_cache(maxsize=1024)
def _hints(*names: str) -> bool:
    return any(_EXPERTS.match(name) or _ROUTER.match(name) or _MIXTURE.search(name) for name in names)


def _may_be_block(module: Any) -> bool:
    """A quick test that nearly all ordinary modules fail."""
    return _hints(type(module).__name__, *module._modules.keys(), *module._parameters.keys())


def _children(module: Any) -> list[tuple[str, Any]]:
    return [(name, child) for name, child in module._modules.items() if child is not None]


def _is_list(module: Any) -> bool:
    return isinstance(module, nn.ModuleList | nn.ModuleDict)


def _is_experts(name: str, module: Any) -> bool:
    return "shared" not in name and bool(_EXPERTS.match(name) or _EXPERTS.match(type(module).__name__))


def _routers(module: Any) -> list[Any]:
    return [child for name, child in _children(module) if _ROUTER.match(name)]


def _stated(things: Iterable[object], names: re.Pattern[str]) -> set[int]:
    items = [item for thing in things for item in getattr(thing, "__dict__", {}).items()]
    return {value for name, value in items if type(value) is int and names.fullmatch(name)}


class Mixtures:
    def __init__(self, held: Mapping[int, list[Held]], nodes: Mapping[int, int], choices: Choices) -> None:
        """`held` and `nodes` are by the module's id."""
        self._held, self._nodes, self._choices = held, nodes, choices
        self._settled: set[int] = set()

    def mark(self, modules: Iterable[Any]) -> Iterator[tuple[Any, Doubt]]:
        """Fill in `idle`, given the modules from the top down. Gives the blocks where that cannot be done."""
        counts = self._choices.counts()
        for block in modules:
            unnamed = self._unnamed_routers(block, counts) if counts and not _routers(block) else []
            if (unnamed or _may_be_block(block)) and id(block) not in self._settled and not self._mark(block, unnamed):
                yield block, _UNKNOWN

    def _unnamed_routers(self, block: Any, counts: set[int]) -> list[Any]:
        """Its children with an output for each expert, if a choice came after those ran and before the experts did."""
        children = [child for _, child in _children(block)]
        pools = [(len(c), self._weights(c.modules())) for c in children if _is_list(c) and len(c) in counts]
        pools += [(h.shape[0], [h]) for h in self._weights([block]) if len(h.shape) > 2 and h.shape[0] in counts]
        for count, weights in pools:
            outputs = [(child, self._weights(child.modules())[-1:]) for child in children if not _is_list(child)]
            scoring = [(child, last[0]) for child, last in outputs if last and tuple(last[0].shape[:1]) == (count,)]
            nodes = {self._nodes.get(id(module), -1) for module in (block, *(child for child, _ in scoring))}
            if routers := [child for child, last in scoring if self._choices.came_between(nodes, count, last, weights)]:
                return routers
        return []

    def _weights(self, modules: Iterable[Any]) -> list[Held]:
        return [held for module in modules for held in self._held.get(id(module), ()) if held.kind != BUFFER]

    def _mark(self, block: Any, unnamed_routers: list[Any]) -> bool:
        """Gives whether `idle` is now right, as it is if the block proves to be no mixture."""
        routers = [inner for router in _routers(block) + unnamed_routers for inner in router.modules()]
        # What has a router of its own is a block, whatever it is called.
        pools = [child for name, child in _children(block) if _is_experts(name, child) and not _routers(child)]
        is_named = bool(_MIXTURE.search(type(block).__name__)) and not self._only_wraps(block)
        is_plain = bool(pools or unnamed_routers) or is_named
        self._settled.update(map(id, [block, *(inner for pool in pools for inner in pool.modules())]))
        stated = _stated([block, *pools, *routers], _COUNT)
        widths = {length for held in self._weights(routers) for length in held.shape}
        lists, stacked = self._experts(block, pools, stated or widths)
        if not (lists or stacked):
            return not is_plain
        lengths = {*map(len, lists), *(held.shape[0] for held in stacked if len(held.shape) > 2)} or stated
        count = max(lengths, default=0)
        k = self._per_token(block, routers, count)
        if k is None:
            return not is_plain
        # A router with more outputs than there are experts here sends some tokens to none, or to another rank.
        is_partial = max(stated) > count if stated else widths and count not in widths
        is_nested = any(_is_experts(*child) for listed in lists for expert in listed for child in _children(expert))
        weights = [[self._weights(expert.modules()) for expert in listed] for listed in lists]
        is_uneven = k < count and any(len({sum(h.elements for h in own) for own in listed}) > 1 for listed in weights)
        if len(lengths) > 1 or is_partial or is_nested or is_uneven:
            return False
        for held in stacked:
            held.idle = held.elements * (count - k) // count
        for listed in weights:
            _spread(listed, k)
        return True

    def _experts(self, block: Any, pools: list[Any], counts: set[int]) -> tuple[list[list[Any]], list[Held]]:
        """The lists of experts and the stacked weights. Unnamed ones are known by there being one of `counts`."""
        if not pools:
            others = [child for name, child in _children(block) if not ("shared" in name or _ROUTER.match(name))]
            pools = [child for child in others if _length(child) in counts]
        lists = [found for pool in pools if (found := _list_in(pool)) is not None]
        unlisted = [inner for pool in pools if _list_in(pool) is None for inner in pool.modules()]
        weights = self._weights(module for module in unlisted if not isinstance(module, _NEVER_STACKED))
        own = [held for held in self._weights([block]) if not _is_router_weight(held)]
        if any(len(held.shape) > 2 and held.shape[0] in counts for held in own):
            weights += own
        matrices = [held for held in weights if len(held.shape) > 1]
        if leading := {held.shape[0] for held in matrices if len(held.shape) > 2}:
            stacked = [held for held in matrices if held.shape[0] in leading]
        else:  # The experts' matrices may be laid end to end.
            stacked = [held for held in matrices if any(count and held.shape[0] % count == 0 for count in counts)]
        return [[expert for _, expert in _children(listed)] for listed in lists], stacked

    def _only_wraps(self, module: Any) -> bool:
        """Whether it is named after blocks inside it, rather than choosing between them."""
        inner = [child for _, child in _children(module) if _MIXTURE.search(type(child).__name__)]
        if len(inner) > 1 and _stated([module], _COUNT):
            return False
        return not _routers(module) and any(_may_be_block(child) for child in module.modules() if child is not module)

    def _per_token(self, block: Any, routers: list[Any], count: int) -> int | None:
        owners = [block, *routers]
        configs = [vars(owner).get(name) for owner in owners for name in ("config", "cfg", "args")]
        in_name = {int(k) for router in routers for k in re.findall(r"Top(\d+)", type(router).__name__)}
        seen = self._choices.among({self._nodes.get(id(owner), -1) for owner in owners}, count)
        for found in (_stated(owners, _PER_TOKEN), in_name, _stated(configs, _PER_TOKEN_IN_CONFIG), seen):
            if found:
                k = found.pop()
                return k if not found and k is not None and 0 < k <= count else None
        return None


def _length(module: Any) -> int | None:
    """An embedding can hold one expert in each row."""
    return len(module) if _is_list(module) else vars(module).get("num_embeddings")


def _is_router_weight(held: Held) -> bool:
    return len(held.shape) < 3 and bool(_ROUTER.match(held.name.rpartition(".")[2]))


def _list_in(pool: Any) -> Any:
    """The pool itself, or the one list that it wraps."""
    lists = [pool] if _is_list(pool) else [child for _, child in _children(pool) if isinstance(child, nn.ModuleList)]
    return lists[0] if len(lists) == 1 else None


def _spread(experts: list[list[Held]], k: int) -> None:
    """Any expert may be among the idle ones, so each takes an even share, rounded so that the sum is exact."""
    count, before = len(experts), 0
    holders = Counter(id(held.tensor) for own in experts for held in own)
    for held in [held for own in experts for held in own if holders[id(held.tensor)] == 1]:
        held.idle = (before + held.elements) * (count - k) // count - before * (count - k) // count
        before += held.elements
