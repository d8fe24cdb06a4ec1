"""transformers' `generate` on tiny random models. On the fake clock, a model spends a second on each token it reads."""

import gc
import re
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from helpers import flushing_every

import graphprof

transformers = pytest.importorskip("transformers")

WIDTH, LAYERS, VOCABULARY, INNER = 8, 2, 11, 32
PROMPT = torch.tensor([[3, 4, 5, 6, 7]])
TIMES = "first_token_s", "prefill_s", "decode_s", "tokens_per_s"
TOKENS = "prompt_tokens", "new_tokens"
WORK = "prefill_macs", "decode_macs", "kv_bytes"


def slowed(model, clock, *tables):
    for table in tables if clock else ():
        table.register_forward_pre_hook(lambda _, args: clock.spend(args[0].shape[-1]))
    return model.eval()


def gpt2(clock=None, seed=0):
    torch.manual_seed(seed)
    ends = {"bos_token_id": None, "eos_token_id": None, "pad_token_id": 0}
    config = transformers.GPT2Config(n_layer=LAYERS, n_embd=WIDTH, n_head=2, vocab_size=VOCABULARY, **ends)
    model = transformers.GPT2LMHeadModel(config)
    return slowed(model, clock, model.transformer.wpe)


def t5(clock=None):
    sizes = {"d_model": WIDTH, "d_kv": WIDTH // 2, "num_heads": 2, "d_ff": INNER, "num_layers": LAYERS}
    config = transformers.T5Config(vocab_size=VOCABULARY, decoder_start_token_id=0, eos_token_id=None, **sizes)
    model = transformers.T5ForConditionalGeneration(config)
    return slowed(model, clock, *{model.encoder.embed_tokens, model.decoder.embed_tokens})


def macs(read, context, logits=1):
    """Of one pass of `gpt2` over `read` tokens, each of which attends to `context` tokens."""
    return LAYERS * read * (12 * WIDTH**2 + 2 * context * WIDTH) + logits * WIDTH * VOCABULARY


def kv_bytes(tokens):
    return 2 * LAYERS * tokens * WIDTH * 4


def figures(report, *metrics, node=None):
    values = report.totals if node is None else report.graph.nodes[node]
    return tuple(values[metric] for metric in metrics)


def recorded(model, clock, call, **options):
    """One timed and one metered run, each of which must give what the model gives alone."""

    def run():
        torch.manual_seed(1)
        return call()

    expected = run()
    with graphprof.Profiler(model, clock=clock, **options) as profiler:
        assert torch.equal(run(), expected)
        with profiler.metering():
            assert torch.equal(run(), expected)
    return profiler.report()


def generated(model, clock, *args, layers=None, **options):
    return recorded(model, clock, lambda: model.generate(*args, **{"max_new_tokens": 4, **options}), layers=layers)


class Script(transformers.LogitsProcessor):
    """Makes each row's new tokens those of its script."""

    def __init__(self, start, *scripts):
        self.start, self.scripts = start, torch.tensor(scripts)

    def __call__(self, input_ids, scores):
        tokens = self.scripts[:, input_ids.shape[1] - self.start].repeat_interleave(len(scores) // len(self.scripts))
        return torch.full_like(scores, -1e4).scatter(1, tokens[:, None], 0.0)


class Pipeline:
    def __init__(self, clock, generator):
        self.clock, self.generator = clock, generator

    def predict(self, prompt=PROMPT):
        self.clock.spend(100)
        return self.generator.generate(input_ids=prompt, max_new_tokens=4)


@pytest.mark.parametrize(("layers", "flush_every"), [(None, None), (0, None), (None, 7)])
def test_a_decoder_has_both_phases(clock, layers, flush_every):
    with flushing_every(flush_every):
        report = generated(gpt2(clock), clock, PROMPT, layers=layers)
    assert figures(report, *TOKENS, *TIMES, "accepted_pct") == (5, 4, 5, 5, 3, 1, None)
    assert figures(report, *WORK) == (macs(5, 5), macs(1, 6) + macs(1, 7) + macs(1, 8), kv_bytes(8))
    assert sum(figures(report, "prefill_macs", "decode_macs")) == report.totals.macs
    assert (report.totals.runs, report.totals.total_s, report.totals.net_pct) == (1, 8, 100)


def test_an_encoder_belongs_to_the_prefill(clock):
    report = generated(t5(clock), clock, PROMPT)
    assert figures(report, *TOKENS, *TIMES) == (5, 4, 6, 6, 3, 1)
    mlp = 2 * WIDTH * INNER
    encoder = LAYERS * 5 * (4 * WIDTH**2 + 2 * 5 * WIDTH + mlp)
    steps = [LAYERS * (6 * WIDTH**2 + 2 * (past + 5) * WIDTH + mlp) + WIDTH * VOCABULARY for past in (1, 2, 3, 4)]
    cross_keys = LAYERS * 5 * 2 * WIDTH**2
    assert figures(report, *WORK) == (encoder + cross_keys + steps[0], sum(steps[1:]), kv_bytes(4 + 5))


def test_a_generate_that_was_bound_before_attaching_keeps_its_encoder(clock):
    holder = Pipeline(clock, t5(clock))
    holder.write = holder.generator.generate
    report = recorded(holder, clock, lambda: holder.write(PROMPT, max_new_tokens=4))
    assert figures(report, "prefill_s", "decode_s", node="generator") == (6, 3)


@pytest.mark.parametrize(("make", "start"), [(gpt2, 5), (t5, 1)])
@pytest.mark.parametrize("beams", [1, 3])
def test_padding_is_no_token(clock, make, start, beams):
    prompts = torch.tensor([[0, 0, 5, 6, 7], [3, 4, 5, 6, 7]])
    script = Script(start, [5, 9, 5, 5], [0, 0, 0, 0])  # The second really writes the padding token.
    options = {"eos_token_id": 9, "num_beams": beams, "logits_processor": [script]}
    report = generated(make(clock), clock, prompts, attention_mask=(prompts > 0).long(), **options)
    assert figures(report, *TOKENS, "tokens_per_s") == (3 + 5, 2 + 4, 4 / 3)


@pytest.mark.parametrize(
    ("options", "rows", "new_tokens"),
    [
        ({"num_beams": 3}, 3, 4),
        ({"num_beams": 3, "num_return_sequences": 2}, 3, 8),
        ({"do_sample": True, "num_return_sequences": 2}, 2, 8),
    ],
)
def test_only_returned_sequences_have_tokens_but_all_have_work(clock, options, rows, new_tokens):
    report = generated(gpt2(clock), clock, PROMPT, **options)
    assert figures(report, *TOKENS) == (5, new_tokens)
    assert figures(report, "prefill_macs", "kv_bytes") == (rows * macs(5, 5), rows * kv_bytes(8))


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"use_cache": False}, (macs(5, 5), macs(6, 6) + macs(7, 7) + macs(8, 8), 0)),
        ({"cache_implementation": "static", "max_new_tokens": 3}, (None, 2 * macs(1, 7), kv_bytes(7))),
        ({"max_new_tokens": 1}, (macs(5, 5), 0, kv_bytes(5))),
    ],
)
def test_caches_and_lengths(clock, options, expected):
    report = generated(gpt2(clock), clock, PROMPT, **options)
    assert figures(report, *WORK)[expected[0] is None :] == expected[expected[0] is None :]
    assert (report.totals.tokens_per_s is None) == (options.get("max_new_tokens") == 1)


