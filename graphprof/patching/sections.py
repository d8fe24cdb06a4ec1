"""Sections: rows for any code."""

from __future__ import annotations

from contextvars import Token

from graphprof.patching.streams import failure
from graphprof.patching.wrappers import wrap
from graphprof.tracing.objects import Function
from graphprof.tracing.paths import Site
from graphprof.tracing.span import ASYNC, OPEN, Span
from graphprof.tracing.tracer import Tracer


class Section:
    """Gives any code a row: a context manager, and a decorator for functions of every kind."""

    def __init__(self, tracer: Tracer, site: Site, claim: object = None) -> None:
        """The section's row is kept for as long as `claim` is."""
        self._tracer, self._site, self._claim = tracer, site, claim
        self._open: dict[int, tuple[Span, Token[Span]]] = {}

    def __call__(self, function: Function) -> Function:
        wrapper = wrap(self._tracer, self._site, function)
        vars(wrapper)["_section"] = self._claim
        return wrapper

    def __enter__(self) -> None:
        if span := self._tracer.start(self._site, (), {}, ASYNC):
            self._open[span.id] = span, self._tracer.enter(span)

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        # A block may end in another context than it began in, and in a generator it may be a later step by now.
        current = self._tracer.current.get()
        span = next((span for span in current.lineage() if span.id in self._open and span.end == OPEN), None)
        if self._open:
            first, token = self._open.pop(span.id) if span else self._open.popitem()[1]
            self._tracer.finish(span or first, token if current is first else None, failure(error) if error else 0)
