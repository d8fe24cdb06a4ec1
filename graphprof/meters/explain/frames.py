"""Which function of a stack a sample is charged to, and how it is named without a path of this machine.

A call's own code is the user's code and the package that the called method is from. A sample goes to the innermost
function of that code or, if that is calling into other code, to the function that it calls. So `deepcopy` and
`requests.post` are one function each, whatever helpers they go through. A C function has no frame, and counts at
the line that calls it.
"""

from __future__ import annotations

import gc
import inspect
import re
import sys
from collections.abc import Iterator, Sequence
from pathlib import PureWindowsPath
from types import AsyncGeneratorType, CodeType, CoroutineType, FrameType, GeneratorType
from typing import Any, Literal, NamedTuple

_COMPREHENSIONS = ("<listcomp>", "<dictcomp>", "<setcomp>", "<genexpr>")
_ANY_ARGUMENTS = inspect.CO_VARARGS | inspect.CO_VARKEYWORDS
_OWN_WORK = tuple(f"graphprof.{folder}." for folder in ("core", "discovery", "meters", "tracing"))
_FRAME_OF = {CoroutineType: "cr_frame", GeneratorType: "gi_frame", AsyncGeneratorType: "ag_frame"}
_AWAITED_BY = {CoroutineType: "cr_await", GeneratorType: "gi_yieldfrom", AsyncGeneratorType: "ag_await"}
_FRAMELESS_STEPS = ("async_generator_asend", "async_generator_athrow", "coroutine_wrapper", "anext_awaitable")
_FIRST_INSTRUCTION = 2  # The offset by which a function has first checked for another thread's turn.


class Place(NamedTuple):
    """The fields of a `Sample` that say where it was."""

    function: str
    file: str
    line: int
    caller: str = ""


class Source(NamedTuple):
    """What is known of a function's code."""

    code: CodeType  # Held so that its id stays its own.
    function: str
    file: str
    package: str
    origin: Literal["user", "library", "standard", "wrapper", "graphprof"]
    forwards: bool  # It only passes its arguments on, as a library's decorator does.


def _source(code: CodeType, names: dict[str, Any]) -> Source:
    module, module_file = str(names.get("__name__", "")), str(names.get("__file__", ""))
    package = module.partition(".")[0]
    origin: Literal["user", "library", "standard", "wrapper", "graphprof"] = "user"
    if package == "graphprof":
        origin = "graphprof" if module.startswith(_OWN_WORK) else "wrapper"
    elif "site-packages" in module_file or "dist-packages" in module_file:
        origin = "library"
    elif package in sys.stdlib_module_names:
        origin = "standard"
    forwards = origin != "user" and code.co_flags & _ANY_ARGUMENTS == _ANY_ARGUMENTS
    forwards &= code.co_argcount <= (code.co_varnames[:1] == ("self",))
    function = getattr(code, "co_qualname", code.co_name).rpartition("<locals>.")[2]  # Python 3.10 has only names.
    return Source(code, function, _file(code.co_filename, module, module_file), package, origin, forwards)


def _file(filename: str, module: str, module_file: str) -> str:
    """Relative to its package. Code from no file may be called anything, so one word of that name is kept."""
    if filename.startswith("<frozen "):
        filename = module_file or filename
    if re.match(r"<ipython-input-|.*ipykernel_\d+[/\\]", filename):
        return "<notebook>"
    path = PureWindowsPath(filename)  # It takes either kind of slash.
    if path.suffix not in (".py", ".pyw") or filename.startswith("<"):
        word = re.match(r"<\w+", filename)
        return f"{word[0]}>" if word else path.name if filename == module_file else "<string>"
    packages = module.split(".")[: None if path.stem == "__init__" else -1]
    is_in_package = packages and list(path.parts[-len(packages) - 1 : -1]) == packages
    return "/".join([*packages, path.name]) if is_in_package else path.name


def running_stack(frame: FrameType | None, outermost: FrameType | None = None) -> Iterator[FrameType]:
    """A thread's frames, innermost first."""
    if frame and frame.f_lasti <= _FIRST_INSTRUCTION:  # It has yet to do anything, so the time was its caller's.
        frame = frame.f_back
    while frame:
        yield frame
        frame = None if frame is outermost else frame.f_back


