"""Running a call to the end of its result."""

from __future__ import annotations

import asyncio
import inspect
from collections import deque
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

from graphprof.patching.streams import generator_in


class Runner:
    """Calls a method and consumes what it returns. Async work shares one event loop across runs."""

    def __init__(self) -> None:
        self._loop: asyncio.AbstractEventLoop | None = None

    def __call__(self, target: Callable[..., object], args: tuple[object, ...], kwargs: Mapping[str, object]) -> None:
        result = generator_in(target(*args, **kwargs))
        if inspect.isgenerator(result):
            deque(result, maxlen=0)
        elif inspect.isawaitable(result) or inspect.isasyncgen(result):
            self._complete(_consume(result, torch.is_grad_enabled()))

    def _complete(self, work: Any) -> None:
        loop = self._loop = self._loop or asyncio.new_event_loop()
        if asyncio._get_running_loop() is None:
            loop.run_until_complete(work)
        else:  # A notebook's loop is running on this thread.
            with ThreadPoolExecutor(1) as pool:
                pool.submit(loop.run_until_complete, work).result()

    def close(self) -> None:
        if self._loop is not None:
            self._complete(_wind_down())
            self._loop.close()


async def _consume(result: object, grad: bool) -> None:
    with torch.set_grad_enabled(grad):
        while inspect.isawaitable(result):
            result = generator_in(await result)
        if inspect.isasyncgen(result):
            async for _ in result:
                pass
        elif inspect.isgenerator(result):
            deque(result, maxlen=0)


async def _wind_down() -> None:
    await asyncio.sleep(0)  # Lets the loop begin closing the generators that were dropped.
    others = asyncio.all_tasks() - {asyncio.current_task()}
    for task in others:
        task.cancel()
    await asyncio.gather(*others, return_exceptions=True)
    await asyncio.get_running_loop().shutdown_asyncgens()