def test_a_prompt_of_embeddings(clock):
    report = generated(gpt2(clock), clock, inputs_embeds=torch.ones(1, 5, WIDTH))
    assert figures(report, *TOKENS, "prefill_macs", "kv_bytes") == (5, 4, macs(5, 5), kv_bytes(8))


def test_a_cached_prefix_is_in_the_prompt_but_not_in_the_prefill(clock):
    model = gpt2(clock)
    earlier = [model.generate(PROMPT[:, :3], max_new_tokens=1, return_dict_in_generate=True) for _ in range(3)]
    name = "cache" if "cache" in earlier[0] else "past_key_values"
    report = recorded(model, clock, lambda: model.generate(PROMPT, max_new_tokens=4, **{name: earlier.pop()[name]}))
    assert figures(report, *TOKENS, "prefill_s", "prefill_macs", "kv_bytes") == (5, 4, 2, macs(2, 5), kv_bytes(8))


def drafter(model, tokens):
    config = model.generation_config
    config.num_assistant_tokens, config.num_assistant_tokens_schedule = tokens, "constant"
    config.assistant_confidence_threshold = 0
    return model


@pytest.mark.parametrize("is_node", [True, False])
def test_an_assistant_that_is_always_right(clock, is_node):
    model, assistant = gpt2(clock), drafter(gpt2(), 2)
    options = {"dependencies": {"assistant": assistant}} if is_node else {"layers": 0}
    report = recorded(
        model, clock, lambda: model.generate(PROMPT, assistant_model=assistant, max_new_tokens=9), **options
    )
    assert figures(report, *TOKENS, "accepted_pct", *TIMES) == (5, 9, 100, 7, 7, 6, 1)
    assert sum(figures(report, "prefill_macs", "decode_macs")) == report.totals.macs
    if is_node:
        assert figures(report, "new_tokens", node="assistant") == (2,)


