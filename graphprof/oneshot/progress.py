"""Telling someone at a terminal that a long profile is getting on."""

from __future__ import annotations

import math
import sys
import time


class Progress:
    """One line, once the work has taken a second. It is written between runs, by no thread."""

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
