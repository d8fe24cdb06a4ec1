import contextlib
import itertools
import json
import os
import pickle
import subprocess
import sys
from pathlib import Path

import msgspec
import numpy as np
import pytest
import torch
from helpers import FakeClock, Model, column, documented_pipeline, record
from hypothesis import given, settings
from hypothesis import strategies as st

import graphprof
from graphprof.core import storage
from graphprof.core.recording import Metering, Node, OpCount, Recording
from graphprof.core.recording import Path as CallPath

FIXTURES = Path(__file__).parent / "fixtures"
FORMAT_1, FORMAT_2, FORMAT_3 = (FIXTURES / f"format-{version}.json" for version in (1, 2, 3))


def test_a_report_of_format_1_opens_whole():
    report = graphprof.load(FORMAT_1)
    totals = report.totals
    assert (totals.runs, totals.total_s, totals.params, totals.macs, totals.peak_bytes) == (3, 0.018, 45, 32, 32)
    assert (totals.tied, totals.unused_params) == ((("first.weight", "second.weight"),), 21)
    assert len(report.table("calls", fold=False)) == 9
    assert report.table("values").to_dict()["state"] == ["ok"] * 3
    assert json.loads(report.render("json")) == {**json.loads(FORMAT_1.read_text()), "version": storage.VERSION}


def test_format_1_s_cost_of_a_call_becomes_each_path_s_overhead(tmp_path):
    (tmp_path / "run.json").write_text(json.dumps({**json.loads(FORMAT_1.read_text()), "overhead_ns": 300_000}))
    report = graphprof.load(tmp_path / "run.json")
    assert [path.timing.overhead_ns for path in report._recording.paths] == [0, 900_000, 900_000]
    assert "Overhead: recording is at least 10% of these times; Profiler(layers=...) records less" in report.overview()


def test_a_report_of_format_2_opens_whole():
    saved = json.loads(graphprof.load(FORMAT_2).render("json"))
    assert saved == {**json.loads(FORMAT_2.read_text()), "version": storage.VERSION}


def test_a_report_of_format_3_opens_whole():
    report = graphprof.load(FORMAT_3)
    assert json.loads(report.render("json")) == {**json.loads(FORMAT_3.read_text()), "version": storage.VERSION}
    totals = report.totals
    assert (totals.prompt_tokens, totals.new_tokens, totals.prefill_macs, totals.decode_macs) == (5, 3, 40, 80)
    assert (report.findings[0].node, report.findings[0].cause) == ("Writer", "waiting")


def saved_fields(kind):
    """A line for each field at or below a type, with its own type and its default."""
    if isinstance(kind, msgspec.inspect.StructType):
        for field in kind.fields:
            default = "" if field.required else f" = {json.dumps(msgspec.to_builtins(field.default))}"
            yield from (f".{field.name}{line}" for line in saved_fields(field.type))
            yield f".{field.name}{default}"
    elif isinstance(kind, msgspec.inspect.VarTupleType):
        yield from (f"[]{line}" for line in saved_fields(kind.item_type))
    elif parts := getattr(kind, "types", None) or getattr(kind, "item_types", None):
        yield from (line for part in parts for line in saved_fields(part))
    else:
        yield f": {type(kind).__name__}"


def test_the_saved_fields_change_only_with_the_version():
    """If this fails, raise `storage.VERSION`, migrate the last format, and add both fixtures for the new one."""
    pinned = FIXTURES / f"format-{storage.VERSION}.fields.txt"
    assert sorted(saved_fields(msgspec.inspect.type_info(Recording))) == pinned.read_text().splitlines()
    for version in range(1, storage.VERSION + 1):
        assert graphprof.load(FIXTURES / f"format-{version}.json").totals.runs


def test_overhead_adds_up_in_a_merge_and_is_not_a_focused_root_s():
    report = graphprof.load(FORMAT_2)
    merged = graphprof.merge([report, report])
    assert [path.timing.overhead_ns for path in merged._recording.paths] == [0, 1_800_000, 900_000]
    assert [path.timing.overhead_ns for path in report.focus("first")._recording.paths] == [0]


