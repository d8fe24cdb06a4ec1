"""The part that runs in a Ray Serve replica. The driver calls `exchange` and `remove` there through `__ray_call__`."""

from __future__ import annotations

import contextvars
import dataclasses
import functools
import secrets
import threading
from contextlib import ExitStack
from types import FunctionType, MethodType
from typing import Any, NamedTuple

from graphprof.discovery.adapters import register_adapter
from graphprof.discovery.functions import holder_of
from graphprof.options import Options
from graphprof.patching.process import lock, patch_everywhere
from graphprof.patching.wrappers import wrap
from graphprof.remote.export import Context, Export
from graphprof.remote.exporter import Exporter, Hop
from graphprof.remote.handles import Handles, Request
from graphprof.remote.nodes import DEPLOYMENT
from graphprof.tracing.batches import Batch, Worker, running
from graphprof.tracing.objects import Function, ref
from graphprof.tracing.paths import Site
from graphprof.tracing.span import NEW_TRACK, NO_TRACK, OPEN, UNTIMED, Span
from graphprof.tracing.torchstate import loaded_torch
from graphprof.tracing.tracer import next_id

LEASE_S = 60  # A replica that hears nothing for so long detaches itself: its driver has died.

# A deployment's FastAPI application is callable, but no model.
register_adapter(
    "ray.ASGIAppReplicaWrapper",
    children=lambda self: [item for item in vars(self).items() if not item[0].startswith(("_asgi_", "_serve_"))],
)


class Reply(NamedTuple):
    process: str  # A new one each time that the replica is attached.
    is_ingress: bool
    export: Export


class _Replica(Exporter):
    def __init__(self, replica: Any, key: str, options: Options) -> None:
        self._user_code, self._deployment = replica._user_callable_wrapper, replica._deployment_id
        model = self._user_code.user_callable
        model = holder_of(model) if type(model) is FunctionType else model
        self.process, self._key = secrets.token_hex(8), key
        self._methods: dict[str, object] = {}
        self._targets: dict[object, Site] = {self._deployment: Site(0, "handle", is_model=True)}
        self._block: tuple[Span, contextvars.Context, ExitStack] | None = None
        self._has_metered_lately = False
        self._block_lock = threading.RLock()
        super().__init__(model, self._deployment.name, options, f"{self._deployment.name}.")

    def start(self, replica: object) -> None:
        self.patch()
        self.follow_changes()
        self.watch_first_runs()
        # Ray keeps the methods that it has looked up, and so would keep their wrappers.
        self._undo.callback(self._user_code._cached_user_method_info.clear)
        self._undo.callback(Handles(self._key, self._begin_request).follow())
        self._undo.callback(patch_everywhere(type(replica), "_wrap_request", self._wrap_request))
        self._undo.callback(patch_everywhere(type(self._user_code), "get_user_method_info", self._method_info))

    def _wrap_request(self, original: Function) -> Function:
        """Each request has a task of its own, from whose context the user's code is run."""

        @functools.wraps(original)
        def _wrap_request(replica: object, metadata: object, *args: object, **kwargs: object) -> object:
            if self.tracer.active:
                context = Context(*sent) if (sent := vars(metadata).get(self._key)) else None
                block = self.metering_block() if context and context.is_metered else None
                self.tracer.current.set(self.arrival(context, block))
            return original(replica, metadata, *args, **kwargs)

        return _wrap_request

    def _method_info(self, original: Function) -> Function:
        @functools.wraps(original)
        def get_user_method_info(user_code: object, name: str) -> object:
            if not self.tracer.active:
                return original(user_code, name)
            if name not in self._methods:
                info = original(user_code, name)
                self._methods[name] = dataclasses.replace(info, callable=self._as_request(info.callable))
            return self._methods[name]

        return get_user_method_info

    def _as_request(self, method: Function) -> Function:
        """Ray asks what kind of function it is, so the kind is kept."""
        site = self._entries.site(0, "request")
        if type(method) is MethodType:
            return MethodType(wrap(self.tracer, site, method.__func__, ref(method.__self__)), method.__self__)
        return wrap(self.tracer, site, method)

    def _begin_request(self, deployment: Any) -> Request | None:
        tracer, batch = self.tracer, None
        span, site = tracer.current.get(), self._targets.get(deployment) or self._add_target(deployment)
        if isinstance(span, Worker):
            span, batch = span.parent_for(site)
        if not tracer.active or (parent := running(span)) is None:
            return None
        sender = parent.root().parent.state
        flags, route = NEW_TRACK | (UNTIMED if parent.run.listener else 0), tracer.paths.route(parent.route, site, "")
        hop = Hop(route, next_id(), parent, parent.run, NO_TRACK, tracer.host(), OPEN, flags)
        tracer.log.spans.append(hop)
        context = Context(self.process, parent.run.id, hop.id, isinstance(sender, Context) and sender.is_metered)
        return Request(hop, context, tracer.host, functools.partial(self._end_request, batch))

    def _end_request(self, batch: Batch | None, hop: Hop) -> None:
        if batch:
            self.tracer.log.spans += batch.end(hop, self.tracer.paths)

    def _add_target(self, deployment: Any) -> Site:
        is_ours = deployment.app_name == self._deployment.app_name
        with lock:
            name = deployment.name if is_ours else f"{deployment.app_name}/{deployment.name}"
            if deployment not in self._targets:
                self._targets[deployment] = Site(self.catalog.add_node(name, DEPLOYMENT), "handle", is_model=True)
        return self._targets[deployment]

    def metering_block(self) -> Span | None:
        """All metered requests share one. Without torch there is nothing to meter, and importing it would be slow."""
        with self._block_lock:
            self._has_metered_lately = True
            if self._block is None and loaded_torch():
                context, stack = contextvars.Context(), ExitStack()
                context.run(self.catch_up)
                context.run(stack.enter_context, self.metering())
                self._block = context[self.tracer.current], context, stack
                if listener := self._block[0].run.listener:
                    listener.leave_thread()
            return self._block[0] if self._block else None

    def _end_metering(self) -> None:
        with self._block_lock:
            if block := self._block:
                self._block = None
                block[1].run(block[2].close)

    def export(self) -> Export:
        export = super().export()
        with self._block_lock:
            if not (self._has_metered_lately or any(span.run.listener for span in self.tracer.log.spans[:])):
                self._end_metering()
            self._has_metered_lately = False
        return export

    def close(self) -> None:
        self._end_metering()
        super().close()


_attached: dict[str, _Replica] = {}  # By the key of each driver's profiler.


def exchange(actor: Any, key: str, options: Options, wants_weights: bool) -> Reply:
    """Attach if need be, and give what has been recorded since the last time."""
    replica = actor._replica_impl
    if key not in _attached:
        _attached[key] = _Replica(replica, key, options)
        try:
            _attached[key].start(replica)
        except BaseException:
            remove(actor, key)
            raise
    attached = _attached[key]
    attached.expire(LEASE_S, functools.partial(remove, actor, key))
    if wants_weights:
        attached.metering_block()
    return Reply(attached.process, replica._ingress, attached.export())


def remove(actor: object, key: str) -> None:
    if attached := _attached.pop(key, None):
        attached.close()
