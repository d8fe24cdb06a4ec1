"""Token counts, which an adapter reads from what a language model returns or yields."""

from __future__ import annotations

from collections.abc import Callable
from operator import sub
from typing import Any

from msgspec.structs import astuple, replace

from graphprof.core.recording import Generations
from graphprof.tracing.objects import Ref
from graphprof.tracing.paths import Site
from graphprof.tracing.phases import add_generations_to
from graphprof.tracing.span import Span
from graphprof.tracing.tracer import Tracer

_MOST = 2**48  # Beyond any real count, and sums of it still fit in a file.
_NOTHING = Generations()


class Usage:
    """What one call of `model` has reported so far. An adapter's `read_usage` updates it from each output.

    reasoning_tokens: those of `new_tokens` that the model may have made before its answer, without streaming them.
    generations: how many answers the counts cover. Set it to 0 for a stream that is no language model's answer.
    is_content: set it to False for a streamed item that only announces the answer, and so is not the first token.
    """

    __slots__ = ("generations", "is_content", "model", "new_tokens", "prompt_tokens", "reasoning_tokens")

    def __init__(self, model: Any) -> None:
        self.model, self.is_content = model, True
        self.generations, self.prompt_tokens, self.new_tokens, self.reasoning_tokens = 1, 0, 0, 0


def count_of(value: Any) -> int:
    """A server may send anything, and the program must go on."""
    try:
        return count if 0 < (count := int(value)) < _MOST else 0
    except Exception:
        return 0


ReadUsage = Callable[[Usage, Any], None]


class UsageSite(Site):
    """A way into a model whose adapter has `read_usage`."""

    __slots__ = ("model", "read_usage")

    def __init__(self, node: int, method: str, is_root: bool, model: Ref, read_usage: ReadUsage) -> None:
        super().__init__(node, method, is_model=True, is_root=is_root)
        self.model, self.read_usage = model, read_usage


class UsageReader:
    """For one call.

    A server does not pause while its stream is not being read, so decoding lasts from the first content to the last.
    That is the server's time only if the reader kept up, as it did if it spent most of the time waiting.
    """

    __slots__ = ("_added", "_first_ns", "_items", "_last_ns", "_reported", "_site", "_tracer", "_usage", "_waited_ns")

    def __init__(self, tracer: Tracer, site: UsageSite) -> None:
        self._tracer, self._site, self._usage = tracer, site, Usage(site.model())
        self._items = self._first_ns = self._last_ns = self._waited_ns = 0
        self._added, self._reported = _NOTHING, (0, 0)

    def read(self, span: Span, output: object, is_item: bool = False) -> bool:
        """Gives whether the output is content. Counts are added as they come, since a stream may never be finished."""
        usage = self._usage
        usage.is_content = True
        try:
            self._site.read_usage(usage, output)
            if is_item and usage.is_content and usage.generations:
                self._last_ns = now = self._tracer.host()
                if self._items:
                    self._waited_ns += now - span.start
                else:
                    self._first_ns = now
                self._items += 1
            if (usage.prompt_tokens, usage.new_tokens) != self._reported:
                self._reported = usage.prompt_tokens, usage.new_tokens
                self.add(span)
        except Exception:  # The program must go on, whatever an adapter does.
            pass
        return usage.is_content

    def add(self, span: Span) -> None:
        """Record what has changed since the last time."""
        if (self._items or self._reported != (0, 0)) and (now := self._so_far()) != self._added:
            before, self._added = self._added, now
            change = Generations(*map(sub, astuple(now), astuple(before)))
            add_generations_to(span, self._tracer.paths, change)

    def _so_far(self) -> Generations:
        usage, items, decode_ns = self._usage, self._items, self._last_ns - self._first_ns
        prompt, new = count_of(usage.prompt_tokens), count_of(usage.new_tokens)
        # An answer that comes in one piece shows no phases.
        is_followed = items > 1 or items == new == 1
        found = Generations(count_of(usage.generations) if prompt or new else 0, prompt, new, int(is_followed))
        if not is_followed or 2 * self._waited_ns < decode_ns:
            return found
        answer = new - count_of(usage.reasoning_tokens)
        decoded, uncounted_ns = (answer if items <= answer else new) - 1, 0 if new else decode_ns
        return replace(found, decodes=1, decode_ns=decode_ns, decoded_tokens=max(decoded, 0), uncounted_ns=uncounted_ns)
