"""Switching a module between train and eval mode, by its own methods where they are meant for that.

In some classes, such as ultralytics' YOLO, `train` starts a training job. So an override runs only if it is clearly
a switch.
"""

from __future__ import annotations

import inspect
import re
from collections.abc import Iterable
from typing import Any

from torch import nn

from graphprof.discovery.functions import signature_of
from graphprof.meters.dispatch import watch_ops

_FLAG_NAME = re.compile("(is_)?train(ing)?(_mode)?|mode|flag")


def overrides_train(modules: Iterable[nn.Module]) -> bool:
    return any(_is_own(module, "train") or _is_own(module, "eval") for module in modules)


def _is_own(module: nn.Module, method: str) -> bool:
    return method in module.__dict__ or getattr(type(module), method) is not getattr(nn.Module, method)


def set_flag(module: nn.Module, training: bool) -> None:
    if "training" in module.__dict__:
        module.__dict__["training"] = training
    elif getattr(module, "training", training) != training:  # A wrapper may only pass on its model's flag.
        module.training = training


def _is_switch(module: nn.Module, name: str) -> bool:
    """Whether `train` takes just a flag, or the method takes nothing in particular and hands on to its base's."""
    if not _is_own(module, name):
        return True
    method: Any = getattr(module, name)
    try:
        parameters = signature_of(method).parameters.values()
    except (TypeError, ValueError):
        return False
    if named := [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]:
        flag, *others = named
        is_flag = bool(_FLAG_NAME.fullmatch(flag.name)) and (flag.default is flag.empty or type(flag.default) is bool)
        return name == "train" and is_flag and all(other.default is not other.empty for other in others)
    names = getattr(getattr(inspect.unwrap(method), "__code__", None), "co_names", ())
    return "super" in names and name in names and bool(parameters or name == "eval")


def switch(module: nn.Module, training: bool) -> None:
    """An override may merge or rescale weights, so its writes are watched."""
    if not all(_is_switch(part, "train") for part in module.modules()):  # `train` calls that of all below it.
        for child in module.children():
            switch(child, training)
        set_flag(module, training)
        return
    with watch_ops(lambda *_: None):
        try:
            module.eval() if not training and _is_switch(module, "eval") else module.train(training)
        except NotImplementedError:  # An exported program has its mode built in.
            for part in module.modules():
                set_flag(part, training)
