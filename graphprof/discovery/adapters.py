"""What each library does its own way. Classes are matched by name, so no library is imported."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

ENTRIES = (
    *("__call__", "predict", "forward", "generate", "encode", "transform", "embed", "rerank", "infer", "invoke"),
    *("ainvoke", "stream", "decode", "predict_batch", "predict_gen", "predict_proba", "predict_log_proba"),
    "decision_function",
)

Children = Callable[[Any], Iterable[tuple[str, object]]]


class Adapter(NamedTuple):
    entries: tuple[str, ...] = ()
    stages: tuple[str, ...] = ()
    children: Children | None = None
    opaque: bool = False
    main: str | None = None  # The method that users call, where that is not the first entry.
    relay: str | None = None  # An entry that the others call and finish with before they return.
    wraps: str | None = None  # The attribute holding the model that this object only stands in for.


def _no_children(model: object) -> Iterable[tuple[str, object]]:
    return ()


def _estimators(model: object) -> Iterator[tuple[str, object]]:
    """The fitted children. Constructor arguments such as `transformers` hold templates that never run."""
    state = vars(model)
    skipped = ("transformers_", "named_estimators_", *(["estimator_"] if "estimators_" in state else []))
    for attribute in ("steps", "transformers_", "transformer_list"):
        for name, estimator, *_ in state.get(attribute, ()):
            yield name, estimator
    for attribute, value in state.items():
        if attribute == "estimators_" and hasattr(value, "tolist"):  # Boosting keeps an array of trees.
            yield attribute, value.tolist()
        elif attribute.endswith("_") and attribute not in skipped:
            yield attribute, value
    if type(model).__name__ == "FrozenEstimator":  # It runs the one that it was given.
        yield "estimator", state["estimator"]


_adapters: dict[type | tuple[str, str], Adapter] = {
    ("modelkit", "AbstractModel"): Adapter(relay="predict_gen"),
    ("modelkit", "WrappedAsyncModel"): Adapter(wraps="async_model"),
    ("transformers", "Pipeline"): Adapter(stages=("preprocess", "forward", "postprocess")),
    ("transformers", "PreTrainedTokenizerBase"): Adapter(
        entries=("batch_decode", "apply_chat_template", "tokenize", "pad"), children=_no_children
    ),
    ("transformers", "PreTrainedModel"): Adapter(entries=("get_text_features", "get_image_features")),
    ("transformers", "ProcessorMixin"): Adapter(entries=("batch_decode", "apply_chat_template")),
    ("transformers", "ImageProcessingMixin"): Adapter(entries=("preprocess",)),
    ("sentence_transformers", "SentenceTransformer"): Adapter(
        entries=("encode_query", "encode_document"), main="encode"
    ),
    ("sentence_transformers", "CrossEncoder"): Adapter(entries=("rank",), main="predict"),
    ("sklearn", "BaseEstimator"): Adapter(
        entries=("score_samples", "inverse_transform", "kneighbors"), children=_estimators, opaque=True
    ),
}


def package_of(thing: object) -> str:
    return str(getattr(thing, "__module__", "")).partition(".")[0]


def adapter_for(cls: type) -> Adapter | None:
    for base in cls.__mro__:
        if adapter := _adapters.get(base) or _adapters.get((package_of(base), base.__name__)):
            return adapter
    return None


def names_of(option: str, given: Iterable[str]) -> tuple[str, ...]:
    names = (given,) if isinstance(given, str) else tuple(given)
    if not all(isinstance(name, str) and name for name in names):
        raise TypeError(f"{option} must be method names, not {given!r}")
    return tuple(dict.fromkeys(names))


def register_adapter(
    cls: type | str,
    *,
    entries: Sequence[str] = (),
    stages: Sequence[str] = (),
    children: Children | None = None,
    opaque: bool = False,
) -> None:
    """Teach later profilers about a class and its subclasses.

    cls: the class, or "package.ClassName" to avoid importing it.
    entries: methods that count as a call of the model, besides the usual ones.
    stages: methods that get rows of their own.
    children: gives a model's sub-models as (name, object) pairs, instead of a search of its attributes.
    opaque: the model computes outside torch, so its FLOPs are unknown and not zero.
    """
    if not isinstance(cls, type) and not (isinstance(cls, str) and "." in cls):
        raise TypeError(f"cls must be a class or a name like 'package.ClassName', not {cls!r}")
    if children is not None and not callable(children):
        raise TypeError("children must be a function from a model to (name, sub-model) pairs")
    key = cls if isinstance(cls, type) else (cls.partition(".")[0], cls.rpartition(".")[2])
    _adapters[key] = Adapter(names_of("entries", entries), names_of("stages", stages), children, opaque)
