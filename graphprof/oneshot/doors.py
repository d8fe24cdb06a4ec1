"""`summary` and `profile`: attach, run, report and detach."""

from __future__ import annotations

import inspect
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from msgspec.structs import replace

from graphprof.core.errors import check_choice
from graphprof.core.recording import Recording
from graphprof.discovery.adapters import names_of
from graphprof.discovery.functions import FUNCTION_CALL
from graphprof.discovery.nodes import Found
from graphprof.oneshot.guess import guess_shape, make_up, wanted_inputs
from graphprof.oneshot.inputs import Arguments, arguments_of, items_of
from graphprof.oneshot.latency import Schedule
from graphprof.oneshot.runs import record_runs
from graphprof.oneshot.shapes.choice import ShapesAlone
from graphprof.oneshot.state.keeper import Keeper
from graphprof.oneshot.stated import Wanted
from graphprof.oneshot.subject import modules_in, needs_arguments, subject_of
from graphprof.oneshot.work import models_of
from graphprof.options import checked_options
from graphprof.remote import attach
from graphprof.report import Report
from graphprof.tracing.shapes import describe_arguments

_TRAINING = {"eval": False, "train": True, "as-is": None}
_NEEDS_GRAD = re.compile("(not|n't) require grad|requires_grad=False")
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
    shapes_only: bool | None = None,
    **options: Any,
) -> Report:
    """Count parameters, FLOPs and memory by running the model, and leave the model and the inputs as they were.

    model: anything that `Profiler` takes, or a function.
    args: a tuple is the positional arguments; anything else is one argument.
    method: the method to call, such as "generate".
    input_shape, dtype: make up the input instead. With no input at all, a common model's is guessed.
    mode: "eval" without grad, "train" with grad, or "as-is".
    shapes_only: skip the arithmetic whose result nothing reads, which gives the same report sooner. By default that is
        done for a large torch model with a made-up input.
    options: those of `Profiler`.
    """
    return measure(model, [args], kwargs, method, input_shape, dtype, mode, options, None, shapes_only)


def profile(
    model: object,
    args: object = (),
    kwargs: Mapping[str, object] | None = None,
    *,
    method: str | None = None,
    input_shape: object = None,
    dtype: object = None,
    mode: str = "eval",
    inputs: Iterable[object] | None = None,
    warmup: int | None = None,
    repeats: int | None = None,
    max_time_s: float | None = None,
    **options: Any,
) -> Report:
    """Do as `summary` does, after warm-up and timed runs. The latency is that of the model without graphprof.

    inputs: real inputs, each as `args` would take it. Each gets a timed run, and compute is their mean.
    warmup: runs that are not recorded. By default 3, or fewer if they take a fifth of the time budget.
    repeats: timed runs. By default, until the median is steady or `max_time_s` (5) has passed. Where timing every
        layer would slow the model down, a few more runs find how the time divides among the layers.
    """
    items, schedule = scheduled(args, input_shape, inputs, warmup, repeats, max_time_s)
    return measure(model, items, kwargs, method, input_shape, dtype, mode, options, schedule)


def scheduled(
    args: object,
    input_shape: object,
    inputs: Iterable[object] | None,
    warmup: int | None,
    repeats: int | None,
    max_time_s: float | None,
) -> tuple[list[object], Schedule]:
    """The inputs to time, and how often."""
    schedule = Schedule.checked(warmup, repeats, max_time_s)
    items = [args]
    if inputs is not None:
        if type(args) is not tuple or args or input_shape is not None:
            raise ValueError("pass one of an input, inputs and input_shape")
        if max_time_s is not None:
            raise ValueError("max_time_s does not apply to inputs, which all run: pass fewer, or repeats=")
        items = items_of(inputs, repeats)
        schedule = schedule._replace(repeats=repeats or len(items))
    return items, schedule


