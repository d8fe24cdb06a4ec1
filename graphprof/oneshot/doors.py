"""`summary` and `profile`: attach, run, report and detach."""

from __future__ import annotations

import inspect
import math
import sys
import time
from bisect import insort
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from typing import Any

import torch
from msgspec.structs import replace

from graphprof.capture.adapters import names_of
from graphprof.capture.describe import first_weights
from graphprof.capture.discovery import Found
from graphprof.capture.shapes import describe_arguments
from graphprof.core.errors import check_choice, check_count
from graphprof.oneshot.inputs import Copier, guess_shape, make_up
from graphprof.oneshot.state import preserved
from graphprof.oneshot.subject import Runner, lengths_in, modules_in, needs_arguments, subject_of
from graphprof.profiler import Profiler
from graphprof.report import Report

_TRAINING = {"eval": False, "train": True, "as-is": None}
_PROFILER_OPTIONS = list(inspect.signature(Profiler).parameters)[1:]
_WARMUP, _MAX_TIME_S = 3, 5.0
_LEAST_RUNS, _STEADY_RUNS, _MOST_RUNS = 3, 15, 1_000
_STEADY_ERROR = 0.01
Run = Callable[[], None]


def summary(
    model: Any,
    args: Any = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    method: str | None = None,
    input_shape: Any = None,
    dtype: Any = None,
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
    model: Any,
    args: Any = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    method: str | None = None,
    input_shape: Any = None,
    dtype: Any = None,
    mode: str = "eval",
    warmup: int | None = None,
    repeats: int | None = None,
    max_time_s: float | None = None,
    **options: Any,
) -> Report:
    """Do as `summary` does, after warm-up and timed runs.

    warmup: runs that are not recorded. By default 3, or fewer if they take a fifth of the time budget.
    repeats: timed runs. By default, until the median is steady or `max_time_s` (5) has passed.
    """
    if warmup is not None:
        check_count("warmup", warmup, 0)
    if repeats is not None:
        check_count("repeats", repeats, 1)
    if max_time_s is not None and (repeats is not None or not (isinstance(max_time_s, int | float) and max_time_s > 0)):
        raise ValueError("max_time_s must be a number above 0, and applies only when repeats is left out")
    clock = options.get("clock") or time.perf_counter_ns
    budget_ns = (max_time_s or _MAX_TIME_S) * 1e9

    def time_runs(profiler: Profiler, run: Run) -> None:
        with closing(_Progress()) as progress:
            start = clock()
            for done in range(_WARMUP if warmup is None else warmup):
                progress.show(f"warm-up run {done + 1}")
                run()
                if warmup is None and clock() - start > budget_ns / 5:
                    break
            profiler._catch_up()
            profiler.reset()
            start, durations = clock(), list[int]()
            while len(durations) < repeats if repeats else not _is_enough(durations, clock() - start > budget_ns):
                progress.show(f"timed run {len(durations) + 1}" + (f" of {repeats}" if repeats else ""))
                before = clock()
                run()
                insort(durations, clock() - before)

    return _measure(model, args, kwargs, method, input_shape, dtype, mode, options, time_runs)


def _is_enough(ordered: list[int], out_of_time: bool) -> bool:
    """Steady means that the median's standard error, about 0.93 IQR / sqrt(n), is within 1% of it."""
    count = len(ordered)
    if count < _STEADY_RUNS:
        return out_of_time and count >= _LEAST_RUNS
    error = 0.93 * (ordered[3 * count // 4] - ordered[count // 4]) / math.sqrt(count)
    return out_of_time or count >= _MOST_RUNS or error <= _STEADY_ERROR * ordered[count // 2]


class _Progress:
    """One line on a terminal, once the work has taken a second. It is written between runs, by no thread."""

    def __init__(self) -> None:
        self._due = time.monotonic() + 1 if sys.stderr and sys.stderr.isatty() else math.inf
        self._width = 0

    def show(self, text: str) -> None:
        if time.monotonic() > self._due:
            self._due = time.monotonic() + 0.1
            self._write(f"graphprof: {text}")

    def close(self) -> None:
        if self._width:
            self._write("")

    def _write(self, line: str) -> None:
        self._width = max(self._width, len(line))
        print(line.ljust(self._width), end="\r", file=sys.stderr, flush=True)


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


def _input_device(root: Any, nodes: list[Found]) -> torch.device | None:
    if isinstance(root, torch.nn.Module):
        if "_hf_hook" in vars(root):
            return None  # accelerate places the inputs, and its offloaded weights read as "meta".
        if (first := next(root.parameters(), None)) is not None:
            return first.device
    return next((weight.device for weight in first_weights(nodes)), None)


def _measure(
    model: Any,
    args: Any,
    kwargs: Mapping[str, Any] | None,
    method: str | None,
    input_shape: Any,
    dtype: Any,
    mode: str,
    options: dict[str, Any],
    time_runs: Callable[[Profiler, Run], None] | None,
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

    profiler = Profiler(subject.model, **settings)
    with ExitStack() as stack:
        stack.callback(profiler._release)  # As `detach`, without describing the nodes for a later report.
        runner = stack.enter_context(closing(Runner()))
        profiler._recorder.exclusive = True
        nodes = profiler._found.nodes
        modules = [held for node in nodes for _, held in node.holds]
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
            weights = first_weights(nodes) if torch.cuda.is_available() else []
            copy = Copier(
                _input_device(root, nodes), [node.model for node in nodes], lengths_in(root, entry, arguments)
            )

            def run() -> None:
                for holder, name in subject.calls:
                    runner(holder if name == "__call__" else getattr(holder, name), *copy(arguments))
                if torch.cuda.is_initialized():
                    for gpu in {weight.device for weight in weights if weight.is_cuda} or [None]:
                        torch.cuda.synchronize(gpu)

            with _explaining(made_up):
                if time_runs is not None:
                    time_runs(profiler, run)
                with profiler._metering():
                    run()
            recording = profiler.report()._recording  # While the modules are in the mode that they ran in.
    return Report(replace(recording, made_up_input=bool(made_up)))
