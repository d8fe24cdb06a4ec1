"""Choosing, renaming and computing columns, and the cells that users' functions read."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any, NamedTuple, TypeVar

from graphprof.core.analysis import Share
from graphprof.core.errors import check_choice, unknown
from graphprof.core.marks import Mark
from graphprof.core.metrics import METRICS
from graphprof.views.grid import METRIC_HEADINGS, Cell, Heading, Row
from graphprof.views.style import Style
from graphprof.views.units import factors

BUNDLES = {
    "time": ("calls", "total_s", "net_s", "total_pct", "net_pct", "p50_s", "iqr_s", "p95_s"),
    "compute": ("macs", "net_macs", "flops", "net_flops", "flops_pct"),
    "memory": ("param_bytes", "buffer_bytes", "output_bytes", "peak_bytes", "footprint_bytes"),
    "parameters": ("params", "net_params", "trainable_params", "param_bytes"),
}
UNITS = ("number", "count", "amount", "s", "B", "%", "/s", "FLOP/s", "x", "text")
Item = TypeVar("Item")


class Cells:
    """One row's values, as `row.macs` or `row["macs"]`. `row.name` is its full name."""

    __slots__ = ("_known", "_mark", "_read", "_saw_mark", "_saw_unknown", "name")

    def __init__(
        self,
        name: str,
        read: Callable[[str], Cell],
        known: Mapping[str, Heading],
        mark: Callable[[str], Mark | None] | None = None,
    ) -> None:
        self.name, self._read, self._known, self._mark = name, read, known, mark
        self._saw_unknown = self._saw_mark = False

    def __getitem__(self, column: str) -> Cell:
        if column == "name":
            return self.name
        if column not in self._known:
            raise unknown("column", column, self._known)
        value = self._read(column)
        self._saw_unknown |= value is None
        self._saw_mark |= bool(self._mark and self._mark(column))
        return value

    def __getattr__(self, column: str) -> Cell:
        if column.startswith("_"):
            raise AttributeError(column)
        return self[column]


def cells_of(name: str, share: Share) -> Cells:
    mark = (lambda column: METRICS[column].mark(share)) if share.analysis.marks else None
    return Cells(name, lambda column: METRICS[column].read(share), METRIC_HEADINGS, mark)


def evaluate(function: Callable[[Cells], Cell], cells: Cells) -> Cell:
    """What is computed from an unknown value, or divided by zero, is unknown."""
    cells._saw_unknown = cells._saw_mark = False
    try:
        return function(cells)
    except ZeroDivisionError:
        return None
    except (TypeError, AttributeError):
        if cells._saw_unknown:
            return None
        raise


class Column(NamedTuple):
    """A column of your own: `Column("Cost", "macs")` renames, `Column("Per call", function)` computes."""

    header: str
    source: str | Callable[[Cells], Cell]
    unit: str | None = None


Choice = str | Column | Iterable[str | Column] | None
Where = str | Callable[[Cells], Cell]
Formula = Callable[[Cells], Cell]
Chosen = list[tuple[Heading, Formula | None]]


def listed(given: Any) -> list[Any]:
    """For an option that takes one column, several or None."""
    is_one = isinstance(given, str | Column) or not isinstance(given, Iterable)
    return [] if given is None else [given] if is_one else list(given)


