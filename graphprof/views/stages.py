"""The few rows that a reader wants first, and the sentence that they come to."""

from __future__ import annotations

from graphprof.core.analysis import Analysis, Share
from graphprof.core.marks import Mark, mark_of_ratio
from graphprof.core.metrics import METRICS, Metric, percent
from graphprof.views import budget, folding, nodes
from graphprof.views.entries import NEARLY_ALL, Entry
from graphprof.views.footer import MARK_WORDS
from graphprof.views.nodes import Line

_FEW_BLOCKS, _MOST_BLOCKS, _SLIGHT_BLOCK = 6, 10, 0.01
_RIVAL, _MOST = 0.25, 0.5
_PARTS, _SLIGHT_PART_PCT = 2, 10  # Of those that the sentence names.


class Outline:
    """A pipeline's stages or, for one torch model, its main blocks. Each row's net holds all that is hidden in it."""

    def __init__(self, analysis: Analysis, fold: bool | None = None) -> None:
        self._analysis = analysis
        tops = folding.node_tree(analysis, None if fold is False else 0 if fold else budget.MAX_ROWS)
        self._layers: dict[Entry, list[Entry]] = {}  # What is hidden in each row.
        pending = list(tops)
        for stage in pending:
            self._layers[stage] = [child for child in stage.children if not child.is_stage]
            stage.children = [child for child in stage.children if child.is_stage]
            pending += stage.children
        roots = [top for top in tops if not analysis.apart.issuperset(top.paths)]
        is_one_model = len(roots) == 1 and bool(analysis.recording.nodes[roots[0].nodes[0]].mode)
        if is_one_model:
            roots[0].children += _few(_main_blocks(roots[0], self._layers.pop(roots[0])))
            for block in roots[0].children:
                if not block.is_stage:
                    self._layers[block], block.children = block.children, []
        self._tops = tops
        self.selection = nodes.selection_of(analysis, tops)
        self._finding = self._costliest()  # Before the budget moves the cost of hidden stages into other rows.
        if len(self.selection.lines) > budget.MAX_ROWS:
            self.selection = nodes.selection_of(analysis, budget.trim_tree(tops, budget.MAX_ROWS, flat=False))

    def finding(self) -> str:
        """Names the costliest stage or block, and what in it is costly."""
        return self._finding

    def _costliest(self) -> str:
        analysis = self._analysis
        metric = METRICS["net_flops" if not analysis.timed else "critical_pct" if analysis.overlaps else "net_pct"]
        lines = [line for line in self.selection.lines if line.entry.kind == "node" and line.share.in_runs]
        if len(self.selection.lines) < 2 and not any(self._layers.values()):
            return ""
        best = max(lines, key=lambda line: metric.number(line.share) or 0, default=None)
        if best is None or not (cost := metric.number(best.share)):
            return ""
        mark = metric.mark(best.share)
        if analysis.timed:
            size = f"{_percentage(cost, mark)} of the time" + " that a run waits for" * analysis.overlaps
        else:
            part = percent(best.share.net.flops, analysis.whole.flops) or 0
            size = f"{_percentage(part, metric.percent_mark(mark, analysis.whole))} of the FLOPs"
        name = nodes.label_of(best, full=True, typed=False)
        name = f"the own code of {name}" if best.entry.children and not self._layers.get(best.entry) else name
        noun = "part" if name.startswith("the own code") else "stage" if best.entry.is_stage else "block"
        return f"The costliest {noun} is {name}, with {size}{self._inside(best, metric)}."

    def _inside(self, line: Line, metric: Metric) -> str:
        entry, shown = line.entry, line.entry.children
        blocks = _main_blocks(entry, self._layers.get(entry, []))
        entry.children = [*shown, *(folding.combine([block], block.label) for block in blocks)]
        shares = {part.entry: part.share for part in nodes.selection_of(self._analysis, self._tops).lines}
        parts = {_part_name(b): shares[row] for b, row in zip(blocks, entry.children[len(shown) :], strict=True)}
        entry.children = shown

        def part_pct(share: Share) -> float:
            return percent(metric.number(share) or 0, metric.number(line.share) or 0) or 0

        ranked = sorted({**parts, "its own code": shares[entry]}.items(), key=lambda item: -part_pct(item[1]))
        named = [(name, share) for name, share in ranked[:_PARTS] if part_pct(share) >= _SLIGHT_PART_PCT] or ranked[:1]
        sizes = [_percentage(part_pct(s), mark_of_ratio(metric.mark(s), metric.mark(line.share))) for _, s in named]
        phrases = [f"{size}{' is' * (not at)} in {named[at][0]}" for at, size in enumerate(sizes)]
        return f"; of that, {' and '.join(phrases)}" if blocks else ""


def _part_name(part: Entry) -> str:
    """A bare number would not read as a name."""
    return (part.name if part.label[:1].isdigit() else part.label) + f" (x{part.repeats})" * (part.repeats > 1)


def _percentage(value: float, mark: Mark) -> str:
    return f"{MARK_WORDS[mark]}{value:.0f}%"


def _main_blocks(whole: Entry, layers: list[Entry]) -> list[Entry]:
    """A backbone or a wrapper gives its place to the layers in it. Repeats stay whole, as do encoder and decoder."""
    blocks = list(layers)
    while large := [block for block in blocks if block.children and block.weight > _RIVAL * whole.weight]:
        main, least = large[0], (_MOST if whole.is_stage else NEARLY_ALL) * whole.weight
        inside = sum(child.weight for child in main.children)
        if len(large) > 1 or main.repeats > 1 or main.weight <= least or inside <= _MOST * main.weight:
            break
        at = blocks.index(main)
        blocks[at : at + 1] = main.children
    prefix = f"{whole.name}."
    for block in blocks:
        name = block.name
        block.prefix, block.label = prefix * name.startswith(prefix), name.removeprefix(prefix)
    return blocks


def _few(blocks: list[Entry]) -> list[Entry]:
    notable = [block for block in blocks if block.weight >= _SLIGHT_BLOCK or len(blocks) <= _FEW_BLOCKS]
    kept = budget.trim_list(notable, _MOST_BLOCKS, lambda block: block.weight)
    rest = [block for block in blocks if block not in kept]
    return [*kept, budget.rest_entry(rest, "")] if len(rest) > 1 else blocks
