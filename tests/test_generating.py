"""Generations that a loop of the user's or a remote model reports, and what reports do with them."""

import json
import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch
from helpers import column
from mock_openai import PREFILL_S, TOKEN_S, WORDS, serving
from simulated import SimulatedGpu

import graphprof

TIMES = "first_token_s", "prefill_s", "decode_s", "tokens_per_s"


class Writer(torch.nn.Module):
    """Spends a second on each token that it reads."""

    def __init__(self, spend=lambda seconds: None):
        super().__init__()
        self.spend, self.head = spend, torch.nn.Linear(4, 4)

    def forward(self, tokens):
        self.spend(tokens)
        return self.head(torch.ones(tokens, 4))

    def stream(self, prompt, new):
        with graphprof.generating(prompt) as generation:
            for step in range(new):
                self(1 if step else prompt)
                generation.step()
                generation.kv_bytes = 100 * (prompt + step)
                yield step

    def generate(self, prompt, new):
        with graphprof.generating(prompt) as generation:
            for step in range(new):
                self(1 if step else prompt)
                generation.step()
            generation.kv_bytes = 100 * (prompt + new - 1)


class Pipeline:
    def __init__(self, writer):
        self.writer = writer

    def predict(self, prompt=6, new=3):
        self.writer.generate(prompt, new)


def row(report, *metrics, node="writer"):
    table = report.table("generation", columns=metrics).to_dict()
    return tuple(table[metric][table["name"].index(node)] for metric in metrics)


def profiled(clock, *args):
    return graphprof.profile(Pipeline(Writer(clock.spend)), args, repeats=2, clock=clock)


@pytest.mark.parametrize("method", ["generate", "stream"])
def test_a_loop_of_ones_own(clock, method):
    report = graphprof.profile(Writer(clock.spend), (6, 3), method=method, name="writer", repeats=2, clock=clock)
    assert row(report, "prompt_tokens", "new_tokens", *TIMES) == (6, 3, 6, 6, 2, 1)
    assert row(report, "prefill_macs", "decode_macs", "kv_bytes") == (6 * 16, 2 * 16, 800)
    decoding = report._recording.paths[0].metering.generations
    assert (decoding.decode_steps, decoding.decode_moved_bytes) == (2, 2 * 4 * (4 + 4 + 16 + 4 + 4))


def test_without_a_profiler_nothing_is_recorded_and_bad_counts_are_refused():
    with graphprof.generating(3) as generation:
        assert not generation.is_recorded
        with pytest.raises(ValueError, match="tokens"):
            generation.step(-1)
    with pytest.raises((TypeError, ValueError), match="prompt_tokens"), graphprof.generating("three"):
        pass


def test_the_default_report_tells_the_phases_apart(clock):
    report = profiled(clock)
    assert report.table(depth=1).to_dict()["decode_s"] == [None, 2]
    line = "Generation by writer: 6 prompt tokens, 3 new, the first after 6.00 s, then 1 tokens/s, KV cache 800 B"
    assert line in str(report).replace("1.00 tokens", "1 tokens")


def test_a_report_without_generations_says_so():
    with pytest.raises(ValueError, match="no model generated"):
        graphprof.summary(Writer(), 3).table("generation")


def test_saving_merging_focusing_and_comparing(clock, tmp_path):
    short, long = profiled(clock, 2, 2), profiled(clock, 6, 4)
    long.save(tmp_path / "long.json")
    long = graphprof.load(tmp_path / "long.json")
    metrics = ["new_tokens", "prefill_s", "decode_s", "prefill_macs", "kv_bytes"]
    assert row(long.focus("writer"), *metrics) == row(long, *metrics) == (4, 6, 3, 96, 900)
    assert row(graphprof.merge([short, long]), *metrics) == (3, 4, 2, 64, 600)
    assert graphprof.compare({"short": short, "long": long}, columns=metrics).to_dict()["prefill_s"] == [2, 6]
    swept = graphprof.sweep(lambda prompt: profiled(clock, prompt), prompt=[2, 4], columns=["first_token_s"])
    assert swept.to_dict()["first_token_s"] == [2, 4]


