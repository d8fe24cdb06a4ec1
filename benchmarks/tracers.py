"""What stage rows add to a LangChain chain, beside an OpenTelemetry instrumentor: `python benchmarks/tracers.py`.

The steps do no work, so that the cost of recording stands out. Spans are exported to memory, and nothing leaves the
process. The instrumentor records no prompts or answers, as graphprof does not. Times are CPU times, and each side's
includes reading out what it has recorded.
"""

import asyncio
import contextlib
import os
import statistics
import time

from timing import show

import graphprof

REQUESTS, ROUNDS = 200, 9
ROWS = 6  # The chain and its steps.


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


def per_request(call, read_out=lambda: None):
    def work():
        for _ in range(REQUESTS):
            call()
        read_out()

    call()
    start = time.process_time()
    work()
    return (time.process_time() - start) / REQUESTS


def with_graphprof(chain, call):
    with graphprof.Profiler(chain) as profiler:
        taken = per_request(call, profiler.report)
    assert (profiler.report().totals.runs, len(profiler.report().nodes)) == (REQUESTS + 1, ROWS)
    return taken


def instrument():
    """This comes last, since the instrumentor cannot be taken off again."""
    from opentelemetry.instrumentation.langchain import LangchainInstrumentor
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import SimpleSpanProcessor
    from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

    exporter, provider = InMemorySpanExporter(), TracerProvider()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    LangchainInstrumentor().instrument(tracer_provider=provider)
    return exporter


def with_opentelemetry(exporter, call):
    exporter.clear()
    taken = per_request(call, exporter.get_finished_spans)
    assert len(exporter.get_finished_spans()) == ROWS * (REQUESTS + 1)
    return taken


def langchain():
    os.environ.update(LANGSMITH_TRACING="false", TRACELOOP_TELEMETRY="false", TRACELOOP_TRACE_CONTENT="false")
    chain, rows = chain_of_five(), []
    with contextlib.closing(asyncio.new_event_loop()) as loop:
        calls = {
            "invoke": lambda: chain.invoke("Which sea?"),
            "ainvoke": lambda: loop.run_until_complete(chain.ainvoke("Which sea?")),
            "stream of 9 chunks": lambda: list(chain.stream("Which sea?")),
        }
        pairs = {
            name: [(per_request(call), with_graphprof(chain, call)) for _ in range(ROUNDS)]
            for name, call in calls.items()
        }
        exporter = instrument()
        for name, call in calls.items():
            base = statistics.median(plain for plain, _ in pairs[name])
            ours = statistics.median(recorded - plain for plain, recorded in pairs[name])
            theirs = statistics.median(with_opentelemetry(exporter, call) for _ in range(ROUNDS)) - base
            rows.append([name, *(f"{each * 1e6:.0f}" for each in (base, ours, theirs)), f"{ours / theirs:.2f}"])
    show(rows, ["Call", "Plain (µs)", "graphprof adds (µs)", "OpenTelemetry adds (µs)", "Ratio (goal: 0.5 at most)"])


if __name__ == "__main__":
    langchain()
