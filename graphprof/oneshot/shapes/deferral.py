"""A dispatch mode that puts large ops on a tape, in place of running them.

Small ops with known values run at once, so a model may ask what is in its mask. If it asks for any other value, the
tape is run and the model goes on. Its own code thus runs once, and takes the branches that it always would.
"""

from __future__ import annotations

import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial, wraps
from typing import Any

import torch
from torch import Tensor

from graphprof.meters.dispatch import Op, Watcher, op_of, pop_mode, push_mode
from graphprof.oneshot.shapes.inference import Inference, Result, is_plain
from graphprof.oneshot.shapes.tape import Layout, Tape, leaves, map_leaves
from graphprof.patching.process import Shared, patch_everywhere
from graphprof.tracing.objects import Function

# The most elements of a small tensor. Tokens, positions and masks get more room, since models read those.
_SMALL_FLOATS, _SMALL_INTEGERS = 1 << 16, 1 << 22
_MOST_READS = 3  # A model that goes on reading values is quicker without a tape.
_STATISTICS = {"running_mean", "running_var"}  # They would be put back anyway.
_NEED_MEMORY = ("resize_", "resize_as_", "set_")
_EXPORTS = ("tolist", "numpy", "data_ptr", "__dlpack__", "__repr__", "__deepcopy__", "__reduce_ex__", "share_memory_")


def _is_small(layout: Layout) -> bool:
    return layout.shape.numel() <= (_SMALL_FLOATS if layout.dtype.is_floating_point else _SMALL_INTEGERS)


def _leaves_values(op: Op, func: Any, args: Any) -> bool:
    """Whether it touches no values, or only through other ops."""
    is_view = op.is_view or (torch.Tag.inplace_view in func.tags and op.name not in _NEED_MEMORY)
    return is_view or op.name == "lift_fresh" or (op._composite and op._decomposes(args))


class _Reading(Watcher):
    """For graphprof's own ops, as when it counts a mask's padding or copies a weight. None of them is put off."""

    def __init__(self, tape: Tape) -> None:
        super().__init__(lambda *_: None)
        self._tape = tape

    def when_unwatched(self) -> _Reading:
        return _Reading(self._tape)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        op = op_of(func)
        if types or op.operands is None or not _leaves_values(op, func, args):
            with torch._C.DisableTorchFunction():
                if (out := self._before(op, func, types, args, kwargs or {})) is not NotImplemented:
                    return out
        return super().__torch_dispatch__(func, types, args, kwargs)

    def _before(self, op: Op, func: Any, types: Any, args: Any, kwargs: Any) -> Any:
        """Gives `NotImplemented` if the op is to run now, once it can."""
        if any(map(self._tape.lacks_values, leaves(Tensor, (args, kwargs)))):
            self._tape.run()
        return NotImplemented


class _Deferral(_Reading):
    def __init__(self, tape: Tape) -> None:
        super().__init__(tape)
        self.on_op, self._infer, self._reads = self._note_results, Inference(), 0

    def _note_results(self, op: Op, args: object, kwargs: object, out: object) -> None:
        if op.allocates:
            self._tape.made.update(tensor.untyped_storage() for tensor in filter(is_plain, leaves(Tensor, out)))

    def before_export(self, tensor: Tensor) -> None:
        if self._tape.lacks_values(tensor):
            self._read()
        if is_plain(tensor) and torch._C._has_storage(tensor):
            self._tape.exported.add(tensor.untyped_storage())

    def _read(self) -> None:
        self._reads += bool(self._tape.placeholders)
        self._tape.run()

    def stop(self) -> None:
        self._reads = _MOST_READS
        self._tape.run()

    def _before(self, op: Op, func: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if types or op.operands is None:  # A tensor subclass, or an op that runs functions.
            self.stop()
        if self._reads >= _MOST_READS:
            return NotImplemented
        tape, tensors = self._tape, leaves(Tensor, (args, kwargs))
        targets = {name: args[at] if at < len(args) else kwargs.get(name) for at, name in op.writes}
        written = leaves(Tensor, targets)
        lacks_values = op.name == "set_" or any(map(tape.lacks_values, tensors))
        must_run = (
            op.name in _NEED_MEMORY
            or (op.name == "embedding" and self._is_out_of_range(*args[:2]))
            or not all(map(tape.may_empty, leaves(Tensor, [targets[name] for name in targets.keys() - _STATISTICS])))
        )
        if not must_run and (out := self._infer(func, args, kwargs)) is not NotImplemented:
            layouts = [*map(Layout.of, tensors), *(result.layout for result in leaves(Result, out))]
            if lacks_values or not all(map(_is_small, layouts)):
                out = map_leaves(Result, partial(self._result, tensors), out)
                tape.append(func, (args, kwargs), written, leaves(Tensor, out))
                return out
        if lacks_values:
            self._read()
        for tensor in filter(is_plain, written):
            tape.before_write(tensor)
        return NotImplemented

    def _result(self, operands: Sequence[Tensor], result: Result) -> Tensor:
        return self._tape.placeholder(*result[:2]) if result.operand is None else operands[result.operand]

    def _is_out_of_range(self, table: Tensor, ids: Tensor) -> bool:
        """The real op must raise then, as it does for more positions than a model has."""
        return not self._tape.lacks_values(ids) and bool(ids.numel() and (ids.min() < 0 or ids.max() >= len(table)))


_active = threading.local()


def _stop(_: object) -> None:
    if mode := getattr(_active, "mode", None):
        mode.stop()


def _export(tensor: Tensor) -> None:
    if mode := getattr(_active, "mode", None):
        mode.before_export(tensor)


def _first(action: Function, original: Function) -> Function:
    @wraps(original)
    def patched(self: object, /, *args: object, **kwargs: object) -> object:
        if not torch.compiler.is_dynamo_compiling():
            action(self)
        return original(self, *args, **kwargs)

    return patched


def _patch() -> list[Any]:
    """These reach a tensor's memory without an op, or hand work to a thread that the mode does not cover."""
    reading, stopping = partial(_first, _export), partial(_first, _stop)
    return [
        *(patch_everywhere(Tensor, name, reading) for name in _EXPORTS),
        patch_everywhere(threading.Thread, "start", stopping),
        patch_everywhere(ThreadPoolExecutor, "submit", stopping),
        patch_everywhere(torch.nn.Module, "register_parameter", stopping),  # A new model's state is put back by value.
    ]


_patches = Shared(_patch)


@contextmanager
def deferring(tape: Tape) -> Iterator[None]:
    """On this thread."""
    with ExitStack() as stack:
        mode = _Deferral(tape)
        stack.callback(_patches.use())
        stack.callback(setattr, _active, "mode", getattr(_active, "mode", None))
        _active.mode = mode
        push_mode(mode)
        stack.callback(pop_mode, None)
        yield
