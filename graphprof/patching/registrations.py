"""Being told when any torch module is given a parameter, or has a sub-module replaced.

Compiled code may check that torch has no such hook. While there is any, the listener is told once, at the start,
as if it had just happened.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from graphprof.patching.compilers import guarded_classes
from graphprof.patching.process import Undo, when_imported


def when_weights_are_made(action: Callable[[], None]) -> Undo:
    return _on_registration("parameter", action, lambda module, name: True)


def when_modules_are_replaced(action: Callable[[], None]) -> Undo:
    return _on_registration("module", action, lambda module, name: name in module._modules)


def _on_registration(kind: str, action: Callable[[], None], applies: Callable[[Any, str], bool]) -> Undo:
    def hook(module: object, name: str, value: object) -> None:
        if applies(module, name):
            action()

    if guarded_classes():
        action()
        return lambda: None
    register = f"register_module_{kind}_registration_hook"
    return when_imported("torch.nn.modules.module", lambda modules: getattr(modules, register)(hook).remove)
