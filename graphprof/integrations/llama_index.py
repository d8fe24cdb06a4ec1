"""LlamaIndex: query and chat engines, with their retrievers, embedders, rerankers, synthesizers and LLMs."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from llama_index.core import Settings
from llama_index.core.async_utils import asyncio_run
from llama_index.core.base.response.schema import AsyncStreamingResponse, StreamingResponse
from llama_index.core.chat_engine.types import StreamingAgentChatResponse
from llama_index.core.memory import Memory
from llama_index.core.storage.chat_store.base_db import MessageStatus

from graphprof import Usage, register_adapter, register_stream
from graphprof.discovery.stored import STORES, Store

# An index holds what built it, which no query runs. The retriever has the parts that one does run.
_NO_STAGES = {"index", "docstore", "callback_manager", "memory", "prompt_helper", "data", "tokenizer_fn"}
_ENTRIES = {  # The first of each is the default.
    "BaseQueryEngine": "query retrieve synthesize",
    "BaseChatEngine": "chat stream_chat",
    "BaseRetriever": "retrieve",
    "BaseNodePostprocessor": "postprocess_nodes",
    "BaseSynthesizer": "synthesize get_response",
    "BaseEmbedding": "get_query_embedding get_agg_embedding_from_queries get_text_embedding get_text_embedding_batch",
    "BaseLLM": "complete chat stream_complete stream_chat predict stream structured_predict predict_and_call",
    "BasePydanticVectorStore": "query",
}


def _parts(component: Any) -> Iterator[tuple[str, object]]:
    """Most are in private attributes, named after the arguments that users pass them as."""
    private = getattr(component, "__pydantic_private__", None) or {}
    for attribute, value in {**vars(component), **private}.items():
        if (name := attribute.lstrip("_")) and name not in _NO_STAGES:
            yield name, value


def _models_of_index(index: Any) -> Iterator[tuple[str, object]]:
    """What an engine uses that is made from it for one request. Reading `Settings.llm` would make a default one."""
    yield from ((name, vars(index).get(f"_{name}")) for name in ("embed_model", "vector_store"))
    yield "llm", vars(index).get("_llm") or Settings._llm


class _FollowedChatResponse(StreamingAgentChatResponse):
    """`response_gen` is a property, so only a class can replace it. The response gets its own back on first use."""

    @property
    def response_gen(self) -> Any:
        self.__class__ = StreamingAgentChatResponse  # type: ignore[assignment]
        return vars(self).pop("_followed")


def _follow_chat(response: Any, follow: Callable[[Any], Any]) -> None:
    if response.achat_stream is not None:
        tokens = follow(response.async_response_gen())
        response.async_response_gen = lambda: (vars(response).pop("async_response_gen", None), tokens)[1]
    elif response.chat_stream is not None:
        response._followed = follow(response.response_gen)
        response.__class__ = _FollowedChatResponse


def _read_usage(usage: Usage, output: Any) -> None:
    """A stream yields text, or responses whose counts include those before them."""
    usage.is_content = output != "" and getattr(output, "delta", None) != ""
    counts = getattr(output, "additional_kwargs", {})
    usage.prompt_tokens = counts.get("prompt_tokens", usage.prompt_tokens)
    usage.new_tokens = counts.get("completion_tokens", usage.new_tokens)


def _read_memory(memory: Any) -> list[Any]:
    return [(status, memory.get_all(status)) for status in (MessageStatus.ARCHIVED, MessageStatus.ACTIVE)]


def _write_memory(memory: Any, messages_by_status: list[Any]) -> None:
    """The memory's own `set` would drop the archived messages."""
    memory.reset()
    for status, messages in messages_by_status:
        if messages:
            asyncio_run(memory.sql_store.add_messages(memory.session_id, messages, status=status))


def _is_in_memory(memory: Any) -> bool:
    engine = getattr(memory.sql_store, "_async_engine", None)
    uri = engine.url.database if engine else getattr(memory.sql_store, "async_database_uri", "")
    return str(uri).endswith(":memory:")


STORES[Memory] = Store(_read_memory, _write_memory, _is_in_memory)
for _cls, _methods in _ENTRIES.items():
    _entries = [prefix + method for method in _methods.split() for prefix in ("", "a")]
    register_adapter(f"llama_index.{_cls}", entries=_entries, default_method=_entries[0], children=_parts)
for _cls in ("BaseLLM", "BaseEmbedding"):
    register_adapter(f"llama_index.{_cls}", computes=True)
register_adapter("llama_index.BaseLLM", read_usage=_read_usage)
register_adapter("llama_index.BaseIndex", children=_models_of_index)
register_stream(StreamingResponse, "response_gen")
register_stream(AsyncStreamingResponse, "response_gen")
register_stream(StreamingAgentChatResponse, _follow_chat)
register_stream(_FollowedChatResponse, _follow_chat)
