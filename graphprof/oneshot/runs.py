"""All the runs of one `summary` or `profile`, in their order."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing, nullcontext

from msgspec.structs import replace

from graphprof.attachment import Attachment
from graphprof.core.recording import Gap, Recording, Run, Timing
from graphprof.core.words import some
from graphprof.oneshot.inputs import Arguments, Copier
from graphprof.oneshot.latency import Schedule, Workload, time_runs
from graphprof.oneshot.meta import META, is_on_meta, running_on_meta, unfused_kernels
from graphprof.oneshot.placement import device_waiter, input_device
from graphprof.oneshot.runner import Runner
from graphprof.oneshot.state.keeper import Keeper
from graphprof.oneshot.subject import Subject, callable_of, lengths_in, method_name
from graphprof.oneshot.work import MeteredRuns

_LEAST_TO_SHARE = 3  # Inputs. The first is spent on finding that the model remembers.


def record_runs(
    attachment: Attachment,
    keeper: Keeper,
    subject: Subject,
    items: Sequence[Arguments],
    replayed: dict[int, list[object]],
    schedule: Schedule | None,
) -> Recording:
    nodes, (root, entry) = attachment.catalog.nodes, subject.calls[0]
    on_meta, wait_for_devices = is_on_meta(nodes), device_waiter(nodes)
    lengths = [value for item in items for value in lengths_in(root, entry, item)]
    device = META if on_meta else input_device(root, nodes)
    copy = Copier(device, [node.model() for node in nodes], lengths, replayed)

    with ExitStack() as stack, closing(Runner()) as runner, running_on_meta() if on_meta else nullcontext():
        stack.callback(copy.rewind)

        def run(item: int, from_outside: bool = False) -> None:
            for holder, name in subject.calls:
                target = callable_of(holder, name)
                runner(attachment.as_root_call(holder, target) if from_outside else target, *copy(items[item]))
            wait_for_devices()

        def prepare() -> None:
            if metered.prepare():
                wait_for_devices()

        metered = MeteredRuns(attachment, keeper, run, items[0])
        timed: tuple[Mapping[int, Timing], tuple[Run, ...]] = {}, ()
        if schedule is None:
            metered.count()
        else:
            metered.settle()
            every = range(len(items))
            # A cache that we cannot empty leaves each input good for one run: half are counted, and half timed.
            shared = len(items) >= _LEAST_TO_SHARE and schedule.repeats == len(items) and metered.remembers()
            metered.meter(every[2::2] if shared else every[1:])
            workload = Workload(prepare, run, every[1::2] if shared else every, only_once=shared)
            timed = time_runs(attachment, workload, schedule._replace(repeats=len(items) // 2) if shared else schedule)
            metered.finish(check=not shared)

        attachment.gaps.update(_lasting_changes(attachment, keeper))
        recording = attachment.recording(*timed)  # While the modules are in the mode that they ran in.
    if on_meta:
        recording = replace(recording, gaps=(*recording.gaps, *unfused_kernels(recording, nodes)))
    entered = {
        route.node: route.methods[0] for route in reversed(attachment.tracer.paths.top.next.values()) if route.methods
    }
    roots = {attachment.catalog.index_of(holder): (holder, name) for holder, name in subject.calls}
    methods = {at: method_name(*call, entered.get(at)) for at, call in roots.items() if at is not None}
    named = [replace(node, method=methods[at]) if at in methods else node for at, node in enumerate(recording.nodes)]
    return replace(recording, nodes=tuple(named))


def _lasting_changes(attachment: Attachment, keeper: Keeper) -> list[Gap]:
    def name(owner: object) -> str:
        index = attachment.catalog.index_of(owner)
        return "" if index is None else attachment.catalog.nodes[index].name

    lost = "A tensor of {} was written where no op is watched, and stays so: profile a copy."
    gaps = [Gap("changed_model", name(at), lost.format(name(at) or "the model")) for at in keeper.original.lost()]
    if standing := keeper.standing():
        text = (
            f"The runs changed {some(sorted(standing))}, which cannot be put back beside "
            "an open file, a connection or a working thread: profile a copy, or watch real requests with Profiler."
        )
        gaps.append(Gap("changed_model", "", text))
    return gaps
