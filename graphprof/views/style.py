"""How tables look, as a plain value."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields

from graphprof.core.errors import check_choice, check_count, import_extra
from graphprof.core.files import FilePath, read_file, write_file
from graphprof.views.trusted import Latex

BOXES = ("simple", "rounded", "ascii", "none")
COLORS = ("cyan", "blue", "green", "yellow", "magenta", "red", "none")
_MAX_FILE_BYTES = 1 << 20


def _are_decimals(count: object) -> bool:
    return type(count) is int and 0 <= count <= 15


@dataclass(frozen=True)
class Style:
    """Pass one as `style=` to any table.

    columns: the choice of columns where the call makes none.
    headers: new headers, by column id.
    units: "human" (11.7 M, 3.20 ms) or "raw" (11,689,512; seconds; bytes).
    digits: significant digits in human units.
    decimals: fixed decimals, by column id.
    scales: one unit for a whole column, by its id: {"macs": "M", "p50_s": "ms", "peak_bytes": "GB"}.
    bars, box, color: share bars, the frame and the accent colour on a terminal.
    """

    columns: Sequence[str] | None = None
    headers: Mapping[str, str] = field(default_factory=dict)
    units: str = "human"
    digits: int = 3
    bars: bool = True
    box: str = "simple"
    color: str = "cyan"
    decimals: Mapping[str, int] = field(default_factory=dict)
    scales: Mapping[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        columns = [self.columns] if isinstance(self.columns, str) else self.columns
        if columns is not None:
            if not isinstance(columns, list | tuple) or not all(isinstance(name, str) for name in columns):
                raise ValueError("a style's columns must be a list of column names")
            object.__setattr__(self, "columns", tuple(columns))
        for name, texts in {"headers": self.headers, "scales": self.scales}.items():
            if not isinstance(texts, Mapping) or not all(isinstance(text, str) for text in texts.values()):
                raise ValueError(f"a style's {name} must map column ids to text")
        if not isinstance(self.decimals, Mapping) or not all(_are_decimals(n) for n in self.decimals.values()):
            raise ValueError(f"decimals must map column ids to whole numbers from 0 to 15, not {self.decimals!r}")
        if self.scales and self.units == "raw":
            raise ValueError("units='raw' would ignore the style's scales: leave one of them out")
        for name in ("units", "box", "color", "digits", "bars"):
            if not isinstance(getattr(self, name), str | int):
                raise ValueError(f"a style's {name} must be a single value")
        check_choice("units", self.units, ("human", "raw"))
        check_choice("box", self.box, BOXES)
        check_choice("color", self.color, COLORS)
        check_count("digits", self.digits, 1)
        if self.digits > 15:
            raise ValueError(f"digits must be at most 15, not {self.digits}")
        if not isinstance(self.bars, bool):
            raise ValueError(f"bars must be true or false, not {self.bars!r}")

    def save(self, path: FilePath) -> None:
        if marked := [id for id, header in self.headers.items() if isinstance(header, Latex)]:
            raise ValueError(f"a file holds no trusted markup, and the header of {marked[0]} is Latex")
        values = {**vars(self), "columns": self.columns and list(map(str, self.columns))}
        for name in ("headers", "decimals", "scales"):
            values[name] = {str(id): value for id, value in values[name].items()}
        write_file(path, import_extra("yaml", "yaml").safe_dump(values, sort_keys=False, allow_unicode=True))

    @classmethod
    def load(cls, path: FilePath) -> Style:
        yaml = import_extra("yaml", "yaml")
        data = read_file(path, _MAX_FILE_BYTES)
        try:
            values = yaml.safe_load(data) or {}
            if not isinstance(values, dict):
                raise ValueError("a style is a mapping of settings")
            for key in values:
                check_choice("style setting", key, [setting.name for setting in fields(cls)])
            return cls(**values)
        except (yaml.YAMLError, RecursionError, ValueError) as error:
            raise ValueError(f"{os.fspath(path)}: {' '.join(str(error).split())}") from None
