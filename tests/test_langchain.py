"""LangChain and LangGraph themselves, with delays planted in the user's own steps."""

import asyncio
import copy
import operator
import pickle
import threading
from typing import Annotated, TypedDict

import pytest
import torch
from helpers import column, run_in_fake_time

import graphprof

pytest.importorskip("langgraph")

from langchain_core.embeddings import Embeddings
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, AIMessageChunk
from langchain_core.output_parsers import StrOutputParser
from langchain_core.outputs import ChatGeneration, ChatGenerationChunk, ChatResult
from langchain_core.prompts import ChatPromptTemplate
from langchain_core.runnables import (
    RunnableBranch,
    RunnableGenerator,
    RunnableLambda,
    RunnableParallel,
    RunnablePassthrough,
    RunnableSequence,
)
from langchain_core.tools import tool
from langchain_core.vectorstores import InMemoryVectorStore
from langgraph.graph import END, START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition

WORDS = ["The", " North", " Sea"]
ONE_AT_A_TIME = {"max_concurrency": 1}  # Threads would spend the fake clock's time in each other's calls.


class Chat(BaseChatModel):
    """Takes a second for each word."""

    spend: object
    _llm_type = "planted"

    def _stream(self, messages, stop=None, run_manager=None):
        yield ChatGenerationChunk(message=AIMessageChunk("", usage_metadata=counts(5, 0)))
        for word in WORDS:
            self.spend(1)
            yield ChatGenerationChunk(message=AIMessageChunk(word, usage_metadata=counts(0, 1)))

    def _generate(self, messages, stop=None, run_manager=None):
        self.spend(len(WORDS))
        return ChatResult(generations=[ChatGeneration(message=AIMessage("".join(WORDS), usage_metadata=counts(5, 3)))])


def counts(prompt, new):
    return {"input_tokens": prompt, "output_tokens": new, "total_tokens": prompt + new}


def rag(clock):
    def retrieve(request):
        clock.spend(2)
        return request

    def shout(chunks):
        for chunk in chunks:
            clock.spend(0.5 * len(chunk.split()))
            yield chunk.upper()

    async def ashout(chunks):
        async for chunk in chunks:
            yield next(shout([chunk]))

    prompt, llm = ChatPromptTemplate.from_template("Q: {question}"), Chat(spend=clock.spend, name="llm")
    return RunnableLambda(retrieve) | prompt | llm | StrOutputParser() | RunnableGenerator(shout, ashout)


QUESTION = {"question": "Which sea?"}
STEPS = {"retrieve": 2, "ChatPromptTemplate": 0, "llm": 3, "StrOutputParser": 0, "shout": 1.5}


async def collected(stream):
    return [item async for item in stream]


WAYS = {
    "invoke": lambda chain, x: chain.invoke(x),
    "ainvoke": lambda chain, x: asyncio.run(chain.ainvoke(x)),
    "batch": lambda chain, x: chain.batch([x]),
    "abatch": lambda chain, x: asyncio.run(chain.abatch([x])),
    "batch_as_completed": lambda chain, x: list(chain.batch_as_completed([x])),
    "stream": lambda chain, x: list(chain.stream(x)),
    "astream": lambda chain, x: asyncio.run(collected(chain.astream(x))),
    "transform": lambda chain, x: list(chain.transform(iter([x]))),
    "astream_events": lambda chain, x: len(asyncio.run(collected(chain.astream_events(x)))),
}


def callers(report):
    return {name: sorted(report.graph.predecessors(name)) for name in report.nodes}


@pytest.mark.parametrize("way", WAYS)
def test_every_way_to_call_a_chain_gives_the_same_rows(clock, way):
    chain = rag(clock).with_config(run_name="rag")
    expected = WAYS[way](chain, QUESTION)
    with graphprof.Profiler(chain, clock=clock) as profiler:
        assert [WAYS[way](chain, QUESTION) for _ in range(3)] == [expected] * 3
    report = profiler.report()
    assert column(report, "net_s") == {"rag": 0, **{name: 3 * seconds for name, seconds in STEPS.items()}}
    # Events come from a task of their own, whose threads may work while the reader has its turn.
    assert way == "astream_events" or report.totals.total_s == 3 * 6.5
    assert (report.totals.runs, set(column(report, "calls").values())) == (3, {3})
    assert callers(report) == {"rag": [], **{name: ["rag"] for name in STEPS}}
    assert (column(report, "prompt_tokens")["llm"], column(report, "new_tokens")["llm"]) == (5, 3)
    assert column(report, "new_tokens")["rag"] is None


