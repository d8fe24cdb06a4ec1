"""LangChain. Each step that does work is a row, and what only routes data between steps is not.

Its callbacks would cost many times what a wrapper does, and would miss embeddings and vector stores.
"""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from types import MethodType
from typing import Any

from langchain_core import runnables
from langchain_core.language_models import BaseLanguageModel
from langchain_core.messages import AIMessageChunk
from langchain_core.runnables.base import RunnableBindingBase, RunnableEachBase
from langchain_core.runnables.configurable import DynamicRunnable

from graphprof import Usage, register_adapter
from graphprof.tracing.objects import is_module_class

Children = Iterator[tuple[str, object]]
_ROUTING = (
    *(runnables.RunnableSequence, runnables.RunnableParallel, runnables.RunnableAssign, runnables.RunnablePick),
    *(runnables.RunnableBranch, runnables.RouterRunnable, runnables.RunnableWithFallbacks, RunnableBindingBase),
    RunnableEachBase,
)


def given_name(runnable: Any) -> str | None:
    state = vars(runnable)
    config = state.get("config")
    inner = state.get("bound") if isinstance(runnable, RunnableBindingBase) else None
    return (isinstance(config, dict) and config.get("run_name")) or state.get("name") or (inner and given_name(inner))


def _only_routes(runnable: Any) -> bool:
    if isinstance(runnable, runnables.RunnablePassthrough):
        return not (runnable.func or runnable.afunc)
    return isinstance(runnable, _ROUTING)


def _root_name(runnable: Any) -> str | None:
    return given_name(runnable) or type(_unbound(runnable)).__name__


def _unbound(runnable: Any) -> Any:
    """A model keeps one row, whatever tools or options it is bound to."""
    while type(runnable).__name__ in ("RunnableBinding", "_ChatModelBinding") and not _own_name(runnable):
        runnable = runnable.bound
    return runnable


def _own_name(binding: Any) -> str | None:
    return binding.config.get("run_name") or vars(binding).get("name")


def step(runnable: Any, key: str = "") -> tuple[str, object]:
    """A step and its name: its `run_name`, its key among its siblings, its own name, or that of its class."""
    runnable = _unbound(runnable)
    run_name = runnable.config.get("run_name") if isinstance(runnable, RunnableBindingBase) else None
    if _only_routes(runnable):
        is_idle = isinstance(runnable, runnables.RunnablePassthrough | runnables.RunnablePick)
        return run_name or ("" if is_idle else key) or vars(runnable).get("name") or "", runnable
    if not (key or given_name(runnable)) and is_module_class(cls := type(vars(runnable).get("func"))):
        return cls.__name__, runnable.func
    inner = runnable.default if isinstance(runnable, DynamicRunnable) else runnable
    unnamed = "lambda" if isinstance(runnable, runnables.RunnableLambda) else inner.get_name()
    return key or given_name(inner) or unnamed, runnable


def functions(runnable: Any) -> Children:
    """The user's functions that a step or tool runs, which stand for the models that they use."""
    for attribute in ("func", "afunc", "coroutine", "_transform", "_atransform"):
        if callable(function := vars(runnable).get(attribute)):
            yield type(function.__self__ if isinstance(function, MethodType) else function).__name__, function


def _conditions_and_branches(branch: Any) -> Children:
    for condition, runnable in branch.branches:
        yield from (step(condition), step(runnable))
    yield step(branch.default)


def _alternatives(dynamic: Any) -> Children:
    yield "", dynamic.default
    others = vars(dynamic).get("alternatives", {})
    yield from (step(other, key) for key, other in others.items() if isinstance(other, runnables.Runnable))


def _bound(binding: Any) -> Children:
    """Where a binding has a row, that is the row of what it binds."""
    yield ("", binding.bound) if _shares_row(binding) else step(binding.bound)


def _type_name(runnable: Any) -> str:
    """That of the step whose row it has."""
    return type(_innermost(runnable) if _shares_row(runnable) else runnable).__name__


def _shares_row(wrapper: Any) -> bool:
    return isinstance(wrapper, DynamicRunnable) or bool(_own_name(wrapper)) or _unbound(wrapper) is not wrapper


def _inside_history(wrapper: Any) -> Children:
    """Only a closure of the last of its own steps keeps the user's chain."""
    call_chain = wrapper.bound.bound.last.bound.func
    yield step(inspect.getclosurevars(call_chain).nonlocals["runnable_sync"].bound)


