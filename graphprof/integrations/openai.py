"""OpenAI's client, with any server that speaks its protocol. Each kind of model behind a client has its own row."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Awaitable, Callable
from typing import Any
from weakref import WeakKeyDictionary

from openai import AsyncOpenAI, AsyncStream, OpenAI, Stream
from openai._base_client import AsyncAPIClient, SyncAPIClient
from openai._legacy_response import LegacyAPIResponse

from graphprof import Usage, register_adapter, register_stream
from graphprof.patching.process import Shared, Undo, patch_everywhere
from graphprof.tracing.objects import Function

_URLS = ("/chat/completions", "/responses", "/completions", "/embeddings")  # Other requests are the client's own time.


class RemoteModel:
    """What is behind one endpoint. The client sends all requests by one method, which is made to pass through this."""

    def send(self, request: Callable[[], object]) -> object:
        return request()

    async def asend(self, request: Callable[[], Awaitable[object]]) -> object:
        return await request()


_endpoints: WeakKeyDictionary[object, dict[str, RemoteModel]] = WeakKeyDictionary()  # Each client's, by URL.


def _endpoints_of(client: object) -> list[tuple[str, object]]:
    by_url = _endpoints.setdefault(client, {url: RemoteModel() for url in _URLS})
    return [(url[1:].replace("/", "."), endpoint) for url, endpoint in by_url.items()]


def _through_endpoints(original: Function) -> Function:
    is_async = inspect.iscoroutinefunction(original)

    def request(client: object, cast_to: object, options: Any, **rest: object) -> Any:
        send = functools.partial(original, client, cast_to, options, **rest)
        if endpoint := _endpoints.get(client, {}).get(options.url):
            return endpoint.asend(send) if is_async else endpoint.send(send)
        return send()

    async def arequest(*args: Any, **kwargs: Any) -> object:
        return await request(*args, **kwargs)

    return functools.wraps(original)(arequest if is_async else request)


def _sharing_endpoints(original: Function) -> Function:
    @functools.wraps(original)
    def with_options(client: object, **options: object) -> object:
        twin = original(client, **options)
        if client in _endpoints:
            _endpoints[twin] = _endpoints[client]
        return twin

    return with_options


def _patch() -> list[Undo]:
    return [
        *(patch_everywhere(cls, "request", _through_endpoints) for cls in (SyncAPIClient, AsyncAPIClient)),
        *(patch_everywhere(cls, "with_options", _sharing_endpoints) for cls in (OpenAI, AsyncOpenAI)),
    ]


def _has_content(item: Any) -> bool:
    """A stream begins by announcing the answer, which some servers do before they have computed any of it."""
    choices = getattr(item, "choices", None) or ()
    deltas = [vars(choice.delta) | (choice.delta.model_extra or {}) for choice in choices if hasattr(choice, "delta")]
    parts = [value for delta in deltas for field, value in delta.items() if field != "role"]
    return any([*parts, *(getattr(choice, "text", "") for choice in choices), getattr(item, "delta", "")])


def _read_usage(usage: Usage, output: Any) -> None:
    if isinstance(output, LegacyAPIResponse):  # From `with_raw_response`. It keeps what it has parsed.
        output = output.parse()
    # Where several items of a stream have counts, each includes those before it.
    if counts := getattr(output, "usage", None) or getattr(getattr(output, "response", None), "usage", None):
        usage.prompt_tokens = getattr(counts, "prompt_tokens", None) or getattr(counts, "input_tokens", 0)
        usage.new_tokens = getattr(counts, "completion_tokens", None) or getattr(counts, "output_tokens", 0)
        details = getattr(counts, "completion_tokens_details", None) or getattr(counts, "output_tokens_details", None)
        usage.reasoning_tokens = getattr(details, "reasoning_tokens", 0)
    usage.is_content = _has_content(output)


def _follow_raw(response: Any, follow: Callable[[Any], Any]) -> None:
    if response._stream:
        follow(response.parse())


register_adapter(
    "openai.BaseClient", entries=["request"], children=_endpoints_of, opaque=True, patch=Shared(_patch).use
)
register_adapter(RemoteModel, entries=["send", "asend"], opaque=True, read_usage=_read_usage)
register_stream(Stream, "_iterator")
register_stream(AsyncStream, "_iterator")
register_stream(LegacyAPIResponse, _follow_raw)
