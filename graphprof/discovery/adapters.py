"""Adapters say what a library's classes do their own way. graphprof's own are in `integrations/`."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import cache, reduce
from importlib import import_module
from pkgutil import iter_modules
from typing import Any, NamedTuple

from graphprof.discovery.costs import Ops, Weights

ENTRIES = (
    *("__call__", "predict", "forward", "generate", "encode", "transform", "embed", "rerank", "infer", "invoke"),
    *("ainvoke", "stream", "decode", "predict_batch", "predict_gen", "predict_proba", "predict_log_proba"),
    "decision_function",
)
_INTEGRATIONS = "graphprof.integrations"

Children = Callable[[Any], Iterable[tuple[str, object]]]


class Adapter(NamedTuple):
    """The options of `register_adapter`. One that was not given is None or empty."""

    entries: tuple[str, ...] = ()
    stages: tuple[str, ...] = ()
    children: Children | None = None
    opaque: bool | None = None
    default_method: str | None = None
    inner_entry: str | None = None
    wraps: str | None = None
    weights: Weights | None = None
    ops: Ops | None = None
    default_call: Callable[..., object] | None = None
    patch: Callable[[], Callable[[], None]] | None = None

    @property
    def main(self) -> str | None:
        return self.default_method

    @property
    def relay(self) -> str | None:
        return self.inner_entry


def _extended(base: Adapter, added: Adapter) -> Adapter:
    """Lists of names add up. Any other option that is given again replaces the earlier one."""
    options = base._asdict()
    for option, value in added._asdict().items():
        if value is not None:
            options[option] = tuple(dict.fromkeys(options[option] + value)) if type(value) is tuple else value
    return Adapter(**options)


_adapters: dict[type | tuple[str, str], Adapter] = {}
_loaded: set[str] = set()


def package_of(thing: object) -> str:
    return str(getattr(thing, "__module__", "")).partition(".")[0]


@cache
def _integrated_packages() -> frozenset[str]:
    return frozenset(module.name for module in iter_modules(import_module(_INTEGRATIONS).__path__))


def _load_integration(package: str) -> None:
    if package in _loaded or package not in _integrated_packages():
        return
    earlier = dict(_adapters)
    import_module(f"{_INTEGRATIONS}.{package}")
    _loaded.add(package)
    for key, adapter in earlier.items():  # What the user has said of a class has the last word.
        if _adapters[key] is not adapter:
            _adapters[key] = _extended(_adapters[key], adapter)


def adapter_for(cls: type) -> Adapter | None:
    """The adapters of the class and its bases, as one."""
    names = [(package_of(base), base.__name__) for base in cls.__mro__]
    for package, _ in names:
        _load_integration(package)
    keys = [key for pair in zip(cls.__mro__, names, strict=True) for key in pair]
    found = [_adapters[key] for key in reversed(keys) if key in _adapters]
    return reduce(_extended, found) if found else None


def names_of(option: str, given: Iterable[str]) -> tuple[str, ...]:
    names = (given,) if isinstance(given, str) else tuple(given)
    if not all(isinstance(name, str) and name for name in names):
        raise TypeError(f"{option} must be method names, not {given!r}")
    return tuple(dict.fromkeys(names))


def _name(option: str, given: str | None) -> str | None:
    if given is not None and not (isinstance(given, str) and given):
        raise TypeError(f"{option} must be one name, not {given!r}")
    return given


def _function(option: str, given: Any, mapping: str) -> Any:
    if given is not None and not callable(given):
        raise TypeError(f"{option} must be a function from {mapping}")
    return given


def register_adapter(
    cls: type | str,
    *,
    entries: Sequence[str] = (),
    stages: Sequence[str] = (),
    children: Children | None = None,
    opaque: bool | None = None,
    default_method: str | None = None,
    inner_entry: str | None = None,
    wraps: str | None = None,
    weights: Weights | None = None,
    ops: Ops | None = None,
    default_call: Callable[..., object] | None = None,
    patch: Callable[[], Callable[[], None]] | None = None,
) -> None:
    """Teach later profilers about a class and its subclasses.

    It adds to the adapters of the class's bases, and to earlier ones of the class itself.

    cls: the class, or "package.ClassName" to avoid importing it.
    entries: methods that count as a call of the model, besides the usual ones.
    stages: methods that get rows of their own.
    children: gives a model's sub-models as (name, object) pairs, instead of a search of its attributes.
    opaque: the model computes outside torch, so its FLOPs are unknown and not zero.
    default_method: the entry that `summary` and `profile` call.
    inner_entry: an entry that the others call and finish with before they return. It is then cheaper to record.
    wraps: the attribute holding the model that this object only stands in for. The two share one row.
    weights: gives a `WeightInfo` for each weight that the model keeps outside torch.
    ops: takes a metered `Call`, and gives an `OpInfo` for each op that it ran outside torch.
    default_call: called as `default_call(model, *args, **kwargs)` where `summary` and `profile` would call the
        default method, so that a plain input can be put in the form that the library wants.
    patch: changes the library for a profiler that has met the class, and gives the function that detaching calls.
    """
    if not isinstance(cls, type) and not (isinstance(cls, str) and "." in cls):
        raise TypeError(f"cls must be a class or a name like 'package.ClassName', not {cls!r}")
    named_entries = filter(None, [_name("default_method", default_method), _name("inner_entry", inner_entry)])
    adapter = Adapter(
        entries=names_of("entries", (*names_of("entries", entries), *named_entries)),
        stages=names_of("stages", stages),
        children=_function("children", children, "a model to (name, sub-model) pairs"),
        opaque=opaque,
        default_method=default_method,
        inner_entry=inner_entry,
        wraps=_name("wraps", wraps),
        weights=_function("weights", weights, "a model to WeightInfo records"),
        ops=_function("ops", ops, "a Call to OpInfo records"),
        default_call=_function("default_call", default_call, "a model and its input to the result"),
        patch=_function("patch", patch, "no argument to a function that undoes the patch"),
    )
    key = cls if isinstance(cls, type) else (cls.partition(".")[0], cls.rpartition(".")[2])
    _adapters[key] = _extended(_adapters.get(key, Adapter()), adapter)