def _read_content(usage: Usage, output: Any) -> None:
    """A server may announce its answer with an empty chunk, which a chain passes on."""
    usage.generations = 0
    if type(output) is AIMessageChunk:
        usage.is_content = bool(output.content or output.tool_call_chunks)
    elif isinstance(output, str):
        usage.is_content = bool(output)


def _read_usage(usage: Usage, output: Any) -> None:
    _read_content(usage, output)
    if type(output) is AIMessageChunk:  # The chunks of a stream add up to one answer.
        reports = [output.usage_metadata] if output.usage_metadata else []
    else:
        messages = output if isinstance(output, list) else [output]
        reports = [report for message in messages if (report := getattr(message, "usage_metadata", None))]
    usage.generations = 1 if isinstance(output, AIMessageChunk | str) else len(reports)
    for report in reports:
        usage.prompt_tokens += report["input_tokens"]
        usage.new_tokens += report["output_tokens"]
        usage.reasoning_tokens += report.get("output_token_details", {}).get("reasoning", 0)


def _read_bound_usage(usage: Usage, output: Any) -> None:
    """Anything but a model may only be passing a model's answer on."""
    is_model = isinstance(_innermost(usage.model), BaseLanguageModel)
    (_read_usage if is_model else _read_content)(usage, output)


def _innermost(runnable: Any) -> Any:
    while isinstance(runnable, RunnableBindingBase | DynamicRunnable):
        runnable = runnable.default if isinstance(runnable, DynamicRunnable) else runnable.bound
    return runnable


def _with_async(*methods: str) -> list[str]:
    return [prefix + method for method in methods for prefix in ("", "a")]


register_adapter(
    runnables.Runnable,
    entries=[*_with_async("invoke", "batch", "batch_as_completed", "stream", "stream_events"), "astream_log"],
    pipes=_with_async("transform"),
    default_method="invoke",
    inner_entry="stream",
    name=_root_name,
)
register_adapter(runnables.RunnableSequence, children=lambda chain: map(step, chain.steps), read_usage=_read_content)
register_adapter(runnables.RunnableParallel, children=lambda fork: map(step, fork.steps__.values(), fork.steps__))
register_adapter(runnables.RouterRunnable, children=lambda fork: map(step, fork.runnables.values(), fork.runnables))
register_adapter(runnables.RunnableAssign, children=lambda assign: [("", assign.mapper)])
register_adapter(runnables.RunnableBranch, children=_conditions_and_branches)
register_adapter(runnables.RunnableWithFallbacks, children=lambda tries: map(step, tries.runnables))
register_adapter(RunnableEachBase, children=lambda each: [step(each.bound)])
register_adapter(
    RunnableBindingBase, children=_bound, stands_for=_unbound, type_name=_type_name, read_usage=_read_bound_usage
)
register_adapter(
    "langchain_core.RunnableWithMessageHistory", children=_inside_history, type_name=lambda chat: type(chat).__name__
)
register_adapter(DynamicRunnable, children=_alternatives, type_name=_type_name, read_usage=_read_bound_usage)
for _runs_functions in (runnables.RunnableLambda, runnables.RunnableGenerator, runnables.RunnablePassthrough):
    register_adapter(_runs_functions, children=functions)
for _computes_nothing in (*_ROUTING, "langchain_core.BasePromptTemplate", "langchain_core.BaseOutputParser"):
    if _computes_nothing is not RunnableBindingBase:  # That may have a model's row.
        register_adapter(_computes_nothing, computes=False)
register_adapter("langchain_core.Tool", children=functions)
register_adapter("langchain_core.StructuredTool", children=functions)
register_adapter("langchain_core.BaseTool", entries=_with_async("run"))
register_adapter(
    "langchain_core.BasePromptTemplate", children=lambda prompt: [("examples", vars(prompt).get("example_selector"))]
)
register_adapter(
    BaseLanguageModel, entries=_with_async("generate", "generate_prompt"), computes=True, read_usage=_read_usage
)
register_adapter(
    "langchain_core.Embeddings",
    entries=_with_async("embed_query", "embed_documents"),
    default_method="embed_query",
    computes=True,
)
register_adapter("langchain_core.BaseDocumentCompressor", entries=_with_async("compress_documents"))
register_adapter(
    "langchain_core.VectorStore",
    entries=_with_async(
        *("search", "similarity_search", "similarity_search_with_score", "similarity_search_with_relevance_scores"),
        *("similarity_search_by_vector", "max_marginal_relevance_search", "add_documents", "add_texts"),
    ),
    default_method="similarity_search",
)
