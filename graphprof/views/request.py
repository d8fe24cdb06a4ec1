"""What a user asks of a table."""

from __future__ import annotations

from typing import NamedTuple

from graphprof.core.errors import check_choice, check_count
from graphprof.views.breakdown import BREAKDOWNS
from graphprof.views.budget import MAX_ROWS, check_max_rows
from graphprof.views.columns import Choice, Where
from graphprof.views.listings import LISTINGS

VIEWS = ("tree", "flat", *BREAKDOWNS, *LISTINGS)
ROW_OPTIONS = ("depth", "where", "max_rows", "fold")  # All that a diagram or modelkit's table takes.


class Request(NamedTuple):
    """`Report.table` describes the fields."""

    view: str = "tree"
    columns: Choice = None
    depth: int | None = None
    where: Where | None = None
    sort: str | None = None
    fold: bool | None = None
    max_rows: int | None = MAX_ROWS

    def check(self) -> None:
        check_choice("view", self.view, VIEWS)
        check_max_rows(self.max_rows)
        if self.fold is not None and not isinstance(self.fold, bool):
            raise ValueError(f"fold must be True, False or None, not {self.fold!r}")
        if self.depth is not None:
            check_count("depth", self.depth, 0)
            if self.view not in ("tree", "flat"):
                raise ValueError(f"depth applies to the tree and flat views, not to {self.view}: use where")
        if self.fold is not None and self.view in ("generation", "params", "values"):
            raise ValueError(f"fold does not apply to the {self.view} view, whose rows never repeat")
