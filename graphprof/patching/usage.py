"""Token counts, which an adapter reads from what a language model returns or yields."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from graphprof.tracing.objects import Ref
from graphprof.tracing.paths import Site
from graphprof.tracing.span import Span


class Usage:
    """What one call of `model` has reported so far. An adapter's `read_usage` updates it from each output.

    generations: how many answers the counts cover.
    is_content: set it to False for a streamed item that only announces the answer, and so is not the first token.
    """

    __slots__ = ("generations", "is_content", "model", "new_tokens", "prompt_tokens")

    def __init__(self, model: Any) -> None:
        self.model, self.is_content = model, True
        self.generations, self.prompt_tokens, self.new_tokens = 1, 0, 0

    def _counts(self) -> tuple[int, int, int]:
        prompt, new = max(int(self.prompt_tokens), 0), max(int(self.new_tokens), 0)
        return int(self.generations) if prompt or new else 0, prompt, new


ReadUsage = Callable[[Usage, Any], None]
AddTokens = Callable[[int, int, int, int], None]  # Takes a path, and the generations, prompt and new tokens to add.


class UsageSite(Site):
    """A way into a model whose adapter has `read_usage`."""

    __slots__ = ("add_tokens", "model", "read_usage")

    def __init__(
        self, node: int, method: str, is_root: bool, model: Ref, read_usage: ReadUsage, add_tokens: AddTokens
    ) -> None:
        super().__init__(node, method, is_model=True, is_root=is_root)
        self.model, self.read_usage, self.add_tokens = model, read_usage, add_tokens


class UsageReader:
    """For one call. It counts as it goes, since a stream may be dropped at any item."""

    __slots__ = ("_counted", "_site", "_usage")

    def __init__(self, site: UsageSite) -> None:
        self._site, self._usage = site, Usage(site.model())
        self._counted = 0, 0, 0

    def read(self, span: Span, output: object) -> bool:
        """Gives whether the output is content."""
        usage = self._usage
        usage.is_content = True
        try:
            self._site.read_usage(usage, output)
            if (usage.prompt_tokens or usage.new_tokens) and (counts := usage._counts()) != self._counted:
                added = [now - before for now, before in zip(counts, self._counted, strict=True)]
                self._site.add_tokens(span.route.path, *added)
                self._counted = counts
        except Exception:  # A server may send anything, and the program must go on.
            pass
        return usage.is_content