@contextmanager
def _made_up(
    root: object, nodes: list[Found], wanted: list[Wanted], kwargs: dict[str, object]
) -> Iterator[list[Arguments]]:
    args, named = make_up(root, _modules(nodes), wanted)
    made_up, items = describe_arguments(args, named), [(args, {**kwargs, **named})]
    try:
        yield items
    except Exception as error:
        cause = f"{type(error).__name__}: {error}"
        remedy = "Pass a real input, or the right input_shape= and dtype=."
        raise ValueError(f"the model failed on the made-up input {made_up} ({cause}). {remedy}") from error
    finally:
        items.clear()  # A traceback holds the list.


def measure(
    model: object,
    inputs: Sequence[object],
    kwargs: Mapping[str, object] | None,
    method: str | None,
    input_shape: object,
    dtype: object,
    mode: str,
    options: dict[str, Any],
    schedule: Schedule | None,
    shapes_only: bool | None = False,
) -> Report:
    check_choice("mode", mode, _TRAINING)
    for option in options:
        check_choice("option", option, ["kwargs", "method", "input_shape", "dtype", "mode", *_PROFILER_OPTIONS])
    if kwargs is not None and not isinstance(kwargs, Mapping):
        raise TypeError(f"kwargs must be a mapping, not a {type(kwargs).__name__}: several arguments go in one tuple")
    items = [arguments_of(args, kwargs) for args in inputs]
    arguments = items[0]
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

    checked = checked_options(**settings)
    grad = torch.is_grad_enabled() if mode == "as-is" else mode == "train"
    shapes = ShapesAlone(shapes_only, bool(checked.scan_budget))
    replayed: dict[int, list[object]] = {}
    # Of what a function names, only models and optimizers are put back. Its other variables are the program's.
    ignored, named = ([root], vars(root).values()) if entry == FUNCTION_CALL else ([], ())
    optimizers = [value for value in named if issubclass(type(value), torch.optim.Optimizer)]

    def record(grad: bool) -> Recording:
        keeper = Keeper(_TRAINING[mode], [checked.clock, *ignored])
        # The patches come off before the models are put back, which then compare as they are.
        with keeper.preserving(), closing(attach(subject.model, checked)) as attachment:
            attachment.tracer.one_run_at_a_time = True
            nodes = attachment.catalog.nodes
            keeper.add(models_of(nodes) + optimizers)
            wanted = _wanted(root, entry, nodes, arguments, input_shape, dtype)
            with (
                shapes.if_chosen(nodes, wanted, keeper.is_shared()),
                _made_up(root, nodes, wanted, arguments[1]) if wanted else nullcontext(items) as given,
                torch.set_grad_enabled(grad),
            ):
                recording = record_runs(attachment, keeper, subject, given, replayed, schedule)
        asked = [("mode", mode)] if mode == "train" else []  # No finding then complains of it.
        return replace(recording, made_up_input=bool(wanted), configuration=(*recording.configuration, *asked))

    try:
        return Report(shapes.run(partial(record, grad)))
    except (RuntimeError, ValueError) as error:
        if grad or not _NEEDS_GRAD.search(str(error)):
            raise
        if mode == "as-is":
            raise RuntimeError(f'the model needs grad, which is off, and mode="as-is" keeps it so ({error})') from error
    return Report(shapes.run(partial(record, True)))  # It differentiates as it predicts, as a model of forces does.


def _wanted(
    root: object, method: str, nodes: list[Found], arguments: Arguments, input_shape: object, dtype: object
) -> list[Wanted]:
    if input_shape is None and not any(arguments) and needs_arguments(root, method):
        input_shape = guess_shape(root, method)
        if input_shape is None:
            raise ValueError(f"cannot guess an input for {nodes[0].name}: pass one, or input_shape= and dtype=")
    return [] if input_shape is None else wanted_inputs(root, _modules(nodes), input_shape, dtype)


def _modules(nodes: list[Found]) -> list[torch.nn.Module]:
    return [module for node in nodes for _, module in node.modules()]
