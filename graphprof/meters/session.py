"""One metering block. It listens to spans, and gives each op and allocated byte to the call that is running."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from contextvars import Context, ContextVar
from typing import cast

from torch import Tensor
from torch.nn import Parameter

from graphprof.meters.dispatch import Op
from graphprof.meters.meter import Meter
from graphprof.meters.tally import MeteredCall, MeteredRun, OpTally, Tally
from graphprof.meters.values import Scanner
from graphprof.meters.watches import Watches
from graphprof.tracing.shapes import arrays_in, describe_arguments, describe_array
from graphprof.tracing.span import FAILED, FIRST_ITEM, RESUMED, ROOT, SUSPENDED, Span

_ONLY_TENSORS = {Tensor}


def _call_of(span: Span) -> MeteredCall:
    return cast(MeteredCall, span.state)


class Session:
    def __init__(self, meter: Meter, current: ContextVar[Span], scan_budget: int) -> None:
        self.active = True
        self._meter, self._current, self._watches = meter, current, Watches()
        self._scan = Scanner(scan_budget) if scan_budget else None

    def enter_thread(self) -> None:
        self._watches.enter(self._on_op, self._is_metered)

    def leave_thread(self) -> None:
        self._watches.close()

    def _is_metered(self, context: Context) -> bool:
        span = context.get(self._current)
        return span is not None and span.run.listener is self

    def on_start(self, span: Span, args: Sequence[object], kwargs: Mapping[str, object], previous: Span | None) -> None:
        caller = None if span.flags & ROOT else _call_of(span.parent)
        run = (
            caller.run if caller else _call_of(previous).run if previous and previous.run is span.run else MeteredRun()
        )
        path = span.route.path
        tally = run.tallies.get(path) or run.tallies.setdefault(path, Tally(describe_arguments(args, kwargs)))
        tally.calls += previous is None
        span.state = MeteredCall(span.route.node, caller, run, tally)
        self.enter_thread()

    def on_end(self, span: Span, result: object) -> None:
        call = _call_of(span)
        if not call.is_open:
            return
        call.close()
        self._watches.exit()
        # A call that returns a generator or a coroutine has made nothing yet.
        goes_on_in_result = span.flags & (SUSPENDED | RESUMED | FIRST_ITEM) == SUSPENDED
        if not goes_on_in_result and (result is not None or not span.flags & (FAILED | SUSPENDED | RESUMED)):
            call.measure(result, self._scan)
        if span.flags & ROOT and span.flags & FAILED:
            call.run.failed = True
        if not call.run.open_calls and span.flags & (ROOT | SUSPENDED) != ROOT | SUSPENDED:
            self._meter.commit(call.run)
        elif span.flags & ROOT:
            self._meter.unfinished.add(call.run)

    def _use(self, arguments: Iterable[object], node: int) -> None:
        """A parameter that discovery could not see belongs to the node that uses it."""
        meter = self._meter
        usage = meter.usage
        for argument in arguments:
            if id(argument) in usage:
                usage[id(argument)] = True
            elif type(argument) is list:
                self._use(argument, node)
            elif type(argument) is Parameter and id(argument) not in meter.strays:
                meter.strays[id(argument)] = argument
                meter.stray_users[id(argument)] = node

    def _on_op(self, op: Op, args: tuple[object, ...], kwargs: dict[str, object], out: object) -> None:
        span, meter = self._current.get(), self._meter
        if span.run.listener is not self or not self.active:
            return  # Another request's op.
        if not isinstance(call := span.state, MeteredCall):
            if not op.is_free and any(
                id(getattr(a, "_base", None)) in meter.usage or id(a) in meter.usage for a in args
            ):
                meter.outside_ops.add(op.name)
            return
        self._use((*args, *kwargs.values()) if kwargs and not op.is_view else args[: op.operands], call.node)
        if op.is_view:
            return

        tensors = (out,) if type(out) is Tensor else _tensors(out)
        if (now := call.run.live.note(tensors, op.allocates)) > call.peak:
            call.peak = now
        if tensors and tensors[0].is_cuda:
            meter.allocator.after_op(tensors[0].get_device())
        if op.is_free:
            meter.saw_tensors = True
            return

        cost = op.rule(args, kwargs, out) if op.rule else None
        key = op.name, describe_array(tensors[0]) if tensors else "", cost is not None
        row = call.tally.ops.setdefault(key, OpTally(call.last_child))
        row.calls += 1
        if cost is not None:
            macs, other_flops = cost
            row.macs += macs
            row.other_flops += other_flops
        if op.is_attention:
            meter.attention = True
        if not call.run.open_calls:  # Plain code that outlived its call.
            meter.unfinished.add(call.run)


def _tensors(out: object) -> Sequence[Tensor]:
    return out if type(out) is tuple and _ONLY_TENSORS.issuperset(map(type, out)) else arrays_in(out)
