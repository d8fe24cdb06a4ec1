"""Whose backward pass is running, where it was started outside every call.

Autograd numbers its nodes as it makes them, so each number can be given to the call that was running then.
"""

from __future__ import annotations

import threading
from collections import OrderedDict
from typing import Any

import torch

from graphprof.meters.tally import MeteredCall

_C: Any = torch._C
_next_number = _C._autograd._get_sequence_nr
_MOST_NODES = 200_000  # Far more than one graph has. Older ones are forgotten.


def in_backward() -> bool:
    return _C._current_graph_task_id() != -1


class GraphOwners:
    def __init__(self) -> None:
        self._owners: OrderedDict[int, MeteredCall] = OrderedDict()
        self._thread = threading.local()  # Each thread counts for itself.
        self.latest: dict[int, MeteredCall] = {}  # By node. A checkpoint's replay of a node goes to that call.

    def claim(self, call: MeteredCall | None) -> None:
        """Give the nodes that this thread has made since it last claimed any to `call`, or to none."""
        end = _next_number()
        if (start := getattr(self._thread, "claimed", end - 1)) != end:
            self._thread.claimed = end
            if call:
                self._owners.update(dict.fromkeys(range(max(start, end - _MOST_NODES), end), call))
            while len(self._owners) > _MOST_NODES:
                self._owners.popitem(last=False)

    def running(self) -> MeteredCall | None:
        """The call that made the autograd node which is running now."""
        node = _C._current_autograd_node()
        return None if node is None else self._owners.get(node._sequence_nr())
