"""Adapters say what a library's classes do their own way. graphprof's own are in `integrations/`."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable, Sequence
from functools import cache, reduce
from importlib import import_module
from pkgutil import iter_modules
from typing import Any, NamedTuple

from graphprof.discovery.costs import Ops, Weights
from graphprof.patching.streams import CONTROL_FLOW, LAZY, FollowInside
from graphprof.patching.usage import ReadUsage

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
    non_entries: tuple[str, ...] = ()
    stages: tuple[str, ...] = ()
    children: Children | None = None
    opaque: bool | None = None
    computes: bool | None = None
    default_method: str | None = None
    inner_entry: str | None = None
    wraps: str | None = None
    name: Callable[[Any], str | None] | None = None
    type_name: Callable[[Any], str] | None = None
    stands_for: Callable[[Any], object] | None = None
    pipes: tuple[str, ...] = ()
    read_usage: ReadUsage | None = None
    weights: Weights | None = None
    ops: Ops | None = None
    default_call: Callable[..., object] | None = None
    patch: Callable[[], Callable[[], None]] | None = None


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
def integrated_packages() -> frozenset[str]:
    return frozenset(module.name for module in iter_modules(import_module(_INTEGRATIONS).__path__))


def _load_integration(package: str) -> None:
    if package in _loaded or package not in integrated_packages():
        return
    earlier = dict(_adapters)
    try:
        import_module(f"{_INTEGRATIONS}.{package}")
    except (ImportError, AttributeError) as error:  # Its objects are then searched like any others.
        warnings.warn(f"graphprof does not know this version of {package}: {error}", stacklevel=2)
    _loaded.add(package)
    for key, adapter in earlier.items():  # What the user has said of a class has the last word.
        if _adapters[key] is not adapter:
            _adapters[key] = _extended(_adapters[key], adapter)


def adapter_for(cls: type) -> Adapter | None:
    """The adapters of the class and its bases, as one."""
    bases = (*cls.__mro__, *type.mro(type(cls))[:-2])  # With its metaclasses, short of `type` and `object`.
    names = [(package_of(base), base.__name__) for base in bases]
    for package, _ in names:
        _load_integration(package)
    keys = [key for pair in zip(bases, names, strict=True) for key in pair]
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
    non_entries: Sequence[str] = (),
    stages: Sequence[str] = (),
    children: Children | None = None,
    opaque: bool | None = None,
    computes: bool | None = None,
    default_method: str | None = None,
    inner_entry: str | None = None,
    wraps: str | None = None,
    name: Callable[[Any], str | None] | None = None,
    type_name: Callable[[Any], str] | None = None,
    stands_for: Callable[[Any], object] | None = None,
    non_errors: Sequence[type[BaseException]] = (),
    pipes: Sequence[str] = (),
    read_usage: ReadUsage | None = None,
    weights: Weights | None = None,
    ops: Ops | None = None,
    default_call: Callable[..., object] | None = None,
    patch: Callable[[], Callable[[], None]] | None = None,
) -> None:
    """Teach later profilers about a class and its subclasses.

    It adds to the adapters of the class's bases, and to earlier ones of the class itself.

    cls: the class, or "package.ClassName" to avoid importing it. A metaclass stands for all of its classes.
    entries: methods that count as a call of the model, besides the usual ones.
    non_entries: usual entries that are no call of this model.
    stages: methods that get rows of their own.
    children: gives a model's sub-models as (name, object) pairs, instead of a search of its attributes. One named ""
        gets no row, but its own sub-models do. A function stands for the models that it refers to.
    opaque: the model computes outside torch, so its FLOPs are unknown and not zero.
    computes: True if it must compute somewhere, so its FLOPs are unknown when no op is seen in it. False if it only
        passes data on, so its own are zero even in a pipeline without torch.
    default_method: the entry that `summary` and `profile` call.
    inner_entry: an entry that the others call and finish with before they return. It is then cheaper to record.
    wraps: the attribute holding the model that this object only stands in for. The two share one row.
    name: gives the name that the user has given a root, or None.
    type_name: gives the type that a model's row shows.
    stands_for: gives the object that gets the row where this one is found in a model. That may be itself.
    non_errors: exceptions with which the library steers a call. No call that ends with one counts as failed.
    pipes: entries that lazily turn one iterator into another. The time that they wait for their input is not theirs.
    read_usage: takes a `Usage` and each result or streamed item of a call, and notes the tokens that it reports.
    weights: gives a `WeightInfo` for each weight that the model keeps outside torch.
    ops: takes a metered `Call`, and gives an `OpInfo` for each op that it ran outside torch.
    default_call: called as `default_call(model, *args, **kwargs)` where `summary` and `profile` would call the
        default method, so that a plain input can be put in the form that the library wants.
    patch: changes the library for a profiler that has met the class, and gives the function that detaching calls.
    """
    if not isinstance(cls, type) and not (isinstance(cls, str) and "." in cls):
        raise TypeError(f"cls must be a class or a name like 'package.ClassName', not {cls!r}")
    if not isinstance(non_errors, Sequence) or not all(isinstance(error, type) for error in non_errors):
        raise TypeError(f"non_errors must be a list of exception classes, not {non_errors!r}")
    pipes = names_of("pipes", pipes)
    named_entries = filter(None, [_name("default_method", default_method), _name("inner_entry", inner_entry), *pipes])
    adapter = Adapter(
        entries=names_of("entries", (*names_of("entries", entries), *named_entries)),
        non_entries=names_of("non_entries", non_entries),
        stages=names_of("stages", stages),
        children=_function("children", children, "a model to (name, sub-model) pairs"),
        opaque=opaque,
        computes=computes,
        default_method=default_method,
        inner_entry=inner_entry,
        wraps=_name("wraps", wraps),
        name=_function("name", name, "a model to its name"),
        type_name=_function("type_name", type_name, "a model to the name of its type"),
        stands_for=_function("stands_for", stands_for, "an object to the one that gets its row"),
        pipes=pipes,
        read_usage=_function("read_usage", read_usage, "a Usage and an output to None"),
        weights=_function("weights", weights, "a model to WeightInfo records"),
        ops=_function("ops", ops, "a Call to OpInfo records"),
        default_call=_function("default_call", default_call, "a model and its input to the result"),
        patch=_function("patch", patch, "no argument to a function that undoes the patch"),
    )
    key = cls if isinstance(cls, type) else (cls.partition(".")[0], cls.rpartition(".")[2])
    _adapters[key] = _extended(_adapters.get(key, Adapter()), adapter)
    CONTROL_FLOW.update(non_errors)


def register_stream(cls: type, generator: str | FollowInside) -> None:
    """Teach graphprof a class of results that hold a generator. A call that returns one goes on as that is read.

    generator: the attribute that holds it. Or a function of a result and `follow`, which replaces the result's
        generator with `follow(generator)`.
    """
    if not isinstance(cls, type):
        raise TypeError(f"cls must be a class, not {cls!r}")
    if isinstance(generator, str):
        LAZY[cls] = lambda result, follow: setattr(result, generator, follow(getattr(result, generator)))
    elif callable(generator):
        LAZY[cls] = generator
    else:
        raise TypeError(f"generator must be an attribute's name or a function, not {generator!r}")
