"""`summary` and `profile`: attach, run, report and detach."""

from __future__ import annotations

import inspect
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from typing import Any

import torch
from msgspec.structs import replace

from graphprof.attachment import Attachment
from graphprof.core.errors import check_choice
from graphprof.discovery.adapters import names_of
from graphprof.oneshot.guess import guess_shape, make_up
from graphprof.oneshot.inputs import Copier
from graphprof.oneshot.latency import Schedule, time_runs
from graphprof.oneshot.placement import device_waiter, input_device
from graphprof.oneshot.state import preserved
from graphprof.oneshot.subject import Runner, lengths_in, modules_in, needs_arguments, subject_of
from graphprof.options import checked_options
from graphprof.report import Report
from graphprof.tracing.shapes import describe_arguments

_TRAINING = {"eval": False, "train": True, "as-is": None}
_PROFILER_OPTIONS = list(inspect.signature(checked_options).parameters)


def summary(
    model: object,
    args: object = (),
    kwargs: Mapping[str, object] | None = None,
    *,
    method: str | None = None,
    input_shape: object = None,
    dtype: object = None,
    mode: str = "eval",
    **options: Any,
) -> Report:
    """Count parameters, FLOPs and memory in one run, and leave the model and the inputs as they were.

    model: anything that `Profiler` takes, or a function.
    args: a tuple is the positional arguments; anything else is one argument.
    method: the method to call, such as "generate".
    input_shape, dtype: make up the input instead. With no input at all, a common model's is guessed.
    mode: "eval" without grad, "train" with grad, or "as-is".
    options: those of `Profiler`.
    """
    return _measure(model, args, kwargs, method, input_shape, dtype, mode, options, None)


def profile(
    model: object,
    args: object = (),
    kwargs: Mapping[str, object] | None = None,
    *,
    method: str | None = None,
    input_shape: object = None,
    dtype: object = None,
    mode: str = "eval",
    warmup: int | None = None,
    repeats: int | None = None,
    max_time_s: float | None = None,
    **options: Any,
) -> Report:
    """Do as `summary` does, after warm-up and timed runs. The latency is that of the model without graphprof.

    warmup: runs that are not recorded. By default 3, or fewer if they take a fifth of the time budget.
    repeats: timed runs. By default, until the median is steady or `max_time_s` (5) has passed. Where timing every
        layer would slow the model down, a few more runs find how the time divides among the layers.
    """
    schedule = Schedule.checked(warmup, repeats, max_time_s)
    return _measure(model, args, kwargs, method, input_shape, dtype, mode, options, schedule)


@contextmanager
def _explaining(made_up: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if not made_up:
            raise
        cause = f"{type(error).__name__}: {error}"
        remedy = "Pass a real input, or the right input_shape= and dtype=."
        raise ValueError(f"the model failed on the made-up input {made_up} ({cause}). {remedy}") from error


def _measure(
    model: object,
    args: object,
    kwargs: Mapping[str, object] | None,
    method: str | None,
    input_shape: object,
    dtype: object,
    mode: str,
    options: dict[str, Any],
    schedule: Schedule | None,
) -> Report:
    check_choice("mode", mode, _TRAINING)
    for option in options:
        check_choice("option", option, ["kwargs", "method", "input_shape", "dtype", "mode", *_PROFILER_OPTIONS])
    if kwargs is not None and not isinstance(kwargs, Mapping):
        raise TypeError(f"kwargs must be a mapping, not a {type(kwargs).__name__}: several arguments go in one tuple")
    # A named tuple, such as a PackedSequence, is a value of its own.
    arguments = args if type(args) is tuple else (args,), dict(kwargs or {})
    subject = subject_of(model, method, arguments)
    root, entry = subject.calls[0]
    if input_shape is not None and arguments[0]:
        raise ValueError("pass either an input or input_shape, not both")
    if dtype is not None and input_shape is None and any(arguments):
        raise ValueError("dtype applies to a made-up input: convert a real one yourself")
    settings = {
        "name": subject.name,
        **options,
        "methods": (*names_of("methods", options.get("methods", ())), *subject.methods),
    }

    if modules_given := modules_in(subject, arguments):
        settings["dependencies"] = {**modules_given, **(options.get("dependencies") or {})}

    with ExitStack() as stack:
        attachment = stack.enter_context(closing(Attachment.of(subject.model, checked_options(**settings))))
        runner = stack.enter_context(closing(Runner()))
        attachment.tracer.one_run_at_a_time = True
        nodes = attachment.catalog.nodes
        modules = [module for node in nodes for _, module in node.modules()]
        if input_shape is None and not any(arguments) and needs_arguments(root, entry):
            input_shape = guess_shape(root, entry)
            if input_shape is None:
                raise ValueError(f"cannot guess an input for {nodes[0].name}: pass one, or input_shape= and dtype=")
        grad = torch.is_grad_enabled() if mode == "as-is" else mode == "train"
        with preserved(modules, _TRAINING[mode]), torch.set_grad_enabled(grad):
            made_up = ""
            if input_shape is not None:
                positional, named = make_up(root, modules, input_shape, dtype)
                made_up, arguments = (describe_arguments(positional, named), (positional, {**arguments[1], **named}))
            wait_for_devices = device_waiter(nodes)
            copy = Copier(
                input_device(root, nodes), [node.model() for node in nodes], lengths_in(root, entry, arguments)
            )

            def run(from_outside: bool) -> None:
                for holder, name in subject.calls:
                    target = holder if name == "__call__" else getattr(holder, name)
                    runner(attachment.as_root_call(holder, target) if from_outside else target, *copy(arguments))
                wait_for_devices()

            with _explaining(made_up):
                timings, timeline = time_runs(attachment, run, schedule) if schedule else ({}, ())
                attachment.patch()
                with attachment.metering():
                    run(False)
            recording = attachment.recording(timings, timeline)  # While the modules are in the mode that they ran in.
    return Report(replace(recording, made_up_input=bool(made_up)))
