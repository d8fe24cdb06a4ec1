"""The figures of one generation. Times come from the timed runs, compute from the metered ones, counts from either."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from weakref import WeakKeyDictionary

from graphprof.core.analysis import Analysis, Share
from graphprof.core.merge import add_generations
from graphprof.core.recording import Generations

Formula = Callable[[Share], float | None]
_paths_of_wholes: WeakKeyDictionary[Share, Sequence[int]] = WeakKeyDictionary()


def generators(analysis: Analysis, *, outermost: bool = False) -> list[Share]:
    """outermost: one for each generation, so without an assistant, or a wrapper that reports another's tokens."""
    local, reported = [], []
    for path, (timing, metering) in enumerate(zip(analysis.timings, analysis.meterings, strict=True)):
        by_clock, by_meter = timing.generations, metering.generations
        if by_clock.local or by_meter.local:
            local.append(path)
        elif by_clock.new_tokens or by_clock.followed or by_meter.new_tokens:  # An embedder has only a prompt.
            reported.append(path)
    if outermost:
        tree = analysis.call_tree
        local, reported = list(tree.outermost(local)), list(tree.outermost(reported))
        if local and reported:
            local_below = tree.sum_below(map({*local}.__contains__, range(len(analysis.timings))))
            reported = [path for path in reported if not local_below[path]]
    nodes = dict.fromkeys(analysis.node_of[path] for path in sorted(local + reported))
    return list(map(analysis.share, nodes))


def _paths(share: Share) -> Sequence[int]:
    """A whole report has the figures of its generator, if it has just one."""
    if share.is_whole and share not in _paths_of_wholes:
        found = generators(share.analysis, outermost=True)
        _paths_of_wholes[share] = found[0].top if len(found) == 1 else share.top
    return _paths_of_wholes[share] if share.is_whole else share.top


def timed(share: Share) -> Generations:
    return add_generations(share.analysis.timings[path].generations for path in _paths(share))


def metered(share: Share) -> Generations:
    return add_generations(share.analysis.meterings[path].generations for path in _paths(share))


def ratio(part: str, whole: str, *sources: Callable[[Share], Generations], scale: float = 1) -> Formula:
    """Of two fields, from the first of the sources that has any. By default those are the timed and metered runs."""

    def formula(share: Share) -> float | None:
        if not share.analysis.generates:
            return None
        for source in sources or (timed, metered):
            if total := getattr(record := source(share), whole):
                quotient, rest = divmod(amount := getattr(record, part) * scale, total)
                return amount / total if rest else quotient
        return None

    return formula


def seconds(part: str, whole: str) -> Formula:
    in_ns = ratio(part, whole, timed)
    return lambda share: None if (ns := in_ns(share)) is None else ns / 1e9


def tokens_per_s(share: Share) -> float | None:
    if not share.analysis.generates:
        return None
    record = timed(share)
    decode_ns = record.decode_ns - record.uncounted_ns
    return record.decoded_tokens * 1e9 / decode_ns if record.decoded_tokens and decode_ns > 0 else None
