"""The rules that choose findings, on made-up recordings. The machine does 1 MAC and moves 1 byte in a nanosecond."""

import io
import re
import time
from dataclasses import dataclass, field
from html import unescape

import pytest
from helpers import AWKWARD_NAMES
from hypothesis import given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt
from msgspec.structs import replace
from rich.console import Console

import graphprof
from graphprof.core.recording import (
    Explanation,
    Gap,
    Generations,
    Metering,
    Node,
    OpCount,
    OpTime,
    Path,
    Patterns,
    Recording,
    Roof,
    Sample,
    Timing,
    Weight,
)

MS = 1_000_000
ROOFS = (Roof("cpu", "float32", 1, 1e9, 1e9), Roof("cpu", "float16", 1, 5e7, 1e9))


@dataclass
class Call:
    """A node's milliseconds by cause. Its ops run at half of their roof."""

    name: str
    children: list = field(default_factory=list)
    compute: float = 0
    memory: float = 0
    overhead: float = 0
    python: float = 0
    waiting: float = 0
    sorting: float = 0
    weights: float = 0  # In products that are bound by memory.
    mode: str = "eval"
    calls: int = 1
    beside: bool = False  # It ran beside a slower call.
    takes: str = "float32[8, 64]"
    gives: str = ""
    dtype: str = "float32"
    patterns: Patterns = field(default_factory=Patterns)
    generations: Generations = field(default_factory=Generations)

    @property
    def net_ns(self):
        ops = self.compute + self.memory + self.overhead + self.sorting + self.weights
        return round(MS * (ops + self.python + self.waiting))

    @property
    def total_ns(self):
        return self.net_ns + sum(child.total_ns for child in self.children if not child.beside)

    def ops(self):
        peak = next(roof.macs_per_s for roof in ROOFS if roof.dtype == self.dtype) / 1e9
        listed = [  # Name, calls, milliseconds, and the MACs and bytes of each nanosecond.
            ("mm", 1, self.compute, peak / 2, 0.001),
            ("add", 1, self.memory, 0, 0.5),
            ("addmm", 1, self.weights, 0.1, 0.5),
            ("neg", round(self.overhead * 500), self.overhead, 0, 0.001),
            ("sort", 1, self.sorting, 0, 0.01),
        ]
        for name, calls, ms, macs, moved in listed:
            if ns := round(ms * MS):
                count = OpCount(name, f"{self.dtype}[8]", calls, round(ns * macs), 0, moved_bytes=round(ns * moved))
                yield count, OpTime(name, calls, ns)


def plain(name, children=(), **figures):
    return Call(name, list(children), mode="", **figures)


def made_up(root, explained=True, timed=True, **others):
    calls, paths = [(root, -1)], []
    for at, (call, parent) in enumerate(calls):
        calls += [(child, at) for child in call.children]
        counts, times = tuple(count for count, _ in call.ops()), tuple(one for _, one in call.ops())
        python_ns, wait_ns, seen = round(call.python * MS), round(call.waiting * MS), not call.beside
        samples = (
            Sample("deepcopy", "copy.py", 128, python_ns=python_ns, count=30),
            Sample("recv", "socket.py", 7, wait_ns=wait_ns, count=30),
        )
        timing = Timing(call.calls, 0, call.total_ns, call.net_ns, call.net_ns * seen, call.total_ns * seen)
        explanation = Explanation(
            calls=call.calls,
            op_ns=sum(one.ns for one in times),
            python_ns=python_ns,
            wait_ns=wait_ns,
            ops=times,
            samples=tuple(sample for sample in samples if sample.python_ns or sample.wait_ns),
        )
        metering = Metering(call.calls, counts, 0, 0, call.takes, call.gives, patterns=call.patterns)
        path = Path(
            parent,
            at,
            timing=replace(timing, generations=call.generations) if timed else Timing(),
            metering=replace(metering, generations=call.generations),
            explanation=explanation if explained else Explanation(),
        )
        paths.append(path)
    nodes = [
        Node(call.name, "Layer", tuple(i for i, (_, up) in enumerate(calls) if up == at), mode=call.mode)
        for at, (call, _) in enumerate(calls)
    ]
    weights = [
        Weight((f"{node.name}.w",), (at,), "trainable", "float32[8]", 8, 32)
        for at, node in enumerate(nodes)
        if node.mode
    ]
    figures = tuple(paths), int(timed), 1, tuple(weights)
    return graphprof.Report(Recording(tuple(nodes), (0,), *figures, roofs=ROOFS, **others))


