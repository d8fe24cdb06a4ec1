"""Whether a summary runs on shapes alone, and seeing that this leaves no tensor without its values."""

from __future__ import annotations

import gc
import math
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

import torch

from graphprof.core.recording import Recording
from graphprof.discovery.nodes import Found
from graphprof.oneshot.meta import is_on_meta
from graphprof.oneshot.shapes.deferral import deferring
from graphprof.oneshot.shapes.tape import IS_SUPPORTED, NO_VALUES, Tape
from graphprof.oneshot.state.randomness import rewinding
from graphprof.oneshot.state.threads import OtherThreads
from graphprof.oneshot.stated import Wanted

_PATCH = 768  # So many floats of an input cost about as much as a token.


class _Large(NamedTuple):
    macs: float
    elements: float  # Of an input.
    pixels: float  # A few small convolutions do much work on an image.


_LARGE = _Large(3e9, 1e6, 1e6)  # Putting an op off takes as long as some ten million MACs.
_WORTH_AN_IMPORT = _Large(9e10, 3e7, 2e6)  # Fake tensors need torch._dynamo, which takes seconds to import.


def _is_large(nodes: Sequence[Found], wanted: Wanted) -> bool:
    """A rough guess, which decides only how long a summary takes."""
    large, size = _LARGE if "torch._dynamo" in sys.modules else _WORTH_AN_IMPORT, math.prod(wanted.shape)
    if size >= (large.pixels if len(wanted.shape) > 3 else large.elements):
        return True
    weights = sum(p.numel() for p in _parameters(nodes) if not torch.nn.parameter.is_lazy(p))
    return weights * (size / _PATCH if wanted.dtype.is_floating_point else size) >= large.macs


def _parameters(nodes: Sequence[Found]) -> list[torch.Tensor]:
    return [p for node in nodes for _, module in node.modules() for p in module._parameters.values() if p is not None]


def _obstacle(nodes: Sequence[Found], scans_values: bool) -> str:
    if not IS_SUPPORTED:
        return f"it needs a newer torch than {torch.__version__}, such as 2.14"
    if scans_values:
        return "values= reads the outputs"
    if torch._C._len_torch_dispatch_stack():
        return "another dispatch mode is active"
    return "" if all(p.is_cpu for p in _parameters(nodes)) else "it is for models on the CPU"


class ShapesAlone:
    """asked: the option `shapes_only`."""

    def __init__(self, asked: bool | None, scans_values: bool) -> None:
        if asked is not None and not isinstance(asked, bool):
            raise TypeError(f"shapes_only must be True, False or None, not {asked!r}")
        self._asked, self._scans_values = asked, scans_values
        self._tape: Tape | None = None
        self._may_run_again = False

    def if_chosen(
        self, nodes: Sequence[Found], made_up: Sequence[Wanted], is_shared: bool
    ) -> AbstractContextManager[None]:
        """is_shared: another thread may run the model, and would meet the placeholders that a run leaves in it."""
        is_wanted = self._asked
        if is_wanted is None:
            is_wanted = not is_shared and any(_is_large(nodes, one) for one in made_up)
        if not is_wanted or is_on_meta(nodes):
            return nullcontext()
        obstacle = _obstacle(nodes, self._scans_values)
        if obstacle and self._asked:
            raise ValueError(f"cannot run with shapes_only=True: {obstacle}")
        self._may_run_again = all(node.is_module for node in nodes)  # Other code may have side effects.
        if obstacle or not (self._asked or self._may_run_again):
            return nullcontext()
        self._tape = Tape()
        return deferring(self._tape)

    def run(self, record: Callable[[], Recording]) -> Recording:
        """`record` enters `if_chosen`, and puts the model back as it was."""
        try:
            return record()
        except Exception as error:
            if not (self._tape and self._tape.placeholders):
                raise
            for cause in _causes(error):  # Their variables are no reason to run the tape.
                traceback.clear_frames(cause.__traceback__)
            # A C++ extension, say, has read a placeholder without our knowing.
            if not (self._may_run_again and any(NO_VALUES in str(cause) for cause in _causes(error))):
                raise
        except BaseException as error:
            traceback.clear_frames(error.__traceback__)
            raise
        finally:
            self._fill_in()
        self._asked = False
        return record()

    def _fill_in(self) -> None:
        """A placeholder that outlives the run, as in a global cache, gets its values."""
        tape, self._tape = self._tape, None
        for generation in range(3):
            if tape and tape.placeholders:
                gc.collect(generation)
        if tape and tape.placeholders:
            with rewinding(OtherThreads()):
                tape.run()


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        error = error.__context__
