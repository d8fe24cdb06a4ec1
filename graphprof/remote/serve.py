"""Profiling a running Ray Serve application from its driver.

Each replica records its own calls. A thread here fetches them once a second, and each report does so first.
"""

from __future__ import annotations

import atexit
import functools
import secrets
import threading
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NoReturn

import ray
from msgspec.structs import replace
from ray.exceptions import RayActorError, RayError
from ray.serve.context import _get_global_client

from graphprof.core.recording import Gap, Recording, Run, Timing
from graphprof.options import Options
from graphprof.patching.process import patch_everywhere
from graphprof.remote import replica as in_replica
from graphprof.remote.collector import Collector
from graphprof.remote.export import Context, portable
from graphprof.remote.exporter import Hop
from graphprof.remote.handles import Handles, Request
from graphprof.remote.nodes import DEPLOYMENT
from graphprof.remote.stitching import DRIVER, PATIENCE, Replica, Stitcher
from graphprof.tracing import span as spans
from graphprof.tracing.batches import running
from graphprof.tracing.objects import Function
from graphprof.tracing.span import NEW_TRACK, NO_TRACK, OPEN, ROOT, UNTIMED, Span
from graphprof.tracing.tracer import next_id
from graphprof.tracing.tracks import current_track

ROUND_S = 1.0
_REPLY_S, _ATTACH_S = 10, 120
_LATE = "is late with its calls, so requests may be missing"


class _Actor:
    """A replica as the driver reaches it."""

    def __init__(self, info: Any, deployment: int) -> None:
        self.handle, self.name, self.deployment = info.get_actor_handle(), info.replica_id.unique_id, deployment
        self.asked: Any = None  # A reply that is late is not asked for again, or what it holds would be lost.
        self.replica: Replica | None = None
        self.has_weights = False


class _Sent:
    """A request of the driver's that has not been stitched."""

    def __init__(self, hop: Hop, deployment: int, is_metered: bool, holder: Span | None) -> None:
        self.hop, self.deployment, self.is_metered, self.holder = hop, deployment, is_metered, holder
        self.rounds = 0