def found(report, *fields):
    def read(finding, name):
        value = getattr(finding, name)
        return round(value) if isinstance(value, float) else value

    return [tuple(read(one, name) for name in fields or ("node", "cause", "share_pct")) for one in report.findings]


@pytest.mark.parametrize(
    ("kind", "cause", "words"),
    [
        ("compute", "compute", "is bound by compute, mostly mm, at 50% of this machine's float32 peak. A smaller"),
        ("memory", "memory", "mostly add: 40.0 MB moved in a run, at 50% of this machine's bandwidth. Fusing"),
        ("weights", "memory", "at 50% of this machine's bandwidth. Smaller weights or a larger batch"),
        ("overhead", "overhead", "small ops, mostly neg: 40,000 in a run, at 2.00 us each with"),
        ("python", "python", "with the most in deepcopy (copy.py:128)."),
        ("waiting", "waiting", "is waiting, off the processor, with the most in recv (socket.py:7)."),
        ("sorting", "compute", "is in large ops that no roof explains, mostly sort."),
    ],
)
def test_each_cause_is_told_with_its_evidence(kind, cause, words):
    report = made_up(plain("app", [Call("slow", **{kind: 80}), Call("other", compute=15)], python=5))
    assert found(report) == [("slow", cause, 80), ("other", "compute", 15)]
    assert report.findings[0].text.startswith("slow: 80% of the latency ") and words in report.findings[0].text
    assert all(len(re.findall(r"\.(?: [A-Z]|$)", one.text)) == 2 for one in report.findings)


def test_a_slow_dtype_is_named():
    assert (
        "float16 peak. That peak is 20 times lower" in made_up(Call("net", compute=9, dtype="float16")).findings[0].text
    )


def test_at_most_five_largest_first():
    report = made_up(plain("app", [Call(name, waiting=ms) for ms, name in enumerate("abcdefg", 20)]))
    assert found(report, "node") == [(name,) for name in "gfedc"]


def test_one_stage_does_not_take_every_place():
    large = Call("large", compute=20, memory=19, waiting=18, sorting=17, python=15)
    assert found(made_up(plain("app", [large, Call("small", compute=11)])), "share_pct") == [(20,), (19,), (18,), (11,)]


def test_ops_that_were_not_metered_are_not_called_slow():
    recording = made_up(Call("net", compute=9))._recording
    unmetered = replace(recording, paths=(replace(recording.paths[0], metering=Metering()),), metered_runs=0)
    assert "is in ops, mostly mm. A run inside profiler.metering()" in graphprof.Report(unmetered).findings[0].text


def test_times_in_doubt_give_shares_in_doubt():
    report = made_up(Call("net", compute=9), gaps=(Gap("cached_answer", "net", "In doubt.", (), ("time",)),))
    assert report.findings[0].text.startswith("net: about 100% of the latency")


def test_what_the_run_did_not_wait_for_is_no_finding():
    report = made_up(plain("app", [Call("long", waiting=50), Call("short", compute=45, beside=True)]))
    assert found(report) == [("long", "waiting", 100)]


def test_runs_that_were_only_explained_do_not_speak_of_latency():
    report = made_up(plain("app", [Call("a", waiting=75), Call("b", compute=25)]), timed=False)
    assert found(report) == [("a", "waiting", 75), ("b", "compute", 25)]
    assert "75% of the explained time" in report.findings[0].text


