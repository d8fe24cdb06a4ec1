"""Running a traced copy of an ONNX Runtime session."""

from __future__ import annotations

import os
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import onnxruntime as ort

from graphprof.meters.onnx import graph
from graphprof.meters.onnx.trace import Trace

_DATA_FOLDER = "session.model_external_initializers_file_folder_path"


class TracedCopy:
    """A second session, on the CPU, whose graph also gives the shapes that ran. The user's session is never changed."""

    def __init__(self, session: Any) -> None:
        source = session._model_path or session._model_bytes
        types = graph.element_types(graph.load(source))
        model = graph.load(source)
        self.trace = Trace(model, types)
        options = session._sess.session_options  # A new copy each time, with any initializers that the user added.
        options.optimized_model_filepath, options.enable_profiling, options.log_severity_level = "", False, 4
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.execution_order = ort.ExecutionOrder.PRIORITY_BASED  # Shapes first, so that their tensors are freed.
        options.enable_cpu_mem_arena = False
        if session._model_path:
            folder = graph.relocate_external_data(model, os.path.dirname(os.path.abspath(source)))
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
        quiet = ort.RunOptions()
        quiet.log_severity_level = 4
        with suppress(Exception):  # Through the class, or the copy would be found as a model that runs.
            return self.session and ort.InferenceSession.run(self.session, [self.trace.output, *names], feed, quiet)
        return None
