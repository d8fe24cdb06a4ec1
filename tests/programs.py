"""Random programs of threads, tasks, generators and errors, which keep their own record of what they did."""

import asyncio
import contextlib
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import torch
from hypothesis import strategies as st

LEVELS, WIDTH = 4, 2
SYNC = ("call", "thread", "pool", "stream", "dropped stream", "task")
ASYNC = ("await", "gather", "async stream")


@dataclass
class Plan:
    """One call: how it is made, on which model of its level, its own milliseconds, and the calls that it makes."""

    how: str
    model: int
    ms: int
    fails: bool
    callees: list


def _plans(level):
    callees = st.lists(_plans(level + 1), max_size=3) if level + 1 < LEVELS else st.just([])
    fails = st.sampled_from([False] * 4 + [True])
    return st.builds(Plan, st.sampled_from(SYNC + ASYNC), st.integers(0, WIDTH - 1), st.integers(1, 9), fails, callees)


plans = _plans(0)


@dataclass
class Call:
    name: str
    caller: "Call | None"
    failed: bool = False
    steps: list = field(default_factory=list)


class Planned(Exception):
    pass


class Program:
    def __init__(self, clock):
        self.clock, self.calls, self.tasks = clock, [], []
        self.levels = [[Actor(self, f"m{level}{index}", level) for index in range(WIDTH)] for level in range(LEVELS)]
        self.roots = {actor.name: actor for actor in self.levels[0]}
        self.dependencies = {actor.name: actor for level in self.levels[1:] for actor in level}

    async def run(self, requests):
        for plan in requests:
            await self.make(0, None, [plan])
        while self.tasks:
            await self.tasks.pop()

    async def make(self, level, caller, callees):
        gathered = []
        for plan in callees:
            actor = self.levels[level][plan.model]
            if plan.how == "gather":
                gathered.append(actor.predict(caller, plan))
            with contextlib.suppress(Planned):
                if plan.how == "await":
                    await actor.predict(caller, plan)
                elif plan.how == "async stream":
                    async for _ in actor.generate(caller, plan):
                        await asyncio.sleep(0.002)
                elif plan.how in SYNC:
                    self.make_now(level, caller, plan)
        await asyncio.gather(*gathered, return_exceptions=True)

    def make_now(self, level, caller, plan):
        actor = self.levels[level][plan.model]

        def call():
            with contextlib.suppress(Planned):
                actor(caller, plan)

        if plan.how == "thread":
            thread = threading.Thread(target=call)
            thread.start()
            thread.join()
        elif plan.how == "pool":
            with ThreadPoolExecutor(1) as pool:
                pool.submit(call).result()
        elif plan.how == "task" and asyncio._get_running_loop():  # Nobody waits for it.
            self.tasks.append(asyncio.gather(actor.predict(caller, plan), return_exceptions=True))
        elif plan.how in ("stream", "dropped stream"):
            with contextlib.suppress(Planned), contextlib.closing(actor.stream(caller, plan)) as items:
                for _ in items:
                    self.clock.spend(0.002)
                    if plan.how == "dropped stream":
                        break
        else:
            call()

    def expected(self):
        """By node, and for edges by pair, worked out millisecond by millisecond."""
        figures = {key: Counter() for key in ("calls", "errors", "total_s", "net_s", "edges")}
        for call in self.calls:
            own = _milliseconds(call)
            figures["calls"][call.name] += 1
            figures["errors"][call.name] += call.failed
            figures["total_s"][call.name] += len(own) / 1e3
            children = [_milliseconds(other) for other in self.calls if other.caller is call]
            figures["net_s"][call.name] += len(own.difference(*children)) / 1e3
            if call.caller:
                figures["edges"][call.caller.name, call.name] += 1
        return figures


def _milliseconds(call):
    return {ms for start, end in call.steps for ms in range(round(start / 1e6), round(end / 1e6))}


class Actor(torch.nn.Module):
    """A torch layer that can also be awaited or streamed."""

    def __init__(self, program, name, level):
        super().__init__()
        self.name, self.below, self.program = name, level + 1, lambda: program

    def begin(self, caller):
        self.program().calls.append(call := Call(self.name, caller))
        return call

    @contextlib.contextmanager
    def step(self, call, fails=False):
        clock = self.program().clock
        start = clock()
        yield clock
        call.steps.append((start, clock()))
        if fails:
            call.failed = True
            raise Planned

    def forward(self, caller, plan):
        with self.step(call := self.begin(caller), plan.fails) as clock:
            clock.spend(plan.ms / 1e3)
            for callee in plan.callees:
                self.program().make_now(self.below, call, callee)

    async def predict(self, caller, plan):
        with self.step(call := self.begin(caller), plan.fails):
            await asyncio.sleep(plan.ms / 1e3)
            await self.program().make(self.below, call, plan.callees)

    def stream(self, caller, plan):
        call = self.begin(caller)
        for callee in plan.callees:
            with self.step(call) as clock:
                clock.spend(plan.ms / 1e3)
                self.program().make_now(self.below, call, callee)
            yield
        with self.step(call, plan.fails) as clock:
            clock.spend(plan.ms / 1e3)

    async def generate(self, caller, plan):
        call = self.begin(caller)
        for callee in plan.callees:
            with self.step(call):
                await self.program().make(self.below, call, [callee])
            yield
        with self.step(call, plan.fails):
            await asyncio.sleep(plan.ms / 1e3)
