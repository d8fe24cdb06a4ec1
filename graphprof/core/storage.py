"""The recording as versioned JSON. The field names and types are those of `recording.py`.

msgspec reads, checks and writes the values. The slower `json` takes what it cannot: lone surrogates in names, a byte
order mark and UTF-16. It also escapes what is not ASCII, so that the text suits any encoding.
"""

from __future__ import annotations

import json
from collections.abc import Sequence
from contextlib import suppress

import msgspec
from msgspec.structs import asdict, replace

from graphprof.core import tvm
from graphprof.core.durations import BUCKETS
from graphprof.core.record import Int
from graphprof.core.recording import NO_PARENT, Recording

# Raise it with any change to the records' fields, so that an older reader says "newer" and not "damaged".
VERSION = 3
MAX_FILE_BYTES = 256 << 20
_MAX_BIG_INT = 1 << 200  # Far above any count, and small enough that a ratio is a float.
_DEFAULTS = {field.name: field.default for field in msgspec.structs.fields(Recording)}


class _File(Recording, frozen=True, kw_only=True):
    format: str
    version: int


def dumps(recording: Recording) -> str:
    fields = {key: value for key, value in asdict(recording).items() if value != _DEFAULTS[key]}
    document = {"format": "graphprof", "version": VERSION, **fields}
    with suppress(UnicodeError):
        return msgspec.json.encode(document, enc_hook=_plain_text).decode("ascii") + "\n"
    plain = msgspec.to_builtins(document, enc_hook=_plain_text)
    return json.dumps(plain, separators=(",", ":"), allow_nan=False) + "\n"


def _plain_text(value: object) -> str:
    """Names come from users, and msgspec leaves a subclass of `str`, such as NumPy's, to us."""
    if not isinstance(value, str):
        raise TypeError(f"a report cannot hold a {type(value).__name__}")
    return str.__str__(value)


def loads(data: str | bytes) -> Recording:
    """A saved report, or TVM's profiling JSON."""
    with suppress(ValueError, msgspec.DecodeError, RecursionError):  # The long way migrates, or says what is wrong.
        fields = asdict(msgspec.json.decode(data, type=_File))
        if fields.pop("format") == "graphprof" and fields.pop("version") == VERSION:
            _check(recording := Recording(**fields))
            return recording
    try:
        document = json.loads(data)
    except RecursionError:
        raise ValueError("the JSON is nested too deeply to be a report") from None
    except ValueError as error:
        raise ValueError(f"not JSON, or cut short: {error}") from None
    return tvm.from_tvm(document) if tvm.is_tvm(document) else _decode(document)


def _decode(document: object) -> Recording:
    if not isinstance(document, dict) or document.get("format") != "graphprof":
        raise ValueError('not a graphprof report: it lacks "format": "graphprof"')
    version = document.get("version")
    if type(version) is not int or version < 1:
        raise ValueError(f"damaged report: {version!r:.40} is not a format version")
    if version > VERSION:
        raise ValueError(f"format version {version} is newer than this graphprof reads ({VERSION}): upgrade it")
    fields = {key: value for key, value in document.items() if key not in ("format", "version")}
    try:
        if version == 2:
            _move_tokens(fields)
        recording = _from_format_1(fields) if version == 1 else msgspec.convert(fields, Recording)
        _check(recording)
    except (ValueError, msgspec.ValidationError) as error:
        raise ValueError(f"damaged report: {error!s:.200}") from None
    return recording


def _move_tokens(fields: dict[str, object]) -> None:
    """Format 2 had a path's token counts beside its timing."""
    names = {"generations": "counted", "prompt": "prompt_tokens", "new": "new_tokens"}
    fields["paths"] = paths = msgspec.convert(fields.get("paths", []), list[dict[str, object]])
    for path in paths:
        if tokens := msgspec.convert(path.pop("tokens", {}), dict[str, object]):
            timing = msgspec.convert(path.get("timing", {}), dict[str, object])
            path["timing"] = {**timing, "generations": {names.get(key, key): count for key, count in tokens.items()}}


def _from_format_1(fields: dict[str, object]) -> Recording:
    """Format 1 had one `overhead_ns` for the whole report: the cost of recording any one call."""
    per_call_ns = msgspec.convert(fields.pop("overhead_ns", None), Int | None)
    recording = msgspec.convert(fields, Recording)
    if not per_call_ns:
        return recording
    paths = [
        path
        if path.parent == NO_PARENT
        else replace(path, timing=replace(path.timing, overhead_ns=per_call_ns * path.timing.calls))
        for path in recording.paths
    ]
    return replace(recording, paths=tuple(paths))


def _check(recording: Recording) -> None:
    """What the types cannot say: that references lead somewhere, and that lengths agree."""

    def require(holds: bool, problem: str) -> None:
        if not holds:
            raise ValueError(problem)

    def within(indices: Sequence[int], size: int) -> bool:
        return not indices or (min(indices) >= 0 and max(indices) < size)

    nodes, paths = len(recording.nodes), recording.paths
    require(len({node.name for node in recording.nodes}) == nodes, "two nodes share a name")
    require(bool(recording.roots) and within(recording.roots, nodes), "a root is not a node")
    require(within([at for node in recording.nodes for at in node.declares], nodes), "a node declares a missing node")
    require(within([path.node for path in paths], nodes), "a path refers to a missing node")
    require(all(path.parent < index for index, path in enumerate(paths)), "a path comes before its parent")
    timed = [path.timing.durations for path in paths]
    is_sound = all(len(d.buckets) == len(d.counts) and sum(d.counts) == d.samples for d in timed)
    is_sound &= within([bucket for d in timed for bucket in d.buckets], BUCKETS)
    is_sound &= min([count for d in timed for count in d.counts], default=0) >= 0
    require(is_sound, "a histogram does not match its sample count")
    require(all(len(rank) == nodes for rank in recording.rank_ns), "rank_ns does not match the nodes")
    require(recording.flops_per_mac in (1, 2), "flops_per_mac is neither 1 nor 2")
    big_ints = [durations.squares for durations in timed]
    ops = [op for path in paths for op in (*path.metering.ops, *path.metering.moves)]
    big_ints += [max(op.macs, op.other_flops, op.moved_bytes or 0) for op in ops]
    generations = (part.generations for path in paths for part in (path.timing, path.metering))
    big_ints += [max(g.prefill_macs, g.decode_macs, g.decode_moved_bytes) for g in generations]
    require(max(big_ints, default=0) < _MAX_BIG_INT, "a count is out of range")
    weights = recording.weights or ()
    require(all(0 < len(w.names) == len(w.nodes) for w in weights), "a weight's names do not match its nodes")
    require(within([at for weight in weights for at in weight.nodes], nodes), "a weight refers to a missing node")
    for kind in {weight.kind for weight in weights}:
        require(kind in ("trainable", "frozen", "buffer"), f"a weight's kind is {kind!r:.40}")
    for run in recording.timeline:
        columns = run.path, run.parent, run.start_ns, run.end_ns, run.net_ns, run.track, run.failed
        require({len(column) for column in columns} == {len(run.path) or 1}, "a run's columns differ in length")
        require(within(run.path, len(paths)) and within(run.track, len(run.tracks)), "a span refers to nothing")
        require(all(parent < span for span, parent in enumerate(run.parent)), "a span comes before its parent")
