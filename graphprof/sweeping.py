"""Measuring over a grid of settings."""

from __future__ import annotations

import contextlib
import gc
import itertools
import random
import re
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping
from numbers import Integral, Real
from typing import TYPE_CHECKING, Any

from graphprof import plotting
from graphprof.comparing import compare
from graphprof.core.errors import check_count
from graphprof.core.metrics import METRICS
from graphprof.render.cells import printable
from graphprof.report import Report, chosen_style
from graphprof.table import Table
from graphprof.views import sweeps
from graphprof.views.columns import Choice, listed
from graphprof.views.grid import Cell, Grid
from graphprof.views.sweeps import Setting

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# Only CUDA has an exception of its own. The rest are from torch on the CPU and MPS, cuBLAS, cuDNN and ONNX Runtime.
_NO_MEMORY = re.compile(r"out of memory|(can't|cannot|failed to) allocate memory|not enough memory|ALLOC_FAILED", re.I)
_LONGEST_LABEL = 60


class Sweep(Table):
    """A table with a row for each point of a grid. It keeps the reports, so it can show any of their figures."""

    __slots__ = ("_data", "_options", "_settings", "reports")

    def __init__(self, settings: list[Setting], reports: dict[str, list[Report]], options: Mapping[str, Any]) -> None:
        self._settings, self._options = settings, options
        self.reports = reports
        """By the name of the point, such as "batch=8": a report for each round."""
        self._data = self._compared(options.get("columns"))
        super().__init__(sweeps.for_reading(self._data), self._runs_by_point())

    def table(self, columns: Choice = None, **options: Any) -> Sweep:
        """The same measurements with other columns. The options are `compare`'s, such as `baseline` and `extra`."""
        if "by" in options:
            raise ValueError("a sweep has a row for each point: to compare nodes, give two of its reports to compare")
        if columns is None:
            columns = chosen_style(options.get("style"), None).columns
        return Sweep(self._settings, self.reports, {"columns": columns, **options})

    def plot(self, kind: str | None = None, **options: object) -> Figure:
        """As `Table.plot`, with any metric, shown or not. By default the other parameters tell the curves apart."""
        grid = self._compared([*listed(self._options.get("columns")), *(f"+{id}" for id in (*METRICS, "speedup"))])
        return plotting.plot_table(grid, list(self._settings[0].values), self._runs, kind, options)

    def _grid_for(self, format: str) -> Grid:
        return self._data if format in ("csv", "xlsx", "dict", "latex_macros") else self._grid

    def _compared(self, columns: Choice) -> Grid:
        # The parameters go in as hidden columns, so that a `Column` can read `row.batch`.
        readable = [name for name in self._settings[0].values if name not in (*METRICS, "group", "speedup")]
        extra = {name: {point.name: point.values[name] for point in self._settings} for name in readable}
        options = {**self._options, "columns": [*listed(columns), *(f"-{name}" for name in readable)] or None}
        options["extra"] = {**extra, **(options.get("extra") or {})}
        table = compare({name: rounds or {} for name, rounds in self.reports.items()}, **options)
        return sweeps.with_parameters(table._grid, self._settings, self._runs_by_point())

    def _runs_by_point(self) -> plotting.Runs:
        return {name: [report._results for report in rounds] for name, rounds in self.reports.items()}


def sweep(
    function: Callable[..., Report],
    /,
    *,
    rounds: int = 2,
    progress: bool = True,
    columns: Choice = None,
    **grid: Iterable[object],
) -> Sweep:
    """Call `function` with every combination of the keywords' values, and set the reports that it gives side by side.

    grid: for each parameter a list of values, or a dict of labels and values.
    rounds: how often each point is measured. Figures are means across the rounds, with their sd. The order is
        shuffled, and every second round runs backward, so a steady drift of the machine affects all points alike.
        A point whose report has no times, as from `summary`, is measured once.
    progress: whether to show on standard error how far the sweep is.
    columns: as for `compare`. The result's `table()` chooses again without measuring.

    A point that runs out of memory or fails gets a row that says so, and the sweep goes on. Whatever does end it,
    such as Ctrl-C, is raised with the points measured so far as its attribute `sweep`.
    """
    if not callable(function):
        raise TypeError("sweep takes a function that gives a report, such as lambda batch: graphprof.profile(...)")
    check_count("rounds", rounds, 1)
    if not isinstance(progress, bool):
        raise ValueError(f"progress must be True or False, not {progress!r}")
    if not grid:
        raise ValueError("sweep needs a parameter and its values, such as batch=[1, 8, 64]")
    axes = [_labelled(name, values) for name, values in grid.items()]
    points = list(itertools.product(*axes))
    settings = [Setting(dict(zip(grid, (label for label, _ in point), strict=True))) for point in points]
    reports: dict[str, list[Report]] = {setting.name: [] for setting in settings}
    options = {"columns": listed(columns) or None}
    Sweep(settings, reports, options)  # A wrong column is found before the measuring, not after it.

    order = _order(len(points), rounds)
    try:
        with _progress(len(order), progress) as show:
            for done, at in enumerate(order):
                setting, own = settings[at], reports[settings[at].name]
                if setting.status or (own and not own[0].totals.runs):
                    continue
                show(done, setting.name)
                arguments = {name: value for name, (_, value) in zip(grid, points[at], strict=True)}
                is_last_chance = done == len(points) - 1 and not any(reports.values())
                result = _measure(function, arguments, setting.name, is_last_chance)
                if isinstance(result, Report):
                    own.append(result)
                else:
                    settings[at] = setting._replace(status=result)
                    _release_memory()
        return Sweep(settings, reports, options)
    except BaseException as error:
        if any(reports.values()):
            with contextlib.suppress(Exception):  # The first error is the one to raise.
                error.sweep = so_far = Sweep(settings, reports, {})  # type: ignore[attr-defined]
                print(f"The sweep stopped. The error holds this table as .sweep:\n{so_far}", file=sys.stderr)
        raise


