"""ONNX Runtime. A session is one stage, whose weights and ops are read from its graph."""

from __future__ import annotations

import os
from collections.abc import Iterator
from typing import Any

import numpy as np

from graphprof.core.errors import import_extra
from graphprof.core.recording import Gap
from graphprof.discovery.adapters import register_adapter
from graphprof.discovery.costs import Call, OpInfo, WeightInfo
from graphprof.meters.onnx.feeds import RUN_METHODS, feed_of, plain_feed


def _unknown(reason: str) -> Gap:
    return Gap("onnx", "", f"An ONNX session's compute is unknown, since {reason}.", ("compute",))


def _estimate(reason: str) -> Gap:
    return Gap("onnx", "", f"An ONNX session's compute is an estimate, since {reason}.", estimates=("compute",))


def _unreadable(session: Any) -> Gap | None:
    path, data = session._model_path, session._model_bytes
    try:
        import_extra("onnx", "onnx")
    except ImportError as error:
        reason = str(error)
    else:
        if not (data or (path and os.path.exists(path))):
            reason = "its model file is gone; keep the file, or make the session from bytes"
        elif str(path).endswith(".ort") or (data or b"")[4:8] == b"ORTM":
            reason = "its model is in the ORT format; load the .onnx file instead"
        else:
            return None
    return Gap(
        "onnx", "", f"An ONNX session's weights and compute are unknown, since {reason}.", ("parameters", "compute")
    )


def _weights(session: Any) -> Iterator[WeightInfo | Gap]:
    if gap := _unreadable(session):
        yield gap
        return
    from graphprof.meters.onnx.graph import load
    from graphprof.meters.onnx.weights import weights_of

    yield from weights_of(load(session._model_path or session._model_bytes).graph)


def _traced_copy(session: Any) -> Any:
    """Or the gap that says why there is none."""
    if gap := _unreadable(session):
        return gap
    from graphprof.meters.onnx.session import TracedCopy

    return TracedCopy(session)


def _ops(call: Call) -> Iterator[OpInfo | Gap]:
    if call.method == "run_async":
        text = "run_async returns before its work is done, so the session's time is only that of handing the work over."
        yield Gap("onnx", "", text, ("time",))
    if _traced_copy not in call.cache:
        call.cache[_traced_copy] = _traced_copy(call.model)
    if isinstance(copy := call.cache[_traced_copy], Gap):
        yield copy
    elif call.method not in RUN_METHODS:
        yield _unknown(
            f"it ran inside its own {call.method}; keep the session as an attribute instead of subclassing it"
        )
    elif (ran := feed_of(call)) is None:
        yield _unknown("the shapes of inputs bound by address cannot be read; bind them with bind_ortvalue_input")
    elif (results := copy.run(list(ran.output_shapes), ran.inputs)) is None:
        yield _unknown("counting runs a copy of its graph on the CPU, which failed")
    else:
        yield from copy.trace.ops(results[0].tolist())
        if [np.shape(result) for result in results[1:]] != list(ran.output_shapes.values()):
            yield _estimate("its shapes changed when it was run again to count")
        elif ran.made_up_integers:
            yield _estimate("the values of inputs bound by address cannot be read; bind them with bind_ortvalue_input")


def _run(session: Any, *args: Any, **kwargs: Any) -> object:
    """Takes the arguments of `run`, or just the inputs: as a dict, by name or in order."""
    names_outputs = bool(args) and (args[0] is None or (type(args[0]) is list and all(type(n) is str for n in args[0])))
    if "input_feed" in kwargs or (names_outputs and len(args) > 1):
        return session.run(*args, **kwargs)
    return session.run(None, plain_feed(session, args, kwargs))


register_adapter(
    "onnxruntime.InferenceSession",
    entries=RUN_METHODS,
    children=lambda session: (),
    opaque=True,
    default_method="run",
    default_call=_run,
    weights=_weights,
    ops=_ops,
)