def test_a_replaced_node_s_parameters_are_unknown_unless_they_were_recorded():
    report = graphprof.load(FORMAT_2)
    assert [node.name for node in report._recording.nodes if node.replaced] == ["second", "retired"]
    assert column(report, "params") == {"Net": 45, "first": 20, "second": 20, "spare": 21, "retired": None}


@pytest.mark.parametrize("name", ["caf\xe9 \udcff", np.str_("numpy")], ids=["surrogate", "subclass"])
def test_any_name_and_counts_past_64_bits_are_saved(tmp_path, name):
    metering = Metering(1, (OpCount("mm", "", 1, 10**25, 0),))
    recording = Recording((Node(name, "Net"),), (0,), (CallPath(-1, 0, metering=metering),), metered_runs=1)
    graphprof.Report(recording).save(tmp_path / "run.json")
    assert graphprof.load(tmp_path / "run.json")._recording == recording


def test_saving_and_pickling_lose_nothing(tmp_path):
    report = graphprof.profile(torch.nn.Sequential(torch.nn.Linear(2, 2)), repeats=3, values=True, shapes=True)
    report.save(tmp_path / "run.JSON")
    for twin in (graphprof.load(tmp_path / "run.JSON"), pickle.loads(pickle.dumps(report))):
        assert twin._recording == report._recording


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_as_editors_save_it(tmp_path, encoding):
    text = json.dumps(json.loads(FORMAT_1.read_text()), indent=2).replace("\n", "\r\n")
    (tmp_path / "run.json").write_bytes(text.encode(encoding))
    assert str(graphprof.load(tmp_path / "run.json")) == str(graphprof.load(FORMAT_1))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda text: text[:-40], "cut short"),
        (lambda text: "", "cut short"),
        (lambda text: '{"traceEvents": []}', "not a graphprof report"),
        (lambda text: "[1]", "not a graphprof report"),
        (lambda text: text.replace('"version":1', f'"version":{storage.VERSION + 1}'), "newer"),
        (lambda text: text.replace('"version":1', '"version":"1"'), "'1' is not a format version"),
        (lambda text: text.replace('"runs":3', '"laps":3'), "damaged report: .*unknown field `laps`"),
        (lambda text: text.replace('"runs":3', '"runs":-2'), "damaged report: .*>= -1"),
        (lambda text: text.replace('"runs":3', '"runs":3,"overhead_ns":"x"'), "damaged report: Expected `int"),
        (lambda text: text.replace('"macs":16', f'"macs":{10**70}'), "damaged report: a count is out of range"),
        (lambda text: text.replace('"min":-0.41527432203292847', '"min":NaN'), "damaged report: .*values.min"),
        (lambda text: "[" * 500_000, "nested too deeply"),
        (lambda text: text.replace('"trainable"', '"Trainable"'), "kind is 'Trainable'"),
        (lambda text: text.replace('"node":1', '"node":99'), "missing node"),
        (lambda text: text.replace('"calls":3', '"calls":"3"'), r"Expected `int`.*paths\[0\].timing.calls"),
    ],
)
def test_a_bad_file_names_the_cause(tmp_path, damage, message):
    (tmp_path / "bad.json").write_text(damage(FORMAT_1.read_text()))
    with pytest.raises(ValueError, match=f"bad.json: .*{message}"):
        graphprof.load(tmp_path / "bad.json")


def test_an_oversized_file_is_refused_unread(tmp_path):
    with open(tmp_path / "big.json", "wb") as file:
        file.truncate(300 << 20)
    with pytest.raises(ValueError, match="limit of 256 MiB"):
        graphprof.load(tmp_path / "big.json")


def places(value):
    for key, item in value.items() if isinstance(value, dict) else enumerate(value):
        yield value, key
        if isinstance(item, dict | list):
            yield from places(item)


