import functools
import gc
import itertools
import json
import logging.handlers
import multiprocessing
import os
import pickle
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor

import pooled
import pytest
import torch
from helpers import column
from pooled import shared as helper_elsewhere

import graphprof
from graphprof.remote import pools, tasks

KINDS = list(itertools.product(["executor", "pool"], ["fork", "spawn"]))
PATIENCE_S = 600
SHARED_MACS = 8 * 8 + 8 * 4
pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")


def edges(report):
    return {(source, target): calls for source, target, calls in report.graph.edges(data="calls") if calls}


def gaps(report):
    """Without the kind that real times decide."""
    return [(gap.kind, gap.node) for gap in report.totals.gaps if gap.kind != "unknown_stage"]


def make_pool(kind, method, workers=1, **options):
    if method not in multiprocessing.get_all_start_methods():
        pytest.skip(f"this system cannot {method}")
    context = multiprocessing.get_context(method)
    pooled.ticks = pooled.ticks or multiprocessing.get_context("spawn").Value("q")
    arguments = {"initializer": pooled.start, "initargs": (pooled.ticks,), **options}
    if kind == "executor":
        return ProcessPoolExecutor(workers, mp_context=context, **arguments)
    return context.Pool(workers, **arguments)


def call(pool, function, *args):
    if isinstance(pool, ProcessPoolExecutor):
        return pool.submit(function, *args).result(PATIENCE_S)
    return pool.apply_async(function, args).get(PATIENCE_S)


@pytest.fixture(scope="module", params=KINDS, ids="-".join)
def pool(request):
    with make_pool(*request.param) as made:
        call(made, pooled.patches)
        yield made


class Pipeline:
    def __init__(self, work):
        self.model, self.slow, self.head, self._work = pooled.SHARED, pooled.SLOW, torch.nn.Linear(8, 1), [work]

    def predict(self):
        return self._work[0](self)


def measured(work, runs=2, **options):
    pipeline = Pipeline(work)
    with graphprof.Profiler(pipeline, **options) as profiler:
        results = [pipeline.predict() for _ in range(runs)]
        with profiler.metering():
            results.append(pipeline.predict())
    assert all(result == results[0] for result in results)
    return profiler.report(), results[0]


@pytest.mark.parametrize("chunksize", [1, 2])
def test_calls_and_meters_come_home_to_the_model_that_the_workers_have_a_copy_of(pool, chunksize):
    report, result = measured(lambda _: list(pool.map(pooled.shared, [1, 2, 3], chunksize=chunksize)))
    assert result == [(1, 4), (2, 4), (3, 4)]
    assert edges(report) == {
        ("Pipeline", "shared"): 6,
        ("shared", "model"): 6,
        ("model", "model.0"): 6,
        ("model", "model.1"): 6,
    }
    assert (report.totals.runs, report.totals.metered_runs, report.totals.macs) == (2, 1, 6 * SHARED_MACS)
    assert report.totals.params == 72 + 36 + 9
    weights = json.loads(report.render("json"))["weights"]
    assert [weight["names"] for weight in weights if weight.get("used") is False] == [["head.weight"], ["head.bias"]]
    assert sum(filter(None, column(report, "critical_pct").values())) == pytest.approx(100)


@pytest.mark.parametrize("function", [pooled.own, pooled.hidden])
def test_a_model_that_only_the_workers_have_gets_a_row_and_its_weights(pool, function):
    report, _ = measured(lambda _: call(pool, function, 3))
    (name,) = report.graph.successors(function.__name__)
    assert (column(report, "calls")[name], column(report, "params")[name], report.totals.macs) == (2, 18, 48)
    assert report.totals.params == 72 + 36 + 9 + 18
    assert report.totals.peak_bytes == 4 * 3 * (8 + 2)


