"""Profiling an unchanged script: each torch or modelkit model is attached when the script first calls it."""

from __future__ import annotations

import functools
import runpy
import sys
import traceback
from collections.abc import Sequence
from contextlib import nullcontext
from importlib.util import find_spec
from pathlib import Path
from types import FunctionType
from typing import Any

import torch

from graphprof.capture.disguise import disguise
from graphprof.capture.kinds import Kind
from graphprof.capture.patching import Undo, patch_every_instance
from graphprof.capture.streams import Function
from graphprof.profiler import Profiler
from graphprof.report import Report


class _Catcher:
    """Puts a tripwire on the entry methods of each model class, as its first instance is made."""

    def __init__(self, meter: bool) -> None:
        self.profiler: Profiler | None = None
        self._meter = meter
        self._armed: set[object] = set()
        self._inside_compiled: set[int] = set()
        self._undo: list[Undo] = []
        births: list[tuple[type, str]] = [(torch.nn.Module, "__init__"), (torch.nn.Module, "__setstate__")]
        if find_spec("modelkit"):
            from modelkit.core.model import AbstractModel

            births.append((AbstractModel, "__init__"))
        self._undo += [patch_every_instance(cls, name, self._arming) for cls, name in births]

    def close(self) -> None:
        if self.profiler is not None:
            self.profiler.detach()
        while self._undo:
            self._undo.pop()()

    def _arming(self, original: Function) -> Function:
        @functools.wraps(original)
        def born(model: Any, /, *args: Any, **kwargs: Any) -> Any:
            if not torch.compiler.is_dynamo_compiling() and type(model) not in self._armed:
                self._arm(type(model))
            return original(model, *args, **kwargs)

        return born

    def _arm(self, cls: type) -> None:
        self._armed.add(cls)
        kind = Kind(cls)
        for name in kind.entries:
            home = cls if kind.is_compiled else next(base for base in cls.__mro__ if name in vars(base))
            if (home, name) not in self._armed and type(getattr(home, name, None)) is FunctionType:
                self._armed.add((home, name))
                self._undo.append(patch_every_instance(home, name, functools.partial(self._tripwire, name)))

    def _tripwire(self, name: str, original: Function) -> Function:
        compiling, is_new, first_call = torch.compiler.is_dynamo_compiling, self._is_new, self._first_call

        def tripwire(model: Any, /, *args: Any, **kwargs: Any) -> Any:
            if compiling() or not is_new(model):
                return original(model, *args, **kwargs)
            return first_call(model, name, args, kwargs)

        return disguise(tripwire, original)

    def _is_new(self, model: Any) -> bool:
        profiler = self.profiler
        if profiler is not None and (
            profiler._found.knows(model) or not profiler.attached or id(model) in self._inside_compiled
        ):
            return False
        # A loss or an activation is often made anew for each call, and each would become a node.
        return not isinstance(model, torch.nn.Module) or bool(model._modules or model._parameters)

    def _first_call(self, model: Any, name: str, args: Any, kwargs: Any) -> Any:
        variables = list(vars(sys.modules["__main__"]).items())
        label = next((key for key, value in variables if value is model), None)
        known = 0 if self.profiler is None else len(self.profiler._found.nodes)
        if self.profiler is None:
            self.profiler = Profiler(
                {label or getattr(model, "configuration_key", None) or type(model).__name__: model}
            )
        else:
            self.profiler._catch_up(model, label)
        compiled = [node for node in self.profiler._found.nodes[known:] if node.compiled]
        self._inside_compiled.update(id(module) for node in compiled for _, module in node.holds)
        meters = self._meter and not self.profiler._recorder.running()
        with self.profiler._metering() if meters else nullcontext():
            return getattr(model, name)(*args, **kwargs)


def run_script(path: str, arguments: Sequence[str], meter: bool) -> tuple[Report | None, int]:
    """The report, if any model was called, and the script's exit status."""
    sys.argv = [path, *arguments]
    sys.path.insert(0, str(Path(path).resolve().parent))
    catcher, status = _Catcher(meter), 0
    try:
        runpy.run_path(path, run_name="__main__")
    except SystemExit as stop:
        status = stop.code if isinstance(stop.code, int) else int(stop.code is not None)
        if not isinstance(stop.code, int | None):
            print(stop.code, file=sys.stderr)
    except KeyboardInterrupt:  # The usual way to end a server.
        status = 130
    except Exception as error:  # The script's own failure, shown as Python would show it.
        frames = error.__traceback__
        while frames is not None and frames.tb_frame.f_code.co_filename != path:
            frames = frames.tb_next
        traceback.print_exception(type(error), error, frames)
        status = 1
    finally:
        catcher.close()
    return catcher.profiler.report() if catcher.profiler else None, status