@settings(max_examples=400)
@given(st.integers(0, 10_000), st.sampled_from([None, -1, 0, 1, 7, 1.5, "x", [], {}, [0], True, 10**70]))
@pytest.mark.parametrize("fixture", [FORMAT_1, FORMAT_2], ids=["format 1", "format 2"])
def test_a_damaged_value_is_refused_or_harmless(tmp_path_factory, fixture, position, junk):
    document = json.loads(fixture.read_text())
    spots = list(places(document))
    holder, key = spots[position % len(spots)]
    holder[key] = junk
    path = tmp_path_factory.getbasetemp() / "damaged.json"
    path.write_text(json.dumps(document))
    with contextlib.suppress(ValueError):
        report = graphprof.load(path)
        assert str(report) and report.render("page") and report.render("trace") and report.graph


@pytest.mark.skipif(os.name != "posix", reason="limits a file's size")
def test_a_failed_write_leaves_the_old_file_whole(tmp_path):
    (tmp_path / "run.json").write_text("old")
    script = f"""
import resource, graphprof
report = graphprof.load({str(FORMAT_1)!r})
resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))
report.save("run.json")
"""
    done = subprocess.run([sys.executable, "-B", "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert "File too large: 'run.json'" in done.stderr
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"run.json": "old"}


def worker(durations, extra):
    clock = FakeClock()
    model = Model(clock, **{extra: Model(clock)})
    with graphprof.Profiler(model, clock=clock) as profiler:
        for model.seconds in durations:
            model.predict()
    return profiler.report()


def test_merging_in_any_order_keeps_the_percentiles():
    durations = np.random.default_rng(1).lognormal(-3, 1, (3, 400)) * [[1], [2], [9]]
    reports = [worker(row, extra) for row, extra in zip(durations, "aab", strict=True)]
    merged = [graphprof.merge(order) for order in itertools.permutations(reports)]
    merged.append(graphprof.merge([reports[2], graphprof.merge(reports[:2])]))
    assert len({str(report) for report in merged}) == 1
    assert column(merged[0], "calls") == {"Model": 1200, "a": 800, "b": 400}
    totals = merged[0].totals
    assert [totals.p50_s, totals.p99_s] == pytest.approx(np.percentile(durations, [50, 99]), rel=0.01)


def test_merging_keeps_meters_per_run_and_refuses_other_models(clock):
    report = graphprof.load(FORMAT_1)
    totals = graphprof.merge([report, report]).totals
    assert (totals.runs, totals.params, totals.macs) == (6, 45, 32)
    sizes = [graphprof.summary(torch.nn.Linear(size, 1)) for size in (2, 3)]
    for reports, message in [(sizes, "different models"), ([], "at least one"), (["run.json"], "expected a Report")]:
        with pytest.raises((TypeError, ValueError), match=message):
            graphprof.merge(reports)
    assert graphprof.merge([report, record(documented_pipeline(clock), clock)]).totals.runs == 4


def test_two_gloo_ranks_gather_and_name_the_slowest(tmp_path):
    script = """
import sys, graphprof, torch.distributed as dist
from helpers import FakeClock, Model, record
rank, folder, clock = int(sys.argv[1]), sys.argv[2], FakeClock()
dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=2)
model = Model(clock, load=Model(clock, 5 - 4 * rank), compute=Model(clock, 1 + rank))
graphprof.gather(record(model, clock)).save(f"{folder}/{rank}.json")
dist.destroy_process_group()
"""
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    options = {"cwd": Path(__file__).parent, "env": environment}
    ranks = [subprocess.Popen([sys.executable, "-c", script, str(rank), tmp_path], **options) for rank in (0, 1)]
    assert [rank.wait(120) for rank in ranks] == [0, 0]
    report = graphprof.load(tmp_path / "1.json")
    assert column(report, "slowest_rank") == {"Model": 0, "load": 0, "compute": 1}
    assert column(report, "total_s") == {"Model": 9, "load": 6, "compute": 3}
    assert "Slowest rank" in str(report)
    with pytest.raises(RuntimeError, match="init_process_group"):
        graphprof.gather(report)
