"""The live door: attach to a model, and run it as always."""

from __future__ import annotations

import time
import weakref
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager
from contextvars import Context
from functools import cache, partial
from typing import TYPE_CHECKING, Any, Literal, overload

from msgspec.structs import replace

from graphprof.capture import patching, threads
from graphprof.capture.adapters import names_of
from graphprof.capture.describe import configuration, describe_nodes, first_weights
from graphprof.capture.devices import DeviceChoice
from graphprof.capture.discovery import Found, discover
from graphprof.capture.paths import Site, used_paths
from graphprof.capture.recorder import Recorder
from graphprof.capture.wrappers import Section, Wrapping
from graphprof.core.errors import check_count
from graphprof.core.recording import NO_PARENT, Recording
from graphprof.report import Report

if TYPE_CHECKING:
    from graphprof.meters.meter import Meter

_DEVICE_PROBES = 64


class Profiler:
    """Records every call of a model and of the models inside it, from now until `detach()`.

    model: any object with an entry method such as `predict` or `forward`, or a mapping of names to several.
    name: the root's name, instead of its `configuration_key` or class name.
    dependencies: names and models that discovery cannot see, such as globals.
    stages: methods that get rows of their own, such as "retrieve" or "reranker.preprocess".
    methods: further entry methods of the root, such as "answer".
    shapes: keep calls with different input shapes apart.
    values: scan outputs in metered runs for the `values` view. A number is the budget of elements.
    optimizer: a torch optimizer whose state size the report should show.
    flops_per_mac: 2, or 1 to count a multiply-accumulate as one FLOP.
    keep_runs: how many recent runs are kept whole, for timelines and `what_if`.
    device: "cpu" for host clocks, "cuda" or "cuda:N" for device events. By default, where the weights are.
    clock: a function that gives whole nanoseconds, instead of `time.perf_counter_ns`.
    """

    def __init__(
        self,
        model: Any,
        *,
        name: str | None = None,
        dependencies: Mapping[str, Any] | None = None,
        stages: Iterable[str] = (),
        methods: Iterable[str] = (),
        shapes: bool = False,
        values: bool | int = False,
        optimizer: Any = None,
        flops_per_mac: int = 2,
        keep_runs: int = 20,
        device: Any = None,
        clock: Callable[[], int] | None = None,
    ) -> None:
        check_count("keep_runs", keep_runs, 0)
        if type(flops_per_mac) is not int or flops_per_mac not in (1, 2):
            raise ValueError(f"flops_per_mac must be 1 or 2, not {flops_per_mac!r}")
        if not isinstance(values, bool):
            check_count("values", values, 1)
        if optimizer is not None and not hasattr(optimizer, "param_groups"):
            raise TypeError(f"optimizer must be a torch optimizer, not a {type(optimizer).__name__}")
        if clock is not None and not (callable(clock) and isinstance(clock(), int)):
            raise TypeError("clock must be a function that gives whole nanoseconds, like time.perf_counter_ns")
        self._values, self._optimizer, self._flops_per_mac = values, optimizer, flops_per_mac
        self._real_clock = clock is None
        self._found = discover(
            model, name, dependencies, names_of("stages", stages), names_of("methods", methods), clock
        )
        self._sections: dict[str, Site] = {}
        self._meters: list[Meter] = []  # At most one. The fork handler shares the list.
        self._described: Recording | None = None

        nodes, clock = self._found.nodes, clock or time.perf_counter_ns
        events = DeviceChoice(device, clock, partial(_probes, nodes))
        self._recorder = Recorder(len(nodes), clock, events, bool(shapes), keep_runs)
        self._recorder.on_fork.append(self._meters.clear)
        self._undo: list[patching.Undo] = [self._found.remove_stand_ins]
        # Nobody can read a profiler that has been dropped, so it must not go on slowing the model down.
        self._release = weakref.finalize(self, _release, self._recorder, self._undo)
        self._release.atexit = False
        try:
            with patching.lock:
                self._undo.append(threads.follow(self._recorder))
                self._undo.append(patching.make_room(self._found.depth()))
                self._patch()
        except BaseException:
            self._release()
            raise
        self._recorder.active = True

    def _patch(self) -> None:
        wrapping, nodes = Wrapping(self._recorder), self._found.nodes
        for index, holder, attribute, method, is_relay in self._found.take_entries(self._recorder.serial):
            model = nodes[index].model
            site = Site(index, method, model is not None)
            is_layer = holder is model and attribute == "forward"
            wrap = partial(wrapping.wrap_layer, site, model) if is_layer else partial(wrapping.wrap, site)
            needless = partial(self._recorder.is_inside, site) if is_relay else None
            if undo := patching.patch(holder, attribute, wrap, needless):
                self._undo.append(undo)

    def _catch_up(self, root: Any = None, name: str | None = None) -> None:
        """Attach to a further root or, without one, to the sub-models that were loaded or replaced since."""
        with patching.lock:
            first = len(self._found.nodes)
            if root is None:
                self._found.search_again()
            else:
                self._found.add_root(root, name, (), alone=False)
                self._found.search()
            self._recorder.table.allow(len(self._found.nodes) - first)
            for meter in self._meters:
                meter.expect(self._found.nodes[first:])
            self._patch()

    def __enter__(self) -> Profiler:
        self._require_attached()
        return self

    def __exit__(self, *error: object) -> None:
        self.detach()

    def __repr__(self) -> str:
        roots = ", ".join(self._found.nodes[root].name for root in self._found.roots)
        return f"<Profiler of {roots}: {len(self._found.nodes)} nodes, {'at' if self.attached else 'de'}tached>"

    @property
    def attached(self) -> bool:
        return self._release.alive

    def _require_attached(self) -> None:
        if not self.attached:
            raise RuntimeError("this profiler has been detached: make a new one to record more")

    def detach(self) -> None:
        """Remove every patch and let go of the models. What was recorded stays readable."""
        if not self.attached:
            return
        self._release()
        self._described = self._describe()
        self._found.forget_models()
        self._optimizer = None
        for meter in self._meters:
            meter.nodes = ()

    def reset(self) -> None:
        """Forget all that was timed and metered."""
        self._recorder.reset()
        for meter in self._meters:
            meter.reset()

    def section(self, name: str) -> Section:
        """A context manager and decorator that gives any code a row of its own."""
        if not isinstance(name, str) or not name:
            raise TypeError(f"a section's name must be text, not {name!r}")
        if name not in self._sections and self.attached:
            with self._recorder.lock:
                if name not in self._sections:
                    self._sections[name] = Site(self._found.add_node(name, "section"), name, False)
        return Section(self._recorder, self._sections.get(name) or Site(NO_PARENT, name, False))

    def metering(self) -> AbstractContextManager[None]:
        """A block in which calls have their parameters, FLOPs and memory counted, and are not timed."""
        self._require_attached()
        self._catch_up()
        return self._metering()

    def _metering(self) -> AbstractContextManager[None]:
        from graphprof.meters.meter import Meter
        from graphprof.meters.values import DEFAULT_BUDGET

        with self._recorder.lock:
            if not self._meters:
                budget = DEFAULT_BUDGET if self._values is True else int(self._values)
                self._meters.append(Meter(self._recorder, self._found.nodes, self._found.roots, budget))
            return self._meters[0].session()

    def _describe(self) -> Recording:
        """The part of a recording that needs the live models."""
        nodes = describe_nodes(self._found.nodes[:])
        state_bytes = None
        if self._optimizer is not None:
            from graphprof.meters.weights import optimizer_bytes

            state_bytes = optimizer_bytes(self._optimizer)
        for meter in self._meters:
            if meter.open_sessions:
                meter.weigh()
        return Recording(
            nodes,
            tuple(self._found.roots),
            flops_per_mac=self._flops_per_mac,
            optimizer_bytes=state_bytes,
            configuration=configuration(nodes),
        )

    def report(self) -> Report:
        """Everything recorded so far. Runs still in flight on other threads or tasks are left for later."""
        return self._report(with_timeline=True)

    def _report(self, with_timeline: bool) -> Report:
        timings, timeline = self._recorder.settle().read(with_timeline)
        meter = next(iter(self._meters), None)
        with self._recorder.lock:
            keys, meterings = self._recorder.table.keys[:], dict(meter.meterings) if meter else {}
        recording = self._described or self._describe()

        paths, timeline = used_paths(keys, timings, meterings, timeline)

        counted = meter is None or meter.saw_tensors or any(metering.ops for metering in meterings.values())
        if meterings and not counted and not any(node.mode for node in recording.nodes):
            # torch had no part in it, so nothing at all is known of its compute.
            recording = replace(recording, nodes=tuple(replace(node, opaque=True) for node in recording.nodes))
        roots = [path for path in paths if path.parent == NO_PARENT]
        runs = sum(path.timing.calls for path in roots)
        if runs and self._real_clock:
            paths = tuple(
                path
                if path.parent == NO_PARENT
                else replace(path, timing=replace(path.timing, overhead_ns=_overhead_ns() * path.timing.calls))
                for path in paths
            )
        return Report(
            replace(
                recording,
                paths=paths,
                runs=runs,
                metered_runs=sum(path.metering.calls for path in roots),
                weights=meter.weights if meter else None,
                timeline=timeline,
                outside_ops=tuple(sorted(meter.outside_ops)) if meter else (),
                attention=bool(meter and meter.attention),
                allocator_peak_bytes=meter.allocator.peak if meter else None,
            )
        )

    @overload
    def summary(self, print_table: Literal[False] = False, **options: Any) -> dict[str, list[Any]]: ...

    @overload
    def summary(self, print_table: Literal[True], **options: Any) -> str: ...

    def summary(self, print_table: bool = False, **options: Any) -> dict[str, list[Any]] | str:
        """modelkit's table, as a dict of columns or, with `print_table=True`, as text. Nothing is printed.

        `depth`, `where` and `max_rows` choose rows. `tablefmt`, `floatfmt` and the rest go to tabulate.
        """
        return self._report(with_timeline=False).summary(print_table, **options)


def _release(recorder: Recorder, undo: list[patching.Undo]) -> None:
    recorder.stop()
    with patching.lock:
        while undo:
            undo.pop()()


def _probes(nodes: list[Found]) -> list[Any]:
    """A few weights that tell where the model is: the shallowest, and some from all over."""
    weights = first_weights(nodes)
    return weights[: _DEVICE_PROBES // 2] + weights[:: len(weights) * 2 // _DEVICE_PROBES + 1]


@cache
def _overhead_ns() -> int:
    """What recording one call costs here: the best of a few batches of empty calls."""
    recorder = Recorder(2, time.perf_counter_ns, lambda: None, False, 0)
    recorder.active, wrap = True, Wrapping(recorder).wrap
    empty = wrap(Site(1, "forward", True), lambda: None)

    def batch() -> int:
        start = time.perf_counter_ns()
        for _ in range(100):
            empty()
        return (time.perf_counter_ns() - start) // 100

    timed_batch = wrap(Site(0, "call", True), batch)
    return min(Context().run(timed_batch) for _ in range(4))
