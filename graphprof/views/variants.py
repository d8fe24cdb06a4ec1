"""The rows of a comparison: each variant's figures, from its runs, from another paper, or from the user."""

from __future__ import annotations

import statistics
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Real

from graphprof.core.errors import unknown
from graphprof.core.marks import Mark, mark_of_sum
from graphprof.core.metrics import METRICS
from graphprof.core.totals import Results
from graphprof.views.grid import Cell


def sd_id(column: str) -> str:
    return f"{column}_sd"


@dataclass
class Variant:
    name: str
    group: str | None = None
    runs: Sequence[Results] = ()
    quoted: Mapping[str, Cell] = field(default_factory=dict)
    figures: dict[str, Cell] = field(default_factory=dict, init=False)
    marks: dict[str, Mark] = field(default_factory=dict, init=False)

    def __post_init__(self) -> None:
        for id in METRICS if self.runs else ():
            self._put_mean(id, [_figure(run, id) for run in self.runs])
            self.marks[id] = mark_of_sum(run.totals.bounds.get(id, "") for run in self.runs)
            self.marks[sd_id(id)] = self.marks[id] and "estimate"
        for id, value in self.quoted.items():
            self.put(id, value)
            if id in METRICS and METRICS[id].comparable and not is_number(self.figures[id]) and value is not None:
                raise ValueError(f"{id} of {self.name} must be a number, such as 86e6, not {value!r}")

    def put(self, column: str, value: Cell) -> None:
        """A tuple is a value and its sd. A list or an array holds the values of independent runs."""
        if column in self.figures:
            raise ValueError(f"{column!r} of {self.name} is given twice")
        value = _plain(value)
        if not isinstance(value, tuple | list):
            self.figures[column] = value
        elif isinstance(value, list) and value and all(map(is_number, value)):
            self._put_mean(column, value)
        elif len(value) == 2 and all(map(is_number, value)) and value[1] >= 0:
            self.figures[column], self.figures[sd_id(column)] = value
        else:
            raise ValueError(
                f"{column!r} of {self.name} must be a value, a tuple of a mean and its sd, "
                f"or a list of numbers with one for each run, not {value!r}"
            )

    def quartiles(self) -> tuple[float, float] | None:
        """The first and the third of its latency, in seconds."""
        if not self.runs or self.figures["iqr_s"] is None:
            return None
        first = statistics.fmean(run.analysis.whole.durations.percentile(25) or 0 for run in self.runs) / 1e9
        return first, first + self.figures["iqr_s"]

    def _put_mean(self, column: str, values: Sequence[Cell]) -> None:
        first = values[0]
        if all(map(is_number, values)) and len(values) > 1:
            is_same = all(value == first for value in values)
            self.figures[column] = mean = first if is_same else statistics.fmean(values)
            self.figures[sd_id(column)] = (sum((value - mean) ** 2 for value in values) / (len(values) - 1)) ** 0.5
        else:
            self.figures[column] = None if None in values else first if len(set(values)) == 1 else "various"


def _figure(results: Results, id: str) -> Cell:
    """Reports differ in how many runs they have, so a time that adds up over runs is compared for one."""
    value, runs = results.totals[id], results.recording.runs
    return value / runs if value and runs and METRICS[id].over_runs and METRICS[id].unit == "s" else value


def is_number(value: Cell) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool)


def _plain(value: Cell) -> Cell:
    """Python's own values for NumPy's and torch's."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(map(_plain, value))
    if isinstance(value, int | str | None):
        return value
    if not hasattr(value, "__float__"):
        raise TypeError(f"a figure is a number or a text, not a {type(value).__name__}")
    return float(value)


def by_title(variants: Sequence[Variant]) -> dict[str, Variant]:
    """By a name for notes, which has the group in it if the name alone is not enough."""
    names = [str(variant.name) for variant in variants]
    repeated = len(set(names)) < len(names)
    titled: dict[str, Variant] = {}
    for name, variant in zip(names, variants, strict=True):
        title = f"{name} ({variant.group})" if repeated and variant.group and names.count(name) > 1 else name
        titled[f"{title} (row {len(titled) + 1})" if title in titled else title] = variant
    return titled


def find(variants: Iterable[Variant], key: object, role: str) -> Variant:
    """By its name, or by a tuple of its group and its name."""
    variants = list(variants)
    found = [v for v in variants if v.name == (key if isinstance(key, str) else str(key))]
    if not found and isinstance(key, tuple) and len(key) == 2:
        group, name = (part if isinstance(part, str) else str(part) for part in key)
        found = [v for v in variants if (v.group, v.name) == (group, name)]
    if not found:
        raise unknown(role, key, [variant.name for variant in variants])
    if len(found) > 1:
        raise ValueError(f"{role} {key!r} fits {len(found)} rows: name its group too, as {(found[0].group, key)!r}")
    return found[0]
