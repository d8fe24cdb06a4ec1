"""Results: immutable, holding no model and no tensor, and usable without torch."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

from graphprof import plotting
from graphprof.core import storage
from graphprof.core.files import FilePath, read_file
from graphprof.core.focus import focus
from graphprof.core.merge import merge as merge_recordings
from graphprof.core.metrics import METRICS, marks_of, read_all
from graphprof.core.recording import Recording
from graphprof.core.runs import with_runs_counted
from graphprof.core.totals import Results, Totals
from graphprof.core.whatif import what_if
from graphprof.findings import Finding, find, headline
from graphprof.render import formats, sheets, traces
from graphprof.render.cells import printable
from graphprof.table import Diagram, Table
from graphprof.views import footer
from graphprof.views.budget import MAX_ROWS
from graphprof.views.columns import Choice, Where
from graphprof.views.modelkit import data_grid, text_grid
from graphprof.views.picture import make_picture
from graphprof.views.request import ROW_OPTIONS, Request
from graphprof.views.style import Style
from graphprof.views.tables import available_columns, make_grid

if TYPE_CHECKING:
    import networkx as nx
    from matplotlib.figure import Figure

_DEFAULT_STYLE = Style()


class Report:
    """One recording, and every view of it."""

    _recording: Recording
    _results: Results

    def __init__(self, recording: Recording) -> None:
        recording = with_runs_counted(recording)
        self.__dict__.update(_recording=recording, _results=Results(recording))

    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError("a Report cannot be changed")

    def __reduce__(self) -> tuple[type[Report], tuple[Recording]]:
        return Report, (self._recording,)

    def __repr__(self) -> str:
        return repr(self.table())

    def _repr_html_(self) -> str:
        return self.table()._repr_html_()

    def __rich__(self) -> Table:
        return self.table()

    @property
    def totals(self) -> Totals:
        """The whole run's figures as plain values: `report.totals.macs`."""
        return self._results.totals

    @cached_property
    def findings(self) -> tuple[Finding, ...]:
        """Why it is slow: at most five, largest first. Most need `explain()` or `profiler.explaining()`."""
        return find(self._results.analysis)

    @cached_property
    def graph(self) -> nx.DiGraph[str]:
        """The dependency DAG. Nodes carry every metric, and edges `calls` and `total_s`."""
        import networkx as nx

        analysis, recording = self._results.analysis, self._recording
        names = self.nodes
        cycles = [(names[source], names[target]) for source, target in analysis.dag.cycles]
        roots = [names[root] for root in recording.roots]
        graph: nx.DiGraph[str] = nx.DiGraph(cycles=cycles, roots=roots, made_up_input=recording.made_up_input)
        for node, name in enumerate(names):
            values = read_all(share := analysis.share(node))
            graph.add_node(name, **values, **{f"{id}_bound": mark for id, mark in marks_of(share, values).items()})
        for source, target in sorted(analysis.dag.edges, key=lambda edge: edge[0]):
            share = analysis.share(target, analysis.call_edges.get((source, target), []))
            graph.add_edge(names[source], names[target], **{id: METRICS[id].read(share) for id in ("calls", "total_s")})
        return nx.freeze(graph)

    @property
    def nodes(self) -> list[str]:
        """The names of all nodes, called or not."""
        return [node.name for node in self._recording.nodes]

    @property
    def configuration(self) -> dict[str, str]:
        """The versions, threads and hardware that the recording was made with."""
        return dict(self._recording.configuration)

    def columns(self, view: str = "tree") -> dict[str, str]:
        """The ids and headers of the columns that a view offers."""
        return {id: heading.header for id, heading in available_columns(self._results.analysis, view).items()}

    def overview(self) -> str:
        """The footer alone."""
        return "\n".join(map(printable, footer.overview(self._results)))

    def table(
        self,
        view: str = "tree",
        columns: Choice = None,
        depth: int | None = None,
        where: Where | None = None,
        sort: str | None = None,
        fold: bool | None = None,
        max_rows: int | None = MAX_ROWS,
        units: str | None = None,
        *,
        style: Style | None = None,
    ) -> Table:
        """Choose rows and columns. Whatever is hidden, its cost stays in the rows shown.

        view: "tree", "flat", "types", "kinds", "ops", "python", "generation", "params", "calls" or "values".
        columns: ids and bundles for an exact list, or "+id", "-id" and `Column`s to change the default.
        depth: the deepest level shown; the root is 0.
        where: a pattern on names and types, or a function of a row.
        sort: a column id, "name" or "order".
        fold: whether repeats share a row. By default they do when the rows would not fit.
        max_rows: the row budget, or None.
        units: "human" or "raw".
        """
        request = Request(view, columns, depth, where, sort, fold, max_rows)
        grid = make_grid(self._results, request, chosen_style(style, units))
        return Table(grid._replace(headline=list(map(str, self.findings))) if view in ("tree", "flat") else grid)

    def show(self) -> None:
        """Draw the default table, in colour on a terminal."""
        self.table().show()

    def summary(self, print_table: bool = False, **options: Any) -> Any:
        """modelkit's table: see `Profiler.summary`."""
        rows = {key: options.pop(key) for key in ROW_OPTIONS if key in options}
        request = Request(max_rows=MAX_ROWS if print_table else None)._replace(**rows)
        if options and not print_table:
            raise ValueError(
                f"{', '.join(options)} would be ignored: a dict takes depth, where, max_rows and fold, "
                "and the options for text need print_table=True"
            )
        if print_table:
            style, opened = chosen_style(None, options.pop("units", None)), bool(rows.keys() - {"fold"})
            grid = text_grid(self._results, request, style, opened=opened)
            grid = grid._replace(headline=headline(grid.headline, self.findings))
            return Table(grid).render(options.pop("tablefmt", "simple"), **options)
        columns = sheets.columns_of(data_grid(self._results.analysis, request))
        return {"Name": columns.pop("name"), **columns}

    def diagram(
        self,
        depth: int | None = None,
        where: Where | None = None,
        fold: bool | None = None,
        max_rows: int | None = MAX_ROWS,
    ) -> Diagram:
        """The graph as a picture, with the rows that the flat view would show."""
        return Diagram(make_picture(self._results.analysis, Request("flat", None, depth, where, None, fold, max_rows)))

    def plot(self, kind: str = "breakdown", **options: object) -> Figure:
        """A matplotlib figure of how the cost divides among stages or kinds. The options are `Table.plot`'s."""
        return plotting.plot_report(self._results, kind, options)

    def focus(self, name: str) -> Report:
        """The report re-rooted at one node."""
        return Report(focus(self._results.analysis, self._results.analysis.node_named(name)))

    def what_if(self, speedups: Mapping[str, float]) -> float:
        """The mean latency of a run, in seconds, if each named node and all below it were that many times faster."""
        return what_if(self._results.analysis, speedups)

    def export_spans(self, tracer_provider: object = None) -> int:
        """Send the kept runs to OpenTelemetry, a trace each. Gives the number of spans."""
        return traces.export_spans(self._results.analysis, tracer_provider)

    def render(self, format: str = "json") -> str:
        """The whole report as "json", an HTML "page", a Chrome "trace", "tvm-json" or "tvm-csv"."""
        return _report_format(format).render(self._results)

    def save(self, path: FilePath, format: str | None = None) -> None:
        """Write the report (.json), its page (.html), its Chrome trace (.trace.json), its diagram or its table.

        `format` names one of `render`'s, whatever the extension.
        """
        form = formats.for_file(path, formats.KINDS) if format is None else _report_format(format)
        if form.kind == "report":
            form.save(self._results, path)
        else:
            (self.diagram() if form.kind == "diagram" else self.table()).save(path)


def _report_format(name: str) -> formats.Format:
    return formats.named(name, ["report"], "report format")


def chosen_style(style: Style | None, units: str | None) -> Style:
    if style is not None and not isinstance(style, Style):
        raise TypeError(f"style must be a graphprof.Style, not a {type(style).__name__}: see Style.load for files")
    return replace(style or _DEFAULT_STYLE, units=units) if units is not None else style or _DEFAULT_STYLE


def checked(reports: Iterable[Report]) -> list[Report]:
    listed: list[Report] = [reports] if isinstance(reports, Report) else list(reports)
    for report in listed:
        if not isinstance(report, Report):
            raise TypeError(f"expected a Report, not a {type(report).__name__}: see profiler.report() and load()")
    return listed


def load(path: FilePath) -> Report:
    """Read a saved report, or TVM's profiling JSON. No code is run."""
    data = read_file(path, storage.MAX_FILE_BYTES)
    try:
        return Report(storage.loads(data))
    except ValueError as error:
        raise ValueError(f"{os.fspath(path)}: {error}") from None


def merge(reports: Iterable[Report]) -> Report:
    """Add up the reports of several workers or sessions. Nodes are matched by name."""
    return Report(merge_recordings([report._recording for report in checked(reports)]))
