"""Profiling an unchanged script: each torch or modelkit model is attached when the script first calls it."""

from __future__ import annotations

import functools
import os
import signal
import sys
import threading
import traceback
import weakref
from collections.abc import Callable, Sequence
from contextlib import ExitStack, nullcontext
from pathlib import Path
from types import FunctionType, ModuleType

import torch

from graphprof.attachment import Attachment
from graphprof.discovery.kinds import Kind
from graphprof.options import checked_options
from graphprof.patching.disguise import disguise
from graphprof.patching.process import Undo, lock, patch_everywhere, when_imported
from graphprof.report import Report
from graphprof.tracing.objects import Function


class _FirstCalls:
    """Intercepts the entry methods of each model class, from when its first instance is made."""

    def __init__(self, variables: dict[str, object], meter: bool) -> None:
        self._variables, self._meter = variables, meter
        self._attachment = Attachment(checked_options(), on_class=True)
        self._attachment.follow_changes()
        self._intercepted: set[object] = set()
        self._inside_compiled: weakref.WeakValueDictionary[int, object] = weakref.WeakValueDictionary()
        self._undo = ExitStack()
        for name in ("__init__", "__setstate__"):
            self._undo.callback(patch_everywhere(torch.nn.Module, name, self._constructor))
        self._undo.callback(when_imported("modelkit.core.model", self._patch_modelkit))

    def report(self) -> Report | None:
        """None if no model has been called."""
        attachment = self._attachment
        return Report(attachment.recording(*attachment.timed())) if attachment.catalog.roots else None

    def close(self) -> None:
        self._attachment.detach()
        self._undo.close()

    def _patch_modelkit(self, module: ModuleType) -> Undo:
        return patch_everywhere(module.AbstractModel, "__init__", self._constructor)

    def _constructor(self, original: Function) -> Function:
        @functools.wraps(original)
        def construct(model: object, /, *args: object, **kwargs: object) -> object:
            if not torch.compiler.is_dynamo_compiling() and type(model) not in self._intercepted:
                self._intercept(type(model))
            return original(model, *args, **kwargs)

        return construct

    def _intercept(self, cls: type) -> None:
        self._intercepted.add(cls)
        kind = Kind(cls)
        for name in kind.entries:
            home = next(base for base in cls.__mro__ if name in vars(base))
            is_function = type(vars(home)[name]) is FunctionType
            if kind.is_compiled:
                home, is_function = cls, type(getattr(cls, name, None)) is FunctionType
            if is_function and (home, name) not in self._intercepted:
                self._intercepted.add((home, name))
                self._undo.callback(patch_everywhere(home, name, functools.partial(self._entry, name)))

    def _entry(self, name: str, original: Function) -> Function:
        compiling, is_new, first_call = torch.compiler.is_dynamo_compiling, self._is_new, self._first_call

        def entry(model: object, /, *args: object, **kwargs: object) -> object:
            if compiling() or not is_new(model):
                return original(model, *args, **kwargs)
            return first_call(model, name, functools.partial(original, model), args, kwargs)

        return disguise(entry, original)

    def _is_new(self, model: object) -> bool:
        attachment = self._attachment
        if attachment.catalog.index_of(model) is not None or id(model) in self._inside_compiled:
            return False
        # A loss or an activation is often made anew for each call, and is no model in its own right.
        is_model = not isinstance(model, torch.nn.Module) or bool(model._modules or model._parameters)
        return is_model and attachment.tracer.active

    def _first_call(
        self, model: object, name: str, method: Function, args: Sequence[object], kwargs: dict[str, object]
    ) -> object:
        attachment = self._attachment
        label = next((key for key, value in list(self._variables.items()) if value is model), None)
        with lock:
            known = len(attachment.catalog.roots)
            # A model that is made again and again, such as `features[:2]`, takes the row of the one before it.
            attachment.add_root(model, label, _build(model))
            has_new_row = len(attachment.catalog.roots) > known
            for node in attachment.catalog.nodes:
                if node.compiled:
                    self._inside_compiled.update({id(module): module for _, module in node.modules()})
        meters = self._meter and has_new_row and not attachment.tracer.timed_run()
        with attachment.metering(watch=False) if meters else nullcontext():
            # Not through the model again, since whatever the script has put over the method is running already.
            return attachment.as_root_call(model, method, name)(*args, **kwargs)


def _build(model: object) -> tuple[object, ...]:
    if not isinstance(model, torch.nn.Module):
        return ()
    shapes = [p.shape for p in model.parameters() if not torch.nn.parameter.is_lazy(p)]
    return (*shapes, *((name, type(module).__name__) for name, module in model.named_modules()))


def _execute(path: str, main: ModuleType) -> int:
    """Gives the exit status, once the script's threads have ended too."""
    status = 0
    try:
        try:
            exec(compile(Path(path).read_bytes(), path, "exec", dont_inherit=True), vars(main))
        except SystemExit as stop:
            status = stop.code if isinstance(stop.code, int) else int(stop.code is not None)
            if not isinstance(stop.code, int | None):
                print(stop.code, file=sys.stderr)
        except Exception as error:  # The script's own failure, shown as Python would show it.
            traceback.print_exception(type(error), error, error.__traceback__ and error.__traceback__.tb_next)
            status = 1
        threading._shutdown()  # type: ignore[attr-defined]  # As Python does: it also ends idle pools.
    except KeyboardInterrupt:  # The usual way to end a server.
        return 130
    return status


def _before_sigterm(action: Callable[[], None]) -> None:
    """SIGTERM still ends the process, and a forked child's does so at once."""

    def handler(number: int, frame: object) -> None:
        try:
            action()
        finally:
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)

    def hold() -> None:  # Python drops a signal that reaches a child before it has started.
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])

    def release() -> None:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])

    def in_child() -> None:
        if signal.getsignal(signal.SIGTERM) is handler:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
        release()

    if signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
        signal.signal(signal.SIGTERM, handler)
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(before=hold, after_in_parent=release, after_in_child=in_child)


def run_script(path: str, arguments: Sequence[str], meter: bool, write: Callable[[Report], None]) -> int:
    """Run it, and `write` its report. Gives its exit status."""
    sys.argv = [path, *arguments]
    sys.path.insert(0, str(Path(path).resolve().parent))
    main = sys.modules["__main__"] = ModuleType("__main__")
    main.__file__ = os.path.abspath(path)
    first_calls, process = _FirstCalls(vars(main), meter), os.getpid()

    def write_so_far() -> None:
        if report := first_calls.report():
            write(report)
            sys.stdout.flush()

    _before_sigterm(write_so_far)
    try:
        status = _execute(main.__file__, main)
    finally:
        first_calls.close()
    if os.getpid() != process:  # The script has forked, and this is the child.
        return status
    if report := first_calls.report():
        write(report)
    elif not status:
        raise ValueError(f"{path} called no torch or modelkit model")
    return status
