"""The `graphprof` command. Only the commands that run a model import torch."""

from __future__ import annotations

import inspect
import io
import json
import os
import pkgutil
import sys
from collections.abc import Callable, Collection
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import click

import graphprof
from graphprof.core.files import write_file
from graphprof.render import formats
from graphprof.render.cells import printable
from graphprof.report import Report
from graphprof.table import Diagram, Table
from graphprof.views.changes import regressions
from graphprof.views.request import ROW_OPTIONS, VIEWS

_REGRESSION, _USER_ERROR = 1, 2
_FILE = click.Path(exists=True, dir_okay=False)
Command = Callable[..., object]
Decorator = Callable[[Command], Command]


def _together(*options: Decorator) -> Decorator:
    def decorate(command: Command) -> Command:
        for option in reversed(options):
            command = option(command)
        return command

    return decorate


_table_options = _together(
    click.option("--columns", help="Comma-separated ids and bundles, or +id and -id."),
    click.option("--max-rows", type=click.IntRange(0), help="The row budget (48); 0 for no limit."),
    click.option("--units", type=click.Choice(["human", "raw"])),
    click.option("--style", type=_FILE, help="A style in YAML."),
    click.option("-f", "--format", "form", help="text, csv, github, latex_booktabs, json, mermaid, dot, ..."),
    click.option(
        "-o", "--output", type=click.Path(dir_okay=False), help="Write this file; its extension is the format."
    ),
    click.option("--caption", help="For LaTeX."),
    click.option("--label", help="For LaTeX."),
)
_view_options = _together(
    click.option("--view", type=click.Choice(VIEWS)),
    click.option("--focus", metavar="NODE", help="Re-root at this node."),
    click.option("--depth", type=click.IntRange(0)),
    click.option("--where", metavar="PATTERN", help="Keep the names or types that match."),
    click.option("--sort", metavar="COLUMN"),
    click.option("--fold/--no-fold", default=None, help="Whether repeats share a row."),
    _table_options,
)
_layers_option = click.option("--layers", type=click.IntRange(0), help="Levels of layers that get rows in each stage.")
_model_options = _together(
    click.argument("target", metavar="MODULE:OBJECT"),
    click.option("--input", "inputs", multiple=True, metavar="JSON", help="An argument; repeat for more."),
    click.option("--input-from", metavar="MODULE:OBJECT", help="The input, or a function that makes it."),
    click.option("--kwargs", metavar="JSON", help="Keyword arguments."),
    click.option("--input-shape", "shapes", multiple=True, metavar="1,3,224,224", help="Make up an argument."),
    click.option("--dtype", help="Of the made-up input."),
    click.option("--method", help="The method to call, such as generate."),
    click.option("--stage", "stages", multiple=True, help="A method that gets its own row."),
    _layers_option,
    click.option("--mode", type=click.Choice(["eval", "train", "as-is"]), default="eval"),
    click.option("--values", is_flag=True, help="Scan outputs, for --view values."),
    click.option("--flops-per-mac", type=click.IntRange(1, 2), default=2),
)
_timing_options = _together(
    click.option("--warmup", type=int),
    click.option("--repeats", type=int, help="By default, until the median is steady."),
    click.option("--max-time", type=float, metavar="SECONDS", help="The time budget without --repeats (5)."),
)


