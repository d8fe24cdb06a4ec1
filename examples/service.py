"""Profile an async FastAPI service while it answers concurrent requests on the loopback interface."""

import asyncio
import socket
from contextlib import asynccontextmanager

import httpx
import torch
import uvicorn
from fastapi import FastAPI
from fastapi.responses import PlainTextResponse
from torch import nn

import graphprof


class Store:
    """Stands for a remote feature store."""

    def __init__(self, latency_s):
        self.latency_s = latency_s

    async def predict(self, key):
        await asyncio.sleep(self.latency_s)
        return torch.full((32, 128), key / 100)


class Recommender:
    def __init__(self):
        self.users, self.items = Store(0.010), Store(0.040)
        self.ranker = nn.Sequential(nn.Linear(256, 1024), nn.ReLU(), nn.Linear(1024, 1)).requires_grad_(False)

    async def predict(self, user):
        features = await asyncio.gather(self.users.predict(user), self.items.predict(user))
        scores = await asyncio.to_thread(self.ranker, torch.cat(features, dim=1))
        return int(scores.argmax())


recommender = Recommender()


@asynccontextmanager
async def lifespan(app):
    with graphprof.Profiler(recommender) as app.state.profiler:
        with app.state.profiler.metering():
            await recommender.predict(0)
        yield


app = FastAPI(lifespan=lifespan)


@app.get("/recommend/{user}")
async def recommend(user: int):
    return {"item": await recommender.predict(user)}


@app.get("/profile", response_class=PlainTextResponse)
def profile():
    return str(app.state.profiler.report())


async def main():
    listener = socket.create_server(("127.0.0.1", 0))
    server = uvicorn.Server(uvicorn.Config(app, log_level="warning"))
    serving = asyncio.create_task(server.serve([listener]))
    address = f"http://127.0.0.1:{listener.getsockname()[1]}"
    async with httpx.AsyncClient(base_url=address, trust_env=False, timeout=60) as client:

        async def visitor(user):
            for _ in range(20):
                (await client.get(f"/recommend/{user}")).raise_for_status()

        await asyncio.gather(*(visitor(user) for user in range(10)))
        print((await client.get("/profile")).text)
    server.should_exit = True
    await serving

    report = app.state.profiler.report()
    print(f"\nMean latency: {report.totals.mean_s * 1e3:.0f} ms")
    for name in ("users", "items"):
        print(f"If {name} were twice as fast: {report.what_if({name: 2}) * 1e3:.0f} ms")


if __name__ == "__main__":
    asyncio.run(main())
