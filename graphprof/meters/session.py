"""One metering block. It listens to spans, and gives each op and allocated byte to the call that is running."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextvars import Context, ContextVar
from operator import attrgetter
from typing import cast
from weakref import WeakMethod

from torch import Tensor, is_grad_enabled
from torch.nn import Parameter

from graphprof.meters.backward import GraphOwners, in_backward
from graphprof.meters.dispatch import Op, is_watched, unwatched
from graphprof.meters.meter import Meter
from graphprof.meters.patterns import PatternMeter
from graphprof.meters.tally import MeteredCall, MeteredRun, OpTally, Tally
from graphprof.meters.values import Scanner
from graphprof.meters.watches import Watches
from graphprof.meters.weights.census import is_making_a_lazy_weight
from graphprof.meters.weights.mixtures import CHOOSING_OPS
from graphprof.tracing.shapes import arrays_in, describe_arguments, describe_array
from graphprof.tracing.span import FAILED, FIRST_ITEM, RESUMED, ROOT, SUSPENDED, Span

_ONLY_TENSORS = {Tensor}
_NO_COST = 0, 0
_call_of = cast(Callable[[Span], MeteredCall], attrgetter("state"))


class Session:
    def __init__(
        self, meter: Meter, current: ContextVar[Span], scan_budget: int, on_stray: Callable[[object], None] | None
    ) -> None:
        """on_stray: is told of a parameter that no node holds, and may add its model."""
        self.active = True
        self._meter, self._current, self._watches = meter, current, Watches()
        # Spans refer to this session, and the collector cannot see a cycle through a span.
        self._on_stray = WeakMethod(on_stray) if on_stray else lambda: None
        self._scan = Scanner(scan_budget) if scan_budget else None
        self._owners, self._patterns = GraphOwners(), PatternMeter(meter.training)

    def enter_thread(self) -> None:
        self._watches.enter(self._on_op, self._is_metered)

    def leave_thread(self) -> None:
        self._watches.close()

    def _is_metered(self, context: Context) -> bool:
        span = context.get(self._current)
        return span is not None and span.run.listener is self

    def on_start(self, span: Span, args: Sequence[object], kwargs: Mapping[str, object], previous: Span | None) -> None:
        caller, node = None if span.flags & ROOT else _call_of(span.parent), span.route.node
        if (caller is None or caller.is_replay) and in_backward() and (first := self._owners.latest.get(node)):
            span.state = MeteredCall(node, first.caller, first.run, first.tally, is_replay=True)
            self._owners.claim(caller or self._owners.running())
            return self.enter_thread()
        run = (
            caller.run if caller else _call_of(previous).run if previous and previous.run is span.run else MeteredRun()
        )
        path = span.route.path
        tally = run.tallies.get(path) or run.tallies.setdefault(path, Tally(describe_arguments(args, kwargs)))
        tally.calls += previous is None
        call = span.state = self._owners.latest[node] = MeteredCall(node, caller, run, tally)
        self._owners.claim(caller)
        self._meter.stated.on_start(span, args, kwargs)
        if previous is None:
            self._patterns.on_start(call, args, kwargs)
        return self.enter_thread()

    def on_end(self, span: Span, result: object) -> None:
        call = _call_of(span)
        if not call.is_open:
            return
        self._owners.claim(call)
        call.close()
        self._patterns.on_end(call)
        self._watches.exit()
        if call.is_replay:  # It ends with an exception as soon as it has made all that is needed.
            return
        if self._meter.unseen.unwritten or call.has_exported:
            self._meter.unseen.on_return(result, call)
        self._meter.stated.on_end(span, call, result)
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

    def on_export(self, tensor: Tensor, method: str) -> None:
        span = self._current.get()
        if span.run.listener is self and isinstance(call := span.state, MeteredCall) and is_watched():
            with unwatched():
                self._meter.unseen.on_export(tensor, method, call, self._meter.usage)

    def _use(self, arguments: Iterable[object], node: int) -> bool:
        """Gives whether there was a new parameter that no node holds. That one belongs to the node that uses it."""
        meter, has_stray = self._meter, False
        usage = meter.usage
        for argument in arguments:
            if id(argument) in usage:
                usage[id(argument)] = True
            elif type(argument) is list:
                has_stray |= self._use(argument, node)
            elif type(argument) is Parameter and id(argument) not in meter.strays:
                has_stray = True
                meter.strays[id(argument)] = argument
                meter.stray_users[id(argument)] = node
                if on_stray := self._on_stray():
                    on_stray(argument)
                    usage = meter.usage
                    usage.update({id(argument): True} if id(argument) in usage else {})
        return has_stray

    def _on_op(self, op: Op, args: tuple[object, ...], kwargs: dict[str, object], out: object) -> None:
        span, meter = self._current.get(), self._meter
        if span.run.listener is not self or not self.active:
            return  # Another request's op.
        call = span.state if type(span.state) is MeteredCall else self._owners.running()
        if is_grad_enabled():  # Otherwise the op has made no autograd node.
            self._owners.claim(call)
        if call is None:
            uses_weights = (id(getattr(a, "_base", None)) in meter.usage or id(a) in meter.usage for a in args)
            if not op.is_free and any(uses_weights):
                meter.outside_ops.add(op.name)
            return
        is_outside = call.is_replay or call is not span.state
        if self._use((*args, *kwargs.values()) if kwargs and not op.is_view else args[: op.operands], call.node):
            call = call if is_outside else _call_of(self._current.get())  # Its model may have a span by now.
        if op.is_view or (op.name == "empty" and is_making_a_lazy_weight()):
            return
        if op.name in CHOOSING_OPS:
            meter.choices.note(op.name, args, out, call.node, call, meter.usage)

        tensors = (out,) if type(out) is Tensor else _tensors(out)
        self._patterns.on_op(op, args, tensors, call)
        if (now := call.run.live.note(tensors, op.allocates)) > call.peak:
            call.peak = now
        if is_outside:
            call.note_later_peak(now)
        device = "cpu"
        if tensors and not tensors[0].is_cpu:
            meter.allocator.note(tensors, op.allocates)
            device = str(tensors[0].device)
        if op.leaves_unwritten or call.has_exported or meter.unseen.unwritten:
            meter.unseen.after_op(op, args, kwargs, tensors, call)
        if is_outside or not call.run.open_calls:  # A backward pass, or plain code that has outlived its call.
            meter.unfinished.add(call.run)
        if op.is_attention:
            meter.attention = True
        elif op.is_free:
            meter.saw_tensors = True
            if op.traffic is None:
                return

        cost = op.rule(args, kwargs, out) if op.rule else _NO_COST if op.is_free else None
        rows = call.tally.moves if op.is_free else call.tally.ops
        key = op.name, describe_array(tensors[0]) if tensors else "", cost is not None, is_outside, device
        if (row := rows.get(key)) is None:
            row = rows[key] = OpTally(call.last_child)
        macs, other_flops = cost or _NO_COST
        row.add(macs, other_flops, moved := op.traffic(args, kwargs, out) if op.traffic else 0)
        call.macs += macs
        call.moved_bytes += moved or 0


def _tensors(out: object) -> Sequence[Tensor]:
    return out if type(out) is tuple and _ONLY_TENSORS.issuperset(map(type, out)) else arrays_in(out)
