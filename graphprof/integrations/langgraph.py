"""LangGraph. Nodes, tasks, tools and the user's routing functions are rows, and the channels between them are not."""

from __future__ import annotations

import functools
from typing import Any
from weakref import WeakKeyDictionary

from langchain_core.runnables import RunnableSequence
from langgraph.errors import GraphBubbleUp
from langgraph.pregel import _algo, _call
from langgraph.pregel._write import ChannelWrite

from graphprof import register_adapter
from graphprof.discovery.adapters import package_of
from graphprof.integrations.langchain_core import Children, functions, step
from graphprof.patching.process import Shared, Undo, patch_everywhere
from graphprof.tracing.objects import Function


def _nodes(graph: Any) -> Children:
    for name, node in graph.nodes.items():
        if name != "__start__":  # A chain is never called. Its steps are, from a sequence of LangGraph's own.
            yield name, node.node if isinstance(node.bound, RunnableSequence) else node.bound
    for branches in getattr(vars(graph).get("builder"), "branches", {}).values():
        yield from (step(branch.path, name) for name, branch in branches.items() if not _is_prebuilt(branch.path))


def _is_prebuilt(router: Any) -> bool:
    return package_of(vars(router).get("func")) in ("langgraph", "langchain")


def _steps(sequence: Any) -> Children:
    return (step(runnable) for runnable in sequence.steps if not ChannelWrite.is_writer(runnable))


def _tools(node: Any) -> Children:
    return (step(tool, name) for name, tool in node.tools_by_name.items())


# What runs each `@task`. LangGraph makes that anew for each call, unless the task can be imported.
_runners: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()


def _runner_of(task: Any) -> object:
    return _runners.setdefault(task, _call.get_runnable_for_task(task.func)).steps[0]


def _with_kept_runners(original: Function) -> Function:
    @functools.wraps(original)
    def get_runnable_for_task(function: object) -> object:
        return next((kept for task, kept in list(_runners.items()) if task.func is function), None) or original(
            function
        )

    return get_runnable_for_task


def _keep_runners() -> list[Undo]:
    return [patch_everywhere(_algo, "get_runnable_for_task", _with_kept_runners), _runners.clear]


register_adapter("langgraph.Pregel", children=_nodes, computes=False, non_errors=[GraphBubbleUp])
register_adapter("langgraph.RunnableCallable", children=functions)
register_adapter("langgraph.RunnableSeq", children=_steps, computes=False)
register_adapter("langgraph.ToolNode", children=_tools, computes=False)
register_adapter("langgraph._TaskFunction", stands_for=_runner_of, patch=Shared(_keep_runners).use)
