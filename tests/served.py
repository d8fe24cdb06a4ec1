"""A Ray Serve application, and the checks that test_ray_serve.py runs on it in a process of its own.

All processes share a fake clock, which is the size of a file in seconds, and each reads it with an offset of its own.
"""

import asyncio
import json
import os
import socket
import sys
import time
import traceback
import urllib.request
from pathlib import Path

import graphprof

PATIENCE_S = 300


def folder():
    return Path(os.environ["SERVED_FOLDER"])


def clock():
    return (folder() / "clock").stat().st_size * 10**9 + os.getpid() * 10**12


def spend(seconds):
    with (folder() / "clock").open("ab") as file:
        file.write(b"." * seconds)


def wait_for(condition):
    deadline = time.monotonic() + PATIENCE_S
    while not (result := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.05)
    return result


class Slow:
    def predict(self, seconds):
        spend(seconds)
        return seconds


def application():
    import fastapi
    from ray import serve

    options, api = {"ray_actor_options": {"num_cpus": 0}, "health_check_timeout_s": PATIENCE_S}, fastapi.FastAPI()

    @serve.deployment(**options)
    class Embedder:
        def __init__(self):
            import torch

            self.net, self.slow = torch.nn.Linear(8, 4), Slow()

        def __call__(self, rows):
            import torch

            spend(2)
            return len(self.net(torch.ones(rows, 8)))

        @serve.batch(max_batch_size=4, batch_wait_timeout_s=PATIENCE_S)
        async def predict(self, items):
            import torch

            self.slow.predict(10)
            return self.net(torch.ones(len(items), 8)).sum(1).tolist()

    @serve.deployment(num_replicas=2, **options)
    class Scorer:
        def __init__(self, embedder):
            self.slow, self.embedder = Slow(), embedder

        async def __call__(self, seconds):
            if seconds < 0:
                raise KeyError("negative")
            return self.slow.predict(seconds)

        async def embed(self, rows):
            return await self.embedder.remote(rows)

        def lopsided(self, slow_one):
            name = serve.get_replica_context().replica_id.unique_id
            spend(3 if name == slow_one else 1)
            return name

        def tokens(self, count):
            for _ in range(count):
                yield self.slow.predict(1)

    @serve.deployment(max_ongoing_requests=1, **options)
    def single(seconds):
        (folder() / "single began").touch()
        wait_for((folder() / "both sent").exists)
        spend(seconds)

    @serve.deployment(max_ongoing_requests=16, **options)
    @serve.ingress(api)
    class Front:
        def __init__(self, embedder, scorer, single):
            self.embedder, self.scorer, self.single = embedder, scorer, single
            self.slow, self.items, self.batcher = Slow(), [], None

        @api.get("/")
        async def search(self):
            spend(1)
            return await self.scorer.remote(self.embedder.remote(3))

        @serve.batch(max_batch_size=2, batch_wait_timeout_s=PATIENCE_S)
        async def together(self, items):
            return [await self.scorer.remote(4)] * len(items)

        async def diamond(self):
            return await self.embedder.remote(1), await self.scorer.embed.remote(5)

        async def crowd(self):
            responses = self.single.remote(5), self.single.remote(5)
            (folder() / "both sent").touch()
            await asyncio.gather(*responses)

        async def impatient(self):
            self.left = self.single.remote(2)
            await asyncio.to_thread(wait_for, (folder() / "single began").exists)

        async def listed(self):
            self.batcher = self.batcher or asyncio.create_task(self.run_listed())
            self.items.append(answer := asyncio.Future())
            await answer

        async def run_listed(self):
            while True:
                await asyncio.sleep(0.05)
                while self.items:
                    self.slow.predict(1)
                    self.items.pop().set_result(None)

        async def relay(self, deployment, method, *args):
            return await getattr(getattr(self, deployment), method).remote(*args)

        async def stream(self):
            async for token in self.scorer.options(stream=True).tokens.remote(3):
                yield token

    embedder = Embedder.bind()
    return Front.bind(embedder, Scorer.bind(embedder), single.bind())


