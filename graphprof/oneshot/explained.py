"""`explain`: a profile, and then some runs that find out why it takes as long as it does."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from graphprof.meters.explain.roofs import checked_roofs
from graphprof.oneshot.doors import measure, scheduled
from graphprof.report import Report


def explain(
    model: object,
    args: object = (),
    kwargs: Mapping[str, object] | None = None,
    *,
    method: str | None = None,
    input_shape: object = None,
    dtype: object = None,
    mode: str = "eval",
    inputs: Iterable[object] | None = None,
    warmup: int | None = None,
    repeats: int | None = None,
    max_time_s: float | None = None,
    roofs: Mapping[str, object] | None = None,
    **options: Any,
) -> Report:
    """Do as `profile` does, and then time each op and sample Python in further runs, which never enter the latency.

    roofs: the machine's peaks, as in {"flops_per_s": 19.5e12, "bytes_per_s": 1.5e12}. By default they are measured.
    """
    checked_roofs(roofs)
    items, schedule = scheduled(args, input_shape, inputs, warmup, repeats, max_time_s)
    schedule = schedule._replace(explains=True, roofs=roofs)
    return measure(model, items, kwargs, method, input_shape, dtype, mode, options, schedule)