@pytest.mark.parametrize("how", ["argument", "partial", "method"])
def test_a_model_that_is_sent_along_keeps_its_row(pool, how):
    def work(pipeline):
        if how == "method":
            return call(pool, pipeline.slow.predict, 0)
        if how == "partial":
            return call(pool, functools.partial(pooled.given, pipeline.head), 2)
        return call(pool, pooled.given, pipeline.head, 2)

    report, _ = measured(work)
    job, model, macs = ("predict", "slow", 0) if how == "method" else ("given", "head", 16)
    assert (edges(report), report.totals.macs or 0) == ({("Pipeline", job): 2, (job, model): 2}, macs)


def test_times_are_true_though_each_process_has_its_own_clock(pool):
    report, _ = measured(lambda _: [call(pool, pooled.slow, 3), pooled.slow(1)], clock=pooled.clock)
    assert column(report, "total_s")["Pipeline"] == 8
    assert {name: s for name, s in column(report, "net_s").items() if s} == {"slow": 8}
    assert report.what_if({"slow": 2}) == pytest.approx(2)


def test_an_error_is_the_same_and_is_counted(pool):
    def work(_):
        with pytest.raises(KeyError) as raised:
            call(pool, pooled.failing, 2)
        assert "in failing" in str(raised.value.__cause__)
        return raised.value.args, vars(raised.value), pickle.loads(pickle.dumps(raised.value)).args

    report, result = measured(work)
    assert result == work(None) == (("no such row",), {"rows": 2}, ("no such row",))
    assert (column(report, "errors")["failing"], edges(report)["failing", "model"]) == (2, 2)


@pytest.mark.parametrize("function", [pooled.unpicklable, lambda _: None, len])
def test_what_cannot_be_pickled_or_called_fails_as_it_always_does(pool, function):
    def work(_):
        with pytest.raises(Exception, match=r"pickle|len\(\)") as raised:
            call(pool, function, 1)
        return type(raised.value), str(raised.value).partition(" at 0x")[0]

    assert measured(work)[1] == work(None)
    call(pool, pooled.patches)  # The pool's threads let go of the last task.
    gc.collect()
    assert len(pools._sent) <= 1


def test_a_task_that_cannot_be_recorded_still_runs_and_is_a_gap(monkeypatch):
    monkeypatch.setattr(tasks, "holder_of", None)
    with make_pool("executor", "fork") as pool:
        report, result = measured(lambda _: call(pool, pooled.shared, 2))
    assert result == (2, 4)
    assert ("other_process", "Pipeline") in [(gap.kind, gap.node) for gap in report.totals.gaps]


def test_summary_and_profile_see_the_workers(pool):
    pipeline = Pipeline(lambda _: list(pool.map(pooled.shared, [2, 2])))
    assert graphprof.summary(pipeline).totals.macs == 4 * SHARED_MACS
    report = graphprof.profile(pipeline, repeats=3, warmup=0)
    assert (report.totals.macs, edges(report)["shared", "model"]) == (4 * SHARED_MACS, 6)


def test_the_other_maps_of_a_pool_and_two_profilers_at_once():
    def work(_):
        lazy = [*pool.imap(pooled.shared, [1, 1]), *pool.imap_unordered(pooled.shared, [1, 1], chunksize=2)]
        return (
            lazy + pool.starmap(pooled.shared, [(1,), (1,)]) + [pool.apply_async(pooled.shared, kwds={"rows": 1}).get()]
        )

    pipeline = Pipeline(work)
    with make_pool("pool", "fork") as pool, graphprof.Profiler(pipeline) as one, graphprof.Profiler(pipeline) as two:
        assert pipeline.predict() == [(1, 4)] * 7
    assert edges(one.report())["shared", "model"] == edges(two.report())["shared", "model"] == 7


def test_workers_are_left_clean_and_work_outside_a_call_is_not_followed(pool):
    pipeline = Pipeline(lambda _: call(pool, pooled.shared, 1))
    with graphprof.Profiler(pipeline) as profiler:
        pipeline.predict()
        assert call(pool, pooled.patches) == []
    assert "patches" not in profiler.report().graph
    assert pooled.patches() == []


