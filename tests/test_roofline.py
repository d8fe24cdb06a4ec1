"""Dividing time among its causes, on made-up recordings; and the roofs, whose speeds are left to the benchmarks."""

import pathlib
import types

import pytest
import torch
from msgspec.structs import replace
from torch import nn

import graphprof
from graphprof.core.recording import Explanation, Metering, Node, OpCount, OpTime, Path, Recording, Roof, Timing
from graphprof.core.roofline import Roofs, dtype_of, split_ops, split_path
from graphprof.meters.dispatch import watch_ops
from graphprof.meters.explain import roofs

MS = 1_000_000
ROOF = Roof("cpu", "float32", 1, macs_per_s=50e9, bytes_per_s=10e9)
# At the roofs, each of the first two takes 10 ms.
PRODUCT = OpCount("mm", "float32[1000, 1000]", 1, 500_000_000, 0, moved_bytes=10_000_000)
ADD = OpCount("add", "float32[8000000]", 1, 0, 8_000_000, moved_bytes=100_000_000)
TINY = OpCount("add", "float32[4]", 1000, 0, 4000, moved_bytes=48_000)


def path(*counts, python_ms=0, wait_ms=0, calls=1, node=0, parent=-1, **op_ms):
    """Metered once, and explained and timed in `calls` calls that each take the given times."""
    op_calls = {name: sum(op.calls for op in counts if op.name == name) or 1 for name in op_ms}
    ops = tuple(OpTime(name, calls * op_calls[name], round(calls * ms * MS)) for name, ms in op_ms.items())
    parts = sum(op.ns for op in ops), calls * python_ms * MS, calls * wait_ms * MS
    computing = tuple(op for op in counts if op.macs or op.other_flops)
    return Path(
        parent,
        node,
        timing=Timing(calls, total_ns=sum(parts), net_ns=sum(parts), critical_ns=sum(parts)),
        metering=Metering(1, computing, moves=tuple(op for op in counts if op not in computing)),
        explanation=Explanation(calls, op_ns=parts[0], python_ns=parts[1], wait_ns=parts[2], ops=ops),
    )


def report(root, roof=ROOF, flops_per_mac=2, **stages):
    children = [replace(stage, parent=0, node=at + 1) for at, stage in enumerate(stages.values())]
    total_ns = sum(one.timing.net_ns for one in (root, *children))
    nodes = Node("app", "App", tuple(range(1, len(stages) + 1))), *(Node(name, "Model") for name in stages)
    paths = replace(root, timing=replace(root.timing, total_ns=total_ns)), *children
    recording = Recording(nodes, (0,), paths, root.timing.calls, 1, flops_per_mac=flops_per_mac, roofs=(roof,))
    return graphprof.Report(recording)


def pipeline(**options):
    return report(path(python_ms=5), dense=path(PRODUCT, mm=20), wide=path(ADD, add=40), **options)


@pytest.mark.parametrize(
    ("explained", "bound", "roof_pct"),
    [
        (path(PRODUCT, mm=12.5), "compute", 80),
        (path(PRODUCT, mm=12.5, calls=7), "compute", 80),
        (path(ADD, add=20), "memory", 50),
        (path(OpCount("cat", "float32[9]", 1, 0, 0, moved_bytes=10**8), cat=20), "memory", 50),
        (path(TINY, add=4.8), "overhead", 0.1),
        (path(PRODUCT, mm=10, python_ms=30), "python", 25),
        (path(PRODUCT, mm=10, python_ms=10, wait_ms=30), "waiting", 20),
        (path(TINY, add=2, python_ms=4), "overhead", 0.08),  # With the lines that call it.
        (path(view=0.002), "overhead", None),
        (path(ADD, add=4), "memory", 100),  # From a cache.
        (path(ADD, add=1000, python_ms=1), None, 1000 / 1001),  # Far below both roofs.
        (path(ADD, add=200), "memory", 5),  # With page faults.
        (path(replace(ADD, calls=100), add=200), None, 5),
        (path(PRODUCT, mm=200), None, 5),
        (path(TINY, add=5000), None, 0.000096),
        (path(replace(ADD, known=False), add=20), None, None),
        (path(replace(ADD, moved_bytes=None), add=20), None, None),
        (path(replace(ADD, device="cuda:0"), add=20), None, None),
        (path(replace(ADD, outside=True), add=20), None, None),
        (path(replace(PRODUCT, name="onnx.MatMul", moved_bytes=None), python_ms=20), None, None),
        (Path(-1, 0), None, None),
    ],
)
def test_the_cause_that_dominates_and_the_share_of_the_roof(explained, bound, roof_pct):
    split = split_path(explained, Roofs([ROOF]))
    assert (split.bound, split.roof_pct) == (bound, pytest.approx(roof_pct))
    assert split.ns == pytest.approx(explained.timing.net_ns)


def test_large_and_small_calls_of_one_op_share_its_time():
    (op,) = split_ops(path(ADD, TINY, add=30), Roofs([ROOF]))
    assert (op.split.memory, op.split.overhead) == pytest.approx((20 * MS, 10 * MS))


