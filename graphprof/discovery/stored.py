"""State that a library keeps in a database, where only its own methods can read it and put it back."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple


class Store(NamedTuple):
    read: Callable[[Any], list[Any]]  # Gives an object's entries, which can be compared.
    write: Callable[[Any, list[Any]], None]  # Replaces them.
    is_local: Callable[[Any], bool] = lambda _: True  # A file or a server, which others may write, is left alone.


STORES: dict[type, Store] = {}  # The integrations fill it.
