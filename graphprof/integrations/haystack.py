"""Haystack. Each component of a pipeline is a row, under the name that it was added with."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from graphprof import Usage, register_adapter


def _parts(component: Any) -> Iterator[tuple[str, object]]:
    for attribute, value in list(vars(component).items()):
        if attribute == "tools" and isinstance(value, list):
            yield from ((vars(tool).get("name", attribute), tool) for tool in value)
        elif not attribute.startswith("__haystack"):  # One of those points back to the pipeline.
            yield attribute, value


def _functions(tool: Any) -> Iterator[tuple[str, object]]:
    yield "component", vars(tool).get("_component")
    yield from (("function", vars(tool).get(attribute)) for attribute in ("function", "async_function"))


def _read_usage(usage: Usage, output: Any) -> None:
    """A generator puts the counts of a request on each of its replies."""
    usage.generations = int(type(usage.model).__name__.endswith("Generator"))
    if usage.generations:
        counts = (output.get("meta") or [output["replies"][0].meta])[0]["usage"]
        usage.prompt_tokens, usage.new_tokens = counts["prompt_tokens"], counts["completion_tokens"]


register_adapter(
    "haystack.PipelineBase",
    entries=["run_async", "run_async_generator"],
    non_entries=["stream"],  # It only starts a task, which calls `run_async`.
    default_method="run",
    children=lambda pipeline: pipeline.walk(),
    computes=False,
)
register_adapter(
    "haystack.ComponentMeta", entries=["run_async"], default_method="run", children=_parts, read_usage=_read_usage
)
register_adapter("haystack._SuperComponent", children=lambda component: [("", component.pipeline)])
for _name in (
    "PromptBuilder",
    "ChatPromptBuilder",
    "AnswerBuilder",
    "OutputAdapter",
    "ConditionalRouter",
    "BranchJoiner",
    "DocumentJoiner",
):
    register_adapter(f"haystack.{_name}", computes=False)
for _name in ("Generator", "ChatGenerator", "ResponsesChatGenerator", "TextEmbedder", "DocumentEmbedder"):
    register_adapter(f"haystack.OpenAI{_name}", computes=True)  # Their clients are made during the first run.
register_adapter("haystack.Tool", entries=["invoke_async"], name=lambda tool: tool.name, children=_functions)
