"""Errors that name the cause and the right choices."""

from __future__ import annotations

import importlib
from collections.abc import Iterable
from types import ModuleType

_LISTED_CHOICES = 100  # More than there are columns.


def unknown(kind: str, given: object, choices: Iterable[str]) -> ValueError:
    import difflib

    names = list(choices)
    if len(names) <= _LISTED_CHOICES:
        return ValueError(f"unknown {kind} {given!r}; choose from: {', '.join(names)}")
    close = difflib.get_close_matches(str(given), names, n=5) or names[:5]
    return ValueError(f"unknown {kind} {given!r}; among the {len(names):,} choices are: {', '.join(close)}")


def check_choice(kind: str, given: object, choices: Iterable[str]) -> None:
    names = list(choices)
    if given not in names:
        raise unknown(kind, given, names)


def check_count(option: str, value: object, least: int) -> None:
    if isinstance(value, bool) or not isinstance(value, int) or value < least:
        raise ValueError(f"{option} must be a whole number of at least {least}, not {value!r}")


def import_extra(module: str, extra: str) -> ModuleType:
    """Every feature that needs an extra imports it through this."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        package = (error.name or module).partition(".")[0]
        raise ImportError(f"this needs {package}: install graphprof with its '{extra}' extra") from error