def column(report, metric):
    return {name: value for name, value in report.graph.nodes(data=metric) if value}


def edges(report):
    pairs = report.graph.edges(data="calls")
    return {(source, target): calls for source, target, calls in pairs if calls and " " not in target}


def replicas(deployment=None):
    import ray

    names = [actor["name"] for actor in ray.util.list_named_actors(all_namespaces=True)]
    wanted = f"SERVE_REPLICA::shop#{deployment or ''}"
    return {name.rpartition("#")[2]: ray.get_actor(name, "serve") for name in names if name.startswith(wanted)}


def patches(actor):
    import queue
    import threading

    from ray.serve.handle import DeploymentHandle, DeploymentResponse

    from graphprof.patching.disguise import unwrapped

    replica = actor and actor._replica_impl
    found = [threading.Thread.start, queue.Queue._put, DeploymentHandle._remote, DeploymentResponse.result]
    if replica:
        code = replica._user_callable_wrapper
        found += [type(replica)._wrap_request, type(code).get_user_method_info]
        found += [getattr(info.callable, "__func__", info.callable) for info in code._cached_user_method_info.values()]
        found += [vars(type(code.user_callable)).get("__call__"), vars(Slow)["predict"]]
        found += [getattr(getattr(code.user_callable, "net", None), "__dict__", {}).get("forward")]
    homes = [getattr(getattr(each, "__code__", None), "co_filename", type(each).__module__) for each in found]
    ours = [home for home in homes if "graphprof" in Path(home).parts[-3:-1] or home.startswith("graphprof")]
    return ours + [repr(each) for each in found if unwrapped(each)[1]]


def hold(actor):
    wait_for((folder() / "released").exists)


def check_deployments_are_stages_with_true_times(handle):
    with graphprof.Profiler(handle, clock=clock) as profiler:
        assert [handle.search.remote().result() for _ in range(4)] == [3] * 4
        report = profiler.report()
    assert (report.totals.runs, report.totals.mean_s, report.totals.gaps) == (4, 6, ())
    assert edges(report) == {
        ("shop", "Front"): 4,
        ("Front", "Embedder"): 4,
        ("Embedder", "Embedder.net"): 4,
        ("Front", "Scorer"): 4,
        ("Scorer", "Scorer.slow"): 4,
    }
    assert column(report, "net_s") == {"Front": 4, "Embedder": 8, "Scorer.slow": 12}
    assert column(report, "calls")["Scorer queue"] == column(report, "calls")["Scorer transport"] == 4
    assert round(column(report, "critical_pct")["Scorer.slow"]) == 50
    assert round(report.what_if({"Scorer": 3}), 6) == 4


def check_real_times_add_up(handle):
    with graphprof.Profiler(handle) as profiler:
        began = time.perf_counter()
        handle.search.remote().result()
        seconds = time.perf_counter() - began
    report = profiler.report()
    assert 0 < report.totals.total_s <= seconds
    assert round(sum(column(report, "critical_pct").values())) == round(sum(column(report, "net_pct").values())) == 100
    assert {"Embedder transport", "Embedder queue", "Embedder.net"} < column(report, "critical_pct").keys()
    report.save(folder() / "report.json")
    assert graphprof.load(folder() / "report.json").render("trace") == report.render("trace")


def check_queueing_is_apart_from_work(handle):
    def queue_s():
        (folder() / "both sent").unlink(missing_ok=True)
        with graphprof.Profiler(handle, clock=clock) as profiler:
            handle.crowd.remote().result()
        totals = column(profiler.report(), "total_s")
        assert (totals["shop"], totals["single"]) == (10, 10)
        return totals.get("single queue")

    # Now and then the second request is on its way, and so in no queue, while the first one works.
    assert any(queue_s() == 5 for _ in range(20))


def check_a_late_reply_is_a_gap_only_until_it_comes(handle):
    import pytest

    from graphprof.remote import serve

    with graphprof.Profiler(handle, clock=clock) as profiler:
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(serve, "_REPLY_S", 1)
            profiler.report()  # No patient round is under way after this.
            next(iter(replicas("single").values())).__ray_call__.remote(hold)
            try:
                wait_for(lambda: any("single is late" in gap.text for gap in profiler.report().totals.gaps))
            finally:
                (folder() / "released").touch()
        wait_for(lambda: not any("is late" in gap.text for gap in profiler.report().totals.gaps))