def blocks(prefix, **mlp):
    def block(name):
        return Call(name, [Call(f"{name}.attn", memory=1), Call(f"{name}.mlp", **mlp)])

    return Call(prefix, [block(f"{prefix}.{at}") for at in range(8)])


def test_repeated_blocks_are_one_finding():
    report = made_up(Call("net", [blocks("h", compute=9), Call("head", python=20)]))
    assert found(report) == [("h", "compute", 72), ("head", "python", 20)]
    assert "72% of the latency, chiefly in h.0..7.mlp (x8), is" in report.findings[0].text


def test_a_stage_is_named_unless_one_distinct_layer_has_the_cause():
    encoder = Call("encoder", [blocks("encoder.h", compute=7), Call("encoder.pool", python=16)])
    decoder = Call("decoder", [Call("decoder.out", memory=19), Call("decoder.norm", compute=1)])
    assert found(made_up(plain("app", [encoder, decoder]))) == [
        ("encoder", "compute", 56),
        ("decoder", "memory", 19),
        ("encoder.pool", "python", 16),
    ]


def test_a_cause_that_is_spread_out_belongs_to_the_model():
    assert found(made_up(Call("net", [Call(name, compute=5) for name in "abcdefghijklmnopqrst"]))) == [
        ("net", "compute", 100)
    ]


def test_many_like_stages_count_together():
    forest = plain("forest", [plain(f"tree{at}", python=1) for at in range(60)])
    report = made_up(plain("app", [forest, Call("net", compute=40)]))
    assert found(report) == [("forest", "python", 60), ("net", "compute", 40)]
    assert "tree0..59 (x60)" in report.findings[0].text


def test_the_python_round_tiny_ops_is_overhead():
    report = made_up(Call("net", overhead=40, python=60))
    assert found(report) == [("net", "overhead", 100)] and "20,000 in a run, at 5.00 us" in report.findings[0].text


STEPS = Generations(counted=1, local=1, decode_ns=60 * MS, decode_steps=2, decode_moved_bytes=30 * MS, decode_macs=8)


def generator(**figures):
    return Call("lm", [Call("lm.encoder", memory=12), Call("lm.decoder", calls=3, **figures)], generations=STEPS)


@pytest.mark.parametrize(
    ("figures", "words", "rest"),
    [
        (
            {"weights": 45, "overhead": 15, "compute": 28},
            "memory: each step reads the weights again, and moves 15.0 MB in 30.0 ms, at 50% of this machine's",
            [("lm.decoder", "compute", 28), ("lm.encoder", "memory", 12)],
        ),
        ({"weights": 22, "overhead": 66}, "the overhead", [("lm.decoder", "overhead", 21), ("lm", "memory", 19)]),
        (
            {"compute": 88},
            "compute: each step does 4 MACs in 30.0 ms",
            [("lm.decoder", "compute", 28), ("lm.encoder", "memory", 12)],
        ),
    ],
)
def test_decoding_is_one_finding_with_all_of_its_time(figures, words, rest):
    report = made_up(generator(**figures))
    assert report.findings[0].text.startswith(f"lm: 60% of the latency is decoding, bound by {words}")
    assert report.findings[0].cause in words and found(report)[1:] == rest


def test_slow_python_between_steps_is_told_by_its_function():
    first = made_up(generator(weights=28, python=60)).findings[0]
    assert first.cause == "python" and "deepcopy" in first.text


