"""The parameters that FSDP or accelerate has taken over. Each counts whole, under the layer that it came from."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch

from graphprof.meters.memory import PLAIN, parts_of
from graphprof.meters.weights.held import FROZEN, TRAINABLE, Held, hold

Taken = Iterator[tuple[Any, Held]]  # With the layer.


def _flattened(handle: Any) -> Taken:
    """Ops take nameless views of the one flat parameter, so all its parts count as used together."""
    flat, whole = handle.flat_param, {}
    originals = flat._params or [flat] * len(flat._shapes)
    for (name, layer, _), shape, original in zip(flat._param_infos, flat._shapes, originals, strict=True):
        tensor = torch.empty(shape, dtype=handle._orig_param_dtype, device="meta")
        whole[id(layer), name] = tensor, TRAINABLE if original.requires_grad else FROZEN
    places = [(info.module, info.param_name, info.module, info.param_name) for info in flat._param_infos]
    places += [(tie.module, tie.param_name, tie.prim_module, tie.prim_param_name) for tie in flat._shared_param_infos]
    for layer, name, first_layer, first_name in places:
        held = hold(name, *whole[id(first_layer), first_name])
        held.twins = [flat]
        yield layer, held


def _sharded(state: Any) -> Taken:
    """Ops take a gathered copy, which stays in the shard's place between some calls."""
    groups = getattr(state, "_fsdp_param_groups", None) or filter(None, [state._fsdp_param_group])
    for parameter in [parameter for group in groups for parameter in group.fsdp_params]:
        info, gathered = parameter._module_info, getattr(parameter, "_unsharded_param", None)
        layers, names = [info.module, *info.shared_modules], [info.param_name, *info.shared_param_names]
        for layer, name in zip(layers, names, strict=True):
            held = hold(name, parameter.sharded_param)
            held.twins = [] if gathered is None else [gathered, *parts_of(gathered)]
            held.is_hidden = type(gathered) not in PLAIN
            yield layer, held


def manages_shards(cls: type) -> bool:
    return any(base.__name__ in ("FullyShardedDataParallel", "FSDPModule") for base in cls.__mro__)


def taken_over(module: Any) -> Taken:
    if hasattr(type(module), "_get_fsdp_state"):
        return _sharded(module._get_fsdp_state())
    return _flattened(module._handle) if module._handle else iter(())


def offloaded(module: Any, name: str) -> Any:
    """accelerate gives an offloaded layer new parameters for each call. Its copies on the host still show the ties."""
    for hook in getattr(module._hf_hook, "hooks", [module._hf_hook]):
        weights: Any = getattr(hook, "weights_map", None)
        prefix = ""
        while hasattr(weights, "prefix"):
            weights, prefix = weights.dataset, weights.prefix + prefix
        in_memory = weights if isinstance(weights, dict) else getattr(weights, "state_dict", None) or {}
        if prefix + name in in_memory:
            return in_memory[prefix + name]
    return None


def stated_ties(module: Any) -> dict[int, Any]:
    """For weights offloaded to disk, transformers' own list: by a parameter's id, the one that it is tied to."""
    names = vars(module).get("all_tied_weights_keys") or {}
    own = dict(module.named_parameters(remove_duplicate=False)) if names else {}
    pairs = [(own[tied], own[source]) for tied, source in names.items() if tied in own and source in own]
    return {id(tied): source for tied, source in pairs if tied.is_meta and source.is_meta}