def test_a_stream_bills_neither_its_reader_nor_the_steps_before(clock):
    with graphprof.Profiler(chain := rag(clock), clock=clock) as profiler:
        for _ in chain.stream(QUESTION):
            clock.spend(100)
    report = profiler.report()
    assert column(report, "net_s") == {"RunnableSequence": 0, **STEPS}
    assert column(report, "first_item_s")["llm"] == 1
    assert [line.split()[0] for line in str(report.table()).splitlines()[3:8]] == list(STEPS)
    assert column(report, "critical_pct")["llm"] == pytest.approx(100 * 3 / 6.5)


def test_a_stream_through_a_named_part_of_a_chain(clock):
    *before, parser, shout = rag(clock).steps
    chain = RunnableSequence(*before, (parser | shout).with_config(run_name="finish"))
    with graphprof.Profiler(chain, clock=clock) as profiler:
        list(chain.stream(QUESTION))
    totals = column(profiler.report(), "total_s")
    assert [totals[name] for name in ("llm", "finish", "finish.StrOutputParser", "finish.shout")] == [3, 1.5, 0, 1.5]


def test_branches_that_read_a_stream_are_not_billed_for_it(clock):
    async def write(chunks):
        for word in WORDS:
            await asyncio.sleep(1)
            yield word

    fork = RunnableParallel(text=RunnablePassthrough(), check=sleeping(2)).with_config(run_name="fork")
    with graphprof.Profiler(chain := RunnableGenerator(write) | fork, clock=clock, name="chain") as profiler:
        run_in_fake_time(clock, collected(chain.astream("x")))
    report = profiler.report()
    assert column(report, "net_s") == {"chain": 0, "write": 3, "fork": 0, "fork.check": 2}
    assert column(report, "critical_pct") == {"chain": 0, "write": 60, "fork": 0, "fork.check": 40}


def test_a_stream_that_is_dropped_or_fails_is_still_one_run(clock):
    def fail(chunks):
        yield next(chunks)
        raise KeyError

    with graphprof.Profiler(chain := rag(clock) | RunnableGenerator(fail), clock=clock) as profiler:
        with pytest.raises(KeyError):
            list(chain.stream(QUESTION))
        stream = chain.stream(QUESTION)
        next(stream)
        stream.close()
    report = profiler.report()
    assert (report.totals.runs, column(report, "errors")["fail"], column(report, "total_s")["retrieve"]) == (2, 1, 4)


def test_a_batch_is_one_run(clock):
    with graphprof.Profiler(chain := rag(clock), clock=clock) as profiler:
        chain.batch([QUESTION] * 4, ONE_AT_A_TIME)
    report = profiler.report()
    assert (report.totals.runs, column(report, "new_tokens")["llm"]) == (1, 3)
    assert column(report, "net_s") == {"RunnableSequence": 0, **{name: 4 * s for name, s in STEPS.items()}}


def sleeping(seconds):
    async def sleep(value):
        await asyncio.sleep(seconds)
        return value

    return RunnableLambda(sleep)


@pytest.mark.parametrize("call", [lambda chain: chain.ainvoke({}), lambda chain: collected(chain.astream({}))])
def test_parallel_branches_bear_their_keys_and_only_the_slowest_is_critical(clock, call):
    slow = sleeping(3).with_config(run_name="search") | sleeping(1).with_config(run_name="rerank")
    chain = (
        sleeping(2).with_config(run_name="rewrite")
        | {"context": slow, "history": sleeping(1), "question": RunnablePassthrough()}
        | RunnablePassthrough.assign(answer=sleeping(4))
    )
    with graphprof.Profiler(chain, clock=clock, name="chain") as profiler:
        run_in_fake_time(clock, call(chain))
    report = profiler.report()
    totals = {"chain": 10, "rewrite": 2, "context": 4, "history": 1, "answer": 4, "context.search": 3}
    assert column(report, "total_s") == {**totals, "context.rerank": 1}
    critical = {name: share for name, share in column(report, "critical_pct").items() if share}
    assert critical == {"rewrite": 20, "context.search": 30, "context.rerank": 10, "answer": 40}