def test_prompt_lookup_has_an_acceptance_rate(clock):
    prompt, script = torch.tensor([[3, 4, 5, 6, 3]]), Script(5, [4, 5, 9, 8, 7, 7, 7])
    options = {"prompt_lookup_num_tokens": 3, "logits_processor": [script], "max_new_tokens": 3}
    model, drafts = gpt2(clock), []
    model.transformer.wpe.register_forward_pre_hook(lambda _, args: drafts.append(args[0].shape[-1]))
    report = generated(model, clock, prompt, **options)
    assert figures(report, "new_tokens", "accepted_pct") == (3, 100 * 2 / (drafts[0] - 5))


def whisper(clock):
    sizes = {f"{side}_{size}": n for side in ("encoder", "decoder") for size, n in [("layers", 1), ("ffn_dim", 8)]}
    heads = {"encoder_attention_heads": 1, "decoder_attention_heads": 1}
    ids = {"pad_token_id": 1, "bos_token_id": 1, "eos_token_id": 1, "decoder_start_token_id": 2}
    config = transformers.WhisperConfig(
        vocab_size=20, d_model=8, num_mel_bins=4, max_source_positions=10, **sizes, **heads, **ids
    )
    model = transformers.WhisperForConditionalGeneration(config)
    model.generation_config = transformers.GenerationConfig(**ids, no_timestamps_token_id=10, max_length=20)
    model.model.encoder.conv1.register_forward_pre_hook(lambda *_: clock.spend(10))
    return slowed(model, clock, model.model.decoder.embed_tokens)


def test_whispers_windows_are_one_generation(clock):
    model = whisper(clock)
    model._retrieve_logit_processors = lambda **_: transformers.LogitsProcessorList([Script(1, [11, 5, 6, 20 - 1, 1])])
    report = generated(model, clock, torch.ones(1, 4, 60), return_timestamps=True, max_new_tokens=6)
    assert figures(report, "calls", "new_tokens", *TIMES) == (1, 3 * 5, 11, 3 * 11, 3 * 4, 1)
    assert sum(figures(report, "prefill_macs", "decode_macs")) == report.totals.macs


def test_detecting_a_language_comes_before_the_first_token(clock):
    model = whisper(clock)
    model.generation_config.update(lang_to_id={"<|en|>": 3}, allow_custom_entries=True)
    report = generated(model, clock, torch.ones(1, 4, 20), min_new_tokens=4, suppress_tokens=list(range(10, 20)))
    assert report.totals.first_token_s == report.totals.total_s - 3 > 10


@pytest.mark.parametrize("door", ["summary", "profile"])
@pytest.mark.parametrize("layers", [None, 0])
def test_the_one_shot_doors(clock, door, layers):
    options = {"clock": clock, "layers": layers, **({"repeats": 2, "warmup": 0} if door == "profile" else {})}
    report = getattr(graphprof, door)(Pipeline(clock, gpt2(clock)), **options)
    times = (5, 5, 3, 1) if door == "profile" else (None,) * 4
    assert figures(report, *TOKENS, *TIMES, "prefill_macs", node="generator") == (5, 4, *times, macs(5, 5))
    assert figures(report, "new_tokens", node="Pipeline") == (None,)


