"""Noticing the work that torch's dispatcher never sees: in NumPy, or in a Triton or C++ kernel.

There are three signs of it. Memory that no seen op has written is read or returned. A weight is handed out, and
no op uses it. Or a layer hands a tensor to NumPy and takes numbers back. The code of a pipeline computes in NumPy
if it hands a tensor over and then has new numbers, or has a matrix at hand.
"""

from __future__ import annotations

import functools
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from types import FrameType
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from graphprof.core.recording import NO_PARENT, Gap, Recording
from graphprof.discovery.adapters import adapter_for, integrated_packages
from graphprof.discovery.nodes import Found
from graphprof.meters.dispatch import Op
from graphprof.meters.memory import PLAIN, tensors_held
from graphprof.meters.tally import MeteredCall
from graphprof.patching.process import Shared, Undo, patch_everywhere
from graphprof.tracing.objects import Function
from graphprof.tracing.shapes import arrays_in

OnExport = Callable[[Tensor, str], None]

_ACCUMULATING = ("add_", "sub_", "mul_", "div_")  # They read what they write.
_REMEDY = "so its compute is not all counted: make that work a torch custom op, and give it a graphprof.register_rule."
_PASSING_ON = ("graphprof", "torch", "numpy")
_NEGLIGIBLE = 1e-4  # Of the counted MACs.
_listeners: list[OnExport] = []


def _storages(arrays: Iterable[object]) -> list[torch.UntypedStorage]:
    dense = [array for array in arrays if isinstance(array, Tensor) and type(array) in PLAIN]
    return [t.untyped_storage() for t in dense if t.layout is torch.strided and torch._C._has_storage(t) and t.numel()]


def _is_computed(array: object) -> bool:
    """Whether it is an array of floats that is no mere view of a tensor."""
    is_floats = isinstance(array, np.ndarray) and array.dtype.kind == "f"
    while isinstance(array, np.ndarray):
        array = array.base
    return is_floats and not isinstance(array, Tensor)


def _programs_frame() -> FrameType | None:
    """That of the code which asks. None for a library that graphprof knows, whose adapters say where it computes."""
    frame: FrameType | None = sys._getframe(1)
    while frame and (package := str(frame.f_globals.get("__name__")).partition(".")[0]) in _PASSING_ON:
        frame = frame.f_back
    return None if package in integrated_packages() else frame


def _has_a_global_matrix(frame: FrameType) -> bool:
    """Whether its function names one, such as a search index."""
    values = map(frame.f_globals.get, frame.f_code.co_names)
    return any(isinstance(value, np.ndarray) and value.ndim > 1 and _is_computed(value) for value in values)


