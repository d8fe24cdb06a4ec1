"""Profiles a Ray Serve application of three deployments, with no change to their code. Needs `ray[serve]`."""

import asyncio

from private_ray import private_ray

import graphprof


def application():
    import torch
    from ray import serve

    options = {"ray_actor_options": {"num_cpus": 0}, "max_ongoing_requests": 16}

    @serve.deployment(**options)
    class Embedder:
        def __init__(self):
            self.net = torch.nn.Sequential(torch.nn.Linear(256, 2048), torch.nn.ReLU(), torch.nn.Linear(2048, 256))

        @serve.batch(max_batch_size=8, batch_wait_timeout_s=0.005)
        async def __call__(self, queries):
            with torch.no_grad():
                return self.net(torch.tensor(queries)).tolist()

    @serve.deployment(num_replicas=2, **options)
    class Ranker:
        def __init__(self):
            self.net = torch.nn.Linear(256, 256)
            self.documents = torch.randn(2000, 256)

        async def __call__(self, vector):
            with torch.no_grad():
                return (self.net(self.documents) @ torch.tensor(vector)).topk(3).indices.tolist()

    @serve.deployment(**options)
    class Search:
        def __init__(self, embedder, ranker):
            self.embedder, self.ranker = embedder, ranker

        async def __call__(self, query):
            return await self.ranker.remote(self.embedder.remote(query))

    return Search.bind(Embedder.bind(), Ranker.bind())


async def send(handle, users, requests):
    async def user():
        for _ in range(requests):
            await handle.remote([0.5] * 256)

    await asyncio.gather(*(user() for _ in range(users)))


def main():
    from ray import serve

    serve.start(proxy_location="Disabled")
    handle = serve.run(application(), name="search")
    asyncio.run(send(handle, 4, 5))  # Warm up.

    with graphprof.Profiler(handle, layers=0) as profiler:
        asyncio.run(send(handle, 4, 25))
        with profiler.metering():
            asyncio.run(send(handle, 1, 1))
    report = profiler.report()
    print(report)
    print(f"With the ranker's model twice as fast: {report.what_if({'Ranker.net': 2}) * 1e3:.1f} ms")


if __name__ == "__main__":
    with private_ray():
        main()