def test_a_slow_dtype_has_its_own_roof_for_products_alone():
    both = Roofs([ROOF, replace(ROOF, dtype="float16", macs_per_s=1e9)])
    product, add = (replace(op, output_shape="float16[9]") for op in (PRODUCT, ADD))
    splits = [op.split for op in split_ops(path(product, add, mm=1000, add=20), both)]
    assert [(split.bound, split.roof_pct) for split in splits] == [("compute", 50), ("memory", 50)]
    names = ["quantized.linear_dynamic", "quantized.linear_dynamic_fp16", "_int_mm", "_weight_int8pack_mm"]
    assert [dtype_of(replace(PRODUCT, name=name)) for name in names] == ["int8", "float32", "int8", "float32"]


def test_roofs_that_disagree_are_unknown():
    assert Roofs([ROOF, replace(ROOF, macs_per_s=55e9)]).of("cpu", "float32").macs_per_s == 55e9
    assert Roofs([ROOF, replace(ROOF, bytes_per_s=90e9)]).of("cpu", "float32") is None
    assert Roofs([replace(ROOF, bytes_per_s=0.0)]).of("cpu", "float32") is None


def test_a_row_has_the_cause_of_all_that_it_hides():
    whole = pipeline()
    columns = ["bound", "roof_pct", "moved_bytes"]
    rows = whole.table(columns=columns).to_dict()
    assert [rows[id] for id in columns] == [["python", "compute", "memory"], [None, 50, 25], [11e7, 1e7, 1e8]]
    top = whole.table(columns=columns, depth=0).to_dict()
    assert (top["bound"], top["roof_pct"]) == (["memory"], [pytest.approx(100 * 20 / 65)])
    assert whole.focus("dense").totals.bound == "compute"
    assert "compute" in whole.table(columns=columns).render("latex")


def test_the_figures_survive_saving_merging_and_comparing(tmp_path):
    pipeline().save(tmp_path / "report.json")
    merged = graphprof.merge([graphprof.load(tmp_path / "report.json"), pipeline(flops_per_mac=2)])
    for totals in (merged.totals, pipeline(flops_per_mac=1).totals):
        assert (totals.bound, totals.moved_bytes, totals.roof_pct) == ("memory", 11e7, pytest.approx(100 * 20 / 65))
    apart = graphprof.merge([pipeline(), pipeline(roof=replace(ROOF, macs_per_s=9e12))]).totals
    assert (apart.bound, apart.roof_pct, apart.moved_bytes) == (None, None, 11e7)
    variants = {"a": pipeline(), "b": report(path(PRODUCT, mm=10))}
    compared = graphprof.compare(variants, columns=["bound", "roof_pct", "moved_bytes"]).to_dict()
    assert (compared["bound"], compared["moved_bytes"]) == (["memory", "compute"], [11e7, 1e7])


def test_a_node_moves_what_the_ops_below_it_move():
    model = nn.Sequential(nn.Embedding(1000, 8), nn.Linear(8, 2))
    counted = graphprof.summary(model, torch.zeros(3, dtype=torch.int64))
    lookup, product = 8 * 3 + 4 * 2 * 24, 4 * (24 + 16 + 2 + 6)
    assert counted.table(columns="moved_bytes").to_dict()["moved_bytes"] == [lookup + product, lookup, product]
    assert counted.table("ops", columns="moved_bytes").to_dict()["moved_bytes"] == [lookup, product]
    assert (counted.totals.bound, counted.totals.roof_pct) == (None, None)


def test_bytes_that_were_not_counted_are_unknown():
    mixed = report(path(), own=path(ADD), onnx=path(replace(PRODUCT, moved_bytes=None)))
    assert dict(mixed.graph.nodes(data="moved_bytes")) == {"app": None, "own": 1e8, "onnx": None}
    old = graphprof.load(pathlib.Path(__file__).parent / "fixtures" / "format-2.json")
    assert old.totals.macs and not any(moved for _, moved in old.graph.nodes(data="moved_bytes"))
    assert old.totals.moved_bytes is None


def metered(dtype=torch.float32):
    return graphprof.summary(nn.Linear(4, 4).to(dtype), torch.ones(2, 4, dtype=dtype))._recording.paths


def test_measuring_changes_nothing_and_is_remembered():
    paths, seen = metered(torch.bfloat16), []
    roofs._peak_macs.cache_clear()
    before = torch.get_rng_state(), torch.get_num_threads()
    with watch_ops(lambda *call: seen.append(call)), torch.autocast("cpu"), torch.device("meta"):
        measured = roofs.roofs_for(paths)
        assert torch.is_grad_enabled() and torch.is_autocast_enabled("cpu")
    assert [(roof.dtype, roof.threads, roof.given) for roof in measured] == [
        (dtype, before[1], False) for dtype in ("bfloat16", "float32")
    ]
    assert not seen and torch.equal(torch.get_rng_state(), before[0]) and torch.get_num_threads() == before[1]
    assert roofs.roofs_for(paths) == measured


