"""ONNX Runtime. A session is one stage, whose weights and ops are read from its graph."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from graphprof.core.errors import import_extra
from graphprof.core.recording import Gap
from graphprof.discovery.adapters import register_adapter
from graphprof.discovery.costs import Call, OpInfo, WeightInfo
from graphprof.meters.onnx.feeds import RUN_METHODS, feed_of, plain_feed

_DATA_FOLDER = "session.model_external_initializers_file_folder_path"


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
    from graphprof.meters.onnx import graph as onnx_graph
    from graphprof.meters.onnx import weights as onnx_weights

    yield from onnx_weights.weights_of(onnx_graph.load(session._model_path or session._model_bytes).graph)


class _TracedCopy:
    """A second session, on the CPU, whose graph also gives the shapes that ran. The user's session is never changed."""

    def __init__(self, session: Any) -> None:
        import onnxruntime as ort

        from graphprof.meters.onnx import graph as onnx_graph
        from graphprof.meters.onnx import trace as onnx_trace

        source = session._model_path or session._model_bytes
        types = onnx_graph.element_types(onnx_graph.load(source))
        model = onnx_graph.load(source)
        self.trace = onnx_trace.Trace(model, types)
        options = session._sess.session_options  # A new copy each time, with any initializers that the user added.
        options.optimized_model_filepath, options.enable_profiling, options.log_severity_level = "", False, 4
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.execution_order = ort.ExecutionOrder.PRIORITY_BASED  # Shapes first, so that their tensors are freed.
        options.enable_cpu_mem_arena = False
        if session._model_path:
            folder = onnx_graph.relocate_external_data(model, os.path.dirname(os.path.abspath(source)))
            options.add_session_config_entry(_DATA_FOLDER, folder)
        choices = [options]
        # Only the user's own options have their custom ops. They serve if they make the session write no file.
        if (own := session._sess_options_initial) and not (own.optimized_model_filepath or own.enable_profiling):
            choices.append(own)
        self.session = None
        for choice in choices:
            with suppress(Exception):  # ONNX Runtime's errors have no common base.
                self.session = ort.InferenceSession(
                    model.SerializeToString(), choice, ["CPUExecutionProvider"], enable_fallback=False
                )
                break

    def run(self, names: list[str], feed: Mapping[str, object]) -> list[Any] | None:
        """The trace, and then the outputs. None if the CPU cannot run the graph."""
        import onnxruntime as ort

        quiet = ort.RunOptions()
        quiet.log_severity_level = 4
        with suppress(Exception):  # Through the class, or the copy would be found as a model that runs.
            return self.session and ort.InferenceSession.run(self.session, [self.trace.output, *names], feed, quiet)
        return None


def _ops(call: Call) -> Iterator[OpInfo | Gap]:
    if call.method == "run_async":
        text = "run_async returns before its work is done, so the session's time is only that of handing the work over."
        yield Gap("onnx", "", text, ("time",))
    if _TracedCopy not in call.cache:
        call.cache[_TracedCopy] = _unreadable(call.model) or _TracedCopy(call.model)
    if isinstance(copy := call.cache[_TracedCopy], Gap):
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
