"""The inputs of a call of an ONNX Runtime session, whichever way they were given."""

from __future__ import annotations

import inspect
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from graphprof.discovery.costs import Call

RUN_METHODS = ("run", "run_with_ort_values", "run_with_iobinding", "run_with_ortvaluevector", "run_async")


class Feed(NamedTuple):
    inputs: dict[str, object]
    output_shapes: dict[str, tuple[int, ...]]  # Of the tensors that the call gave, as far as they are known.
    made_up_integers: bool = False  # Whether some inputs, which may be lengths, have values other than the real ones.


def feed_of(call: Call) -> Feed | None:
    """None if the inputs cannot be had."""
    session = call.model
    signature = inspect.signature(getattr(session, call.method))
    given = signature.bind(*call.args, **call.kwargs).arguments
    if call.method == "run_with_iobinding":
        return _bound(session, given["iobinding"])
    if call.method == "run_with_ortvaluevector":
        feed = {name: given["feeds"][at] for at, name in enumerate(given["feed_names"])}
        outputs = {name: given["fetches"][at] for at, name in enumerate(given["fetch_names"])}
    else:
        feed = given["input_feed" if "input_feed" in given else "input_dict_ort_values"]
        names = given["output_names"] or [output.name for output in session.get_outputs()]
        outputs = dict(zip(names, call.result or (), strict=False))
    return Feed({name: _on_cpu(value) for name, value in feed.items()}, _shapes(outputs))


def _bound(session: Any, binding: Any) -> Feed | None:
    """A binding does not give its inputs back. For one bound by address, ones of the shape that it must have had."""
    inputs = dict(binding._numpy_obj_references)
    inputs.update({name: _on_cpu(value) for name, value in vars(binding).get("_bound_inputs", {}).items() if value})
    values = binding.get_outputs()
    names = vars(binding).get("_bound_outputs") or [output.name for output in session.get_outputs()]
    outputs = _shapes(dict(zip(names, values, strict=True))) if len(names) == len(values) else {}
    shapes, sizes = {**_shapes(inputs), **outputs}, dict[object, int]()
    for declared in (*session.get_inputs(), *session.get_outputs()):
        sizes.update(zip(declared.shape, shapes.get(declared.name, ()), strict=False))
    missing = [declared for declared in session.get_inputs() if declared.name not in inputs]
    for declared in missing:
        shape: list[Any] = [size and sizes.get(size) if type(size) is not int else size for size in declared.shape]
        if None in shape:
            return None
        inputs[declared.name] = np.ones(shape, _dtype(declared))
    return Feed(inputs, outputs, any(np.dtype(_dtype(declared)).kind != "f" for declared in missing))


def _is_tensor_value(value: Any) -> bool:
    return type(value).__name__ == "OrtValue" and value.is_tensor()


def _on_cpu(value: Any) -> object:
    return value.numpy() if _is_tensor_value(value) else value


def _shapes(values: Mapping[str, Any]) -> dict[str, tuple[int, ...]]:
    tensors = {name: value for name, value in values.items() if type(value) is np.ndarray or _is_tensor_value(value)}
    return {name: value.shape if type(value) is np.ndarray else tuple(value.shape()) for name, value in tensors.items()}


def _dtype(declared: Any) -> str:
    name = declared.type.removeprefix("tensor(").removesuffix(")")
    return {"float": "float32", "string": "object"}.get(name, name)


def plain_feed(session: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, object]:
    """From one dict, or from inputs in the graph's order and by name. Torch tensors become arrays."""
    names = [declared.name for declared in session.get_inputs()]
    if len(args) > len(names):
        raise TypeError(f"got {len(args)} inputs for a session that has {len(names)}: {', '.join(names)}")
    named = args[0] if len(args) == 1 and isinstance(args[0], Mapping) else dict(zip(names, args, strict=False))
    return {
        name: value.numpy(force=True) if hasattr(value, "detach") else value
        for name, value in {**named, **kwargs}.items()
    }