class _Output:
    """Where a command's result goes and in what form. It is checked before any model runs."""

    def __init__(
        self, form: str | None, output: str | None, kinds: Collection[formats.Kind] = formats.KINDS, **options: Any
    ) -> None:
        self.path, self.is_named = output, form is not None
        if form is None and output:
            self.format = formats.for_file(output, kinds)
        else:
            self.format = formats.named("text" if form is None else form, kinds)
        self.options = {key: value for key, value in options.items() if value is not None}
        self.focus = self.options.pop("focus", None)
        self.format_options = {key: self.options.pop(key) for key in ("caption", "label") if key in self.options}
        if "columns" in self.options:
            self.options["columns"] = [name.strip() for name in self.options["columns"].split(",")]
        if "max_rows" in self.options:
            self.options["max_rows"] = self.options["max_rows"] or None
        if "style" in self.options:
            self.options["style"] = graphprof.Style.load(self.options["style"])
        if output and not Path(output).parent.is_dir():
            raise ValueError(f"cannot write {output}: its folder does not exist")
        allowed = {"report": (), "diagram": ROW_OPTIONS, "table": self.options}[self.format.kind]
        for option in [*self.options, *self.format_options]:
            if option not in allowed and option not in self.format.options:
                raise ValueError(f"--{option.replace('_', '-')} does not apply to the {self.format.name} format")

    def write_report(self, report: Report) -> None:
        report = report.focus(self.focus) if self.focus else report
        if self.format.kind == "report":
            self._write_text(report.render(self.format.name))
        else:
            view = report.diagram if self.format.kind == "diagram" else report.table
            self.write(view(**self.options))

    def write(self, result: Table | Diagram) -> None:
        if self.is_named:
            self._write_text(result.render(self.format.name, **self.format_options))
        elif self.path:
            result.save(self.path, **self.format_options)
        elif isinstance(result, Table):
            result.show()

    def _write_text(self, text: str) -> None:
        text += "" if text.endswith("\n") else "\n"
        if self.path:
            write_file(self.path, text)
        else:
            sys.stdout.write(text)


def _resolve(target: str) -> object:
    """The object named, or what it returns if it is a class or a function that needs no argument."""
    if ":" not in target:
        raise ValueError(f"expected package.module:object, not {target!r}")
    sys.path.insert(0, os.getcwd())
    found = pkgutil.resolve_name(target)
    if inspect.isfunction(found) or inspect.isclass(found):
        try:
            inspect.signature(found).bind()
        except TypeError:
            return found
        return found()
    return found


def _json(option: str, text: str) -> object:
    try:
        return json.loads(text)
    except ValueError as error:
        raise ValueError(f"{option} is not JSON ({error}); text needs quotes, as in '\"hello\"'") from None


def _run_model(door: str, options: dict[str, Any], **settings: Any) -> None:
    target, inputs, source, kwargs, shapes = map(options.pop, ("target", "inputs", "input_from", "kwargs", "shapes"))
    for key in ("dtype", "method", "stages", "layers", "mode", "values", "flops_per_mac"):
        settings[key] = options.pop(key)
    output = _Output(**options)
    if inputs and source:
        raise ValueError("give either --input or --input-from")
    args, kwargs = tuple(_json("--input", text) for text in inputs), kwargs and _json("--kwargs", kwargs)
    if shapes:
        try:
            settings["input_shape"] = [tuple(map(int, shape.lower().replace("x", ",").split(","))) for shape in shapes]
        except ValueError:
            raise ValueError(f"--input-shape must be like 1,3,224,224, not {' '.join(shapes)}") from None
    with redirect_stdout(sys.stderr):  # What the model prints must not mix with the result.
        report = getattr(graphprof, door)(_resolve(target), _resolve(source) if source else args, kwargs, **settings)
    output.write_report(report)