@pytest.mark.parametrize(("waits_s", "least"), [(0, 49e9), (0.005, 35e9), (0.06, 2e9)])
def test_threads_that_wait_for_a_busy_machine_do_not_make_the_roof(clock, monkeypatch, waits_s, least):
    def kernel(size):
        return lambda: clock.spend(waits_s + size**3 / 50e9), size**3

    monkeypatch.setattr(roofs, "time", types.SimpleNamespace(perf_counter=lambda: clock() / 1e9))
    assert least < roofs._peak_of(kernel, "cpu") < 50.1e9 and clock() < 0.6e9


def test_int8_has_a_roof_and_the_meta_device_none():
    quantized = path(replace(PRODUCT, name="quantized.linear"))
    assert [roof.dtype for roof in roofs.roofs_for([quantized])] == ["float32", "int8"]
    assert roofs.roofs_for([path(replace(PRODUCT, device="meta"))]) == ()


def test_given_roofs_count_two_flops_a_mac_and_go_to_the_accelerator():
    given = roofs.checked_roofs({"flops_per_s": {torch.float32: 2e12}, "bytes_per_s": 1e12})
    assert [(r.macs_per_s, r.bytes_per_s, r.given) for r in roofs.roofs_for(metered(), given)] == [(1e12, 1e12, True)]
    both = roofs.roofs_for([path(replace(PRODUCT, device="cuda:0"), ADD)], given)
    assert [(roof.device, roof.given) for roof in both] == [("cpu", False), ("cuda:0", True)]


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ((1e12, 1e12), "must be a dict"),
        ({"flops": 1e12}, "choose from: flops_per_s, bytes_per_s"),
        ({"flops_per_s": 1e12}, "lacks bytes_per_s"),
        ({"flops_per_s": 19.5, "bytes_per_s": 1e12}, "at least 1e6"),
        ({"flops_per_s": 1e12, "bytes_per_s": float("nan")}, "bytes_per_s in roofs must be a number"),
        ({"flops_per_s": {"fp16": 1e12}, "bytes_per_s": 1e12}, "choose from: float32, float16"),
        ({"flops_per_s": {"float16": 1e12}, "bytes_per_s": 1e12}, "needs a figure for 'float32'"),
    ],
)
def test_wrong_roofs_are_refused(given, message):
    with pytest.raises((TypeError, ValueError), match=message):
        roofs.checked_roofs(given)


def test_explain_holds_real_ops_against_given_roofs():
    """They are so low that any machine beats them."""
    slow = {"flops_per_s": 1e6, "bytes_per_s": 1e6}
    explained = graphprof.explain(nn.Linear(512, 512), torch.ones(512, 512), warmup=0, repeats=1, roofs=slow)
    ops = explained.table("ops", where="addmm").to_dict()
    assert (ops["bound"][0], ops["roof_pct"][0]) == ("compute", pytest.approx(100))
    assert ops["moved_bytes"][0] == 4 * (3 * 512 * 512 + 512)


def drawn(report, **options):
    """The lines and points by their labels, and all the text."""
    text = pytest.importorskip("matplotlib.text")
    figure = report.plot("roofline", **options)
    lines = {line.get_label(): line.get_xydata().tolist() for line in figure.axes[0].lines}
    return lines, " ".join(" ".join(one.get_text() for one in figure.findobj(text.Text)).split())


@pytest.mark.parametrize("flops_per_mac", [1, 2])
def test_the_plot_places_each_op_under_the_roofs(flops_per_mac):
    lines, text = drawn(pipeline(flops_per_mac=flops_per_mac))
    assert lines["dense: mm"] == [pytest.approx([50 * flops_per_mac, 25 * flops_per_mac])]
    assert lines["wide: add"] == [pytest.approx([0.08, 0.2])]
    assert lines["10.0 GB/s"][1] == pytest.approx([5 * flops_per_mac, 50 * flops_per_mac])
    assert "wide: add (67%)" in text and "dense: mm (33%)" in text and "cache" not in text
    assert {"dense", "wide"} < drawn(pipeline(), by="node")[0].keys()


def test_the_plot_says_what_it_leaves_out_and_what_beats_the_roof():
    lookup = OpCount("embedding", "float32[9]", 1, 0, 0, moved_bytes=10**7)
    _, text = drawn(report(path(ADD, lookup, add=6, embedding=2), replace(ROOF, given=True)))
    assert "in a cache" in text and "take 25%: embedding" in text and "given, not measured" in text


def test_the_plot_says_why_it_cannot_be_drawn():
    with pytest.raises(ValueError, match=r"graphprof\.explain"):
        graphprof.summary(nn.Linear(4, 4), torch.ones(4)).plot("roofline")
    with pytest.raises(ValueError, match="different roofs"):
        graphprof.merge([pipeline(), pipeline(roof=replace(ROOF, macs_per_s=9e12))]).plot("roofline")
    with pytest.raises(ValueError, match="choose from: cpu"):
        pipeline().plot("roofline", device="cuda:0")
    with pytest.raises(ValueError, match="from one report"):
        graphprof.compare({"a": pipeline(), "b": pipeline()}).plot("roofline")