def choose(choice: Choice, available: Mapping[str, Heading], default: Sequence[str], style: Style) -> Chosen:
    """Plain names and bundles make an exact list. Without any, `+name`, `-name` and Columns change the default."""
    choice = style.columns if choice is None else choice
    items = listed(choice)
    exact = any(isinstance(item, str) and item[:1] not in "+-" for item in items) or (choice is not None and not items)
    chosen: dict[str, tuple[Heading, Formula | None]] = {
        name: (available[name]._replace(optional=True), None) for name in ([] if exact else default)
    }
    for item in items:
        if isinstance(item, Column):
            heading, function = _own_column(item, available)
            chosen[heading.id] = heading, function
            continue
        if not isinstance(item, str):
            raise TypeError(f"a column is a name or a graphprof.Column, not {item!r}")
        sign, name = (item[0], item[1:]) if item.startswith(("+", "-")) and item not in available else ("", item)
        ids = [id for id in BUNDLES.get(name, [name]) if id in available]
        if not ids and item != "name":
            bundles = [bundle for bundle, members in BUNDLES.items() if available.keys() & members]
            raise unknown("column", name, [*available, *bundles])
        for id in ids:
            if sign == "-":
                chosen.pop(id, None)
            elif id not in chosen or chosen[id][0].optional:
                chosen[id] = available[id], None
    known = {**METRIC_HEADINGS, **available, **{id: heading for id, (heading, _) in chosen.items()}}
    for setting in ("headers", "decimals", "scales"):
        for id in getattr(style, setting):
            check_choice(f"column in {setting}:", id, known)
            if setting != "headers" and (known[id].is_text or (setting == "scales" and not factors(known[id].unit))):
                raise ValueError(f"the column {id!r} can take no {setting}")
    for id, scale in style.scales.items():
        check_choice(f"scale for {id}:", scale, factors(known[id].unit))
    return [(_styled(heading, style), function) for heading, function in chosen.values()]


def _styled(heading: Heading, style: Style) -> Heading:
    """A spread is written as its centre is."""
    id, centre = heading.id, heading.spread_of or heading.id
    return heading._replace(
        header=style.headers.get(id, heading.header),
        decimals=style.decimals.get(id, style.decimals.get(centre)),
        scale=style.scales.get(id, style.scales.get(centre)),
    )


def _own_column(column: Column, available: Mapping[str, Heading]) -> tuple[Heading, Formula | None]:
    if column.unit is not None:
        check_choice("unit", column.unit, UNITS)
    if callable(column.source):
        if column.header == "name":
            raise ValueError("'name' is the first column of every table: choose another header")
        return Heading(str(column.header), column.header, column.unit or "number"), column.source
    check_choice("column", column.source, available)
    source = available[column.source]
    return source._replace(header=column.header, unit=column.unit or source.unit), None


def row_of(chosen: Chosen, cells: Cells) -> Row:
    """What a user's function makes of an inexact figure may be off in either direction."""
    values, marks = list[Cell](), dict[int, Mark]()
    for index, (heading, function) in enumerate(chosen):
        values.append(value := cells._read(heading.id) if function is None else evaluate(function, cells))
        if cells._mark and value is not None and not isinstance(value, str | bool):
            mark = cells._mark(heading.id) if function is None else "estimate" if cells._saw_mark else ""
            if mark:
                marks[index] = mark
    return Row(cells.name, cells.name, values, marks=marks)


def matcher(where: Where) -> Callable[[Cells], bool]:
    """A pattern is tried on the full name, and on the type or the node where the view has one."""
    if callable(where):
        return lambda cells: bool(evaluate(where, cells))
    if not isinstance(where, str):
        raise TypeError(f"where must be a pattern such as '*.attn' or a function of a row, not {where!r}")

    def matches(cells: Cells) -> bool:
        texts = [cells.name, *(cells[column] or "" for column in ("type", "node") if column in cells._known)]
        return any(text == where or fnmatchcase(text, where) for text in texts)

    return matches


class Order:
    """Numbers sort largest first and text from A; "+name" or "-name" forces the direction. Unknowns go last."""

    def __init__(self, sort: str, available: Mapping[str, Heading]) -> None:
        self._column = column = sort.lstrip("+-") if isinstance(sort, str) else sort
        check_choice("sort column", column, ["order", "name", *available])
        is_text = column in ("name", "order") or available[column].is_text
        self._descending = sort[0] == "-" or (sort[0] != "+" and not is_text)

    def sorted(self, items: Sequence[Item], cells: Callable[[Item], Cells]) -> list[Item]:
        keyed = [(at if self._column == "order" else cells(item)[self._column], item) for at, item in enumerate(items)]
        known = [pair for pair in keyed if pair[0] is not None]
        known.sort(key=lambda pair: pair[0], reverse=self._descending)
        return [item for _, item in known] + [item for key, item in keyed if key is None]