@click.group(context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(graphprof.__version__, prog_name="graphprof")
@click.option("--traceback", is_flag=True, help="Show an error in full.")
@click.pass_obj
def commands(state: dict[str, bool], traceback: bool) -> None:
    """Show where the time, compute and memory of a model go."""
    state["traceback"] = traceback


@commands.command()
@_model_options
@click.option("--shapes-only/--no-shapes-only", default=None, help="Skip the arithmetic, as for a large made-up input.")
@_view_options
def summary(shapes_only: bool | None, **options: Any) -> None:
    """Count the parameters, FLOPs and memory of a model, or of what a factory returns."""
    _run_model("summary", options, shapes_only=shapes_only)


@commands.command()
@_model_options
@_timing_options
@_view_options
def profile(warmup: int | None, repeats: int | None, max_time: float | None, **options: Any) -> None:
    """Time a model and count its parameters, FLOPs and memory."""
    _run_model("profile", options, warmup=warmup, repeats=repeats, max_time_s=max_time)


@commands.command()
@_model_options
@_timing_options
@click.option("--roofs", metavar="JSON", help="""Peaks to use, as in '{"flops_per_s": 2e13, "bytes_per_s": 1e12}'.""")
@_view_options
def explain(warmup: int | None, repeats: int | None, max_time: float | None, roofs: str | None, **options: Any) -> None:
    """Profile a model, and find out why it is slow: op times, Python functions, waiting and the roofline."""
    given = None if roofs is None else _json("--roofs", roofs)
    _run_model("explain", options, warmup=warmup, repeats=repeats, max_time_s=max_time, roofs=given)


@commands.command(context_settings={"allow_interspersed_args": False})
@click.argument("script", type=_FILE)
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED)
@click.option("--meter", is_flag=True, help="Meter each model's first call instead of timing it.")
@_view_options
def run(script: str, arguments: tuple[str, ...], meter: bool, **options: Any) -> int:
    """Profile the torch and modelkit models that a script calls. Options go before the script."""
    if options["output"]:  # The script may change the working directory.
        options["output"] = os.path.abspath(options["output"])
    output = _Output(**options)
    from graphprof.script import run_script

    return run_script(script, arguments, meter, output.write_report)


@commands.command()
@click.argument("files", nargs=-1, required=True, type=_FILE)
@_view_options
def show(files: tuple[str, ...], **options: Any) -> None:
    """Show a saved report, or several merged."""
    output = _Output(**options)
    reports = [graphprof.load(file) for file in files]
    output.write_report(graphprof.merge(reports) if len(reports) > 1 else reports[0])


@commands.command()
@click.argument("files", nargs=-1, required=True, type=_FILE)
@click.option("--by", type=click.Choice(["variant", "node"]), default="variant")
@click.option("--metric", help="What --by node and --threshold compare: by default p50_s, or macs if untimed.")
@click.option(
    "--threshold",
    type=click.FloatRange(0),
    metavar="PERCENT",
    help="Exit with 1 if a report is this much worse than the first, beyond noise.",
)
@_table_options
def compare(files: tuple[str, ...], by: str, metric: str | None, threshold: float | None, **options: Any) -> int:
    """Compare saved reports with the first."""
    output = _Output(kinds=["table"], **options)
    if len(set(files)) < max(len(files), 2):
        raise ValueError("compare needs two or more different files")
    if metric and by != "node" and threshold is None:
        raise ValueError("--metric applies to --by node and --threshold; choose the table's figures with --columns")
    stems = [Path(file).stem for file in files]
    names = stems if len(set(stems)) == len(files) else files
    reports = {name: graphprof.load(file) for name, file in zip(names, files, strict=True)}
    variants = {name: report._results for name, report in reports.items()}
    failures = [] if threshold is None else regressions(variants, metric, threshold)
    output.write(graphprof.compare(reports, by=by, metric=metric if by == "node" else None, **output.options))
    for failure in failures:
        click.echo(printable(failure), err=True)
    return _REGRESSION if failures else 0


def main() -> None:
    state: dict[str, bool] = {}
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.errors in ("strict", "surrogateescape"):
        sys.stdout.reconfigure(errors="backslashreplace")  # A name may be beyond the locale's encoding.
    try:
        status = commands.main(prog_name="graphprof", standalone_mode=False, obj=state)
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        status = _USER_ERROR
    except click.Abort:
        status = 130
    except Exception as error:
        if state.get("traceback"):
            raise
        ours = type(error) in (ValueError, TypeError) or isinstance(error, OSError | ImportError)
        text = (
            error.format_message()
            if isinstance(error, click.ClickException)
            else str(error)
            if ours
            else f"{type(error).__name__}: {error}"
        )
        click.echo(f"graphprof: {printable(' '.join(text.split()))}", err=True)
        status = _USER_ERROR
    sys.exit(status or 0)
