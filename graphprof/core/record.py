"""The base of the records that are saved, and the numbers that a file may put in them."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Sequence
from typing import Annotated, TypeVar

from msgspec import Meta, Struct
from msgspec.structs import astuple

# The bounds are checked on loading. -1 is a reference to nothing.
Int = Annotated[int, Meta(ge=-1, le=2**63 - 1)]
BigInt = Annotated[int, Meta(ge=-1)]  # msgspec has no bound past 64 bits, so storage.py checks each of these.
Finite = Annotated[float, Meta(ge=-sys.float_info.max, le=sys.float_info.max)]


class Record(Struct, frozen=True, gc=False, omit_defaults=True, forbid_unknown_fields=True):
    """Holds only numbers, text, tuples and other records, so it is in no cycle and the collector can skip it.

    Changing a record's fields changes the file format: see `storage.VERSION`.
    """


R = TypeVar("R", bound=Record)


def add_up(records: Sequence[R], **others: object) -> R:
    """Each field is the sum over `records`, but for the `others`, which are given."""
    columns = zip(records[0].__struct_fields__, zip(*map(astuple, records), strict=True), strict=True)
    return type(records[0])(*[others[field] if field in others else sum(column) for field, column in columns])


def add_alike(records: Iterable[R], *keys: str) -> tuple[R, ...]:
    """One record for each value of the fields `keys`, with the sums of the other fields."""
    groups: dict[tuple[object, ...], list[R]] = {}
    for record in records:
        groups.setdefault(tuple(getattr(record, key) for key in keys), []).append(record)
    return tuple(add_up(group, **dict(zip(keys, values, strict=True))) for values, group in groups.items())
