"""What an adapter can state about a model that torch cannot see into: its weights, and the ops of a call."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

from graphprof.core.recording import Gap


class WeightInfo(NamedTuple):
    """One parameter or buffer. Models that share a weight give it the same `identity`, and it counts once."""

    name: str
    dtype: str
    shape: Sequence[int]
    bytes: int
    kind: Literal["trainable", "frozen", "buffer"] = "frozen"
    identity: Hashable = None


class OpInfo(NamedTuple):
    """One execution of an op. Its FLOPs are `2 * macs + other_flops`. An op that is not `known` is named as such."""

    name: str
    macs: int = 0
    other_flops: int = 0
    output_shape: str = ""
    known: bool = True


class Call(NamedTuple):
    """A metered call that has returned. `cache` is one dict for each model, and lasts until the metering ends."""

    model: Any
    method: str
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    result: Any
    cache: dict[Any, Any]


# A gap among the items is about the model, whatever its `node` says.
Weights = Callable[[Any], Iterable[WeightInfo | Gap]]
Ops = Callable[[Call], Iterable[OpInfo | Gap]]
