"""Which rule prices an op: the user's, a built-in formula, none because it is free, or none at all."""

from __future__ import annotations

import operator
import re
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import torch

from graphprof.meters.costs import attention, elementwise, products, recurrent
from graphprof.meters.costs.elementwise import Args, Cost, Formula
from graphprof.meters.costs.kernels import never_reaches_a_rule

Rule = Callable[[tuple[object, ...], dict[str, object], Any], Cost | None]


class OpCost(NamedTuple):
    """The cost of one call of an op. Its FLOPs are `2 * macs + other_flops`."""

    macs: int = 0
    other_flops: int = 0


def names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# Views and queries that their schemas do not mark as such.
_LOOKS = re.compile(
    r"""_unsafe_view|unsafe_split\w*|(sym_)?(size|stride|numel|storage_offset|is_contiguous)|dim|prim\..*
    |is_(contiguous|coalesced|pinned|same_size|set_to|non_overlapping_and_dense|strides_like_format)
    |(sparse|dense)_dim|_dim[IV]|_nnz|q_\w+|qscheme|_fused_sdp_choice|_use_\w+|_has_same_storage_numel
    |_nested_get_\w+|_nested_tensor_(size|strides|storage_offsets)|profiler\..*""",
    re.VERBOSE,
)
# By paragraph: factories; copies; indexing and selection; masks and checks; layouts; quantized casts; collectives.
_FREE_PATTERNS = r"""
    (new_)?(empty|zeros|ones|full)(_like|_strided|_permuted|_quantized)? _empty_\w+ _efficientzerotensor
    _new_zeros_\w+ arange range linspace logspace eye scalar_tensor \w+_window fft_r?fftfreq tri[lu]_indices
    lift\w* fill zero rand(n|int|perm)?(_like)? random normal uniform bernoulli exponential multinomial
    poisson cauchy geometric log_normal

    clone _lazy_clone \w*_copy copy _copy_from\w* _pin_memory _local_scalar_dense set resize(_as)? detach t
    transpose (un)?squeeze as_strided record_stream cat _?stack _chunk_cat repeat repeat_interleave flip roll
    rot90 tri[lu] diag_embed block_diag complex _?conj_physical constant_pad_nd
    (reflection|replication)_pad\dd pixel_(un)?shuffle (native_)?channel_shuffle im2col max_unpool\dd
    _?upsample_nearest(_exact)?\dd _pack_padded_sequence _cudnn_rnn_flatten_weight _cudnn_init_dropout_state
    _fill_mem_eff_dropout_mask _philox_\w+ inductor\.resize_storage_bytes streams\.\w+

    embedding index _unsafe_(masked_)?index index_(select|fill) gather take masked_(fill|select|scatter) where
    (select|slice|diagonal|as_strided)_(scatter|backward) nonzero(_static)? count_nonzero sort topk kthvalue
    (nan)?median mode arg(max|min) _?unique\w* searchsorted bucketize bincount histc torchvision\.nms

    eq ne lt le gt ge equal allclose all any _is_(all|any)_true is(in|nan|inf|neginf|posinf) signbit
    logical_\w+ bitwise_\w+ __i?[lr]shift__ _(functional_)?assert\w+ sym_constrain\w+ _linalg_check_errors

    _to_(dense|sparse\w*) to_(mkldnn|padded_tensor) _?sparse_\w+_tensor\w* _coalesced? sparse_mask
    _convert_indices\w+ _validate\w+ _nested_(from|compute|tensor_from)_\w+ _jagged_to_\w+
    _padded_dense_to_\w+ _mkldnn_(reshape|transpose) mkldnn_reorder_\w+ _cslt_compress
    _sparse_semi_structured_(tile|apply|apply_dense) _to_sparse_semi_structured

    (de)?quantize(_per_\w+)? _make_per_\w+ int_repr _?fake_quantize\w+cachemask\w* _convert_weight_to_\w+
    quantized\.(cat|dropout|embedding_byte|embedding_4bit|\w+_(pre|un)pack(_fp16)?|make_\w+)
    quantized_decomposed\.\w+ (torchao|bitsandbytes)\.((de)?quantize|choose_qparams)\w* _dyn_quant_pack_4bit_weight
    bitsandbytes\.int8_(vectorwise_(de)?quant|double_quant) _fused_moving_avg_obs_fq_helper
    _fake_quantize_learnable_per_(tensor|channel)_affine

    _?c10d\w*\._?(all_?gather|all_?to_?all|broadcast|gather|scatter|i?send|i?recv|(monitored_)?barrier)\w*
    _c10d_functional\.(wait_tensor|_wrap_tensor_autograd|batch_p2p_ops) fsdp\.\w+ _dtensor\.\w+
    batch_norm_gather_stats(_with_counts)?
"""
_FREE = re.compile("|".join(_FREE_PATTERNS.split()))
_FORMULAS = elementwise.FORMULAS | products.FORMULAS | attention.FORMULAS | recurrent.FORMULAS
_registered: dict[tuple[str, str | None], Rule] = {}
listeners: list[Callable[[], None]] = []  # Told when a rule is registered.


def short_name(qualified: str) -> str:
    return qualified.replace("::", ".").removeprefix("aten.")


