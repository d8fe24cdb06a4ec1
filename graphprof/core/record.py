"""The base of the records that are saved, and the numbers that a file may put in them."""

from __future__ import annotations

import sys
from typing import Annotated

from msgspec import Meta, Struct

# The bounds are checked on loading. -1 is a reference to nothing.
Int = Annotated[int, Meta(ge=-1, le=2**63 - 1)]
BigInt = Annotated[int, Meta(ge=-1)]  # msgspec has no bound past 64 bits, so storage.py checks each of these.
Finite = Annotated[float, Meta(ge=-sys.float_info.max, le=sys.float_info.max)]


class Record(Struct, frozen=True, gc=False, omit_defaults=True, forbid_unknown_fields=True):
    """Holds only numbers, text, tuples and other records, so it is in no cycle and the collector can skip it.

    Changing a record's fields changes the file format: see `storage.VERSION`.
    """
