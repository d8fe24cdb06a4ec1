"""Questions about torch that have an answer without importing it."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from typing import Any


def loaded_torch() -> Any:
    """torch if the program has imported it, else None: no model can be using it then."""
    torch = sys.modules.get("torch")
    return torch if hasattr(torch, "compiler") else None


def compiling_test() -> Callable[[], bool]:
    """`is_compiling` would also be true on threads that have nothing to do with the compilation."""
    torch = loaded_torch()
    return torch.compiler.is_dynamo_compiling if torch else bool


def is_no_real_call(torch: Any, args: Sequence[object]) -> bool:
    """Whether a root call is only being traced, for export or by fx, or is a checkpoint's replay during backward."""
    # The flag is the whole process's. Only the exporting thread has a dispatch mode to go with it.
    exporting = torch.compiler.is_exporting() and torch._C._len_torch_dispatch_stack() > 0
    return exporting or torch._C._current_graph_task_id() != -1 or (len(args) > 0 and type(args[0]) is torch.fx.Proxy)
