"""LlamaIndex itself, with delays planted in the user's own embedder, reranker and LLM."""

import asyncio
import threading

import pytest
import torch
from helpers import column
from pydantic import PrivateAttr

import graphprof

pytest.importorskip("llama_index.core")

from llama_index.core import Settings, VectorStoreIndex
from llama_index.core.embeddings import BaseEmbedding
from llama_index.core.llms import CompletionResponse, CustomLLM, LLMMetadata
from llama_index.core.llms.callbacks import llm_completion_callback
from llama_index.core.postprocessor.types import BaseNodePostprocessor
from llama_index.core.schema import TextNode

WORDS = ["The", " North", " Sea"]


class Embedder(BaseEmbedding):
    spend: object
    _model = PrivateAttr(default_factory=lambda: torch.nn.Linear(8, 4))

    def _get_query_embedding(self, query):
        self.spend(2)
        return self._model(torch.ones(8)).tolist()

    async def _aget_query_embedding(self, query):
        return self._get_query_embedding(query)

    def _get_text_embedding(self, text):
        return [1.0, 0.0, 0.0, 0.0]


class Reranker(BaseNodePostprocessor):
    spend: object
    _model = PrivateAttr(default_factory=lambda: torch.nn.Linear(16, 1))

    def _postprocess_nodes(self, nodes, query_bundle=None):
        self.spend(4)
        self._model(torch.ones(len(nodes), 16))
        return nodes


class Writer(CustomLLM):
    """Takes a second for each word."""

    spend: object

    @property
    def metadata(self):
        return LLMMetadata()

    @llm_completion_callback()
    def complete(self, prompt, formatted=False, **kwargs):
        self.spend(len(WORDS))
        return CompletionResponse(text="".join(WORDS))

    @llm_completion_callback()
    def stream_complete(self, prompt, formatted=False, **kwargs):
        for count, word in enumerate(WORDS, 1):
            self.spend(1)
            yield CompletionResponse(text="".join(WORDS[:count]), delta=word)


@pytest.fixture
def parts(clock, monkeypatch):
    """With a tokenizer of our own and no splitter, nothing asks for tiktoken's or NLTK's data."""
    monkeypatch.setattr(Settings, "_tokenizer", str.split)
    monkeypatch.setattr("llama_index.core.global_tokenizer", str.split)
    nodes = [TextNode(text=f"river {number}") for number in range(5)]
    index = VectorStoreIndex(nodes, embed_model=Embedder(spend=clock.spend), transformations=[lambda nodes: nodes])
    return index, {"llm": Writer(spend=clock.spend), "node_postprocessors": [Reranker(spend=clock.spend)]}


def net_seconds(report):
    return {name: seconds for name, seconds in column(report, "net_s").items() if seconds}


QUERY_S = {"retriever.embed_model": 2, "node_postprocessors.0": 4, "response_synthesizer.llm": 3}
CHAT_S = {"retriever.embed_model": 2, "node_postprocessors.0": 4, "llm": 3}


@pytest.mark.parametrize("method", [None, "aquery"])
@pytest.mark.parametrize("streaming", [False, True])
def test_profile_gives_a_query_engines_parts_rows_with_their_models(parts, clock, method, streaming):
    engine = parts[0].as_query_engine(streaming=streaming, **parts[1])
    report = graphprof.profile(engine, "Which sea?", method=method, repeats=1, clock=clock)
    assert (net_seconds(report), report.totals.runs, report.totals.total_s) == (QUERY_S, 1, 9)
    assert (report.totals.params, report.totals.macs) == (36 + 17, 32 + 2 * 16)
    assert set(report.nodes) == {
        *("RetrieverQueryEngine", "retriever", "retriever.vector_store", "response_synthesizer", *QUERY_S),
        *("retriever.embed_model.model", "node_postprocessors.0.model"),
    }


def test_a_streamed_answer_is_part_of_its_query(parts, clock):
    engine = parts[0].as_query_engine(streaming=True, **parts[1])
    with graphprof.Profiler(engine, clock=clock) as profiler:
        for _ in range(2):
            assert [clock.spend(100) or word for word in engine.query("Which sea?").response_gen] == WORDS
    report = profiler.report()
    assert (report.totals.runs, report.totals.total_s, report.totals.first_item_s) == (2, 18, 7)
    assert column(report, "first_item_s")["response_synthesizer.llm"] == 1


