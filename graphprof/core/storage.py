"""The recording as versioned JSON. The field names and types are those of `recording.py`."""

from __future__ import annotations

import json
import math
from collections.abc import Sequence
from functools import cache
from itertools import chain, islice
from types import UnionType
from typing import Any, get_args, get_origin, get_type_hints

from graphprof.core.durations import BUCKETS, Durations
from graphprof.core.recording import NO_PARENT, Recording, maker

VERSION = 1
MAX_FILE_BYTES = 256 << 20
_MAX_NUMBER = 1 << 200  # Far above any count, and small enough that a ratio is a float.


def dumps(recording: Recording) -> str:
    document = {"format": "graphprof", "version": VERSION, **_encode(recording)}
    return json.dumps(document, separators=(",", ":"), allow_nan=False) + "\n"


def _encode(value: Any) -> Any:
    if hasattr(value, "_fields"):
        defaults = value._field_defaults
        return {
            field: _encode(item) if isinstance(item, tuple) else item
            for field, item in zip(value._fields, value, strict=True)
            if field not in defaults or item != defaults[field]
        }
    return [_encode(item) for item in value] if value and isinstance(value[0], tuple) else value


def parse(data: str | bytes) -> Any:
    try:
        return json.loads(data)
    except RecursionError:
        raise ValueError("the JSON is nested too deeply to be a report") from None
    except ValueError as error:
        raise ValueError(f"not JSON, or cut short: {error}") from None


def decode(document: Any) -> Recording:
    if not isinstance(document, dict) or document.get("format") != "graphprof":
        raise ValueError('not a graphprof report: it lacks "format": "graphprof"')
    version = document.get("version")
    if type(version) is int and version > VERSION:
        raise ValueError(f"format version {version} is newer than this graphprof reads ({VERSION}): upgrade it")
    if version != VERSION:
        raise ValueError(f"damaged report: {version!r:.40} is not a format version")
    try:
        [recording] = _decode(Recording, [{k: v for k, v in document.items() if k not in ("format", "version")}])
        _check_references(recording)
    except ValueError as error:
        raise ValueError(f"damaged report: {error}") from None
    return recording


_hints = cache(get_type_hints)


def _decode(kind: Any, values: list[Any]) -> list[Any]:
    """Check and convert JSON to one annotated type. All its values go together, so the loops run in C."""
    arguments = get_args(kind)
    if get_origin(kind) is UnionType:
        present = iter(_decode(arguments[0], [value for value in values if value is not None]))
        return [None if value is None else next(present) for value in values]
    if get_origin(kind) is tuple:
        _require_types(values, {list}, "a list")
        if arguments[-1] is not ... and not {len(arguments)}.issuperset(map(len, values)):
            raise ValueError(f"expected lists of {len(arguments)} items")
        items = iter(_decode(arguments[0], list(chain.from_iterable(values))))
        return [tuple(islice(items, size)) for size in map(len, values)]
    if hasattr(kind, "_fields"):
        return _decode_records(kind, values)
    _require_types(values, {int, float} if kind is float else {kind}, kind.__name__)
    if kind is float and not all(abs(value) < math.inf for value in values):
        raise ValueError("expected a finite number")
    if kind is int and values and not NO_PARENT <= min(values) <= max(values) < _MAX_NUMBER:
        raise ValueError("expected an int in range")
    return values


def _require_types(values: list[Any], types: set[type], expected: str) -> None:
    if not types.issuperset(map(type, values)):
        raise ValueError(f"expected {expected}, found {next(v for v in values if type(v) not in types)!r:.40}")


def _decode_records(kind: Any, values: list[Any]) -> list[Any]:
    _require_types(values, {dict}, "an object")
    if unknown := set(chain.from_iterable(values)).difference(kind._fields):
        raise ValueError(f"unknown field {min(unknown)!r:.40}")
    fields = []
    for field, hint in _hints(kind).items():
        try:
            given = _decode(hint, [value[field] for value in values if field in value])
        except ValueError as error:
            raise ValueError(f"{field}: {error}") from None
        if len(given) < len(values):
            if field not in kind._field_defaults:
                raise ValueError(f"missing field {field!r}")
            present, default = iter(given), kind._field_defaults[field]
            given = [next(present) if field in value else default for value in values]
        fields.append(given)
    return list(map(maker(kind), zip(*fields, strict=True)))


def _check_references(recording: Recording) -> None:
    def require(holds: bool, problem: str) -> None:
        if not holds:
            raise ValueError(problem)

    def within(indices: Sequence[int], size: int) -> bool:
        return not indices or (min(indices) >= 0 and max(indices) < size)

    def sound(durations: Durations) -> bool:
        return (
            len(durations.buckets) == len(durations.counts)
            and sum(durations.counts) == durations.samples
            and within(durations.buckets, BUCKETS)
            and min(durations.counts, default=0) >= 0
        )

    nodes, paths = len(recording.nodes), recording.paths
    require(len({node.name for node in recording.nodes}) == nodes, "two nodes share a name")
    require(bool(recording.roots) and within(recording.roots, nodes), "a root is not a node")
    require(within([at for node in recording.nodes for at in node.declares], nodes), "a node declares a missing node")
    require(within([path.node for path in paths], nodes), "a path refers to a missing node")
    require(all(path.parent < index for index, path in enumerate(paths)), "a path comes before its parent")
    require(all(sound(path.timing.durations) for path in paths), "a histogram does not match its sample count")
    require(all(len(rank) == nodes for rank in recording.rank_ns), "rank_ns does not match the nodes")
    require(recording.flops_per_mac in (1, 2), "flops_per_mac is neither 1 nor 2")
    for weight in recording.weights or ():
        require(0 < len(weight.names) == len(weight.nodes), "a weight's names do not match its nodes")
        require(weight.kind in ("trainable", "frozen", "buffer"), f"a weight's kind is {weight.kind!r:.40}")
        require(within(weight.nodes, nodes), "a weight refers to a missing node")
    for run in recording.timeline:
        require({len(column) for column in run[3:]} == {len(run.path) or 1}, "a run's columns differ in length")
        require(within(run.path, len(paths)) and within(run.track, len(run.tracks)), "a span refers to nothing")
        require(all(parent < span for span, parent in enumerate(run.parent)), "a span comes before its parent")
