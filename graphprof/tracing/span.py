"""A span is one call, or one step of a call that yields. This is all that is kept of it while it runs.

The collector skips these structs, so a busy service sets off no extra collections. In return, nothing that a
span refers to may refer back to it.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Protocol

from msgspec import Struct

from graphprof.tracing.paths import Route

Clock = Callable[[], int]
OPEN = -1  # The end of a span that is still running.

# Flags. An ordinary call has none.
ROOT = 1 << 0
FAILED = 1 << 1
NEW_TRACK = 1 << 2  # It runs on another thread or task than its parent.
ASYNC = 1 << 3  # A task may be suspended inside it, as in a coroutine or a section.
SUSPENDED = 1 << 4  # Its call goes on in a later step.
RESUMED = 1 << 5  # Its call has an earlier step or piece.
FIRST_ITEM = 1 << 6  # The step that yielded a stream's first item.
CUT = 1 << 7  # A piece of a span that was still open when its run was folded.
FLUSH = 1 << 8  # graphprof's own work inside a run. The fold takes that time out.
UNTIMED = 1 << 9  # It only serves as a parent, and is never folded.
LABELLED = 1 << 10  # It has a label in the trace of the user's torch.profiler. Its state ends that.


class Track(Struct, frozen=True, gc=False):
    """A thread, a task, or one job in a thread pool."""

    name: str
    thread: int
    key: int  # Tells the tasks or jobs of one thread apart.
    pool: int = 0
    workers: int = 0
    queued_ns: int = 0


# No thread matches it, so a call under a span that has it, as roots and metered calls are, always asks the tracer.
NO_TRACK = Track("", -1, -1)


class Listener(Protocol):
    """Is told of the spans inside a block, which are then not timed. The meters are one."""

    active: bool

    def on_start(
        self, span: Span, args: Sequence[object], kwargs: Mapping[str, object], previous: Span | None
    ) -> None: ...

    def on_end(self, span: Span, result: object) -> None: ...

    def enter_thread(self) -> None:
        """This thread begins to work for the block."""

    def leave_thread(self) -> None:
        """This thread has no more work for the block."""


class Explaining(Listener, ABC):
    """A listener that finds where the time goes. It counts nothing, so it has no work for other processes."""

    @abstractmethod
    def pause(self) -> Callable[[], None]:
        """This thread does graphprof's own work until the result is called."""


class Run(Struct, gc=False):
    """A root call and everything below it."""

    id: int
    listener: Listener | None = None
    is_labelled: bool = False  # torch.profiler was recording when it began.


class Span(Struct, gc=False, eq=False):
    """The steps of one call share its id."""

    route: Route
    id: int
    parent: Span  # For a root, the tracer's idle span or a listener's block.
    run: Run
    track: Track
    start: int
    end: int = OPEN
    flags: int = 0
    step: int = 0
    whole: Span | None = None  # For a step: a span that is open until the last step has ended.
    state: object = None  # The listener's.
    batch: object = None  # The requests that a queue's worker makes this call for.

    def is_running(self) -> bool:
        """Whether its call is in progress, if only between two steps."""
        return (self.whole or self).end == OPEN

    def lineage(self) -> Iterator[Span]:
        """This span and its ancestors, up to the root."""
        span = self
        while span.route.site is not None:
            yield span
            span = span.parent

    def root(self) -> Span:
        return [*self.lineage()][-1]
