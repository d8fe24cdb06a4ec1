"""Haystack itself, with delays planted in the user's own components."""

import asyncio

import pytest
import torch
from helpers import column, run_in_fake_time
from mock_openai import PREFILL_S, serving

import graphprof

pytest.importorskip("haystack")

from haystack import Document, Pipeline, SuperComponent, component
from haystack.components.builders import ChatPromptBuilder
from haystack.components.generators.chat import OpenAIChatGenerator
from haystack.components.retrievers import InMemoryEmbeddingRetriever
from haystack.dataclasses import ChatMessage
from haystack.document_stores.in_memory import InMemoryDocumentStore
from haystack.utils import Secret


@component
class Embedder:
    """Loads its model on the first run, as Haystack's own do."""

    def __init__(self, clock):
        self.spend, self.net = clock.spend, None

    def warm_up(self):
        self.net = self.net or torch.nn.Linear(8, 2)

    @component.output_types(embedding=list[float])
    def run(self, text: str):
        self.spend(1)
        return {"embedding": self.net(torch.ones(8)).tolist()}


@component
class Wait:
    def __init__(self, seconds):
        self.seconds = seconds

    @component.output_types(text=str)
    def run(self, text: str):
        raise AssertionError

    @component.output_types(text=str)
    async def run_async(self, text: str):
        await asyncio.sleep(self.seconds)
        return {"text": text}


@pytest.fixture
def rag(clock, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    store = InMemoryDocumentStore()
    store.write_documents([Document(content="North Sea", embedding=[1.0, 0.0])])
    template = [ChatMessage.from_user("Read {{ documents[0].content }}")]
    with serving(clock) as url:
        pipeline = Pipeline()
        pipeline.add_component("embedder", Embedder(clock))
        pipeline.add_component("retriever", InMemoryEmbeddingRetriever(store))
        pipeline.add_component("prompt", ChatPromptBuilder(template, required_variables="*"))
        pipeline.add_component("llm", OpenAIChatGenerator(Secret.from_token("none"), "small", api_base_url=url))
        pipeline.connect("embedder.embedding", "retriever.query_embedding")
        pipeline.connect("retriever", "prompt.documents")
        pipeline.connect("prompt", "llm")
        yield pipeline


DATA = {"embedder": {"text": "Which sea?"}}


def test_a_client_that_the_first_run_opens_is_no_change_to_report(rag, clock):
    gaps = graphprof.profile(rag, DATA, repeats=2, clock=clock).totals.gaps
    assert {"changed_model", "changing_work"}.isdisjoint(gap.kind for gap in gaps)


@pytest.mark.parametrize("method", [None, "run_async"])
def test_profile_gives_each_component_a_row_with_its_models(rag, clock, method):
    report = graphprof.profile(rag, DATA, method=method, repeats=2, clock=clock)
    totals = {name: column(report, "total_s")[name] for name in report.graph.successors("Pipeline")}
    assert totals == {"embedder": 2, "retriever": 0, "prompt": 0, "llm": 2 * PREFILL_S}
    assert (column(report, "params")["embedder"], column(report, "macs")["embedder"]) == (18, 16)
    assert (column(report, "prompt_tokens")["llm"], column(report, "new_tokens")["llm"]) == (3, 3)
    assert not [name for name in report.nodes if name.startswith(("prompt.", "retriever."))]


def test_what_the_first_run_loads_gets_its_row(rag, clock):
    with graphprof.Profiler(rag, clock=clock) as profiler:
        for _ in range(3):
            rag.run(DATA)
    calls = column(profiler.report(), "calls")
    assert (profiler.report().totals.runs, calls["llm"], calls["embedder.net"]) == (3, 3, 3)
    assert calls["llm.client.chat.completions"] >= 2


async def generated(pipeline, data):
    return [part async for part in pipeline.run_async_generator(data)]


async def streamed(pipeline, data):
    return [chunk async for chunk in pipeline.stream(data)]


@pytest.mark.parametrize("call", [Pipeline.run_async, generated, streamed])
def test_async_components_overlap_and_nest(clock, call):
    inner, pipeline = Pipeline(), Pipeline()
    inner.add_component("fetch", Wait(3))
    pipeline.add_component("web", SuperComponent(inner))
    pipeline.add_component("cache", Wait(1))
    with graphprof.Profiler(pipeline, clock=clock) as profiler:
        data = {"web": {"text": "a"}, "cache": {"text": "b"}}
        run_in_fake_time(clock, pipeline.run_async(data) if call is Pipeline.run_async else call(pipeline, data))
    report = profiler.report()
    assert column(report, "total_s") == {"Pipeline": 3, "web": 3, "cache": 1, "web.fetch": 3}
    assert (report.totals.runs, column(report, "critical_pct")["web.fetch"]) == (1, 100)