def only_looks(name: str) -> bool:
    return _LOOKS.fullmatch(name) is not None


def is_attention(name: str) -> bool:
    return name in attention.FORMULAS or name == "_safe_softmax"


def find(name: str, schema: torch.FunctionSchema | None, is_view: bool) -> tuple[bool, Rule | None]:
    """Whether an overload is free, and its rule otherwise. Higher-order ops have no schema."""
    overload = schema.overload_name if schema else ""
    if rule := _registered.get((name, overload)) or _registered.get((name, None)):
        return False, rule
    base = name if name.endswith("__") else name.removesuffix("_")  # In place or not, the work is the same.
    if formula := _FORMULAS.get(base):
        return False, _bind(formula, schema)
    if is_view or _FREE.fullmatch(base):
        return True, None
    if "." not in name and (name.startswith("special_") or _is_pointwise(base)):
        return False, _pointwise
    return False, None


def _is_pointwise(name: str) -> bool:
    """torch leaves the tag off some overloads, so one tagged overload speaks for all."""
    packet = getattr(torch.ops.aten, name, None)
    return packet is not None and any(torch.Tag.pointwise in getattr(packet, o).tags for o in packet.overloads())


def _pointwise(args: tuple[object, ...], kwargs: dict[str, object], out: Any) -> Cost | None:
    if type(out) is torch.Tensor and out.layout is torch.strided and out.is_floating_point():
        return 0, out.numel()
    try:
        return 0, elementwise.floats(elementwise.first(out))
    except Exception:
        return None


def _bind(formula: Formula, schema: torch.FunctionSchema | None) -> Rule:
    declared = schema.arguments if schema else []
    labels = [arg.name for arg in declared]
    keys = cache(lambda count: [*range(count), *labels[:count]])  # Each argument is found by position and by name.
    defaults: Args = {arg.name: arg.default_value for arg in declared if arg.has_default_value()}

    def rule(args: tuple[object, ...], kwargs: dict[str, object], out: Any) -> Cost | None:
        named: Args = defaults | kwargs
        named.update(zip(keys(len(args)), args + args, strict=False))
        try:
            return formula(named, out)
        except Exception:  # Such as values needed from a meta tensor. The model must run on regardless.
            return None

    return rule


def register_rule(op: object, rule: Callable[..., OpCost | None]) -> None:
    """Price an op that has no rule, or replace the rule that it has, for the whole process.

    `op` is a member of `torch.ops`, one overload of it, or its name (`"mylib::gemm"`, or as `unknown_ops`
    shows it). After each call of the op, `rule(*args, out=result, **kwargs)` returns an `OpCost`, or `None`
    if it cannot tell. Trailing arguments that equal their defaults are not passed.
    """
    name, overload = _identify(op)
    if not callable(rule):
        raise TypeError(f"The rule for {name} must be a function that returns an OpCost, not {rule!r}.")

    def checked(args: tuple[object, ...], kwargs: dict[str, object], out: Any) -> Cost | None:
        try:
            cost = rule(*args, **{**kwargs, "out": out})
            if cost is None:
                return None
            if not isinstance(cost, OpCost) or min(cost) < 0:
                raise ValueError(f"it returned {cost!r}")
            return operator.index(cost.macs), operator.index(cost.other_flops)
        except Exception as error:
            raise RuntimeError(
                f"The rule registered for {name} failed: {error}. It is called as rule(*args, out=result, "
                "**kwargs) and returns None or an OpCost of two integers that are not negative."
            ) from error

    if overload is None:  # The latest registration wins, over earlier ones for single overloads too.
        for key in [key for key in _registered if key[0] == name]:
            del _registered[key]
    _registered[name, overload] = checked
    for listener in listeners:
        listener()


def _identify(op: Any) -> tuple[str, str | None]:
    """The short name of `op`, and its overload if it names only one."""
    found = op
    if isinstance(op, str):
        path = op.replace("::", ".")
        for candidate in (f"aten.{path}", path):
            try:
                found = operator.attrgetter(candidate)(torch.ops)
                break
            except (AttributeError, RuntimeError):
                continue
        if not callable(found):
            raise ValueError(
                f"torch has no op named {op!r}. Import the library that defines it first, and give its name "
                "as 'mylib::gemm' or as unknown_ops shows it."
            )
    if getattr(found, "namespace", None) == "higher_order":
        return f"higher_order.{found.name()}", None
    found = getattr(found, "_opoverload", found)  # What the torch.library.custom_op decorator returns.
    single = hasattr(found, "overloadpacket")
    if not single and not hasattr(found, "overloads"):
        raise TypeError(f"Expected an op such as torch.ops.mylib.gemm or 'mylib::gemm', not {op!r}.")
    overloads = [found] if single else [getattr(found, overload) for overload in found.overloads()]
    name = short_name(overloads[0]._schema.name)
    main = [overload for overload in overloads if overload._schema.overload_name != "out"] or overloads
    if all(map(never_reaches_a_rule, main)):
        raise ValueError(
            f"A rule for {name} would never be used: torch runs it as other ops, which are counted. "
            "Register rules for those, such as addmm for linear."
        )
    return name, found._schema.overload_name if single else None