@pytest.mark.parametrize("is_root", [True, False])
def test_profiles_passes_keep_the_phases_with_their_model(clock, monkeypatch, is_root):
    monkeypatch.setattr("graphprof.oneshot.passes.CallTree.plan", lambda *_: [0, 1])
    prompts, generator = [PROMPT, PROMPT[:, :1]], gpt2(clock)
    options = {"method": "generate", "kwargs": {"max_new_tokens": 4}, "name": "generator"} if is_root else {}
    report = graphprof.profile(
        generator if is_root else Pipeline(clock, generator), inputs=prompts, clock=clock, warmup=0, **options
    )
    assert [name for name, tokens in report.graph.nodes(data="new_tokens") if tokens] == ["generator"]
    assert figures(report, *TOKENS, *TIMES) == pytest.approx((3, 4, 3, 3, 3, 1), rel=1e-3)
    assert report.totals.prefill_macs == (macs(5, 5) + macs(1, 1)) / 2


@pytest.mark.parametrize("layers", [None, 0])
def test_peft(clock, layers):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(task_type="CAUSAL_LM", r=1, fan_in_fan_out=True)
    pipeline = Pipeline(clock, peft.get_peft_model(gpt2(clock), config).eval())
    report = recorded(pipeline, clock, lambda: pipeline.predict(), layers=layers)
    assert figures(report, *TOKENS, *TIMES) == (5, 4, 5, 5, 3, 1)


def test_a_model_that_is_found_as_it_generates_keeps_its_generation(clock):
    hidden = {"model": gpt2(clock)}.get

    class Service:
        other = gpt2()

        def __init__(self):
            self.known = self.other

        def predict(self):
            clock.spend(100)
            return hidden("model").generate(PROMPT, max_new_tokens=4)

    service = Service()
    report = recorded(service, clock, lambda: service.predict())
    assert figures(report, "new_tokens", node="Service") == (None,)
    assert figures(report, *TOKENS, *TIMES) == (5, 4, 5, 5, 3, 1)


def test_concurrent_generations_on_one_model_keep_their_own_counts():
    model, together = gpt2(), threading.Barrier(2, timeout=600)
    model.lm_head.register_forward_pre_hook(lambda *_: (together.wait(), None)[1])

    class Server:
        def __init__(self):
            self.model = model

        def predict(self):
            with ThreadPoolExecutor(2) as pool:
                return list(pool.map(lambda n: model.generate(PROMPT[:, :n], max_new_tokens=3), (1, 5)))

    totals = graphprof.summary(Server()).totals
    assert (totals.prompt_tokens, totals.new_tokens, totals.kv_bytes) == (3, 3, kv_bytes(5))
    assert totals.prefill_macs == (macs(1, 1) + macs(5, 5)) / 2


@pytest.mark.parametrize(("failing_step", "expected"), [(1, (5, 4, 5, 3)), (3, (5, 3, 5, 2.5))])
def test_a_failed_generation_counts_as_far_as_it_got(clock, failing_step, expected):
    def fail(input_ids, scores):
        if input_ids.shape[1] == 4 + failing_step:
            raise KeyError("the user's")
        return scores

    model = gpt2(clock)
    with graphprof.Profiler(model, clock=clock) as profiler:
        with pytest.raises(KeyError, match="the user's"):
            model.generate(PROMPT, max_new_tokens=4, logits_processor=[fail])
        model.generate(PROMPT, max_new_tokens=4)
    assert figures(profiler.report(), *TOKENS, "prefill_s", "decode_s") == expected


def test_nothing_is_kept_alive_or_left_patched(clock):
    patched = transformers.GenerationMixin, transformers.StoppingCriteriaList
    before, model, assistant, tensors = [dict(vars(cls)) for cls in patched], gpt2(), drafter(gpt2(), 2), []
    for part in (model, assistant):
        part.transformer.register_forward_hook(lambda *call: tensors.extend(map(weakref.ref, call[2].values())))
    gc.disable()
    try:
        with graphprof.Profiler(model):
            model.generate(PROMPT, assistant_model=assistant, max_new_tokens=4)
            assert tensors and not any(tensor() is not None for tensor in tensors)
    finally:
        gc.enable()
    assert [dict(vars(cls)) for cls in patched] == before