@pytest.mark.parametrize("kind", ["executor", "pool"])
def test_a_worker_that_is_forked_while_attached_is_counted_once_and_left_clean(kind):
    pipeline = Pipeline(lambda _: call(pool, pooled.shared, 1))
    with graphprof.Profiler(pipeline) as profiler, make_pool(kind, "fork") as pool:
        pipeline.predict()
        profiler.detach()
        assert call(pool, pooled.patches) == []
    assert edges(profiler.report())["shared", "model"] == 1


@pytest.mark.parametrize("is_partial", [False, True])
def test_a_worker_stays_attached_between_tasks_but_keeps_no_input(pool, is_partial):
    task = [functools.partial(pooled.remembered, torch.ones(8))] if is_partial else [pooled.remembered, torch.ones(8)]
    report, seen = measured(lambda _: [call(pool, *task) for _ in range(3)][1:])
    assert seen == [(True, None)] * 2
    assert edges(report)["remembered", "model"] == 6


def test_a_metered_run_that_raised_leaves_its_jobs_out(pool):
    def work(_):
        call(pool, pooled.shared, rows)
        assert rows == 1

    pipeline = Pipeline(work)
    with graphprof.Profiler(pipeline) as profiler, profiler.metering():
        rows = 1
        pipeline.predict()
        rows = 5
        with pytest.raises(AssertionError):
            pipeline.predict()
    assert profiler.report().totals.macs == SHARED_MACS


def test_a_spare_layer_beside_a_pool_that_was_followed_is_no_gap(pool):
    pipeline = Pipeline(lambda _: call(pool, pooled.shared, 1))
    totals = graphprof.summary(pipeline).totals
    assert (totals.gaps, totals.unused) == ((), ("head.weight", "head.bias"))


def through_a_helper(rows):
    return helper_elsewhere(rows)


class Embedder:
    def __call__(self, rows):
        return pooled.shared(rows)

    def embed(self, rows):
        return helper_elsewhere(rows)


@pytest.mark.parametrize(
    "function", [through_a_helper, Embedder(), Embedder().embed], ids=["plain", "object", "method"]
)
def test_a_model_that_a_helper_in_another_module_runs_is_the_one_at_home(function):
    with make_pool("executor", "fork") as pool:
        report, _ = measured(lambda _: call(pool, function, 1))
    assert (column(report, "calls")["model"], report.totals.params) == (2, 72 + 36 + 9)
    assert report.totals.unused == ("head.weight", "head.bias")


def test_an_error_with_a_registered_reducer_is_the_same(pool):
    def work(_):
        with pytest.raises(pooled.RegisteredError) as raised:
            call(pool, pooled.failing_registered, 1)
        return raised.value.args, vars(raised.value)

    assert measured(work)[1] == (("no such row",), {})


def test_a_worker_that_dies_breaks_its_pool_as_always_and_is_a_gap():
    def work(_):
        with make_pool("executor", "fork") as pool, pytest.raises(BrokenExecutor):
            call(pool, pooled.shared, 1), call(pool, os._exit, 1)

    assert gaps(measured(work, runs=1)[0]) == [("other_process", "Pipeline")]


def test_cancelled_tasks_leave_no_call_and_no_gap():
    def work(_):
        with make_pool("executor", "fork") as pool:
            with pooled.ticks.get_lock():  # The first task needs it, so the last cannot have started.
                futures = [pool.submit(pooled.slow, 0) for _ in range(6)]
                assert futures[-1].cancel()
            return [future.result(PATIENCE_S) for future in futures[:-1]]

    report, _ = measured(work, runs=1)
    assert (set(edges(report).values()), gaps(report)) == ({5}, [])


def test_workers_that_are_replaced_after_each_task_and_a_map_whose_input_raises():
    def rows():
        yield from (1, 2, 3)
        raise KeyError("no more")

    def work(_):
        results = pool.imap(pooled.shared, rows())
        shapes = [results.next(PATIENCE_S) for _ in range(3)]
        with pytest.raises(KeyError, match="no more"):
            results.next(PATIENCE_S)
        return shapes

    with make_pool("pool", "fork", maxtasksperchild=1) as pool:
        report, result = measured(work, runs=1)
    assert (result, report.totals.macs) == ([(1, 4), (2, 4), (3, 4)], 6 * SHARED_MACS)
    assert {edge: calls for edge, calls in edges(report).items() if "Pipeline" in edge} == {("Pipeline", "shared"): 3}


