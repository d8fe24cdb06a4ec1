"""Following the requests that this process makes through Ray Serve's handles.

The context travels in the request's metadata, as a plain tuple. Arguments and results are not touched.
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Generator
from concurrent.futures import TimeoutError as FutureTimeoutError
from contextlib import ExitStack
from typing import Any

from ray.exceptions import RayTaskError
from ray.serve import handle
from ray.serve._private import default_impl

from graphprof.patching.process import Undo, patch_everywhere
from graphprof.remote.export import Context
from graphprof.remote.exporter import Hop
from graphprof.tracing.objects import Function
from graphprof.tracing.span import FAILED, Clock

_RESPONSES = (handle.DeploymentResponse, handle.DeploymentResponseGenerator)
_ENDS = (StopIteration, StopAsyncIteration)


class Request:
    """One on its way. `on_end` is called once, from any thread, when its hop has ended."""

    def __init__(self, hop: Hop, context: Context, clock: Clock, on_end: Callable[[Hop], None]) -> None:
        self.hop, self._context, self._clock, self._on_end = hop, context, clock, [on_end]

    def __reduce__(self) -> tuple[object, ...]:
        """The router pickles the metadata as it sends the request, which until then has waited for a replica."""
        self.hop.sent_ns = self._clock()
        return tuple, (tuple(self._context),)

    def end(self, error: object = None) -> None:
        hop = self.hop
        if isinstance(error, TimeoutError | FutureTimeoutError) and not isinstance(error, RayTaskError):
            return  # The caller has stopped waiting, but the request goes on.
        if isinstance(error, BaseException) and not isinstance(error, _ENDS):
            hop.flags |= FAILED
        try:
            on_end = self._on_end.pop()
        except IndexError:
            return
        hop.end = self._clock()
        on_end(hop)

    def assigned(self, future: Any) -> None:
        """A response that nobody reads ends too."""
        if future.cancelled() or future.exception():
            return self.end(RuntimeError())
        return future.result().add_done_callback(self.end)


class Handles:
    """begin: takes the id of the deployment that is being called, and gives the request if it is to be recorded."""

    def __init__(self, key: str, begin: Callable[[Any], Request | None]) -> None:
        self._key, self._begin = key, begin
        self._sending = threading.local()

    def follow(self) -> Undo:
        patches: list[tuple[Any, str, Callable[[Function], Function]]] = [
            (handle._DeploymentHandleBase, "_remote", self._remote),
            (default_impl, "get_request_metadata", self._metadata),
            (handle.DeploymentResponse, "result", self._result),
            (handle.DeploymentResponse, "__await__", self._await),
            (handle.DeploymentResponseGenerator, "__next__", functools.partial(self._result, is_last=False)),
            (handle.DeploymentResponseGenerator, "__anext__", self._anext),
        ]
        with ExitStack() as undo:
            for home, name, wrap in patches:
                undo.callback(patch_everywhere(home, name, wrap))
            return undo.pop_all().close

    def _request_of(self, response: Any) -> Request | None:
        return vars(response._request_metadata).get(self._key)

    def _end(self, response: object, error: BaseException | None = None) -> None:
        """Ray's callback may come after the caller has gone on, so whoever has the answer first ends the hop."""
        if request := self._request_of(response):
            request.end(error)

    def _remote(self, original: Function) -> Function:
        @functools.wraps(original)
        def _remote(sender: Any, args: Any, kwargs: Any) -> object:
            if (request := self._begin(sender.deployment_id)) is None:
                return original(sender, args, kwargs)
            inputs = (self._request_of(arg) for arg in (*args, *kwargs.values()) if type(arg) in _RESPONSES)
            request.hop.inputs, self._sending.request = tuple(earlier.hop.id for earlier in inputs if earlier), request
            try:
                sent = original(sender, args, kwargs)
            except BaseException as error:
                request.end(error)
                raise
            finally:
                self._sending.request = None
            sent[0].add_done_callback(request.assigned)
            return sent

        return _remote

    def _metadata(self, original: Function) -> Function:
        @functools.wraps(original)
        def get_request_metadata(*args: object, **kwargs: object) -> object:
            metadata = original(*args, **kwargs)
            if request := getattr(self._sending, "request", None):
                setattr(metadata, self._key, request)
            return metadata

        return get_request_metadata

    def _result(self, original: Function, is_last: bool = True) -> Function:
        @functools.wraps(original)
        def result(response: object, *args: object, **kwargs: object) -> object:
            try:
                value = original(response, *args, **kwargs)
            except Exception as error:
                self._end(response, error)
                raise
            if is_last:
                self._end(response)
            return value

        return result

    def _await(self, original: Function) -> Function:
        @functools.wraps(original)
        def __await__(response: object) -> Generator[object, None, object]:
            try:
                value = yield from original(response)
            except Exception as error:
                self._end(response, error)
                raise
            self._end(response)
            return value

        return __await__

    def _anext(self, original: Function) -> Function:
        @functools.wraps(original)
        async def __anext__(response: object) -> object:
            try:
                return await original(response)
            except Exception as error:
                self._end(response, error)
                raise

        return __anext__