def check_metering_counts_each_caller_apart(handle):
    with graphprof.Profiler(handle, clock=clock) as profiler:
        handle.diamond.remote().result()
        with profiler.metering():
            assert [handle.diamond.remote().result() for _ in range(2)] == [(1, 5)] * 2
        handle.diamond.remote().result()
    report = profiler.report()
    assert (report.totals.runs, report.totals.metered_runs, report.totals.params) == (2, 2, 36)
    assert report.totals.peak_bytes == column(report, "peak_bytes")["Embedder"] > 0
    assert (report.totals.macs, column(report, "macs")["Scorer"]) == (6 * 32, 5 * 32)
    assert {gap.node for gap in report.totals.gaps} <= {"Embedder"}  # Its planted delay has no op.


def check_a_batch_is_counted_once(handle):
    def send():
        return [response.result() for response in [handle.relay.remote("embedder", "predict", 0) for _ in range(4)]]

    with graphprof.Profiler(handle, clock=clock) as profiler:
        send(), send()
        with profiler.metering():
            send()
    report = profiler.report()
    assert (report.totals.runs, report.totals.mean_s, report.totals.macs) == (8, 10, 32)
    assert (edges(report)["Front", "Embedder"], edges(report)["Embedder", "Embedder.slow"]) == (8, 2)
    assert column(report, "critical_pct") == {"Embedder.slow": 100}
    assert round(report.what_if({"Embedder.slow": 5}), 6) == 2


def check_a_batch_may_call_another_deployment(handle):
    with graphprof.Profiler(handle, clock=clock) as profiler:
        assert [response.result() for response in [handle.together.remote(0) for _ in range(2)]] == [4, 4]
    report = profiler.report()
    assert (report.totals.runs, edges(report)["Front", "Scorer"]) == (2, 1)
    assert column(report, "critical_pct") == {"Scorer.slow": 100}


def check_a_request_goes_on_when_nobody_waits(handle):
    import pytest

    (folder() / "both sent").unlink(missing_ok=True)
    with graphprof.Profiler(handle, clock=clock) as profiler:
        with pytest.raises(TimeoutError):
            handle.relay.remote("single", "__call__", 2).result(timeout_s=0.5)
        assert profiler.report().totals.runs == 0
        (folder() / "both sent").touch()
        report = wait_for(lambda: (report := profiler.report()).totals.runs and report)
    assert (column(report, "total_s")["single"], column(report, "errors"), report.totals.gaps) == (2, {}, ())


def check_a_request_whose_work_goes_on_after_its_answer_is_a_gap_until_that_ends(handle):
    for name in ("both sent", "single began"):
        (folder() / name).unlink(missing_ok=True)
    with graphprof.Profiler(handle, clock=clock) as profiler:
        try:
            handle.impatient.remote().result()
            report = profiler.report()
        finally:
            (folder() / "both sent").touch()
        assert report.totals.runs == 0
        assert "1 of the answered requests" in " ".join(gap.text for gap in report.totals.gaps)
        report = wait_for(lambda: (report := profiler.report()).totals.runs and report)
    assert (column(report, "total_s")["single"], report.totals.gaps) == (2, ())


def check_a_batcher_that_takes_from_a_list_is_a_gap(handle):
    def gaps():
        handle.listed.remote().result()
        return [(gap.kind, gap.node) for gap in profiler.report().totals.gaps]

    with graphprof.Profiler(handle, clock=clock) as profiler:
        assert any(gaps() == [("unlinked_worker", "Front.slow")] for _ in range(10))


