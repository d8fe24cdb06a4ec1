"""The bytes that an op must move: each operand read once, and each result written once.

That is the roofline's least traffic. A kernel's own scratch memory and second readings are not in it. Only shapes
and strides are looked at, so a meta or fake tensor gives the same figure.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from math import prod
from typing import Any

import torch
from torch import Tensor

from graphprof.meters.costs.elementwise import first
from graphprof.meters.memory import PLAIN
from graphprof.meters.weights.held import tensor_bytes
from graphprof.meters.weights.packed import unpack

Args = Sequence[Any]
Formula = Callable[[Args, Any], int]  # Takes the operands, of which the positional ones come first, and the results.
Traffic = Callable[[Args, dict[str, Any], Any], int | None]

_STRIDED = torch.strided
_NO_DATA = frozenset({int, float, bool, str, type(None), torch.dtype, torch.device, torch.layout, torch.memory_format})
# They allocate, check, or change how memory is looked at.
_MOVES_NOTHING = re.compile(
    r"""(new_|_)?empty\w*|_efficientzerotensor|lift\w*|_lazy_clone|set_|resize(_as)?_|detach_|t_|transpose_
    |(un)?squeeze_|as_strided_|record_stream|_coalesced_|_?sparse_\w+_tensor\w*|_validate\w+|sym_constrain\w+
    |_(functional_)?assert\w+|_linalg_check_errors|streams\..*|inductor\..*|_c10d_functional\.(wait|_wrap)_tensor\w*""",
    re.VERBOSE,
)
# Their first operand only lends its shape, or is overwritten.
_FIRST_UNREAD = re.compile(
    r"""\w+_like|_?new_\w+|(_foreach_)?(fill|zero|copy)_?
    |(random|normal|uniform|bernoulli|exponential|cauchy|geometric|log_normal)_""",
    re.VERBOSE,
)


def size_of(value: Any) -> int:
    """The bytes under a tensor, a list of them or a kernel's packed weights. An expanded element counts once."""
    if isinstance(value, Tensor):
        if value.layout is not _STRIDED or value.is_nested or value.is_contiguous():
            return tensor_bytes(value)
        elements = reach = 1  # It reaches fewer places than it has elements if they overlap.
        for length, step in zip(value.shape, value.stride(), strict=True):
            if step:
                elements, reach = elements * length, reach + (length - 1) * step
        return min(elements, reach) * value.element_size()
    if isinstance(value, list | tuple):
        return _size_of_all(value)
    return _size_of_all(unpack(value)) if isinstance(value, torch.ScriptObject) else 0


def _size_of_all(values: Args) -> int:
    size = 0
    for value in values:
        if (kind := type(value)) in PLAIN and value.layout is _STRIDED and value.is_contiguous():
            size += value.nbytes
        elif kind not in _NO_DATA:
            size += size_of(value)
    return size


def _whole(a: Args, out: Any) -> int:
    is_square = len(a) > 1 and a[0] is a[1]  # `x * x` reads x once.
    return _size_of_all((*a[is_square:], *out) if type(out) is tuple else (*a[is_square:], out))


def _without_first(a: Args, out: Any) -> int:
    return _size_of_all((*a[1:], out))


def _lookup(elements: Callable[[Args, Any], int]) -> Formula:
    """Only so many elements of the first operand are read."""
    return lambda a, out: min(elements(a, out) * a[0].element_size(), size_of(a[0])) + _without_first(a, out)