def test_latex(clock, compile_latex):
    text, log = compile_latex(profiled(clock).table("generation").render("latex"))
    assert {"writer", "Prefill", "KV"} <= set(text.split())
    assert "Overfull" not in log


def test_the_tokens_of_format_2_are_kept(tmp_path):
    path = {"parent": -1, "node": 0, "timing": {"calls": 2}, "tokens": {"generations": 2, "prompt": 8, "new": 6}}
    saved = {"format": "graphprof", "version": 2, "nodes": [{"name": "writer", "type": "Llm"}], "roots": [0]}
    (tmp_path / "old.json").write_text(json.dumps({**saved, "paths": [path]}))
    assert row(graphprof.load(tmp_path / "old.json"), "prompt_tokens", "new_tokens", "decode_s") == (4, 3, None)


def test_a_run_in_flight_leaves_the_means_alone(clock):
    pipeline, reports = Pipeline(Writer(clock.spend)), []
    with graphprof.Profiler(pipeline, clock=clock) as profiler:
        pipeline.predict()
        stream = pipeline.writer.stream(6, 3)
        next(stream)
        reports.append(profiler.report())
        stream.close()
    assert row(reports[0], "new_tokens", *TIMES) == (3, 6, 6, 2, 1)


def test_phases_follow_the_device_without_waiting_for_it(clock, monkeypatch):
    gpu = SimulatedGpu(clock, monkeypatch, "cuda", count=1)

    class Busy(Pipeline):
        def predict(self):
            gpu.launch(100)
            super().predict()
            gpu.synchronize()

    pipeline = Busy(Writer(lambda seconds: gpu.launch(seconds)))  # A kept method would become a node.
    pipeline.writer.register_buffer("on_device", gpu.tensor())
    with graphprof.Profiler(pipeline, clock=clock, device="cuda") as profiler:
        pipeline.predict()
        assert gpu.waits == 1
    assert row(profiler.report(), *TIMES) == pytest.approx((6, 6, 2, 1), rel=1e-3)


pooled_writer = Writer()


def write_in_worker():
    pooled_writer.generate(6, 3)


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="this system cannot fork")
def test_a_generation_in_another_process():
    class Service:
        def predict(self):
            pool.submit(write_in_worker).result(600)

    with ProcessPoolExecutor(1, mp_context=multiprocessing.get_context("fork")) as pool:
        report = graphprof.profile(Service(), repeats=2, warmup=0)
    table = report.table("generation").to_dict()
    assert [table[metric] for metric in ("new_tokens", "prefill_macs", "kv_bytes")] == [[3], [96], [800]]
    assert 0 < table["prefill_s"][0] + table["decode_s"][0] <= column(report, "mean_s")[table["name"][0]]


class Remote:
    """Each item takes a second to come. The last has the counts."""

    def __init__(self, clock):
        self.clock = clock

    def stream(self, words, **counts):
        for item in [*words, counts]:
            self.clock.spend(isinstance(item, str))
            yield item


def read_usage(usage, item):
    usage.is_content = isinstance(item, str) and item != ""
    for field, count in item.items() if isinstance(item, dict) else ():
        setattr(usage, field, count)


graphprof.register_adapter(Remote, read_usage=read_usage)