@pytest.mark.parametrize("way", ["invoke", "stream"])
def test_branches_on_threads_stay_under_the_chain(way):
    both = threading.Barrier(2, timeout=60)
    chain = RunnableLambda(str.lower) | RunnableParallel(a=lambda _: both.wait(), b=lambda _: both.wait())
    with graphprof.Profiler(chain, name="chain") as profiler:
        WAYS[way](chain, "x")
    assert callers(profiler.report()) == {"chain": [], "lower": ["chain"], "a": ["chain"], "b": ["chain"]}


def test_one_model_under_two_names_has_two_rows_and_routing_has_none(clock):
    llm = Chat(spend=clock.spend)

    def broken(_):
        clock.spend(1)
        raise ConnectionError

    def is_short(text):
        return len(text) < 100

    draft = RunnableLambda(broken).with_retry(stop_after_attempt=2, wait_exponential_jitter=False)
    chain = (
        draft.with_fallbacks([llm.with_config(run_name="draft")])
        | operator.attrgetter("content")
        | RunnableBranch((is_short, llm.bind(stop=["."]).with_config(run_name="critic")), RunnablePassthrough())
    )
    with graphprof.Profiler(chain, clock=clock, name="chain") as profiler:
        chain.invoke("x")
    report = profiler.report()
    assert column(report, "net_s") == {"chain": 0, "broken": 2, "draft": 3, "lambda": 0, "is_short": 0, "critic": 3}
    assert (column(report, "errors")["broken"], column(report, "new_tokens")["critic"]) == (2, 3)


@pytest.mark.filterwarnings("ignore:.*deprecated")
def test_a_chain_with_a_history_shows_only_its_own_steps(clock):
    history = pytest.importorskip("langchain_core.runnables.history")
    from langchain_core.chat_history import InMemoryChatMessageHistory

    chain = history.RunnableWithMessageHistory(
        rag(clock), lambda _: InMemoryChatMessageHistory(), input_messages_key="question", history_messages_key="past"
    )
    with graphprof.Profiler(chain, clock=clock, name="chat") as profiler:
        chain.invoke(QUESTION, {"configurable": {"session_id": "1"}})
    assert column(profiler.report(), "net_s") == {"chat": 0, **STEPS}


class Embedder(Embeddings):
    def __init__(self):
        self._net = torch.nn.Linear(8, 4)

    def embed_query(self, text):
        return self._net(torch.ones(8)).tolist()

    def embed_documents(self, texts):
        return [self.embed_query(text) for text in texts]


@pytest.mark.parametrize("method", [None, "stream", "astream", "ainvoke"])
def test_profile_counts_the_torch_models_inside(method):
    store, scorer, seen = InMemoryVectorStore.from_texts(["a", "b", "c"], Embedder()), torch.nn.Linear(16, 1), []

    def rerank(documents):
        return scorer(torch.ones(len(documents), 16)).argmax().item()

    def question(request):
        seen.append(request)
        return request["question"]

    chain = question | store.as_retriever().with_config(run_name="retriever") | rerank
    report = graphprof.profile(chain, QUESTION, method=method, repeats=2)
    assert seen == [QUESTION] * len(seen)
    assert (report.totals.params, report.totals.macs) == (8 * 4 + 4 + 16 + 1, 8 * 4 + 3 * 16)
    macs = column(report, "macs")
    assert (macs["retriever"], macs["retriever.vectorstore.embedding"], macs["rerank.scorer"]) == (32, 32, 48)


def test_a_step_that_is_a_models_own_method_keeps_its_model(clock):
    embedder = Embedder()
    step = RunnableLambda(embedder.embed_query)
    assert column(graphprof.summary(step | sum, "x"), "macs")["embed_query.Embedder"] == 32
    assert step.func == embedder.embed_query and type(step.func) is type(embedder.embed_query)