@pytest.mark.parametrize("method", [None, "achat"])
def test_profile_on_a_chat_engine(parts, clock, method):
    engine = parts[0].as_chat_engine(chat_mode="context", **parts[1])
    report = graphprof.profile(engine, "Which sea?", method=method, repeats=1, clock=clock)
    assert (net_seconds(report), report.totals.total_s) == (CHAT_S, 9)


@pytest.mark.parametrize("kind", ["Memory", "ChatMemoryBuffer"])
@pytest.mark.parametrize("earlier", [0, 12])
def test_every_run_of_a_chat_has_the_same_prompt_and_the_memory_stays_as_it_was(parts, monkeypatch, kind, earlier):
    from llama_index.core import memory as memories

    memory, prompts, complete = getattr(memories, kind).from_defaults(token_limit=60), [], Writer.complete
    engine = parts[0].as_chat_engine(chat_mode="context", memory=memory, **parts[1])
    for turn in range(earlier):  # Enough for some to be archived.
        engine.chat(f"Question number {turn}?")
    before = memory.get_all(), memory.get()
    monkeypatch.setattr(Writer, "complete", lambda self, text, **_: (prompts.append(text), complete(self, text))[1])
    report = graphprof.profile(engine, "Which sea?", repeats=2)
    assert (len(set(prompts)), memory.get_all(), memory.get()) == (1, *before)
    assert "changed_model" not in [gap.kind for gap in report.totals.gaps]


def test_a_chat_memory_in_a_file_is_not_rewritten_and_the_report_says_so(parts, tmp_path):
    from llama_index.core.memory import Memory

    memory = Memory.from_defaults(async_database_uri=f"sqlite+aiosqlite:///{tmp_path}/chats.db")
    engine = parts[0].as_chat_engine(chat_mode="context", memory=memory, **parts[1])
    assert "changed_model" in [gap.kind for gap in graphprof.summary(engine, "Which sea?").totals.gaps]
    assert len(engine.chat_history) == 2


def test_a_chat_that_streams_from_its_own_thread_is_one_run(parts, clock, monkeypatch):
    reading = threading.Event()
    parts[1]["llm"].spend = lambda seconds: (reading.wait(60), clock.spend(seconds))
    engine = parts[0].as_chat_engine(chat_mode="context", **parts[1])
    with graphprof.Profiler(engine, clock=clock) as profiler:
        response = engine.stream_chat("Which sea?")
        get = response.queue.get

        def get_all_at_once(block):  # So that the reader's first step holds all of the writer's time.
            reading.set()
            response.write_response_to_history_thread.join()
            return get(block)

        monkeypatch.setattr(response.queue, "get", get_all_at_once)
        assert list(response.response_gen) == WORDS
    report = profiler.report()
    assert (net_seconds(report), report.totals.runs, report.totals.total_s) == (CHAT_S, 1, 9)
    assert type(response).__name__ == "StreamingAgentChatResponse"


def test_a_chat_that_streams_from_its_own_task_is_one_run(parts, clock):
    async def chat():
        response = await engine.astream_chat("Which sea?")
        return [word async for word in response.async_response_gen()]

    engine = parts[0].as_chat_engine(chat_mode="context", **parts[1])
    with graphprof.Profiler(engine, clock=clock) as profiler:
        assert asyncio.run(chat()) == WORDS
    report = profiler.report()
    assert (net_seconds(report), report.totals.runs, report.totals.total_s) == (CHAT_S, 1, 9)


def test_an_engine_that_is_made_for_each_request_shows_the_models_of_its_index(monkeypatch):
    from llama_index.core import MockEmbedding, Settings, VectorStoreIndex
    from llama_index.core.llms import MockLLM
    from llama_index.core.schema import TextNode

    monkeypatch.setattr(Settings, "_llm", MockLLM(max_tokens=2))
    monkeypatch.setattr(Settings, "_tokenizer", str.split)
    index = VectorStoreIndex([TextNode(text="East.")], embed_model=MockEmbedding(4), transformations=[lambda x: x])

    class App:
        def predict(self, question):
            return index.as_query_engine().query(question)

    with graphprof.Profiler(app := App()) as profiler:
        app.predict("Which sea?")
    rows = ["App", "index.embed_model", "index.vector_store", "index.llm"]
    assert column(profiler.report(), "calls") == dict.fromkeys(rows, 1)