def test_a_task_that_ends_after_detaching_gives_its_result(pool):
    def work(_):
        if isinstance(pool, ProcessPoolExecutor):
            return pool.submit(pooled.slow, 0).result
        return pool.apply_async(pooled.slow, [0]).get

    pipeline = Pipeline(work)
    with pooled.ticks.get_lock(), graphprof.Profiler(pipeline) as profiler:
        result = pipeline.predict()
    assert (result(PATIENCE_S), edges(profiler.report()), call(pool, pooled.patches)) == (0, {}, [])


def test_a_worker_that_is_forked_while_metering_does_not_go_on_metering():
    pipeline = Pipeline(lambda _: call(pool, pooled.shared, 1))
    with make_pool("executor", "fork") as pool:
        assert graphprof.summary(pipeline).totals.macs == SHARED_MACS
        assert call(pool, pooled.dispatch_modes) == 0


@pytest.mark.parametrize("means", ["Queue", "JoinableQueue", "SimpleQueue", "Pipe"])
def test_a_model_behind_a_queue_or_pipe_to_another_process_is_a_gap(means):
    context = multiprocessing.get_context("fork")
    if means == "Pipe":
        ours, theirs = context.Pipe()
        send, receive, arguments = lambda rows: ours.send(rows), ours.recv, (theirs.recv, theirs.send)
    else:
        rows, answers = getattr(context, means)(), context.SimpleQueue()
        send, receive, arguments = lambda count: rows.put(count), answers.get, (rows.get, answers.put)
    worker = context.Process(target=pooled.answer_once, args=arguments, daemon=True)
    worker.start()
    pipeline = Pipeline(lambda own: (send(3), own.head(torch.ones(receive(), 8))))
    with graphprof.Profiler(pipeline) as profiler, profiler.metering():
        pipeline.predict()
    worker.join()
    report = profiler.report()
    assert (gaps(report), report.totals.macs, report.totals.lower_bound) == ([("other_process", "Pipeline")], 24, True)


def test_work_that_joblib_gives_to_processes_is_a_gap():
    loky = pytest.importorskip("joblib.externals.loky")
    with loky.ProcessPoolExecutor(1) as pool:
        report, result = measured(lambda _: pool.submit(abs, -1).result(PATIENCE_S), runs=1)
    assert (result, gaps(report)) == (1, [("other_process", "Pipeline")])


def test_a_data_loader_that_feeds_the_model_and_logging_through_a_queue_are_no_gap():
    records, log = multiprocessing.get_context("fork").Queue(), logging.Logger("requests")
    log.addHandler(logging.handlers.QueueHandler(records))
    pipeline = Pipeline(lambda own: (log.warning("began"), own.model(batch)))
    loader = torch.utils.data.DataLoader(torch.ones(4, 8), 2, num_workers=1, multiprocessing_context="fork")
    with graphprof.Profiler(pipeline) as profiler, profiler.metering():
        for batch in loader:  # noqa: B007
            pipeline.predict()
    assert [records.get(timeout=PATIENCE_S).message for _ in range(2)] == ["began"] * 2
    totals = profiler.report().totals
    assert (totals.gaps, totals.macs, totals.unused) == ((), 2 * SHARED_MACS, ("head.weight", "head.bias"))


def test_weights_that_a_child_may_have_used_for_unseen_reasons_are_a_gap():
    context = multiprocessing.get_context("fork")
    go = context.Event()
    child = context.Process(target=go.wait, daemon=True)
    child.start()
    pipeline = Pipeline(lambda own: (go.set(), child.join(), own.model(torch.ones(8))))
    assert gaps(graphprof.summary(pipeline)) == [("other_workers", "head")]
