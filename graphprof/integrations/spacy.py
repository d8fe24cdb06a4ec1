"""spaCy. The tokenizer and each component of a pipeline are stages.

The tokenizer, the parser and the entity recognizer are Cython objects, and many components are functions. Those take
no patch, so `Language` is made to call them through proxies. No other code sees a proxy, and no pipeline holds one.
"""

from __future__ import annotations

import sys
from collections.abc import Iterator
from typing import Any
from weakref import WeakKeyDictionary

from spacy.language import Language
from spacy.pipeline import Pipe
from spacy.tokens import Doc
from thinc.api import Model

from graphprof.discovery.adapters import register_adapter
from graphprof.discovery.costs import WeightInfo
from graphprof.patching.process import MISSING, Shared, Undo, restore
from graphprof.tracing.objects import is_mutable_class, pickled_as, ref

_RUNNERS = frozenset(method.__code__ for method in (Language.__call__, Language.pipe, Language.make_doc))


class _Proxy:
    def __init__(self, component: object) -> None:
        self._component = ref(component)

    @property
    def component(self) -> Any:
        return self._component()

    def __call__(self, *args: object, **kwargs: object) -> object:
        return self.component(*args, **kwargs)

    def __getattr__(self, name: str) -> object:
        return getattr(self.component, name)

    def __reduce__(self) -> tuple[object, ...]:
        return pickled_as(self.component)


class _BatchingProxy(_Proxy):
    def pipe(self, *args: object, **kwargs: object) -> Iterator[object]:
        yield from self.component.pipe(*args, **kwargs)


# By the id of each component. One that takes a patch has None.
_proxies: WeakKeyDictionary[Language, dict[int, _Proxy | None]] = WeakKeyDictionary()


def _parts(nlp: Language) -> list[tuple[str, object]]:
    return [("tokenizer", vars(nlp).get("tokenizer")), *vars(nlp).get("_components", ())]


def _children(nlp: Language) -> Iterator[tuple[str, object]]:
    proxies = _proxies.setdefault(nlp, {})
    for name, component in _parts(nlp):
        if isinstance(component, Pipe) and is_mutable_class(type(component)):
            proxies[id(component)] = None
        elif _proxy_of(nlp, component) is component:
            proxies[id(component)] = (_BatchingProxy if hasattr(component, "pipe") else _Proxy)(component)
        yield name, _proxy_of(nlp, component)


def _proxy_of(nlp: Language, component: object) -> object:
    proxy = _proxies.get(nlp, {}).get(id(component))
    return proxy if proxy is not None and proxy.component is component else component


def _notice_edits(nlp: Language) -> None:
    """A profiler searches a model again once a sub-model of it has died, as these proxies then do."""
    if nlp in _proxies and _proxies[nlp].keys() != {id(component) for _, component in _parts(nlp)}:
        _proxies.pop(nlp, None)


def _call_through_proxies() -> list[Undo]:
    original = vars(Language)["pipeline"]

    def pipeline(nlp: Language) -> object:
        if sys._getframe(1).f_code in _RUNNERS:
            return [(name, _proxy_of(nlp, component)) for name, component in original.__get__(nlp)]
        _notice_edits(nlp)  # Each edit of a pipeline ends by reading it.
        return original.__get__(nlp)

    def tokenizer(nlp: Language) -> object:
        if (own := vars(nlp).get("tokenizer", MISSING)) is MISSING:
            raise AttributeError("tokenizer")
        return _proxy_of(nlp, own) if sys._getframe(1).f_code in _RUNNERS else own

    def set_tokenizer(nlp: Language, value: object) -> None:
        vars(nlp)["tokenizer"] = value
        _notice_edits(nlp)

    ours = {"pipeline": property(pipeline), "tokenizer": property(tokenizer, set_tokenizer)}
    for name, member in ours.items():
        setattr(Language, name, member)
    return [
        lambda: restore(Language, "pipeline", ours["pipeline"], original),
        lambda: restore(Language, "tokenizer", ours["tokenizer"], MISSING),
        _proxies.clear,
    ]


def _layers(component: object) -> list[Any]:
    model = getattr(component, "model", None)
    return list(model.walk()) if isinstance(model, Model) else []


def _torch_modules(component: object) -> Iterator[tuple[str, object]]:
    """Those that thinc wraps, such as a transformer."""
    modules = [shim._model for layer in _layers(component) for shim in layer.shims]
    return ((f"model{number or ''}", module) for number, module in enumerate(modules))


def _weights(component: object) -> Iterator[WeightInfo]:
    for number, layer in enumerate(_layers(component)):
        for name in filter(layer.has_param, layer.param_names):
            array = layer.get_param(name)
            yield _weight(f"{number}.{layer.name}.{name}", array, "trainable")


def _vectors(nlp: Language) -> Iterator[WeightInfo]:
    if getattr(table := getattr(nlp.vocab.vectors, "data", None), "size", 0):
        yield _weight("vocab.vectors", table, "frozen")


def _weight(name: str, array: Any, kind: Any) -> WeightInfo:
    return WeightInfo(name, str(array.dtype), array.shape, array.nbytes, kind, identity=id(array))


def _process(nlp: Language, texts: Any, **options: Any) -> object:
    return (nlp if isinstance(texts, str | bytes | Doc) else nlp.pipe)(texts, **options)


register_adapter(
    Language,
    entries=["pipe", "make_doc"],
    children=_children,
    default_method="__call__",
    default_call=_process,
    weights=_vectors,
    patch=Shared(_call_through_proxies).use,
)
register_adapter(_Proxy, wraps="component")
register_adapter(_BatchingProxy, pipes=["pipe"])
register_adapter(Pipe, pipes=["pipe"])
register_adapter("spacy.TrainablePipe", children=_torch_modules, weights=_weights, opaque=True)