def test_the_python_round_unseen_kernels_is_not_blamed():
    report = made_up(Call("net", python=90, sorting=5), gaps=(Gap("mkldnn", "net", "Unseen.", ("compute",)),))
    assert found(report, "cause") == [("compute",)] and "computing outside torch's ops" in report.findings[0].text


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("socket.py", "torch/nn/modules/linear.py", "as for the GIL"),
        ("sort", "max_pool2d", "channels_last"),
        ("sort", "compiled kernels", "uncompiled"),
        ("addmm", "convolution", "Fusing"),
    ],
)
def test_the_remedy_suits_the_op_or_the_function(old, new, words, tmp_path):
    report, file = made_up(Call("net", waiting=30, sorting=30, weights=30)), tmp_path / "report.json"
    report.save(file)
    file.write_text(file.read_text().replace(f'"{old}"', f'"{new}"'))
    assert words not in str(report) and words in str(graphprof.load(file))


def test_a_layer_that_is_named_by_a_number_gets_its_type():
    assert made_up(Call("net", [Call("1", compute=9)])).findings[0].text.startswith("1 (Layer): 100% of")


def test_the_prefill():
    prompt = Generations(counted=1, local=1, followed=1, prefill_ns=90 * MS)
    for takes, remedy in {"int64[1, 900]": "A shorter prompt", "float32[1, 80, 3000]": "A smaller model"}.items():
        (finding,) = made_up(Call("lm", compute=100, generations=prompt, takes=takes)).findings
        assert f"the prefill is 90% of its time. {remedy}" in finding.text


def test_a_function_with_only_part_of_the_time_is_told_with_its_share():
    recording = made_up(Call("net", python=80, compute=20))._recording
    samples = tuple(Sample(name, "a.py", 1, python_ns=ms * MS, count=30) for name, ms in (("f", 50), ("g", 30)))
    path = replace(recording.paths[0], explanation=replace(recording.paths[0].explanation, samples=samples))
    assert "the most (50% of the latency) in f " in graphprof.Report(replace(recording, paths=(path,))).findings[0].text


INDEPENDENT = Patterns(independent_loops=1)


def loop(patterns=INDEPENDENT, takes="float32[1, 64]", calls=32, given="str", others=(), **figures):
    scorer = Call("scorer", calls=calls, takes=takes, patterns=patterns, **(figures or {"overhead": 30, "weights": 40}))
    return plain("app", [scorer, Call("rest", compute=30), *others], takes=given)


def test_a_loop_takes_all_of_its_calls_time():
    report = made_up(loop())
    assert found(report, "node", "cause", "share_pct", "kind")[0] == ("scorer", "overhead", 70, "loop")
    assert found(report)[1:] == [("rest", "compute", 30)]
    assert "32 calls in a loop in app, with one item each. One call on a batch" in report.findings[0].text
    assert found(made_up(loop(waiting=70)), "cause", "kind")[0] == ("waiting", "loop")


def test_a_loop_over_python_values_needs_a_call_for_each_item():
    assert ("loop",) in found(made_up(loop(Patterns(), "str", given="list[32]")), "kind")
    assert ("loop",) in found(made_up(loop(Patterns(), "str", others=[Call("search", gives="list[32]")])), "kind")
    assert ("loop",) not in found(made_up(loop(Patterns(), "str", given="list[5]")), "kind")


@pytest.mark.parametrize(
    "root",
    [
        loop(Patterns(chained_loops=1), given="list[32]"),
        loop(others=[Call("step", calls=32, patterns=Patterns(chained_loops=1))]),
        loop(takes="float32[16, 64]"),
        loop(calls=3),
        loop(compute=70),
        loop(memory=70),
        loop(overhead=2),
    ],
    ids=["chained", "beside a chain", "batches", "few calls", "at the peak", "large activations", "slight"],
)
def test_loops_that_a_batch_would_not_help(root):
    assert ("loop",) not in found(made_up(root), "kind")


def test_reports_that_were_not_explained_give_what_they_can():
    assert found(made_up(loop(), explained=False)) == [("scorer", "overhead", 70)]
    (counted,) = made_up(loop(weights=150), explained=False, timed=False).findings
    assert counted.share_pct is None and "50% of the counted work" in counted.text
    assert made_up(plain("app", [Call("slow", waiting=99)]), explained=False).findings == ()


