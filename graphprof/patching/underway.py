"""Recording calls that began before their methods had wrappers."""

from __future__ import annotations

import dis
import inspect
import sys
from collections.abc import Sequence
from contextvars import Token
from types import FrameType

from graphprof.tracing.paths import Site
from graphprof.tracing.span import FAILED, Span
from graphprof.tracing.tracer import Tracer

_SUSPENDS = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR


class _Returns:
    """The thread's profile function, until the last of its frames has returned."""

    def __init__(self) -> None:
        self.open: dict[FrameType, list[tuple[Tracer, Span, Token[Span]]]] = {}

    def __call__(self, frame: FrameType, event: str, result: object) -> None:
        if event == "return" and frame in self.open:
            for tracer, span, token in reversed(self.open.pop(frame)):
                tracer.finish(span, token, FAILED if _is_raising(frame) else 0, result)
            if not self.open:
                sys.setprofile(None)


def _is_raising(frame: FrameType) -> bool:
    return not dis.opname[frame.f_code.co_code[frame.f_lasti]].startswith("RETURN")


def record_underway(tracer: Tracer, calls: Sequence[tuple[FrameType, Site]]) -> bool:
    """Give each of this thread's frames, outermost first, a span from now until it returns. Gives whether it could."""
    returns = sys.getprofile() or _Returns()
    if not isinstance(returns, _Returns) or any(frame.f_code.co_flags & _SUSPENDS for frame, _ in calls):
        return False
    for frame, site in calls:
        arguments = [frame.f_locals.get(name) for name in frame.f_code.co_varnames[1 : frame.f_code.co_argcount]]
        if span := tracer.start(site, arguments, {}):
            returns.open.setdefault(frame, []).append((tracer, span, tracer.enter(span)))
    if returns.open:
        sys.setprofile(returns)
    return True
