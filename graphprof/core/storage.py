"""The recording as versioned JSON. The field names and types are those of `recording.py`."""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Iterable
from functools import cache
from types import UnionType
from typing import Any, get_args, get_origin, get_type_hints

from graphprof.core.durations import BUCKETS, Durations
from graphprof.core.recording import NO_PARENT, Recording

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
        recording = _decoder(Recording)({k: v for k, v in document.items() if k not in ("format", "version")})
        _check_references(recording)
    except ValueError as error:
        raise ValueError(f"damaged report: {error}") from None
    return recording


@cache
def _decoder(kind: Any) -> Callable[[Any], Any]:
    """Build the function that checks and converts JSON to one annotated type."""
    arguments = get_args(kind)
    if get_origin(kind) is UnionType:
        present = _decoder(arguments[0])
        return lambda value: None if value is None else present(value)
    if get_origin(kind) is tuple:
        item = _decoder(arguments[0])

        def sequence(value: Any) -> tuple[Any, ...]:
            if type(value) is not list or (arguments[-1] is not ... and len(value) != len(arguments)):
                raise ValueError(f"expected a list, found {value!r:.40}")
            return tuple(map(item, value))

        return sequence
    if hasattr(kind, "_fields"):
        return _record_decoder(kind)

    def scalar(value: Any) -> Any:
        if kind is float and type(value) in (int, float) and abs(value) < math.inf:
            return value
        if type(value) is not kind or kind is float or (kind is int and not NO_PARENT <= value < _MAX_NUMBER):
            raise ValueError(f"expected {kind.__name__} in range, found {value!r:.40}")
        return value

    return scalar


def _record_decoder(kind: Any) -> Callable[[Any], Any]:
    fields = {field: _decoder(hint) for field, hint in get_type_hints(kind).items()}
    required = fields.keys() - kind._field_defaults.keys()

    def record(value: Any) -> Any:
        if type(value) is not dict:
            raise ValueError(f"expected an object, found {value!r:.40}")
        if not required <= value.keys() <= fields.keys():
            wrong = min(required - value.keys() or value.keys() - fields.keys())
            raise ValueError(f"{'unknown' if wrong in value else 'missing'} field {wrong!r:.40}")
        decoded = {}
        for field, item in value.items():
            try:
                decoded[field] = fields[field](item)
            except ValueError as error:
                raise ValueError(f"{field}: {error}") from None
        return kind(**decoded)

    return record


def _check_references(recording: Recording) -> None:
    def require(holds: bool, problem: str) -> None:
        if not holds:
            raise ValueError(problem)

    def within(indices: Iterable[int], size: int) -> bool:
        return all(0 <= index < size for index in indices)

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
    require(all(within(node.declares, nodes) for node in recording.nodes), "a node declares a missing node")
    require(within((path.node for path in paths), nodes), "a path refers to a missing node")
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
