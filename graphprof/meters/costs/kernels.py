"""Which ops torch runs as other ops. The meters count the parts of those, and never the op itself."""

from __future__ import annotations

import torch
from torch._ops import OpOverload

_BACKENDS = [
    kind + device
    for kind in ("", "NestedTensor", "Quantized", "Sparse", "SparseCsr")
    for device in ("CPU", "CUDA", "MPS", "XPU", "Meta")
    if torch._C._parse_dispatch_key(kind + device) is not None
]


def _is_dispatched(overload: OpOverload) -> bool:
    """An overload that only TorchScript knows never reaches the dispatcher."""
    return torch._C._dispatch_has_kernel(overload.name())


def has_kernel(overload: OpOverload, key: str) -> bool:
    return _is_dispatched(overload) and torch._C._dispatch_has_kernel_for_dispatch_key(overload.name(), key)


def composite_exceptions(overload: OpOverload) -> list[str] | None:
    """For an op that runs as other ops, the backends on which it does not. None for any other op."""
    if not has_kernel(overload, "CompositeImplicitAutograd"):
        return None
    nested = has_kernel(overload, "CompositeImplicitAutogradNestedTensor")
    return [key for key in _BACKENDS if has_kernel(overload, key) or (nested and key.startswith("Nested"))]


def never_reaches_a_rule(overload: OpOverload) -> bool:
    exceptions = composite_exceptions(overload)
    return not _is_dispatched(overload) or (exceptions is not None and {"CPU", "CUDA"}.isdisjoint(exceptions))