def check_replicas_add_up_and_the_slowest_is_named(handle):
    slow_one, names = min(replicas("Scorer")), []
    with graphprof.Profiler(handle, clock=clock) as profiler:
        wait_for(
            lambda: names.append(handle.relay.remote("scorer", "lopsided", slow_one).result()) or len({*names}) > 1
        )
    report = profiler.report()
    assert column(report, "total_s")["Scorer"] == len(names) + 2 * names.count(slow_one)
    assert f"2 replicas; the slowest, {slow_one}, takes 3000.0 ms and the others 1000.0 ms" in str(report)


def check_streams_errors_sections_and_reset(handle):
    with graphprof.Profiler(handle, clock=clock) as profiler:
        handle.search.remote().result()
        profiler.reset()
        with profiler.section("chat"):
            assert list(handle.options(stream=True).stream.remote()) == [1, 1, 1]
        try:
            handle.relay.remote("scorer", "__call__", -1).result()
        except KeyError as error:
            assert "negative" in str(error)
    report = profiler.report()
    assert edges(report) == {
        ("chat", "shop"): 1,
        ("shop", "Front"): 2,
        ("Front", "Scorer"): 2,
        ("Scorer", "Scorer.slow"): 3,
    }
    assert column(report, "errors") == {"shop": 1, "Front": 1, "Scorer": 1}
    assert (report.totals.runs, column(report, "total_s")["chat"], column(report, "total_s")["Scorer"]) == (2, 3, 3)


def check_requests_over_http_are_runs(handle):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with graphprof.Profiler(handle, clock=clock) as profiler:
        for _ in range(2):
            assert opener.open(f"http://127.0.0.1:{os.environ['SERVED_PORT']}/", timeout=PATIENCE_S).read() == b"3"
        report = wait_for(lambda: (report := profiler.report()).totals.runs == 2 and report)
    assert (report.totals.mean_s, edges(report)["Front", "Scorer"]) == (6, 2)


def check_detaching_leaves_the_replicas_clean(handle):
    import ray

    def all_patches():
        return [*ray.get([actor.__ray_call__.remote(patches) for actor in replicas().values()]), patches(None)]

    with graphprof.Profiler(handle) as profiler, profiler.metering():
        handle.search.remote().result()
        assert all(all_patches())
    assert not any(all_patches())
    assert handle.search.remote().result() == 3


def check_what_does_not_apply_is_refused(handle):
    import pytest
    from ray.serve.handle import DeploymentHandle

    with pytest.raises(ValueError, match="stages does not apply"):
        graphprof.Profiler(handle, stages=["search"])
    with pytest.raises(ValueError, match="'gone' has no running replica"):
        graphprof.Profiler(DeploymentHandle("Front", "gone"))
    assert not patches(None)


def check_a_replica_that_dies_or_joins_is_a_gap(handle):
    import ray

    def texts():
        return " ".join(gap.text for gap in profiler.report().totals.gaps)

    with graphprof.Profiler(handle, clock=clock) as profiler:
        handle.search.remote().result()
        profiler.report()
        ray.kill(*replicas("single").values())
        wait_for(lambda: "single died" in texts() and "single joined" in texts())
        handle.crowd.remote().result()
    assert (profiler.report().totals.runs, column(profiler.report(), "calls")["single"]) == (2, 2)


CHECKS = {name.removeprefix("check_"): check for name, check in vars().items() if name.startswith("check_")}


def main():
    from private_ray import private_ray

    (folder() / "clock").touch()
    with private_ray():
        from ray import serve

        import graphprof.remote.serve

        graphprof.remote.serve._REPLY_S = graphprof.remote.serve._ATTACH_S = PATIENCE_S
        with socket.create_server(("127.0.0.1", 0)) as free:
            os.environ["SERVED_PORT"] = str(free.getsockname()[1])
        serve.start(http_options={"host": "127.0.0.1", "port": int(os.environ["SERVED_PORT"])})
        handle, failures = serve.run(application(), name="shop"), {}
        for name in sys.argv[1:] or CHECKS:
            try:
                failures[name] = CHECKS[name](handle)
            except Exception:
                report = next(traceback.walk_tb(sys.exc_info()[2].tb_next))[0].f_locals.get("report")
                failures[name] = f"{traceback.format_exc()}\n{report}"
            (folder() / "failures.json").write_text(json.dumps(failures))