@pytest.mark.parametrize(
    ("words", "counts", "reader_s", "expected"),
    [
        (["", "a", "b", "c"], {"new_tokens": 3}, 0, (2, None, 2, 1)),
        (["a", "b", "c"], {"new_tokens": 7}, 0.5, (1, None, 3, 2)),
        (["a", "b", "c"], {"new_tokens": 3}, 100, (1, None, None, None)),
        (["a", "b", "c"], {}, 0, (1, None, 2, None)),
        (["a", "b", "c"], {"new_tokens": 53, "reasoning_tokens": 50}, 0, (1, None, 2, 1)),
        (["a", "b", "c"], {"new_tokens": 3, "reasoning_tokens": 2}, 0, (1, None, 2, 1)),
        (["a b c"], {"new_tokens": 3}, 0, (None,) * 4),
        (["a", "b"], {"new_tokens": float("nan"), "prompt_tokens": 10**30}, 0, (1, None, 1, None)),
    ],
    ids=["plain", "a quick reader", "a slow one", "no counts", "hidden reasoning", "shown", "one piece", "nonsense"],
)
def test_a_stream_shows_what_it_can(clock, words, counts, reader_s, expected):
    with graphprof.Profiler(remote := Remote(clock), name="writer", clock=clock) as profiler:
        for _ in remote.stream(words, **counts):
            clock.spend(reader_s)
    assert row(profiler.report(), *TIMES) == expected


def test_a_stream_that_is_dropped_counts_as_far_as_it_was_read(clock):
    with graphprof.Profiler(remote := Remote(clock), name="writer", clock=clock) as profiler:
        for word in remote.stream("abcdef"):
            if word == "c":
                break
    assert row(profiler.report(), "new_tokens", *TIMES) == (None, 1, None, 2, None)


@pytest.fixture
def url(clock, monkeypatch):
    """A server cannot know when a chunk is read, so a stream's delays are planted where the client decodes one."""
    decoder = pytest.importorskip("openai")._streaming.SSEDecoder
    decode = decoder.decode

    def slowly(decoder, line):
        clock.spend(PREFILL_S if WORDS[0] in line else TOKEN_S * any(word in line for word in WORDS))
        return decode(decoder, line)

    monkeypatch.setattr(decoder, "decode", slowly)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with serving(clock) as url:
        yield url


def test_openais_plain_calls_add_tokens_and_leave_the_times_to_streams(url, clock):
    import openai

    ask = {"model": "small", "messages": [{"role": "user", "content": "Which sea?"}]}
    with graphprof.Profiler(client := openai.OpenAI(base_url=url, api_key="none"), clock=clock) as profiler:
        client.embeddings.create(model="small", input="Which sea?")
        client.chat.completions.create(**ask)
        plain = profiler.report()
        list(client.chat.completions.create(**ask, stream=True, stream_options={"include_usage": True}))
    assert plain.table("generation").to_dict() == {
        "name": ["chat.completions"],
        "prompt_tokens": [2],
        "new_tokens": [3],
    }
    assert row(profiler.report(), "new_tokens", *TIMES, node="chat.completions") == (3, PREFILL_S, None, 2, 1)


def test_langchains_chat_model_has_the_row_and_its_chain_has_none(url, clock):
    chat = pytest.importorskip("langchain_openai").ChatOpenAI(base_url=url, api_key="none", stream_usage=True)
    chain = chat | pytest.importorskip("langchain_core.output_parsers").StrOutputParser()
    report = graphprof.profile(chain, "Which sea?", method="stream", repeats=2, warmup=0, clock=clock)
    assert all(name.startswith("ChatOpenAI") for name in report.table("generation").to_dict()["name"])
    assert [report.totals[metric] for metric in ("new_tokens", *TIMES)] == [3, PREFILL_S, None, 2, 1]


def test_llama_indexs_llm(url, clock):
    options = {"additional_kwargs": {"stream_options": {"include_usage": True}}, "is_chat_model": True}
    llm = pytest.importorskip("llama_index.llms.openai_like").OpenAILike("small", api_base=url, api_key="x", **options)
    with graphprof.Profiler(llm, name="writer", clock=clock) as profiler:
        list(llm.stream_complete("Which sea?"))
    assert row(profiler.report(), "prompt_tokens", "new_tokens", *TIMES) == (2, 3, PREFILL_S, None, 2, 1)
