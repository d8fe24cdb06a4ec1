"""What stage rows add to a LangChain chain, beside an OpenTelemetry instrumentor: `python benchmarks/tracers.py`.

The steps do no work, so that the cost of recording stands out. Spans are exported to memory, and nothing leaves the
process. The instrumentor records no prompts or answers, as graphprof does not. Each side's time includes reading out
what it has recorded.
"""

import asyncio
import contextlib
import os
import statistics

from timing import seconds, show

import graphprof

REQUESTS, ROUNDS = 200, 9


def chain_of_five():
    from langchain_core.language_models import FakeListChatModel
    from langchain_core.output_parsers import StrOutputParser
    from langchain_core.prompts import ChatPromptTemplate
    from langchain_core.runnables import RunnableLambda

    def retrieve(question):
        return {"question": question, "passages": ["The Danube flows into the Black Sea."]}

    def rerank(found):
        return {"question": found["question"], "context": found["passages"][0]}

    prompt = ChatPromptTemplate.from_template("{context}\n{question}")
    return RunnableLambda(retrieve) | rerank | prompt | FakeListChatModel(responses=["Black Sea"]) | StrOutputParser()


@contextlib.contextmanager
def plain(chain):
    yield lambda: None


@contextlib.contextmanager
def with_graphprof(chain):
    with graphprof.Profiler(chain) as profiler:
        yield profiler.report
    assert profiler.report().totals.runs > REQUESTS and len(profiler.report().nodes) == 6


@contextlib.contextmanager
def with_opentelemetry(chain):
    from opentelemetry.instrumentation.langchain import LangchainInstrumentor
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import SimpleSpanProcessor
    from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

    exporter, provider, instrumentor = InMemorySpanExporter(), TracerProvider(), LangchainInstrumentor()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    instrumentor.instrument(tracer_provider=provider)
    try:
        yield exporter.get_finished_spans
    finally:
        instrumentor.uninstrument()
    assert len(exporter.get_finished_spans()) >= 6 * REQUESTS


def per_request(recorder, chain, call):
    def work():
        for _ in range(REQUESTS):
            call(chain)
        read()

    with recorder(chain) as read:
        call(chain)
        return seconds(work) / REQUESTS


def langchain():
    os.environ.update(LANGSMITH_TRACING="false", TRACELOOP_TELEMETRY="false", TRACELOOP_TRACE_CONTENT="false")
    chain, rows = chain_of_five(), []
    with contextlib.closing(asyncio.new_event_loop()) as loop:
        calls = {
            "invoke": lambda chain: chain.invoke("Which sea?"),
            "ainvoke": lambda chain: loop.run_until_complete(chain.ainvoke("Which sea?")),
            "stream of 9 chunks": lambda chain: list(chain.stream("Which sea?")),
        }
        for name, call in calls.items():
            recorders = (plain, with_graphprof, with_opentelemetry)
            rounds = [[per_request(recorder, chain, call) for recorder in recorders] for _ in range(ROUNDS)]
            base = statistics.median(times[0] for times in rounds)
            ours, theirs = (statistics.median(times[at] - times[0] for times in rounds) for at in (1, 2))
            rows.append([name, *(f"{time * 1e6:.0f}" for time in (base, ours, theirs)), f"{ours / theirs:.2f}"])
    show(rows, ["Call", "Plain (µs)", "graphprof adds (µs)", "OpenTelemetry adds (µs)", "Ratio (goal: 0.5 at most)"])


if __name__ == "__main__":
    langchain()