class UnseenWork:
    def __init__(self, nodes: Sequence[Found]) -> None:
        self._nodes = nodes
        self.unwritten: WeakKeyDictionary[torch.UntypedStorage, int] = WeakKeyDictionary()  # With who allocated it.
        self._weights: WeakKeyDictionary[torch.UntypedStorage, int] | None = None  # With their ids.
        self._addressed: dict[int, int] = {}  # The node that took the address of each weight, by its id.
        self._signs: dict[int, str] = {}  # By node.
        self._exported = Counter[int]()  # The floats that each node's present call has handed to NumPy.
        self.in_numpy: set[int] = set()  # The nodes, other than torch modules, that compute there.

    def forget_weights(self) -> None:
        self._weights = None

    def after_op(
        self, op: Op, args: Sequence[object], kwargs: Mapping[str, object], results: Sequence[Tensor], call: MeteredCall
    ) -> None:
        if op.name == "lift_fresh":
            if call.has_exported and results[0].is_floating_point():
                self._note_numpy(call)
                if self._nodes[call.node].is_module:
                    self._signs.setdefault(call.node, "computes in NumPy")
        elif op.leaves_unwritten:
            numbers = [tensor for tensor in results if tensor.dtype != torch.int64]  # torch fills in lengths unseen.
            self.unwritten.update(dict.fromkeys(_storages(numbers), call.node))
        else:
            if op.name not in _ACCUMULATING:  # Collectives and others' ops do not always declare what they write.
                self._take(arrays_in([args if "." in op.name else results, kwargs.get("out")]))
            if not op.is_free:
                self.on_read(arrays_in(args[kwargs.get("beta") == 0 :]))

    def on_return(self, result: object, call: MeteredCall) -> None:
        if isinstance(result, Tensor | tuple):
            self.on_read(arrays_in(result))
        exported = self._exported[call.node]
        # As many numbers as went out have most likely been joined or scaled, which takes no MACs.
        if call.has_exported and sum(a.size for a in arrays_in(result) if _is_computed(a)) not in (0, exported):
            self._note_numpy(call)
        self._exported.pop(call.node, None)

    def _note_numpy(self, call: MeteredCall) -> None:
        is_its_own = call.last_child == NO_PARENT or self._nodes[call.last_child].is_module  # Not a stage's.
        if is_its_own and call.node in self._exported and not self._nodes[call.node].is_module:
            self.in_numpy.add(call.node)

    def on_read(self, arrays: Iterable[object]) -> None:
        for node in self._take(arrays):
            self._signs.setdefault(node, "gets a result from a kernel that torch does not see")

    def _take(self, arrays: Iterable[object]) -> list[int]:
        return [node for storage in _storages(arrays) if (node := self.unwritten.pop(storage, None)) is not None]

    def on_export(self, tensor: Tensor, method: str, call: MeteredCall, usage: dict[int, bool]) -> None:
        if self._weights is None:
            weights = [p for node in self._nodes for _, module in node.modules() for p in module._parameters.values()]
            weights += [parameter for node in self._nodes for _, parameter in node.parameters()]
            self._weights = WeakKeyDictionary({storage: id(p) for p in weights for storage in _storages([p])})
        call.has_exported |= method == "numpy"
        if method == "numpy" and tensor.is_floating_point() and (frame := _programs_frame()):
            self._exported[call.node] += tensor.numel()
            if _has_a_global_matrix(frame):
                self._note_numpy(call)
        for key in filter(None, map(self._weights.get, _storages([tensor]))):
            if method == "numpy":
                self._signs.setdefault(call.node, "hands weights to NumPy")
                usage[key] = True
            else:  # That alone means little: a recurrent layer compares its weights' addresses.
                self._addressed[key] = call.node

    def negligible(self, recording: Recording) -> set[int]:
        """The pipelines whose NumPy matrices are too small to matter, for when no timing tells."""
        most = _NEGLIGIBLE * sum(op.macs for path in recording.paths for op in path.metering.ops)
        found = set()
        for index, node in enumerate(recording.nodes):
            if node.opaque and node.declares and (model := self._nodes[index].model()) is not None:
                elements = sum(array.size for array in tensors_held(model, np.ndarray))
                if 0 < elements < most and not getattr(adapter_for(type(model)), "opaque", None):
                    found.add(index)
        return found

    def gaps(self, usage: Mapping[int, bool]) -> tuple[dict[int, bool], list[Gap]]:
        """Also gives `usage` with all the weights that unseen work may have used."""
        unused = {key: node for key, node in self._addressed.items() if not usage.get(key, True)}
        signs = dict.fromkeys(unused.values(), "hands weights to a kernel that torch does not see") | self._signs
        own = [
            id(p) for node in signs for _, module in self._nodes[node].modules() for p in module._parameters.values()
        ]
        names = {node: self._nodes[node].name for node in signs}
        gaps = [
            Gap("unseen_kernel", name, f"{name} {signs[node]}, {_REMEDY}", ("compute",)) for node, name in names.items()
        ]
        return {**usage, **dict.fromkeys([*unused, *own], True)}, gaps


def _announcing(name: str, original: Function) -> Function:
    @functools.wraps(original)
    def export(tensor: Tensor, /, *args: object, **kwargs: object) -> object:
        for listener in () if torch.compiler.is_dynamo_compiling() else _listeners[:]:
            listener(tensor, name)
        return original(tensor, *args, **kwargs)

    return export


_patches = Shared(
    lambda: [patch_everywhere(Tensor, name, functools.partial(_announcing, name)) for name in ("numpy", "data_ptr")]
)


def on_exports(listener: OnExport) -> Undo:
    """Tell it of each tensor whose memory is handed out, and by which method. Triton asks for `data_ptr`."""
    return _patches.use_for(_listeners, listener)
