"""Mixtures of experts: how much of each weight one token leaves idle.

A block is a module with experts, which are a list of modules or weights stacked along their first dimension. The number
that a token is sent to is what the block or its router states, or else what the router was seen to choose.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from functools import lru_cache
from typing import Any

from torch import nn

from graphprof.meters.held import BUFFER, Doubt, Held

_EXPERTS = re.compile(r"(?!.*shared).*(experts|expert_?(list|layers|modules|networks|mlps))$", re.IGNORECASE)
_ROUTER = re.compile(r"router|routing|(w_?|moe_|expert_)?gat(e|ing)(_?(net|network|layer))?$|router_gate")
_MIXTURE = re.compile(r"(MoE|Moe|MOE|MixtureOfExperts)(Block|Layer)?$")
_PER_TOKEN = re.compile(
    r"""(moe_|router_)?(top_?)?k|top_k_experts|(num|n)_(selected|active|activated)(_experts)?
    |(num_|n_)?experts_per_tok(en)?""",
    re.VERBOSE,
)
_COUNT = re.compile(r"(moe_)?(num|n)_(local_|routed_)?experts?|num_router_classes")
_UNKNOWN = Doubt(
    "mixture",
    "is a mixture of experts whose active parameters are unknown; "
    "if each token goes to a fixed number of equal experts, state it as the block's `top_k`.",
)
CHOOSING_OPS = frozenset(("topk", "argmax", "max"))


class Choices:
    """What each node was seen to choose, as how many (`k`) out of how many (`count`)."""

    def __init__(self) -> None:
        self._seen: dict[tuple[int, int], set[int | None]] = {}
        self._last_call: dict[tuple[int, int], object] = {}

    def note(self, op: str, args: tuple[Any, ...], out: Any, node: int, call: object) -> None:
        scores = args[0]
        if scores.is_nested or not scores.dim() or (op == "max" and (type(out) is not tuple or any(args[2:]))):
            return  # No index comes of it, or it only steadies a softmax.
        dim = args[2:3] if op == "topk" else args[1:2]
        key = node, scores.shape[dim[0] if dim and dim[0] is not None else -1]
        # Two best-of-all choices in one call may be a top-2.
        k = args[1] if op == "topk" else None if self._last_call.get(key) is call else 1
        self._seen.setdefault(key, set()).add(k)
        if op != "topk":
            self._last_call[key] = call

    def among(self, nodes: Iterable[int], count: int) -> set[int | None]:
        return {k for node in nodes for k in self._seen.get((node, count), ())}


@lru_cache(maxsize=4096)
def _hints(name: str) -> bool:
    return bool(_EXPERTS.match(name) or _ROUTER.match(name) or _MIXTURE.search(name))


def may_be_block(module: Any) -> bool:
    """A quick test that nearly all ordinary modules fail."""
    names = [type(module).__name__, *module._modules.keys(), *module._parameters.keys()]
    return any(map(_hints, names))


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

    def mark(self, blocks: Iterable[Any]) -> Iterator[tuple[Any, Doubt]]:
        """Fill in `idle`, given the candidates from the top down. Gives the blocks where that cannot be done."""
        for block in blocks:
            if id(block) not in self._settled and not self._mark(block):
                yield block, _UNKNOWN

    def _weights(self, modules: Iterable[Any]) -> list[Held]:
        return [held for module in modules for held in self._held.get(id(module), ()) if held.kind != BUFFER]

    def _mark(self, block: Any) -> bool:
        routers = [inner for router in _routers(block) for inner in router.modules()]
        # What has a router of its own is a block, whatever it is called.
        pools = [child for name, child in _children(block) if _is_experts(name, child) and not _routers(child)]
        is_plain = bool(pools) or (bool(_MIXTURE.search(type(block).__name__)) and not self._only_wraps(block))
        counts = _stated([block, *pools, *routers], _COUNT)
        inside = [inner for pool in pools for inner in pool.modules()]
        self._settled.update(map(id, [block, *inside]))
        if not pools:  # Unnamed experts are what the block has as many of as its router has outputs.
            counts = counts or {held.shape[0] for held in self._weights(routers)[-1:] if held.shape}
            others = [child for name, child in _children(block) if child not in routers and "shared" not in name]
            tables = [child for child in others if getattr(child, "num_embeddings", None) in counts]
            pools = [child for child in others if _is_list(child) and len(child) in counts] + tables
        lists = [_list_in(pool) for pool in pools]
        stacked = self._stacked(
            block, [pool for pool, found in zip(pools, lists, strict=True) if found is None], counts
        )
        members = [list(found._modules.values()) for found in lists if found is not None]
        if not (members or stacked):
            return not is_plain
        lengths = {*map(len, members), *(held.shape[0] for held in stacked if len(held.shape) > 2)} or counts
        count = max(lengths, default=0)
        k = self._per_token(block, routers, count)
        if count == 1 or (k is None and not is_plain):
            return True
        # A router with more outputs than there are experts here sends some tokens to none, or to another rank.
        is_nested = any(_is_experts(*child) for listed in members for m in listed if m for child in _children(m))
        if k is None or len(lengths) > 1 or max(counts, default=0) > count or is_nested:
            return False
        experts = [[self._weights(member.modules()) if member is not None else [] for member in m] for m in members]
        if k < count and any(len({sum(held.elements for held in own) for own in listed}) > 1 for listed in experts):
            return False
        for held in stacked:
            held.idle = held.elements * (count - k) // count
        for listed in experts:
            _spread(listed, k)
        return True

    def _only_wraps(self, module: Any) -> bool:
        """Whether it is named after blocks inside it, rather than choosing between them."""
        inner = [child for _, child in _children(module) if _MIXTURE.search(type(child).__name__)]
        if len(inner) > 1 and _stated([module], _COUNT):
            return False
        return not _routers(module) and any(may_be_block(child) for child in module.modules() if child is not module)

    def _stacked(self, block: Any, pools: list[Any], counts: set[int]) -> list[Held]:
        pooled = self._weights(inner for pool in pools for inner in pool.modules() if not isinstance(inner, _LAYERS))
        own = [held for held in self._weights([block]) if not _is_router_weight(held)]
        own = own if any(len(held.shape) > 2 and held.shape[0] in counts for held in own) else []
        matrices = [held for held in pooled + own if len(held.shape) > 1]
        if leading := {held.shape[0] for held in matrices if len(held.shape) > 2}:
            return [held for held in matrices if held.shape[0] in leading]
        # The experts' matrices may also be laid end to end.
        return [held for held in matrices if any(count and held.shape[0] % count == 0 for count in counts)]

    def _per_token(self, block: Any, routers: list[Any], count: int) -> int | None:
        owners = [block, *routers]
        configs = [vars(owner).get(name) for owner in owners for name in ("config", "cfg", "args")]
        # A config's `top_k` is for sampling.
        in_config = re.compile(rf"(?!(top_?)?k$)({_PER_TOKEN.pattern})", re.VERBOSE)
        in_name = {int(k) for router in routers for k in re.findall(r"Top(\d+)", type(router).__name__)}
        seen = self._choices.among({self._nodes.get(id(owner), -1) for owner in owners}, count)
        for found in (_stated(owners, _PER_TOKEN), in_name, _stated(configs, in_config), seen):
            if found:
                k = found.pop()
                return k if not found and k is not None and 0 < k <= count else None
        return None


_LAYERS = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)  # Their weights are not stacks, whatever their shapes.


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