def test_a_reset_forgets_generations_and_two_profilers_both_see_them(clock):
    model = gpt2(clock)
    with graphprof.Profiler(model, clock=clock) as first, graphprof.Profiler(model, clock=clock, layers=0) as second:
        model.generate(PROMPT, max_new_tokens=2)
        first.reset()
        model.generate(PROMPT, max_new_tokens=4)
    assert [figures(profiler.report(), "new_tokens", "decode_s") for profiler in (first, second)] == [(4, 3), (3, 2)]


@pytest.fixture
def tokenizer():
    tokenizers = pytest.importorskip("tokenizers")
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(n): n for n in range(VOCABULARY)}, "0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="0")


@pytest.mark.parametrize("way", ["pipeline", "invoke", "stream"])
def test_through_a_pipeline_and_langchain(tokenizer, way):
    subject = transformers.pipeline("text-generation", gpt2(), tokenizer=tokenizer, max_new_tokens=4, do_sample=False)
    if way != "pipeline":
        subject = pytest.importorskip("langchain_huggingface").HuggingFacePipeline(pipeline=subject)
    with graphprof.Profiler(subject) as profiler:
        list((subject if way == "pipeline" else getattr(subject, way))("3 4 5 6 7"))
        for thread in threading.enumerate():  # The streamer ends before `generate` does.
            if getattr(thread, "_target", None) is getattr(subject, "pipeline", subject):
                thread.join()
    assert figures(profiler.report(), *TOKENS, "kv_bytes") == (5, 4, kv_bytes(8))


def test_a_thread_with_a_streamer(clock, tokenizer):
    class Chat(Pipeline):
        def stream(self):
            streamer = transformers.TextIteratorStreamer(tokenizer)
            options = {"streamer": streamer, "max_new_tokens": 4}
            (thread := threading.Thread(target=self.generator.generate, args=[PROMPT], kwargs=options)).start()
            yield from streamer
            thread.join()

    report = graphprof.profile(Chat(clock, gpt2(clock)), method="stream", repeats=2, warmup=0, clock=clock)
    assert figures(report, *TOKENS, *TIMES, "prefill_macs") == (5, 4, 5, 5, 3, 1, macs(5, 5))


def test_a_compiled_forward(clock):
    model = gpt2()
    model.forward = torch.compile(model.forward, backend="eager", dynamic=True)
    report = generated(model, clock, PROMPT, max_new_tokens=2)
    assert figures(report, *TOKENS, "kv_bytes") == (5, 2, kv_bytes(6))


def test_a_script(tmp_path):
    script = f"""
import torch, transformers
model = transformers.GPT2LMHeadModel(transformers.GPT2Config.from_dict({gpt2().config.to_diff_dict()}))
model.generate(torch.tensor({PROMPT.tolist()}), max_new_tokens=4)
"""
    (tmp_path / "job.py").write_text(script)
    subprocess.run([sys.executable, "-m", "graphprof", "run", "-o", "out.json", "job.py"], cwd=tmp_path, check=True)
    table = graphprof.load(tmp_path / "out.json").table("generation").to_dict()
    assert (table["new_tokens"], table["kv_bytes"], table["prefill_s"][0] > 0) == ([4], [kv_bytes(8)], True)


@pytest.mark.download
def test_the_code_on_the_page_runs(tmp_path):
    page = (Path(__file__).parents[1] / "docs" / "generation.md").read_text(encoding="utf-8")
    code = "\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL))
    quick = code.replace("repeats=3", "repeats=1, warmup=0").replace("[1, 4]", "[2]").replace("ids, 16", "ids, 2")
    done = subprocess.run([sys.executable, "-c", quick], cwd=tmp_path, capture_output=True, text=True, check=True)
    assert re.search(r"GPT2LMHeadModel +61 +16 .* 2\.66 G +1\.23 G +2\.80 MB", done.stdout)
    assert re.search(r"Greedy +61 +2 +4\.98 G", done.stdout)


