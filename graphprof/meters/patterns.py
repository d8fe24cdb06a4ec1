"""Counting the ways of calling a model that waste time: autograd, training mode, padding and loops.

Whether a loop could be a batch is found by following the data. All that the third call of a loop writes is marked, and
so is all that is computed from it. If the fourth call reads none of that, it did not need the third.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from weakref import WeakSet, ref

import torch
from msgspec.structs import replace
from torch import Tensor
from torch.nn import Parameter

from graphprof.core.recording import Metering, Path
from graphprof.meters.backward import in_backward
from graphprof.meters.dispatch import Op, unwatched
from graphprof.meters.tally import MeteredCall, Tally
from graphprof.tracing.shapes import arrays_in

_MARKED_CALL = 3  # Many blocks call one activation two or three times.
_DROPOUT = ("bernoulli_", "native_dropout")
_BATCH_NORM = ("native_batch_norm", "cudnn_batch_norm", "miopen_batch_norm")
_MASKS = {"attention_mask": False, "src_key_padding_mask": True}  # By argument, the value that marks padding.


class _Trial:
    """From the start of one call of a loop to the end of the next."""

    def __init__(self, first: MeteredCall) -> None:
        self.first = first
        self.second: MeteredCall | None = None
        self.marked: WeakSet[torch.UntypedStorage] = WeakSet()
        self.has_python_data = False  # That may have come from the first result, unseen.


class Training:
    """Tells of a backward pass that ran outside `metering()`, by the gradients or the weights that it changed."""

    def __init__(self) -> None:
        self._weights: dict[int, tuple[ref[Tensor], tuple[int, ...]]] = {}

    def reset(self) -> None:
        self._weights.clear()

    def watch(self, operands: Iterable[Tensor]) -> None:
        for operand in operands:
            weight = operand if operand._base is None else operand._base
            if isinstance(weight, Parameter) and id(weight) not in self._weights and not weight.is_inference():
                self._weights[id(weight)] = ref(weight), _versions(weight)

    def completed(self, paths: tuple[Path, ...]) -> tuple[Path, ...]:
        """If there was one, each op that autograd recorded has had its backward op."""
        watched = [(weight(), versions) for weight, versions in list(self._weights.values())]
        if all(weight is None or _versions(weight) == versions for weight, versions in watched):
            return paths
        return tuple(replace(path, metering=_with_backward(path.metering)) for path in paths)


def _with_backward(metering: Metering) -> Metering:
    counts = metering.patterns
    return replace(metering, patterns=replace(counts, backward_ops=counts.backward_ops or counts.autograd_ops))


def _versions(weight: Tensor) -> tuple[int, ...]:
    return (weight._version,) if weight.grad is None else (weight._version, id(weight.grad), weight.grad._version)


class PatternMeter:
    def __init__(self, training: Training) -> None:
        self._training = training
        self._loops: dict[MeteredCall, dict[Tally, int]] = {}  # How often each open call has called each path.
        self._trials: dict[Tally, _Trial] = {}

    def on_start(self, call: MeteredCall, args: Sequence[object], kwargs: Mapping[str, object]) -> None:
        tally = call.tally
        if kwargs or (args and isinstance(args[0], dict)):
            _count_padding(tally, kwargs or args[0], args)  # type: ignore[arg-type]
        if call.caller is None or not call.caller.is_open:
            return
        loop = self._loops.setdefault(call.caller, {})
        loop[tally] = loop.get(tally, 0) + 1
        if loop[tally] == _MARKED_CALL:
            self._trials.setdefault(tally, _Trial(call))
        elif (trial := self._trials.get(tally)) and trial.second is None and not trial.first.is_open:
            trial.second, given = call, arrays_in([*args, *kwargs.values()])
            trial.has_python_data |= not given or not all(isinstance(array, Tensor) for array in given)

    def on_end(self, call: MeteredCall) -> None:
        self._loops.pop(call, None)
        for tally, trial in list(self._trials.items()) if self._trials else ():
            if call is trial.second or call is trial.first.caller:
                self._trials.pop(tally, None)
                tally.patterns["independent_loops"] += call is trial.second and not trial.has_python_data

    def on_op(self, op: Op, args: Sequence[object], outputs: Sequence[Tensor], call: MeteredCall) -> None:
        counts = call.tally.patterns
        if in_backward():
            counts["backward_ops"] += 1
        elif torch.is_grad_enabled() and (followed := [a for a in args if isinstance(a, Tensor) and a.requires_grad]):
            counts["autograd_ops"] += 1
            self._training.watch(followed)
        # Instance norm is a batch norm too, but keeps no running mean.
        if op.name in _DROPOUT or (op.name in _BATCH_NORM and args[3] is not None and args[5]):
            counts["training_ops"] += 1
        for tally, trial in list(self._trials.items()) if self._trials else ():
            if trial.first.is_open:
                trial.marked.update(_storages(outputs))
            elif any(storage in trial.marked for storage in _storages(arrays_in(args[: op.operands]))):
                trial.marked.update(_storages(outputs))
                if trial.second and self._trials.pop(tally, None):
                    tally.patterns["chained_loops"] += 1
            elif op.name == "lift_fresh" and trial.second is None:
                trial.has_python_data = True


def _storages(tensors: Iterable[object]) -> list[torch.UntypedStorage]:
    try:
        return [t.untyped_storage() for t in tensors if isinstance(t, Tensor) and t.layout is torch.strided]
    except RuntimeError:  # Inside vmap, a tensor only stands for a real one.
        return []


def _count_padding(tally: Tally, named: Mapping[str, object], args: Sequence[object]) -> None:
    for name, padding in _MASKS.items():
        mask = named.get(name)
        if type(mask) is not Tensor or mask.is_meta or mask.is_nested or mask.dim() != 2 or mask.is_floating_point():
            continue
        with unwatched():
            # A mask that is longer than the input is of a cache, whose padding is not computed again.
            inputs = [x for x in (*args, *named.values()) if isinstance(x, Tensor) and not x.is_nested]
            if any(x is not mask and sorted(x.shape[:2]) == sorted(mask.shape) for x in inputs):
                try:
                    marked = int(mask.count_nonzero())
                except RuntimeError:  # It has no values here, as under vmap or a fake mode.
                    return
                tally.patterns["positions"] += mask.numel()
                tally.patterns["padded_positions"] += marked if padding else mask.numel() - marked