def test_a_chain_is_left_as_it_was():
    chain = ChatPromptTemplate.from_template("{question}") | StrOutputParser()
    before = pickle.dumps(chain), {cls: dict(vars(cls)) for cls in type(chain).__mro__}
    with graphprof.Profiler(chain):
        assert (pickle.dumps(chain), copy.deepcopy(chain)) == (before[0], chain)
    assert {cls: dict(vars(cls)) for cls in type(chain).__mro__} == before[1]


def agent(clock):
    """It calls its tool twice, and then answers."""
    llm, head = Chat(spend=clock.spend), torch.nn.Linear(8, 8)

    @tool
    def search(query: str) -> str:
        """Looks something up."""
        clock.spend(2)
        return str(head(torch.ones(8)).shape)

    def think(state):
        answer, turn = llm.invoke(state["messages"]), len(state["messages"])
        calls = [{"name": "search", "args": {"query": "sea"}, "id": str(turn)}] if turn < 5 else []
        return {"messages": [AIMessage(answer.content, tool_calls=calls)]}

    graph = StateGraph(MessagesState).add_node("plan", think).add_node("tools", ToolNode([search]))
    graph.add_edge(START, "plan").add_conditional_edges("plan", tools_condition).add_edge("tools", "plan")
    return graph.compile(name="agent")


@pytest.mark.parametrize("way", [way for way in WAYS if way != "transform"])
def test_a_graph_that_loops_through_a_tool(clock, way):
    with graphprof.Profiler(app := agent(clock), clock=clock) as profiler:
        WAYS[way](app, {"messages": ["Which sea?"]})
    report = profiler.report()
    calls = {"agent": 1, "plan": 3, "plan.llm": 3, "tools": 2, "tools.search": 2}
    assert column(report, "calls") == {**calls, "tools.search.head": 2}
    assert {name: s for name, s in column(report, "net_s").items() if s} == {"plan.llm": 9, "tools.search": 4}


def test_profile_gives_a_graph_its_state_and_counts_each_weight_once(clock):
    report = graphprof.profile(agent(clock), {"messages": ["Which sea?"]}, repeats=2, clock=clock)
    assert (report.totals.params, report.totals.macs, report.totals.p50_s) == (72, 2 * 64, pytest.approx(13, 0.01))
    assert "tied" not in report.overview().lower()


def test_parallel_nodes_and_subgraphs(clock):
    class State(TypedDict):
        done: Annotated[list, operator.add]

    def node(seconds):
        async def work(state):
            await asyncio.sleep(seconds)
            return {"done": [seconds]}

        return work

    inner = StateGraph(State).add_sequence([("fetch", node(2)), ("rank", node(1))]).add_edge(START, "fetch")
    outer = StateGraph(State).add_node("research", inner.compile()).add_node("recall", node(1))
    app = outer.add_edge(START, "research").add_edge(START, "recall").add_edge("research", END).compile()
    with graphprof.Profiler(app, clock=clock) as profiler:
        run_in_fake_time(clock, collected(app.astream({"done": []})))
    report = profiler.report()
    totals = {"LangGraph": 3, "research": 3, "recall": 1, "research.fetch": 2, "research.rank": 1}
    assert (column(report, "total_s"), column(report, "critical_pct")["recall"]) == (totals, 0)


@pytest.mark.parametrize("named", [False, True])
@pytest.mark.parametrize("steps", [3, 4])
def test_a_chains_first_item_is_its_first_token(clock, named, steps):
    chain = RunnableSequence(*rag(clock).steps[:steps])
    chain = chain.with_config(run_name="rag") if named else chain
    with graphprof.Profiler(chain, clock=clock) as profiler:
        list(chain.stream(QUESTION))
    assert profiler.report().totals.first_item_s == 2 + 1


def test_a_bound_model_as_the_root_and_a_torch_model_as_a_step_have_one_row_each(clock):
    report = graphprof.profile(Chat(spend=clock.spend).bind(stop=["."]), "x", repeats=2, clock=clock)
    assert column(report, "new_tokens") == {"Chat": 3}
    report = graphprof.summary(RunnableLambda(torch.relu) | torch.nn.Linear(8, 4), torch.ones(8))
    assert column(report, "macs") == {"RunnableSequence": 32, "relu": 0, "Linear": 32}
