"""What a profiler adds to a request through three Ray Serve deployments: `python benchmarks/ray_serve.py [rounds]`.

It starts a cluster of its own, so it is no part of run.py. The deployments do next to nothing, which is the worst case.
"""

import statistics
import sys
import time
from pathlib import Path

from timing import seconds, show

import graphprof

sys.path.append(str(Path(__file__).parents[1] / "examples"))
from private_ray import private_ray

TURN_S = 3  # Long enough to hold several rounds of collecting.


def application():
    from ray import serve

    deployment = serve.deployment(ray_actor_options={"num_cpus": 0}, logging_config={"enable_access_log": False})

    class Model:
        def predict(self, item):
            return item

    class Stage:
        def __init__(self):
            self.model = Model()

        async def __call__(self, item):
            return self.model.predict(item)

    @deployment
    class Front:
        def __init__(self, first, second):
            self.first, self.second = first, second

        async def __call__(self, item):
            return await self.second.remote(await self.first.remote(item))

    return Front.bind(*(deployment(Stage).options(name=name).bind() for name in ("First", "Second")))


def turn(handle):
    """The median and the mean of one turn's requests, one at a time."""
    times, end = [], time.perf_counter() + TURN_S
    while time.perf_counter() < end:
        times.append(seconds(lambda: handle.remote(0).result()))
    return statistics.median(times), statistics.mean(times)


def main(rounds):
    from ray import serve

    serve.start(proxy_location="Disabled")
    handle, turns = serve.run(application()), []
    for _ in range(rounds + 1):
        plain = turn(handle)
        with graphprof.Profiler(handle) as profiler:
            turns.append((plain, turn(handle)))
        assert profiler.report().graph.nodes["Second.model"]["calls"] == profiler.report().totals.runs
    rows = []
    for at, name in enumerate(("median", "mean")):
        base = statistics.median(plain[at] for plain, _ in turns[1:])
        added = sorted(100 * (profiled[at] / plain[at] - 1) for plain, profiled in turns[1:])
        spread = f"{added[len(added) // 4]:+.1f}% to {added[3 * len(added) // 4]:+.1f}%"
        rows.append([name, f"{base * 1e3:.2f} ms", f"{statistics.median(added):+.1f}%", spread])
    show(rows, ["Request", "Without graphprof", "Added", "Middle half of the rounds"])


if __name__ == "__main__":
    with private_ray():
        main(int(sys.argv[1]) if sys.argv[1:] else 15)