class ServeCollector(Collector):
    def __init__(self, handle: Any, options: Options) -> None:
        super().__init__(options)
        self._application, self._key = handle.app_name, f"graphprof_{secrets.token_hex(8)}"
        self._root = self.remote.add(options.name or handle.app_name, "application")
        self.catalog.roots.append(self._root)
        self._entry = self.remote.add(handle.deployment_name, DEPLOYMENT)
        self._stitcher = Stitcher(self, self.remote.site(self._root))
        self._actors: dict[str, _Actor] = {}
        self._gone: set[str] = set()
        self._replicas: list[Replica] = []
        self._sent: dict[int, _Sent] = {}
        self._collecting, self._stopped = threading.RLock(), threading.Event()
        self._is_attaching = True

    @classmethod
    def of(cls, model: Any, options: Options) -> ServeCollector:
        for name in ("dependencies", "stages", "methods", "optimizer"):
            if getattr(options, name):
                raise ValueError(f"{name} does not apply to a Ray Serve application, whose models are in its replicas")
        if not ray.is_initialized():
            raise RuntimeError("Ray is not running: call ray.init() and get the handle of a running application")
        collector = cls(model, options)
        try:
            collector._attach()
        except BaseException:
            collector.close()
            raise
        return collector

    def _attach(self) -> None:
        self._undo.callback(Handles(self._key, self._begin_request).follow())
        self._round(_ATTACH_S)
        if not self._actors:
            raise ValueError(f"the Ray Serve application {self._application!r} has no running replica")
        self._is_attaching = False
        # Any call of Ray's after it has shut down would start it again.
        self._undo.callback(patch_everywhere(ray, "shutdown", self._shutdown))
        self._undo.callback(atexit.unregister, atexit.register(self._leave))
        threading.Thread(target=self._keep_collecting, name="graphprof", daemon=True).start()

    def _shutdown(self, original: Function) -> Function:
        @functools.wraps(original)
        def shutdown(*args: object, **kwargs: object) -> object:
            self.collect()
            self._leave()
            return original(*args, **kwargs)

        return shutdown

    def explaining(self, roofs: object = None) -> NoReturn:
        raise ValueError("a Serve application runs in its replicas: explain the model inside one, or before deploying")

    def _begin_request(self, deployment: Any) -> Request | None:
        tracer = self.tracer
        if self._stopped.is_set() or deployment.app_name != self._application:
            return None
        section, holder = running(tracer.current.get()), None
        parent, run = (section, section.run) if section else (tracer.idle, spans.Run(next_id()))
        route = tracer.paths.route(parent.route, self.remote.site(self._root), "")
        track, flags = current_track(NO_TRACK, tracer.host), NEW_TRACK | (0 if section else ROOT)
        if section:  # Its run is not folded while it has an open span.
            track = spans.Track(track.name, track.thread, next_id())
            tracer.log.spans.append(holder := Span(route, next_id(), parent, run, NO_TRACK, 0, OPEN, UNTIMED))
        hop, is_metered = Hop(route, next_id(), parent, run, track, tracer.host(), OPEN, flags), bool(tracer.listener())
        self._sent[hop.id] = _Sent(hop, self.remote.add(deployment.name, DEPLOYMENT), is_metered, holder)
        return Request(hop, Context(DRIVER, hop.id, hop.id, is_metered), tracer.host, lambda hop: None)

    def _keep_collecting(self) -> None:
        while not self._stopped.wait(ROUND_S):
            self.collect(rounds=1)

    def collect(self, rounds: int = 2) -> None:
        """A second round fetches what finished during the first."""
        with self._collecting:
            for _ in range(rounds):
                try:
                    if self._stopped.is_set() or not ray.is_initialized() or not self._round(_REPLY_S):
                        return
                except (RayError, RuntimeError, ValueError) as error:
                    text = f"The replicas could not be reached ({type(error).__name__}), so requests may be missing."
                    self.gaps.add(Gap("replica", "", text))

    def _round(self, timeout_s: float) -> bool:
        """Gives whether any finished request is still incomplete."""
        ended = [sent for sent in list(self._sent.values()) if sent.hop.end != OPEN]
        self._find_actors(timeout_s)
        is_whole = self._exchange(timeout_s)
        is_waiting = self._stitcher.end_round(set(self._sent), is_whole)
        for sent in ended:
            sent.rounds += is_whole
            if not self._stitcher.has_answer((DRIVER, sent.hop.id), sent.rounds):
                is_waiting = True
                continue
            self._stitcher.add_from_driver(self._sent.pop(sent.hop.id).hop, sent.deployment, sent.is_metered)
            if sent.holder:
                sent.holder.end = 0
        return is_waiting

    def _find_actors(self, timeout_s: float) -> None:
        if (client := _get_global_client(raise_if_no_controller_running=False)) is None:
            return
        for deployment, infos in ray.get(client._controller._all_running_replicas.remote(), timeout=timeout_s).items():
            for info in infos if deployment.app_name == self._application else ():
                if info.actor_name not in self._actors and info.actor_name not in self._gone:
                    with suppress(ValueError):  # It has died already.
                        self._actors[info.actor_name] = _Actor(info, self.remote.add(deployment.name, DEPLOYMENT))

    def _exchange(self, timeout_s: float) -> bool:
        """Gives whether every replica has replied."""
        options, is_metered = portable(self._options), self._meter is not None
        for actor in self._actors.values():
            if actor.asked is None:
                wants_weights, actor.has_weights = is_metered and not actor.has_weights, is_metered
                actor.asked = actor.handle.__ray_call__.remote(in_replica.exchange, self._key, options, wants_weights)
        asked = [actor.asked for actor in self._actors.values()]
        ready, late = ray.wait(asked, num_returns=len(asked), timeout=timeout_s) if asked else ([], [])
        self.gaps.difference_update(
            [gap for gap in list(self.gaps) if _LATE in gap.text]
        )  # A late reply loses nothing.
        for name, actor in list(self._actors.items()):
            if actor.asked not in ready:
                self._note(actor, _LATE)
                continue
            reference, actor.asked = actor.asked, None
            try:
                self._receive(actor, ray.get(reference))
            except RayError as error:
                self._lose(name, error)
        return not late

    def _receive(self, actor: _Actor, reply: in_replica.Reply) -> None:
        if actor.replica is None or actor.replica.process != reply.process:
            if actor.replica:
                self._stitcher.forget(actor.replica)
            if not self._is_attaching:
                self._note(actor, "joined while it was being profiled, and its first requests may be missing")
            actor.replica = Replica(actor.name, actor.deployment, reply.process, reply.is_ingress)
            self._replicas.append(actor.replica)
        if reply.export.description:
            self.describe(actor.replica, reply.export.description)
        self._stitcher.add(actor.replica, reply.export)

    def _lose(self, name: str, error: RayError) -> None:
        actor = self._actors.pop(name)
        self._gone.add(name)
        if actor.replica:
            self._stitcher.forget(actor.replica)
        if isinstance(error, RayActorError):
            return self._note(actor, "died or was stopped, and its last requests may be missing")
        cause = str(error).strip().rpartition("\n")[2]
        if self._is_attaching:
            remedy = "install the same version of graphprof wherever replicas run"
            raise RuntimeError(f"cannot attach to the replica {name} ({cause}): {remedy}") from error
        return self._note(actor, f"could not be recorded ({cause})")

    def _note(self, actor: _Actor, what: str) -> None:
        name = self.catalog.nodes[actor.deployment].name
        self.gaps.add(Gap("replica", name, f"A replica of {name} {what}."))

    def timed(self, *, with_timeline: bool = True) -> tuple[Mapping[int, Timing], tuple[Run, ...]]:
        self.collect()
        return super().timed(with_timeline=with_timeline)

    def recording(self, timings: Mapping[int, Timing], timeline: tuple[Run, ...]) -> Recording:
        with self._collecting:
            deployments = {replica.root for replica in self._replicas}
            called = {key.node for key in self.tracer.paths.snapshot()}
            self.remote.amend(self._root, declares=(self._entry, *sorted(deployments - called - {self._entry})))
            for deployment in deployments:
                details = _slowest([replica for replica in self._replicas if replica.root == deployment])
                self.remote.amend(deployment, details=details)
            recording = super().recording(timings, timeline)
            if waiting := sum(sent.rounds >= PATIENCE for sent in list(self._sent.values())):
                text = f"{waiting:,} of the answered requests are left out, since work that they began had not ended."
                return replace(recording, gaps=(*recording.gaps, Gap("replica", "", text)))
            return recording

    def reset(self) -> None:
        with self._collecting:
            self.collect()
            super().reset()
            for actor in self._actors.values():
                actor.has_weights = False
            self._replicas = [actor.replica for actor in self._actors.values() if actor.replica]
            for replica in self._replicas:
                replica.requests = replica.work_ns = 0

    def detach(self) -> None:
        try:
            self.collect()
            self._leave()
        finally:
            super().detach()

    def _leave(self, *, wait: bool = True) -> None:
        """Stop collecting, and take the patches off the replicas."""
        self._stopped.set()
        with self._collecting, suppress(RayError):
            actors, self._actors = self._actors.values(), {}
            if actors and ray.is_initialized():
                asked = [actor.handle.__ray_call__.remote(in_replica.remove, self._key) for actor in actors]
                ray.wait(asked, num_returns=len(asked), timeout=_REPLY_S if wait else 0)

    def close(self) -> None:
        self._leave(wait=False)  # The profiler has been dropped, perhaps by the collector in any thread.
        super().close()


def _slowest(replicas: list[Replica]) -> str:
    busy = sorted((r for r in replicas if r.requests), key=lambda replica: replica.work_ns / replica.requests)
    if len(busy) < 2:
        return ""
    *others, slowest = busy
    own_ms = slowest.work_ns / slowest.requests / 1e6
    others_ms = sum(other.work_ns for other in others) / sum(other.requests for other in others) / 1e6
    return f"{len(busy)} replicas; the slowest, {slowest.name}, takes {own_ms:.1f} ms and the others {others_ms:.1f} ms"
