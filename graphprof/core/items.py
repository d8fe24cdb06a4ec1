"""How many items, or samples, a call takes. It is read from the recorded shapes, and unknown where they leave doubt."""

from __future__ import annotations

import re
from functools import cached_property

from graphprof.core.sums import Sums

_SHAPE = re.compile(r"(\w+)\[([\d*, ]*)\]")


def _shapes(text: str) -> list[list[str]]:
    """A list is like a batch of rows. An array of one axis may be one sample or many, so it is left out."""
    shapes = [[*sizes.split(", "), *["*"] * (kind == "list")] for kind, sizes in _SHAPE.findall(text)]
    return [shape for shape in shapes if len(shape) > 1]


class Items:
    def __init__(self, sums: Sums) -> None:
        self._sums = sums

    def of_call(self, path: int) -> int | None:
        """The length of the batch axis, on which the first input and the first output must agree."""
        own_shapes, metering = self._sums.recording.paths[path].shapes, self._sums.meterings[path]
        given = own_shapes or metering.input_shape
        if given == "str":
            return 1
        if not (inputs := _shapes(given)):
            return None
        axis = int(tuple(inputs[0][:2]) in self._sequence_first)
        size, returned = inputs[0][axis], _SHAPE.search(metering.output_shape)
        if not size.isdigit() or (returned and returned[2] and size not in returned[2].split(", ")[: axis + 1]):
            return None
        return None if not own_shapes and metering.calls > 1 and size in self._varying else int(size)

    @cached_property
    def _sequence_first(self) -> set[tuple[str, ...]]:
        """The first two sizes of what was given to layers that take the batch second."""
        nodes = self._sums.recording.nodes
        return {
            tuple(shape[:2])
            for path in self._sums.recording.paths
            if "batch_first=False" in nodes[path.node].details
            for shape in _shapes(path.shapes or path.metering.input_shape)[:1]
            if len(shape) > 2
        }

    @cached_property
    def _varying(self) -> set[str]:
        """Leading sizes that an op had in only some of its node's calls. Only the first call's input is recorded."""
        varying: set[str] = set()
        for metering in self._sums.meterings:
            sizes: dict[str, set[str]] = {}
            for op in metering.ops:
                if metering.calls and op.calls % metering.calls:
                    sizes.setdefault(op.name, set()).update(shape[0] for shape in _shapes(op.output_shape))
            varying.update(*(seen for seen in sizes.values() if len(seen) > 1))
        return varying