def _labelled(name: str, values: Iterable[object]) -> list[tuple[Cell, object]]:
    if name in ("name", sweeps.STATUS.id):
        raise ValueError(f"a sweep's table has a column {name!r} of its own: give the parameter another name")
    if isinstance(values, str | bytes) or not isinstance(values, Iterable):
        raise TypeError(f"{name} takes a list of values, such as {name}=[{values!r}]")
    given = values.items() if isinstance(values, Mapping) else [(value, value) for value in values]
    pairs = [(_label(label), value) for label, value in given]
    texts = [str(label) for label, _ in pairs]
    if not pairs:
        raise ValueError(f"{name} has no values")
    if len(set(texts)) < len(texts) or any("\n" in text or len(text) > _LONGEST_LABEL for text in texts):
        raise ValueError(f"the values of {name} need short, distinct names: give a dict, as {name}={{'small': ...}}")
    return pairs


def _label(value: object) -> Cell:
    if isinstance(value, Real) and not isinstance(value, bool):
        return int(value) if isinstance(value, Integral) else float(value)
    if isinstance(value, str):
        return value
    text = str(getattr(value, "__name__", value)).removeprefix("torch.")
    return type(value).__name__ if " at 0x" in text else text


def _order(points: int, rounds: int) -> list[int]:
    """The seed is fixed so that a sweep can be repeated, and the user's own random state is left alone."""
    shuffler = random.Random(0)
    order: list[int] = []
    for round_ in range(rounds):
        order += order[: -points - 1 : -1] if round_ % 2 else shuffler.sample(range(points), points)
    return order


def _measure(function: Callable[..., Report], arguments: dict[str, object], name: str, raises: bool) -> Report | str:
    """The report, or else the point's status. The error is not kept, since its traceback holds the tensors."""
    try:
        report = function(**arguments)
    except Exception as error:
        if _is_out_of_memory(error) or (error.__cause__ and _is_out_of_memory(error.__cause__)):
            return sweeps.OUT_OF_MEMORY
        if raises:
            raise
        print(f"sweep: {printable(name)} failed\n{traceback.format_exc()}", end="", file=sys.stderr)
        return f"failed: {type(error).__name__}"  # Its message might hold input values.
    if not isinstance(report, Report):
        raise TypeError(f"sweep's function must give a Report, as profile() does, not a {type(report).__name__}")
    return report


def _is_out_of_memory(error: BaseException) -> bool:
    is_named_so = any(cls.__name__ in ("MemoryError", "OutOfMemoryError") for cls in type(error).__mro__)
    return is_named_so or bool(_NO_MEMORY.search(str(error)))


def _release_memory() -> None:
    gc.collect()
    if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
        torch.cuda.empty_cache()


@contextlib.contextmanager
def _progress(total: int, shown: bool) -> Iterator[Callable[[int, str], None]]:
    """A line for each step, or on a terminal one line that changes. No thread draws it, since that would be timed."""
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

    console = Console(stderr=True, quiet=not shown)
    if not console.is_terminal:
        yield lambda done, name: console.out(f"sweep {done + 1}/{total}: {printable(name)}", highlight=False)
        return
    parts = BarColumn(24), MofNCompleteColumn(), TimeElapsedColumn(), TextColumn("{task.description}", markup=False)
    with Progress(*parts, console=console, auto_refresh=False, transient=True, redirect_stdout=False) as bar:
        task = bar.add_task("", total=total)
        yield lambda done, name: bar.update(task, completed=done, description=printable(name), refresh=True)
