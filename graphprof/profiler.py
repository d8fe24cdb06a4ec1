"""The live door: attach to a model, and run it as always."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager
from typing import Any, Literal, overload

from graphprof.options import checked_options
from graphprof.patching.sections import Section
from graphprof.remote import attach
from graphprof.report import Report


class Profiler:
    """Records every call of a model and of the models inside it, from now until `detach()`.

    model: any object with an entry method such as `predict` or `forward`, or a mapping of names to several, or the
        handle of a running Ray Serve application.
    name: the root's name, instead of its `configuration_key` or class name.
    dependencies: names and models that discovery cannot see, such as globals.
    stages: methods that get rows of their own, such as "retrieve" or "reranker.preprocess".
    methods: further entry methods of the root, such as "answer".
    layers: how many levels of torch layers get rows inside each stage. 0 times stages alone, and None every layer.
    shapes: keep calls with different input shapes apart.
    values: scan outputs in metered runs for the `values` view. A number is the budget of elements.
    optimizer: a torch optimizer whose state size the report should show.
    flops_per_mac: 2, or 1 to count a multiply-accumulate as one FLOP.
    keep_runs: how many recent runs are kept whole, for timelines and `what_if`.
    device: "cpu" for host clocks, or one such as "cuda:1" or "mps" for its events. By default, where the work runs.
    clock: a function that gives whole nanoseconds, instead of `time.perf_counter_ns`.
    """

    def __init__(
        self,
        model: object,
        *,
        name: str | None = None,
        dependencies: Mapping[str, object] | None = None,
        stages: Iterable[str] = (),
        methods: Iterable[str] = (),
        layers: int | None = None,
        shapes: bool = False,
        values: bool | int = False,
        optimizer: object = None,
        flops_per_mac: int = 2,
        keep_runs: int = 20,
        device: object = None,
        clock: Callable[[], int] | None = None,
    ) -> None:
        options = checked_options(
            name=name,
            dependencies=dependencies,
            stages=stages,
            methods=methods,
            layers=layers,
            shapes=shapes,
            values=values,
            optimizer=optimizer,
            flops_per_mac=flops_per_mac,
            keep_runs=keep_runs,
            device=device,
            clock=clock,
        )
        self._attachment = attachment = attach(model, options)
        # Nobody can read a profiler that has been dropped, so it must not go on slowing the model down.
        self._close_if_dropped = weakref.finalize(self, attachment.close)
        self._close_if_dropped.atexit = False
        try:
            attachment.patch()
            attachment.describe_nodes()
            attachment.follow_changes()
            attachment.watch_first_runs()
        except BaseException:
            self._close_if_dropped()
            raise

    def __enter__(self) -> Profiler:
        self._require_attached()
        return self

    def __exit__(self, *error: object) -> None:
        self.detach()

    def __repr__(self) -> str:
        catalog = self._attachment.catalog
        roots = ", ".join(catalog.nodes[root].name for root in catalog.roots)
        return f"<Profiler of {roots}: {len(catalog.nodes)} nodes, {'at' if self.attached else 'de'}tached>"

    @property
    def attached(self) -> bool:
        return self._close_if_dropped.alive

    def _require_attached(self) -> None:
        if not self.attached:
            raise RuntimeError("this profiler has been detached: make a new one to record more")

    def detach(self) -> None:
        """Remove every patch and let go of the models. What was recorded stays readable."""
        if self._close_if_dropped.detach():
            self._attachment.detach()

    def reset(self) -> None:
        """Forget all that was timed and metered."""
        self._attachment.reset()

    def section(self, name: str) -> Section:
        """A context manager and decorator that gives any code a row of its own."""
        if not isinstance(name, str) or not name:
            raise TypeError(f"a section's name must be text, not {name!r}")
        return self._attachment.section(name)

    def metering(self) -> AbstractContextManager[None]:
        """A block in which calls have their parameters, FLOPs and memory counted, and are not timed."""
        self._require_attached()
        self._attachment.catch_up()
        return self._attachment.metering()

    def explaining(self, *, roofs: Mapping[str, object] | None = None) -> AbstractContextManager[None]:
        """A block in which calls have their ops timed and their Python sampled, and never enter the latency.

        FLOPs and the roofline also need a call inside `metering()`. `roofs` is as for `graphprof.explain`.
        """
        self._require_attached()
        self._attachment.catch_up()
        return self._attachment.explaining(roofs)

    def report(self) -> Report:
        """Everything recorded so far. Runs still in flight on other threads or tasks are left for later."""
        return Report(self._attachment.recording(*self._attachment.timed()))

    @overload
    def summary(self, print_table: Literal[False] = False, **options: Any) -> dict[str, list[Any]]: ...

    @overload
    def summary(self, print_table: Literal[True], **options: Any) -> str: ...

    def summary(self, print_table: bool = False, **options: Any) -> dict[str, list[Any]] | str:
        """modelkit's table, as a dict of columns or, with `print_table=True`, as text. Nothing is printed.

        `depth`, `where` and `max_rows` choose rows. `tablefmt`, `floatfmt` and the rest go to tabulate.
        """
        attachment = self._attachment
        return Report(attachment.recording(*attachment.timed(with_timeline=False))).summary(print_table, **options)
