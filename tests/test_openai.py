"""OpenAI's real client, against a server of our own."""

import asyncio

import pytest
from helpers import column
from mock_openai import PREFILL_S, TOKEN_S, WORDS, serving

import graphprof

openai = pytest.importorskip("openai")

ASK = {"model": "small", "messages": [{"role": "user", "content": "Which sea is it?"}]}
STREAMED = {**ASK, "stream": True, "stream_options": {"include_usage": True}}
CHAT = "client.chat.completions"
STREAM_S = PREFILL_S + TOKEN_S * (len(WORDS) - 1)


@pytest.fixture
def connect(clock, monkeypatch):
    """A server cannot know when a chunk is read, so a stream's delays are planted where the client decodes one."""
    decode = openai._streaming.SSEDecoder.decode

    def slowly(decoder, line):
        clock.spend(PREFILL_S if WORDS[0] in line else TOKEN_S * any(word in line for word in WORDS))
        return decode(decoder, line)

    monkeypatch.setattr(openai._streaming.SSEDecoder, "decode", slowly)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with serving(clock) as url:
        yield lambda cls=openai.OpenAI: cls(base_url=url, api_key="none", max_retries=0)


class Bot:
    def __init__(self, client):
        self.client = client

    def predict(self, **request):
        return self.client.chat.completions.create(**request)


def figures(report, node, *metrics):
    return tuple(
        report.graph.nodes[node][metric] for metric in metrics or ("calls", "total_s", "prompt_tokens", "new_tokens")
    )


def test_a_client_has_a_row_with_tokens_and_unknown_compute(connect, clock):
    report = graphprof.profile(Bot(connect()), kwargs=ASK, repeats=3, clock=clock)
    assert {name for name, calls in column(report, "calls").items() if calls} == {"Bot", "client", CHAT}
    assert figures(report, CHAT) == (3, 3 * PREFILL_S, 4, 3)
    assert figures(report, CHAT, "macs", "params") == (None, None)
    assert not report.totals.macs and "New tokens" in str(report)


@pytest.mark.parametrize("model", ["small", "counting"])
def test_a_stream_is_one_call_that_is_timed_to_its_first_token(connect, clock, model):
    bot = Bot(connect())
    with graphprof.Profiler(bot, clock=clock) as profiler:
        for _ in range(2):
            stream, text = bot.predict(**{**STREAMED, "model": model}), ""
            assert type(stream) is openai.Stream
            for chunk in stream:
                text += "".join(choice.delta.content or "" for choice in chunk.choices)
                clock.spend(100)
    report = profiler.report()
    assert (text, report.totals.runs, report.totals.total_s) == ("The North Sea", 2, 2 * STREAM_S)
    assert figures(report, CHAT, "calls", "first_item_s", "prompt_tokens", "new_tokens") == (2, PREFILL_S, 4, 3)


def test_an_async_client(connect, clock):
    async def ask(client):
        await client.chat.completions.create(**ASK)
        async for _ in await client.chat.completions.create(**STREAMED):
            clock.spend(100)
        await client.close()

    with graphprof.Profiler(client := connect(openai.AsyncOpenAI), clock=clock) as profiler:
        asyncio.run(ask(client))
    assert figures(profiler.report(), "chat.completions") == (2, PREFILL_S + STREAM_S, 4, 3)
    assert figures(profiler.report(), "chat.completions", "first_item_s") == (PREFILL_S,)


def in_a_block(client):
    with client.chat.completions.stream(**ASK, stream_options={"include_usage": True}) as stream:
        stream.get_final_completion()


@pytest.mark.parametrize(
    ("ask", "expected"),
    [
        (lambda client: client.chat.completions.with_raw_response.create(**ASK).parse(), (PREFILL_S, 4, 3)),
        (lambda client: list(client.chat.completions.with_raw_response.create(**STREAMED).parse()), (STREAM_S, 4, 3)),
        (in_a_block, (STREAM_S, 4, 3)),
        (lambda client: list(client.responses.create(model="small", input="Why?", stream=True)), (STREAM_S, 1, 3)),
        (lambda client: client.with_options(timeout=90).chat.completions.create(**ASK), (PREFILL_S, 4, 3)),
        (lambda client: list(client.chat.completions.create(**ASK, stream=True)), (STREAM_S, None, None)),
        (lambda client: client.chat.completions.create(**{**ASK, "model": "garbled"}), (PREFILL_S, None, None)),
    ],
    ids=["raw", "raw stream", "helper", "responses", "a copy", "no counts", "garbled counts"],
)
def test_the_other_ways_to_ask(connect, clock, ask, expected):
    with graphprof.Profiler(client := connect(), clock=clock) as profiler:
        ask(client)
    (endpoint,) = [name for name, seconds in column(profiler.report(), "net_s").items() if seconds]
    assert (endpoint in ("chat.completions", "responses"), figures(profiler.report(), endpoint)) == (
        True,
        (1, *expected),
    )


def test_each_kind_of_model_behind_one_client_has_its_own_row(connect, clock):
    client, request = connect(), vars(openai._base_client.SyncAPIClient)["request"]

    def answer(question):
        client.embeddings.create(model="small", input=question)
        return client.chat.completions.create(**ASK)

    report = graphprof.profile(answer, "Which sea?", repeats=1, clock=clock)
    assert (figures(report, "client.embeddings"), figures(report, CHAT)) == ((1, PREFILL_S, 2, 0), (1, PREFILL_S, 4, 3))
    assert vars(openai._base_client.SyncAPIClient)["request"] is request


def test_a_failed_request_is_an_error(connect, clock):
    with graphprof.Profiler(bot := Bot(connect()), clock=clock) as profiler, pytest.raises(openai.NotFoundError):
        bot.predict(**{**ASK, "model": "missing"})
    assert figures(profiler.report(), CHAT, "errors", "prompt_tokens") == (1, None)


def test_a_client_that_no_attribute_holds_is_found(connect, clock):
    remote = connect()

    class Service:
        def predict(self):
            return self._ask()

        def _ask(self):
            return remote.chat.completions.create(**ASK)

    with graphprof.Profiler(service := Service(), clock=clock) as profiler:
        service.predict()
    assert figures(profiler.report(), "remote.chat.completions") == (1, PREFILL_S, 4, 3)


def test_a_client_that_is_made_after_attaching_is_found(connect, clock):
    bot = Bot(None)
    with graphprof.Profiler(bot, clock=clock) as profiler:
        bot.client = connect()
        bot.predict(**ASK)
    assert figures(profiler.report(), CHAT) == (1, PREFILL_S, 4, 3)


def test_profile_reads_a_stream_to_its_end(connect, clock):
    report = graphprof.profile(Bot(connect()), kwargs=STREAMED, repeats=2, clock=clock)
    assert figures(report, CHAT) == (2, 2 * STREAM_S, 4, 3)


def test_tokens_are_means_that_survive_saving_merging_and_focus(connect, clock, tmp_path):
    reports = []
    with graphprof.Profiler(bot := Bot(connect()), clock=clock) as profiler:
        for words in (2, 8):
            profiler.reset()
            bot.predict(model="small", messages=[{"role": "user", "content": "sea " * words}])
            profiler.report().save(tmp_path / "report.json")
            reports.append(graphprof.load(tmp_path / "report.json"))
    assert "sea" not in (tmp_path / "report.json").read_text()
    assert [column(report, "prompt_tokens")[CHAT] for report in (*reports, graphprof.merge(reports))] == [2, 8, 5]
    assert reports[1].focus(CHAT).totals.prompt_tokens == 8