def suspended_stack(task: Any) -> Iterator[FrameType]:
    """The frames of a task and of all that it awaits, innermost first. Of gathered tasks, one that is left counts."""
    frames, seen = list[FrameType | None](), set()
    while hasattr(task, "get_coro") and id(task) not in seen:
        seen.add(id(task))
        frames += _awaiting(task.get_coro())
        awaited = getattr(task, "_fut_waiter", None)
        task = next((other for other in getattr(awaited, "_children", ()) if not other.done()), awaited)
    return filter(None, reversed(frames))


def _awaiting(awaited: object) -> Iterator[FrameType | None]:
    while awaited is not None:
        if type(awaited) in _FRAME_OF:
            yield getattr(awaited, _FRAME_OF[type(awaited)])
            awaited = getattr(awaited, _AWAITED_BY[type(awaited)])
        else:
            inside = gc.get_referents(awaited) if type(awaited).__name__ in _FRAMELESS_STEPS else ()
            awaited = next((held for held in inside if type(held) in _FRAME_OF), None)


class Places:
    """Finds the places of stacks, and remembers what it has learned of their functions."""

    def __init__(self) -> None:
        self._sources: dict[int, Source] = {}

    def _source(self, code: CodeType, names: dict[str, Any]) -> Source:
        return self._sources.get(id(code)) or self._sources.setdefault(id(code), _source(code, names))

    def of(self, stack: Iterator[FrameType]) -> Place | None:
        """None where the time is graphprof's own."""
        frames: list[tuple[FrameType, Source]] = []  # Those of the innermost call, innermost first.
        inside_wrapper = 0
        for frame in stack:
            source = self._source(frame.f_code, frame.f_globals)
            if source.origin == "graphprof":
                return None
            if source.origin != "wrapper":
                frames.append((frame, source))
            elif not frames:
                return self._wrapped(frame)
            elif any(inner.origin != "standard" for _, inner in frames):
                break
            else:  # This may be the patch on a queue or a thread, whose caller is still of the call.
                inside_wrapper = inside_wrapper or len(frames)
        if all(source.origin == "standard" for _, source in frames):
            del frames[inside_wrapper or len(frames) :]
        return _charge(_without_helpers(frames)) if frames else None

    def _wrapped(self, wrapper: FrameType) -> Place | None:
        """The function that a wrapper has called. It has no frame if it is written in C, or has only just returned."""
        variables = wrapper.f_locals
        if variables.get("token") is None or not inspect.isroutine(variables.get("function")):
            return None
        if not inspect.isfunction(function := inspect.unwrap(variables["function"])):
            return Place(function.__qualname__, "<built-in>", 0)
        source = self._source(function.__code__, function.__globals__)
        return (
            None if source.package == "graphprof" else Place(source.function, source.file, source.code.co_firstlineno)
        )


def _without_helpers(frames: Sequence[tuple[FrameType, Source]]) -> Sequence[tuple[FrameType, Source]]:
    """A comprehension is part of its function, and a decorator is part of the function below it."""
    kept = [
        (frame, source)
        for at, (frame, source) in enumerate(frames)
        if not (source.forwards and at)
        and not (source.function in _COMPREHENSIONS and at + 1 < len(frames) and frames[at + 1][1].file == source.file)
    ]
    return kept or frames


def _charge(frames: Sequence[tuple[FrameType, Source]]) -> Place:
    sources = [source for _, source in frames]
    home = next((source.package for source in reversed(sources) if source.origin != "standard"), None)
    own = (at for at, source in enumerate(sources) if source.origin == "user" or source.package == home)
    charged = max(next(own, len(frames)) - 1, 0)
    frame, source = frames[charged]
    caller = 1 + max(at for at, other in enumerate(sources) if other is source)  # Whoever began a recursion.
    place = Place(source.function, source.file, frame.f_lineno or source.code.co_firstlineno)
    if caller == len(frames):
        return place
    frame, source = frames[caller]
    name, file = source.function.rpartition(".")[2], source.file.rpartition("/")[2]
    return place._replace(caller=f"{name} ({file}:{frame.f_lineno})")