def blip(clock):
    sizes = {"hidden_size": WIDTH, "intermediate_size": INNER, "num_hidden_layers": LAYERS, "num_attention_heads": 2}
    text = {**sizes, "vocab_size": VOCABULARY, "bos_token_id": 1, "sep_token_id": 2}
    config = transformers.BlipConfig(text_config=text, vision_config={**sizes, "image_size": 8, "patch_size": 4})
    model = transformers.BlipForConditionalGeneration(config)
    model.vision_model.register_forward_pre_hook(lambda *_: clock.spend(20))
    return slowed(model, clock, model.text_decoder.bert.embeddings.word_embeddings)


@pytest.mark.parametrize("layers", [None, 0])
def test_a_generate_that_encodes_an_image_and_then_calls_a_parts_generate(clock, layers):
    model, image = blip(clock), torch.ones(1, 3, 8, 8)
    before = dict(vars(type(model)))
    report = generated(model, clock, image, min_new_tokens=4, layers=layers)
    assert figures(report, "new_tokens", *TIMES, "kv_bytes") == (4, 21, 21, 3, 1, kv_bytes(4 + 5))
    first = generated(model, clock, image, max_new_tokens=1).totals.macs
    assert figures(report, "prefill_macs", "decode_macs") == (first, report.totals.macs - first)
    assert dict(vars(type(model))) == before


def test_a_state_that_the_model_makes_itself(clock):
    config = transformers.RwkvConfig(hidden_size=WIDTH, num_hidden_layers=LAYERS, vocab_size=VOCABULARY)
    report = generated(transformers.RwkvForCausalLM(config).eval(), clock, PROMPT)
    assert report.totals.kv_bytes == 5 * WIDTH * LAYERS * 4


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("_assisted_decoding", (None, None)),
        ("_get_candidate_generator", (6, None)),
        ("_update_model_kwargs_for_generation", (6, 100)),
    ],
)
def test_a_version_without_a_method_gives_no_wrong_figure(clock, monkeypatch, name, expected):
    monkeypatch.setattr(transformers.GPT2LMHeadModel, name, getattr(transformers.GenerationMixin, name), raising=False)
    monkeypatch.delattr(transformers.GenerationMixin, name)
    report = generated(gpt2(clock), clock, PROMPT, assistant_model=drafter(gpt2(), 2), max_new_tokens=6)
    assert figures(report, "new_tokens", "accepted_pct") == expected


def test_a_version_that_asks_the_criteria_about_the_draft(clock):
    model, assistant = gpt2(clock), drafter(gpt2(), 2)
    make, criteria = model._get_stopping_criteria, []
    model._get_stopping_criteria = lambda **options: criteria.append(make(**options)) or criteria[-1]
    ask = lambda *_: (criteria[-1](PROMPT.repeat(1, 9), None), None)[1]  # noqa: E731
    model.transformer.register_forward_pre_hook(ask)
    report = generated(model, clock, PROMPT, assistant_model=assistant, max_new_tokens=9)
    assert figures(report, *TOKENS, "accepted_pct", *TIMES) == (5, 9, 100, 7, 7, 6, 1)


def test_a_version_with_another_kind_of_drafter(clock, monkeypatch):
    drafters = transformers.generation.candidate_generator.AssistedCandidateGenerator
    monkeypatch.setattr(drafters, "update_candidate_strategy", staticmethod(lambda *args: None))
    report = generated(gpt2(clock), clock, PROMPT, assistant_model=drafter(gpt2(), 2))
    assert figures(report, *TOKENS, "accepted_pct") == (5, 4, None)


def test_tokens_that_cannot_be_counted_are_unknown(clock):
    model, criteria = t5(clock), transformers.StoppingCriteriaList()
    make = model._prepare_generation_config

    def config_that_loses_a_field(*args, **kwargs):
        config, rest = make(*args, **kwargs)
        criteria[:] = [lambda ids, _: vars(config).pop("_eos_token_tensor", None) or ids[:, 0] < 0]
        return config, rest

    model._prepare_generation_config = config_that_loses_a_field
    report = generated(model, clock, PROMPT, stopping_criteria=criteria)
    assert figures(report, *TOKENS, *TIMES) == (None, None, 6, 6, 3, None)
