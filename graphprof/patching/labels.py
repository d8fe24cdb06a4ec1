"""Stages' names in the trace of a torch.profiler that the user is running."""

from __future__ import annotations

import functools
from typing import Any

from graphprof.patching.process import Shared, Undo, patch_everywhere
from graphprof.tracing.objects import Function
from graphprof.tracing.torchstate import loaded_torch

_open: dict[object, tuple[Any, Undo]] = {}  # torch's handle of each label, and the end of its use of the patch.


def begin_label(name: str) -> Undo:
    """Gives the function that ends it."""
    key, release = object(), _ending_with_profiler.use()
    _open[key] = loaded_torch()._C._autograd._record_function_with_args_enter(name), release
    return functools.partial(_end, key)


def _end(key: object) -> None:
    if label := _open.pop(key, None):
        loaded_torch()._C._autograd._record_function_with_args_exit(label[0])
        label[1]()


def _exit(original: Function) -> Function:
    @functools.wraps(original)
    def exit(*args: object) -> object:
        """A label that ended in a later recording, as a schedule makes them, would write to freed memory."""
        for key in list(_open):
            _end(key)
        return original(*args)

    return exit


_ending_with_profiler = Shared(lambda: [patch_everywhere(loaded_torch().autograd.profiler.profile, "__exit__", _exit)])
