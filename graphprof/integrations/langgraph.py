"""LangGraph. Nodes, routing functions and tools are rows, and the channels between them are not."""

from __future__ import annotations

from typing import Any

from graphprof import register_adapter
from graphprof.integrations.langchain_core import Children, functions, step


def _nodes(graph: Any) -> Children:
    for name, node in graph.nodes.items():
        if name != "__start__":
            yield name, node.bound
    for branches in getattr(vars(graph).get("builder"), "branches", {}).values():
        yield from (step(branch.path, name) for name, branch in branches.items())


def _tools(node: Any) -> Children:
    return (step(tool, name) for name, tool in node.tools_by_name.items())


register_adapter("langgraph.Pregel", children=_nodes)
register_adapter("langgraph.RunnableCallable", children=functions)
register_adapter("langgraph.ToolNode", children=_tools)