@pytest.mark.parametrize(("padded", "kind"), [(75, "padding"), (40, "bottleneck")])
def test_padding(padded, kind):
    mask = Patterns(positions=100, padded_positions=padded)
    report = made_up(
        plain("app", [Call("bert", [Call("bert.body", compute=60, patterns=mask)], waiting=40, patterns=mask)])
    )
    assert found(report, "share_pct", "kind") == [(60, kind), (40, "bottleneck")]
    assert ("75% padding" in report.findings[0].text) == (kind == "padding")


def careless(mode="train", **counts):
    patterns = Patterns(**{"autograd_ops": 12, "training_ops": 2, **counts})
    stages = [
        Call(name, [Call(f"{name}.drop", memory=1, patterns=patterns)], compute=13, mode=mode) for name in "abcdefg"
    ]
    return plain("app", stages)


def test_autograd_and_training_mode_are_told_once_and_always():
    report = made_up(careless())
    assert found(report, "node", "share_pct", "kind")[3:] == [("a", 7, "training"), ("a", None, "autograd")]
    assert "autograd recorded 12 ops in a run (and more in b, c, d and 3 more)" in report.findings[4].text


def test_training_is_no_mistake():
    for report in (
        made_up(careless(backward_ops=1)),
        made_up(careless(), optimizer_bytes=8),
        made_up(careless(), configuration=(("mode", "train"),)),
        made_up(careless("eval", autograd_ops=0)),
    ):
        assert set(found(report, "kind")) == {("bottleneck",)}


TIMES = st.dictionaries(st.sampled_from(["compute", "memory", "overhead", "python", "waiting"]), st.integers(0, 50))
PATTERNS = st.sampled_from([Patterns(), INDEPENDENT, Patterns(positions=4, padded_positions=3), Patterns(1, 0, 1)])
TREES = st.recursive(
    st.just([]), lambda below: st.lists(st.tuples(TIMES, PATTERNS, st.sampled_from(["", "train"]), below), max_size=4)
)


@settings(max_examples=60, deadline=None)
@given(TREES)
def test_no_time_is_claimed_twice(tree):
    def calls(prefix, count, specs):
        return [
            Call(name, calls(name, 4 * count, below), mode=mode, calls=count, takes="str", patterns=patterns, **times)
            for at, (times, patterns, mode, below) in enumerate(specs)
            for name in [f"{prefix}.{at}"]
        ]

    report = made_up(Call("net", calls("net", 4, tree), python=1))
    shares = [finding.share_pct or 0 for finding in report.findings]
    assert len(shares) <= 5 and sum(shares) < 100.001 and shares == sorted(shares, reverse=True)
    assert all(one.node in report.nodes and one.text.startswith(f"{one.node}: ") for one in report.findings)


@pytest.fixture
def report():
    return made_up(plain("app", [Call("a", waiting=75), Call("b", compute=25)]))


def test_findings_outlive_saving_merging_and_focus(report, tmp_path):
    report.save(tmp_path / "report.json")
    assert graphprof.load(tmp_path / "report.json").findings == report.findings
    assert graphprof.merge([report, report]).findings == report.findings
    assert found(report.focus("b")) == [("b", "compute", 100)]


def test_a_real_wait_is_found_and_compared():
    class Client:
        def predict(self, seconds):
            time.sleep(seconds)

    slow, quick = (graphprof.explain(Client(), seconds, warmup=0, repeats=1) for seconds in (0.2, 0.1))
    assert ("Client", "waiting") in found(slow, "node", "cause")
    assert len(graphprof.compare({"slow": slow, "quick": quick}, columns=["wait_s"])) == 2


def test_the_page_opens_with_them(report, browser, tmp_path):
    report.save(tmp_path / "report.html")
    shown = browser((tmp_path / "report.html").as_uri(), lambda page: page.locator("#answer li").all_inner_texts())
    assert shown == [finding.text for finding in report.findings]