def _packed_lookup(bits: int, scales: int) -> Formula:
    """Each row is kept with its scale and offset, in `scales` bytes."""
    return lambda a, out: a[1].numel() * (-(-out.shape[-1] * bits // 8) + scales) + _without_first(a, out)


def _packed_linear(weight_bytes: int) -> Formula:
    """From the shapes, since unpacking the weights takes far longer than the op."""
    return lambda a, out: a[0].shape[-1] * out.shape[-1] * weight_bytes + _size_of_all((a[0], a[1].bias(), out))


def _grouped(a: Args, out: Tensor) -> int:
    """A row meets one expert's matrix, so a few rows leave the other matrices unread."""
    unread = max(a[1].shape[0] - a[0].shape[0], 0) if (a[0].dim(), a[1].dim()) == (2, 3) else 0
    return _whole(a, out) - (unread and size_of(a[1]) * unread // a[1].shape[0])


def _update(elements: Callable[[Args], int], adds: bool = False) -> Formula:
    """Only so many elements of the first operand are written in place, and read too if it adds to them."""
    return lambda a, out: (1 + adds) * min(elements(a) * a[0].element_size(), size_of(a[0])) + _size_of_all(a[1:])


def _indexed(a: Args) -> int:
    """What a mask selects is told only by the values that are put there. One value is a masked fill."""
    indices = [index for index in a[1] if index is not None]
    if any(index.dtype in (torch.bool, torch.uint8) for index in indices):
        return a[2].numel() if a[2].numel() > 1 else a[0].numel()
    whole = [length for at, length in enumerate(a[0].shape) if at >= len(a[1]) or a[1][at] is None]
    return prod(torch.broadcast_shapes(*(index.shape for index in indices))) * prod(whole)


def _slices(a: Args) -> int:
    return a[2].numel() * a[0].numel() // max(a[0].shape[a[1]] if a[0].dim() else 1, 1)


_FORMULAS: dict[str, Formula] = {
    r"""embedding|index|_unsafe_(masked_)?index|index_select|gather|take|masked_select
    |(slice|select|narrow|diagonal|as_strided)_copy""": _lookup(lambda a, out: out.numel()),
    r"_embedding_bag(_forward_only)?": _lookup(lambda a, out: a[1].numel() * first(out).shape[-1]),
    r"nll_loss(2d)?_forward": _lookup(lambda a, out: a[1].numel()),
    r"trace": _lookup(lambda a, out: min(a[0].shape)),
    r"searchsorted": _lookup(lambda a, out: out.numel() * a[0].shape[-1].bit_length()),
    r"quantized\.embedding(_bag)?_byte(_rowwise_offsets)?": _packed_lookup(8, 8),
    r"quantized\.embedding(_bag)?_4bit(_rowwise_offsets)?": _packed_lookup(4, 4),
    r"quantized\.linear(_relu)?_dynamic_fp16": _packed_linear(2),
    r"quantized\.linear(_relu|_leaky_relu|_tanh)?(_dynamic)?": _packed_linear(1),
    r"_grouped_mm|_scaled_grouped_mm(_v2)?|transformers\.grouped_mm_fallback": _grouped,
    r"index_put_|_index_put_impl_": lambda a, out: _update(_indexed, len(a) > 3 and a[3])(a, out),
    r"index_(copy|fill)_": _update(_slices),
    r"index_(add|reduce)_": _update(_slices, adds=True),
    r"scatter_": _update(lambda a: a[2].numel()),
    r"scatter_(add|reduce)_": _update(lambda a: a[2].numel(), adds=True),
    r"embedding_renorm_": _update(lambda a: a[1].numel() * a[0].shape[-1], adds=True),
    r"put_": _update(lambda a: a[1].numel()),
    r"masked_scatter_": _update(lambda a: a[2].numel()),
}


def find(name: str, schema: torch.FunctionSchema | None) -> Traffic | None:
    """The function from an overload's arguments and results to its bytes. None if it moves none."""
    if _MOVES_NOTHING.fullmatch(name):
        return None
    usual = _without_first if _FIRST_UNREAD.fullmatch(name) else _whole
    formula = next((found for names, found in _FORMULAS.items() if re.fullmatch(names, name, re.VERBOSE)), usual)
    declared = schema.arguments if schema else []
    written = [(at, arg) for at, arg in enumerate(declared) if arg.alias_info and arg.alias_info.is_write]
    outs = {arg.name for _, arg in written if arg.kwarg_only}
    # An op that returns nothing, such as an optimizer's, has its results in its arguments.
    unreturned = [(at, arg.name) for at, arg in written] if schema and not schema.returns else []

    # Most arguments are settings that come after the operands, and looking at them would double the time taken.
    holds_data = [at + 1 for at, arg in enumerate(declared) if re.search("Tensor|classes", str(arg.type))]
    end = max(holds_data, default=0) if schema and formula is usual else None

    def traffic(args: Args, kwargs: dict[str, Any], out: Any) -> int | None:
        try:
            if unreturned:
                out = [args[at] if at < len(args) else kwargs.get(key) for at, key in unreturned]
            if not kwargs:
                return formula(args[:end], out)
            operands = (*args, *[value for key, value in kwargs.items() if key not in outs])
            return (_without_first if kwargs.get("beta") == 0 and "add" in name else formula)(operands, out)
        except Exception:  # A form of the op that the formula does not know. The model must run on regardless.
            return None

    return traffic
