"""The figures of one generation. Times come from the timed runs, compute from the metered ones, counts from either."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from graphprof.core.analysis import Analysis, Share
from graphprof.core.merge import add_generations
from graphprof.core.recording import Generations

Formula = Callable[[Share], float | None]


def generating_paths(analysis: Analysis) -> list[int]:
    """An embedder reports tokens too, but makes none."""
    both = enumerate(zip(analysis.timings, analysis.meterings, strict=True))
    return [path for path, parts in both if any(p.generations.new_tokens or p.generations.followed for p in parts)]


def generators(analysis: Analysis, *, outermost: bool = False) -> list[Share]:
    """outermost: leave out those that work for another, as an assistant or a remote model's client does."""
    paths = generating_paths(analysis)
    paths = list(analysis.call_tree.outermost(paths)) if outermost else paths
    return [analysis.share(node) for node in dict.fromkeys(analysis.node_of[path] for path in paths)]


def _paths(share: Share) -> Sequence[int]:
    """A whole report has the figures of its generator, if it has just one."""
    if share.is_whole and len(found := generators(share.analysis, outermost=True)) == 1:
        return found[0].top
    return share.top


def timed(share: Share) -> Generations:
    return add_generations(share.analysis.timings[path].generations for path in _paths(share))


def metered(share: Share) -> Generations:
    return add_generations(share.analysis.meterings[path].generations for path in _paths(share))


def ratio(part: str, whole: str, *sources: Callable[[Share], Generations], scale: float = 1) -> Formula:
    """Of two fields, from the first of the sources that has any. By default those are the timed and metered runs."""

    def formula(share: Share) -> float | None:
        for source in sources or (timed, metered):
            if total := getattr(record := source(share), whole):
                return getattr(record, part) * scale / total
        return None

    return formula


def seconds(part: str, whole: str) -> Formula:
    in_ns = ratio(part, whole, timed)
    return lambda share: None if (ns := in_ns(share)) is None else ns / 1e9


def tokens_per_s(share: Share) -> float | None:
    record = timed(share)
    decode_ns = record.decode_ns - record.uncounted_ns
    return record.decoded_tokens * 1e9 / decode_ns if record.decoded_tokens and decode_ns > 0 else None