def test_the_page_of_an_explained_report_has_its_ops_and_functions(report, browser, tmp_path):
    def first_cells(page):
        return [page.locator(f"#why table >> nth={at}").locator("td").first.inner_text() for at in (0, 1)]

    report.save(tmp_path / "report.html")
    assert browser((tmp_path / "report.html").as_uri(), first_cells) == ["mm", "recv"]
    assert "<h2>Ops" not in made_up(Call("net", compute=9), explained=False).render("page")
    assert "<h2>Ops" not in made_up(Call("net", waiting=9)).render("page")


def explained_and_timed(call, timed_ms):
    recording = made_up(call)._recording
    ns = timed_ms * MS
    return graphprof.Report(replace(recording, paths=(replace(recording.paths[0], timing=Timing(1, 0, *[ns] * 4)),)))


@pytest.mark.parametrize(("timed_ms", "op_s", "roof_pct"), [(50, 0.05, 80), (200, 0.08, 50)])
def test_op_times_never_exceed_the_latency(timed_ms, op_s, roof_pct):
    table = explained_and_timed(Call("net", compute=80), timed_ms).table("ops").to_dict()
    assert (table["time_s"], table["roof_pct"]) == (pytest.approx([op_s]), pytest.approx([roof_pct]))


def test_the_samplers_cost_comes_out_of_python_and_not_of_a_sleep():
    totals = explained_and_timed(plain("app", python=55, waiting=50), 100).totals
    assert (totals.python_s, totals.wait_s) == (0.05, 0.05)


def test_a_roofline_without_ops_says_so():
    pytest.importorskip("matplotlib")
    with pytest.raises(ValueError, match="ran no torch op"):
        made_up(Call("net", waiting=9)).plot("roofline")


def test_findings_come_first_for_people(report):
    first, second = (finding.text for finding in report.findings)
    for text in (str(report), str(report.table("flat")), report.summary(True), report.summary(True, tablefmt="github")):
        assert text.startswith(f"1. {first}\n2. {second}\n\n") and "costliest" not in text
    console = Console(file=io.StringIO(), force_terminal=True, width=60, color_system=None)
    console.print(report)
    assert " ".join(console.file.getvalue().split()).startswith(f"1. {first} 2. {second} ")
    for html in (report._repr_html_(), report.render("page")):
        assert html.index(f"<ol><li><b>a:</b>{first[2:]}</li>") < html.index("<table")


def test_data_and_papers_stay_clean(report):
    for form in ("csv", "tsv"):
        assert "latency" not in report.table().render(form)
    assert "usually" not in str(report.table("ops"))
    assert "usually" not in re.sub(r"(?m)^%.*", "", report.table().render("latex_booktabs"))


def test_findings_go_into_latex_when_asked(compile_latex):
    table = made_up(plain("app", [Call("a_$1", waiting=75), Call("b", compute=25)])).table()
    text, log = compile_latex(table.render("latex_booktabs", findings=True))
    assert "$1: 75% of the latency is waiting" in " ".join(text.split()) and "Overfull" not in log


@pytest.mark.parametrize("name", [*AWKWARD_NAMES, "# big", "- item", "+ item", "1. one", "> quote", "@team", "#12"])
def test_a_name_in_a_finding_stays_text(name):
    report = made_up(plain("app", [Call(name, waiting=75), Call("b", compute=25)]))
    markdown = report.summary(True, tablefmt="github")
    for html in (MarkdownIt("commonmark").render(markdown), report._repr_html_(), report.render("page")):
        item = re.sub("<!-- -->|</?b>", "", re.search(r"<ol>\s*<li>(.*?)</li>", html, re.DOTALL)[1])
        assert "<" not in item and unescape(item) == report.findings[0].text
    assert not re.search(r"@\w|(?<!&)#\d", markdown)
