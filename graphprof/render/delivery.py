"""Handing many spans to OpenTelemetry without losing one.

The SDK drops spans when its queue is full and ignores an exporter's failure, and reports neither. So spans go
in batches with a flush after each, and the exporters are watched meanwhile. The SDK has no public way to list a
provider's processors. Where they cannot be found, the result of the flush is all that is known.
"""

from __future__ import annotations

import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

_QUEUE_SIZE = 2048  # The SDK's default.
_FLUSH_TIMEOUT_MS = 600_000
_one_at_a_time = threading.Lock()


class Delivery:
    def __init__(self, provider: Any, batch_size: int) -> None:
        self._provider, self._batch_size = provider, batch_size
        self._pending = 0
        self.awaited: list[set[int]] = []  # For each watched exporter, the ids of the spans that it has yet to take.
        self.delivered = 0

    def end(self, span: Any, time_ns: int) -> None:
        context = span.get_span_context()
        if not context.is_valid:
            raise RuntimeError(
                "no OpenTelemetry provider records spans: pass an SDK TracerProvider or call set_tracer_provider(), "
                "and leave OTEL_SDK_DISABLED unset"
            )
        if context.trace_flags.sampled:
            self._pending += 1
            for ids in self.awaited:
                ids.add(context.span_id)
        span.end(time_ns)
        if self._pending >= self._batch_size:
            self.flush()

    def flush(self) -> None:
        flush = getattr(self._provider, "force_flush", None)
        if flush is not None and flush(_FLUSH_TIMEOUT_MS) is False:
            cause = "the provider could not be flushed, as happens after its shutdown"
        elif lost := max(map(len, self.awaited), default=0):
            cause = f"an exporter did not take {lost:,} more (the opentelemetry loggers may say why)"
        else:
            self.delivered, self._pending = self.delivered + self._pending, 0
            return
        raise RuntimeError(f"the export stopped after {self.delivered:,} spans: {cause}")


@contextmanager
def _watching(exporter: Any) -> Iterator[set[int]]:
    """Gives a set of span ids, from which each is removed once the exporter has taken its span."""
    awaited: set[int] = set()
    export, was_patched = exporter.export, "export" in vars(exporter)

    def watched(spans: Sequence[Any], *args: object, **kwargs: object) -> object:
        result = export(spans, *args, **kwargs)
        if getattr(result, "name", None) != "FAILURE":
            awaited.difference_update([span.context.span_id for span in spans])
        return result

    vars(exporter)["export"] = watched
    try:
        yield awaited
    finally:
        if was_patched:
            vars(exporter)["export"] = export
        else:
            del vars(exporter)["export"]


def _queue_size(processor: object) -> int:
    """Older versions of the SDK keep it on the processor itself."""
    older = getattr(processor, "max_queue_size", _QUEUE_SIZE)
    return getattr(getattr(processor, "_batch_processor", None), "_max_queue_size", older)


@contextmanager
def delivering(provider: object) -> Iterator[Delivery]:
    """A block that ends once every span given to `Delivery.end` has been exported, or else raises."""
    if not hasattr(provider, "get_tracer"):
        raise TypeError(f"tracer_provider must be a TracerProvider, not a {type(provider).__name__}")
    processors = getattr(getattr(provider, "_active_span_processor", None), "_span_processors", None)
    if processors == ():
        raise RuntimeError("the TracerProvider sends its spans nowhere: give it an exporter with add_span_processor()")
    # The rest of the queue is for the spans that the program makes meanwhile.
    delivery = Delivery(provider, max(min([_QUEUE_SIZE, *map(_queue_size, processors or ())]) // 4, 1))
    with _one_at_a_time, ExitStack() as stack:
        for processor in processors or ():
            exporter = getattr(processor, "span_exporter", None)
            # A processor of the user's own may leave spans out on purpose.
            if hasattr(exporter, "__dict__") and processor.on_end.__module__.startswith("opentelemetry.sdk."):
                delivery.awaited.append(stack.enter_context(_watching(exporter)))
        delivery.flush()
        yield delivery
        delivery.flush()
