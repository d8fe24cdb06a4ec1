"""Agents and graphs as LangChain and LangGraph build them: rows bear the user's names, and plumbing has none."""

import pytest
import torch
from helpers import column

import graphprof

pytest.importorskip("langgraph")

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, ToolMessage
from langchain_core.output_parsers import StrOutputParser
from langchain_core.outputs import ChatGeneration, ChatResult
from langchain_core.prompts import PromptTemplate
from langchain_core.retrievers import BaseRetriever
from langchain_core.runnables import RunnableLambda
from langchain_core.tools import tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.func import entrypoint, task
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, create_react_agent
from langgraph.types import Command, interrupt

ASKED = {"messages": ["Which sea?"]}


class Planner(BaseChatModel):
    """Takes a second, and asks for the tool until that has answered."""

    spend: object
    _llm_type = "planted"

    def bind_tools(self, tools, **options):
        return self.bind(tools=[each.name for each in tools])

    def _generate(self, messages, stop=None, run_manager=None, tools=()):
        self.spend(1)
        calls = [] if isinstance(messages[-1], ToolMessage) else [{"name": n, "args": {}, "id": n} for n in tools]
        usage = {"input_tokens": 5, "output_tokens": 3, "total_tokens": 8}
        return ChatResult(generations=[ChatGeneration(message=AIMessage("", tool_calls=calls, usage_metadata=usage))])


def search_tool(clock):
    @tool
    def search() -> str:
        """Looks something up."""
        clock.spend(2)
        return "found"

    return search


def recorded(model, clock, *args):
    with graphprof.Profiler(model, clock=clock, name="app") as profiler:
        model.invoke(*args)
    return profiler.report()


def spent(report):
    return {name: seconds for name, seconds in column(report, "net_s").items() if seconds}


@pytest.mark.filterwarnings("ignore:create_react_agent")
def test_a_prebuilt_agent_has_one_row_for_its_model_and_none_for_its_routing(clock):
    report = recorded(create_react_agent(Planner(spend=clock.spend), [search_tool(clock)]), clock, ASKED)
    assert spent(report) == {"agent.model": 2, "tools.search": 2}
    assert [name for name, tokens in column(report, "new_tokens").items() if tokens] == ["agent.model"]
    assert "should_continue" not in report.nodes


def test_a_tool_keeps_its_name_though_another_node_refers_to_it(clock):
    tools = [search_tool(clock)]
    llm = Planner(spend=clock.spend).bind_tools(tools)

    def plan(state):
        return {"messages": [llm.invoke(state["messages"])] if tools else []}

    def choose(state):
        return "tools"

    graph = StateGraph(MessagesState).add_node(plan).add_node("tools", ToolNode(tools)).add_edge(START, "plan")
    report = recorded(graph.add_conditional_edges("plan", choose).compile(), clock, ASKED)
    assert set(report.nodes) == {"app", "plan", "plan.llm", "choose", "tools", "tools.search"}
    assert (spent(report), column(report, "type")["plan.llm"]) == ({"plan.llm": 1, "tools.search": 2}, "Planner")


def test_a_bound_model_in_an_attribute_has_one_row_and_can_be_replaced(clock):
    class Assistant:
        def __init__(self):
            self.llm = Planner(spend=clock.spend).bind(stop=["."])

        def predict(self):
            return self.llm.invoke("x")

    with graphprof.Profiler(assistant := Assistant(), clock=clock) as profiler:
        assistant.predict()
        assistant.llm = Planner(spend=clock.spend).bind(stop=["!"])
        assistant.predict()
    assert column(profiler.report(), "net_s") == {"Assistant": 0, "llm": 2}


def test_a_node_that_is_a_chain_has_a_row_above_its_steps(clock):
    chain = RunnableLambda(str, name="ask") | Planner(spend=clock.spend, name="llm") | (lambda answer: {})
    report = recorded(
        StateGraph(MessagesState).add_node("write", chain).add_edge(START, "write").compile(), clock, ASKED
    )
    assert column(report, "total_s") == {"app": 1, "write": 1, "write.ask": 0, "write.llm": 1, "write.lambda": 0}


def test_the_tasks_of_an_entrypoint_are_rows(clock):
    head = torch.nn.Linear(8, 4)

    @task
    def score(rows):
        clock.spend(rows)
        return len(head(torch.ones(rows, 8)))

    @entrypoint()
    def flow(rows):
        return score(rows).result() + score(1).result()

    report = recorded(flow, clock, 2)
    assert (spent(report), column(report, "calls")["flow.score"]) == ({"flow.score": 3}, 2)
    assert column(graphprof.summary(flow, 2), "macs")["flow.score.head"] == 3 * 32
    assert flow.invoke(2) == 3


def test_an_interrupt_is_no_error(clock):
    graph = StateGraph(MessagesState).add_node("ask", lambda state: {"messages": [interrupt("Go on?")]})
    app, config = graph.add_edge(START, "ask").compile(InMemorySaver()), {"configurable": {"thread_id": "1"}}
    with graphprof.Profiler(app, clock=clock) as profiler:
        app.invoke(ASKED, config)
        assert app.invoke(Command(resume="Yes"), config)["messages"][-1].content == "Yes"
    assert (column(profiler.report(), "calls")["ask"], column(profiler.report(), "errors")["ask"]) == (2, 0)


def test_a_named_step_shows_the_type_of_what_was_named(clock):
    chain = PromptTemplate.from_template("{x}") | Planner(spend=clock.spend).with_config(run_name="writer")
    types = column(graphprof.summary(chain.with_config(run_name="rag"), {"x": "y"}, clock=clock), "type")
    assert types == {"rag": "RunnableSequence", "PromptTemplate": "PromptTemplate", "writer": "Planner"}


def test_without_torch_only_the_model_has_unknown_compute(clock):
    chain = PromptTemplate.from_template("{x}") | Planner(spend=clock.spend) | StrOutputParser()
    report = graphprof.summary(chain, {"x": "y"}, clock=clock)
    macs = {"RunnableSequence": None, "PromptTemplate": 0, "Planner": None, "StrOutputParser": 0}
    assert column(report, "macs") == macs
    assert ([gap.node for gap in report.totals.gaps], report.totals.macs) == (["Planner"], None)
    assert list(report.totals.unknown_ops) == ["Planner (outside torch)"]


def test_beside_torch_a_model_in_which_no_op_is_seen_has_unknown_compute(clock):
    chain = RunnableLambda(torch.nn.Linear(8, 4)) | str | Planner(spend=clock.spend)
    report = graphprof.summary(chain, torch.ones(8), clock=clock)
    assert (column(report, "macs")["Planner"], report.totals.macs, report.totals.lower_bound) == (None, 32, True)


def test_a_model_that_a_subclass_refers_to_in_its_hook_has_a_row(clock):
    llm = Planner(spend=clock.spend).bind(stop=["."])

    class Rewriting(BaseRetriever):
        def _get_relevant_documents(self, query):
            return llm.invoke(query).tool_calls

    assert spent(recorded(Rewriting(), clock, "Which sea?")) == {"llm": 1}
