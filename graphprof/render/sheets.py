"""CSV and xlsx, with numbers as numbers and text as text."""

from __future__ import annotations

import csv
import io
from collections.abc import Iterable, Sequence

from graphprof.core.errors import import_extra
from graphprof.render.cells import as_sheet_text
from graphprof.views.grid import Cell, Grid

_NUMBER_FORMATS = {"amount": "#,##0", "B": "#,##0", "count": "#,##0", "%": "0.0", "s": "0.000000", "x": "0.00"}


def columns_of(grid: Grid) -> dict[str, list[Cell]]:
    """Numbers stay numbers, so a column with inexact ones is followed by one that says which they are."""
    columns: dict[str, list[Cell]] = {"name": [row.name for row in grid.rows]}
    marked = {index for row in grid.rows for index in row.marks}
    for index, heading in enumerate(grid.headings):
        columns[heading.id] = [row.values[index] for row in grid.rows]
        if index in marked:
            columns[f"{heading.id}_bound"] = [row.marks.get(index) for row in grid.rows]
    if any(row.quoted for row in grid.rows):
        columns["quoted"] = [row.quoted for row in grid.rows]
    return columns


def csv_text(header: Sequence[str], rows: Iterable[Iterable[Cell]]) -> str:
    output = io.StringIO()
    for row in (header, *rows):
        csv.writer(output).writerow(as_sheet_text(cell) if isinstance(cell, str) else cell for cell in row)
    return output.getvalue()


def grid_csv(grid: Grid) -> str:
    columns = columns_of(grid)
    if any(row.made_up for row in grid.rows):  # The file has no footer to say so.
        columns["made_up_input"] = [row.made_up for row in grid.rows]
    return csv_text(list(columns), zip(*columns.values(), strict=True))


def workbook(grid: Grid) -> bytes:
    output = io.BytesIO()
    book = import_extra("xlsxwriter", "xlsx").Workbook(output, {"in_memory": True, "nan_inf_to_errors": True})
    sheet, bold = book.add_worksheet("graphprof"), book.add_format({"bold": True})
    units = {heading.id: heading.unit for heading in grid.headings}
    for column, (id, values) in enumerate(columns_of(grid).items()):
        width = max([len(id), *(len(value) if isinstance(value, str) else 14 for value in values)]) + 2
        look = book.add_format({"num_format": _NUMBER_FORMATS.get(units.get(id, "text"), "General")})
        sheet.set_column(column, column, min(width, 80), look)
        sheet.write_string(0, column, id, bold)
        for row, value in enumerate(values, 1):
            if isinstance(value, bool):
                sheet.write_boolean(row, column, value)
            elif isinstance(value, int | float):
                sheet.write_number(row, column, value)
            elif value is not None:
                sheet.write_string(row, column, str(value))
    sheet.freeze_panes(1, 1)
    notes = book.add_worksheet("notes")
    for row, line in enumerate([*grid.headline, *grid.footer]):
        notes.write_string(row, 0, line)
    book.close()
    return output.getvalue()
