"""`profile` times the work of a request: neither a cached answer, nor what is set up once."""

import functools
import hashlib
import io
import re
import threading
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from types import ModuleType

import pytest
import torch
from mock_openai import serving
from torch import nn

import graphprof

TEXT = "Where is Paris?"
KEYS = {
    "the text": lambda text: text,
    "folded": lambda text: (text.lower().rstrip("?"), 5),
    "a digest": lambda text: hashlib.sha256(text.encode()).hexdigest(),
}


class Service:
    """Loads a vocabulary once, in 100 s. An answer takes 2 s, in which no op runs."""

    def __init__(self, clock, key=KEYS["the text"]):
        self.clock, self.key, self.vocabulary, self.cache = clock, key, None, {}

    def load(self):
        if self.vocabulary is None:
            self.clock.spend(100)
            self.vocabulary = {"paris": 0}

    def predict(self, text):
        self.load()
        if self.key(text) not in self.cache:
            self.clock.spend(2)
            self.cache[self.key(text)] = 0.5


def measured(model, clock, *args, **options):
    """The latency, and what is said about caches."""
    totals = graphprof.profile(model, *args, clock=clock, **(options or {"repeats": 3})).totals
    return totals.mean_s, [gap.text for gap in totals.gaps if gap.kind == "changing_work"]


@pytest.mark.parametrize("key", [*KEYS.values(), hash], ids=[*KEYS, "a hash"])
@pytest.mark.parametrize("lock", [None, threading.Lock(), threading.RLock()], ids=["alone", "lock", "rlock"])
def test_a_cache_is_emptied_and_what_was_set_up_beside_it_stays(clock, key, lock):
    service = Service(clock, key)
    service.lock, service.cache["older"] = lock, 1
    assert measured(service, clock, TEXT) == (2, [])
    assert (service.vocabulary, service.cache) == (None, {"older": 1})


def test_a_cache_in_a_module(clock):
    class Net(nn.Module):
        load, forward = Service.load, Service.predict

    net = Net()
    vars(net).update(vars(Service(clock)))
    assert measured(net, clock, TEXT) == (2, [])


def test_a_cache_goes_back_with_the_order_of_its_keys(clock):
    class Bounded(Service):
        def predict(self, text):
            super().predict(text)
            self.order.append(text)
            del self.cache[self.order.popleft()]

    service = Bounded(clock)
    service.cache, service.order = {"older": 1}, deque(["older"])
    assert measured(service, clock, TEXT) == (2, [])


def test_a_cache_of_the_last_answer(clock):
    class Last(Service):
        text = None

        def predict(self, text):
            self.load()
            if text != self.text:
                self.clock.spend(2)
                self.text, self.answer = text, 0.5

    assert measured(Last(clock), clock, TEXT) == (2, [])


def test_a_model_that_needs_its_last_input_goes_back_whole(clock):
    class Comparing:
        started = False

        def predict(self, text):
            clock.spend(2)
            changed = self.started and text != self.previous
            self.started, self.previous = True, text
            return changed

    assert measured(Comparing(), clock, TEXT) == (2, [])


@pytest.mark.parametrize(
    "parts", [{"vocabulary": {"paris"}}, dict.fromkeys(["a", "b", "c", "paris"], 0), dict.fromkeys(range(100))]
)
@pytest.mark.parametrize("item", [TEXT, torch.ones(2)], ids=["text", "tensor"])
def test_a_dict_of_parts_is_loaded_once(clock, parts, item):
    class Loading(Service):
        def predict(self, text):
            if not self.cache:
                self.clock.spend(100)
                self.cache.update(parts)
            self.clock.spend(2)

    assert measured(Loading(clock), clock, item) == (2, [])


def with_a_connection(clock):
    service = Service(clock)
    service.connection = io.BytesIO()
    return service


def with_a_connection_and_token_ids(clock):
    service = Service(clock, lambda text: tuple(text.encode()))
    service.connection = io.BytesIO()
    return service


def memoized(clock, size):
    @functools.lru_cache(size)
    def cache(text):
        clock.spend(2)

    return lambda text: cache(text)


def memoized_by_hash(clock):
    cache = functools.cache(lambda key: clock.spend(2))
    return lambda text: cache(hash(text))


HIDDEN = [with_a_connection, with_a_connection_and_token_ids, memoized_by_hash]
HIDDEN += [functools.partial(memoized, size=size) for size in (8, None)]


@pytest.mark.parametrize("make", HIDDEN)
def test_a_cache_that_cannot_be_emptied_is_named_though_no_op_shows_its_work(clock, make):
    _, (text,) = measured(make(clock), clock, TEXT)
    assert re.search(r"under its input in (Service\.)?cache", text)
    assert measured(make(clock), clock, inputs=["a", "b", "c", "d", "e"]) == (2, [])


def test_a_memoized_loader_and_a_table_of_the_inputs_are_no_such_cache(clock):
    load, answers = functools.cache(lambda name: clock.spend(100)), {TEXT: 1}
    assert measured(lambda text: (load("paris"), answers[text], clock.spend(2)), clock, TEXT) == (2, [])


@pytest.mark.parametrize("door", [graphprof.summary, functools.partial(graphprof.profile, repeats=2)])
def test_an_answer_that_was_cached_beforehand_is_a_gap(door):
    class Embedding:
        def __init__(self):
            self.net, self.vectors = nn.Linear(4, 4), {}

        def predict(self, text):
            if text not in self.vectors:
                self.vectors[text] = self.net(torch.ones(4))

    service = Embedding()
    for text in (TEXT, *"abcdef"):
        service.predict(text)
    totals = door(service, TEXT).totals
    assert ([gap.kind for gap in totals.gaps], totals.lower_bound) == (["cached_answer"], True)
    assert "vectors has an entry" in totals.gaps[0].text
    totals = door(service, "Another question").totals
    assert (totals.macs, totals.gaps) == (16, ())


def test_a_vocabulary_that_has_the_input_is_no_cache():
    text = pytest.importorskip("sklearn.feature_extraction.text")

    class Router:
        def __init__(self):
            self.words, self.fallback = text.CountVectorizer().fit(["paris"]), nn.Linear(4, 4)

        def predict(self, query):
            return self.words.transform([query])

    assert "cached_answer" not in [gap.kind for gap in graphprof.summary(Router(), "paris").totals.gaps]


PROGRAM = """
import functools
CACHE, REGISTRY = {}, {}

def answer(text, cache):
    if not REGISTRY:
        clock.spend(100)
        REGISTRY["reader"] = "loaded"
    if key(text) not in cache:
        clock.spend(2)
        cache[key(text)] = 0.5

def in_a_global(text):
    answer(text, CACHE)

def in_a_default(text, cache={}):
    answer(text, cache)

def memoize(function):
    cache = {}
    @functools.wraps(function)
    def wrapper(text):
        return function(text, cache)
    return wrapper

in_a_decorator = memoize(answer)

class InAMethod:
    def predict(self, text):
        answer(text, CACHE)

class InTheClass:
    cache = {}
    def predict(self, text):
        answer(text, self.cache)

in_a_method, in_the_class = InAMethod(), InTheClass()
"""


@pytest.mark.parametrize("key", [str, hash])
@pytest.mark.parametrize("name", ["in_a_global", "in_a_default", "in_a_decorator", "in_a_method", "in_the_class"])
def test_a_cache_in_the_programs_variables_is_named_and_varied_inputs_get_past_it(clock, name, key):
    program = ModuleType("program")
    vars(program).update(clock=clock, key=key)
    exec(PROGRAM, vars(program))
    _, (text,) = measured(getattr(program, name), clock, TEXT)
    assert "under its input in cache" in text.replace("CACHE", "cache")
    assert measured(getattr(program, name), clock, inputs=["And Oslo?", "And Rome?", "And Bern?"]) == (2, [])


def test_a_conversation_in_the_programs_variables_that_lengthens_a_remote_prompt_is_a_gap(clock, monkeypatch):
    openai, turns = pytest.importorskip("openai"), []
    monkeypatch.setenv("no_proxy", "127.0.0.1")

    def chat(text):
        turns.append({"role": "user", "content": text})
        return client.chat.completions.create(model="small", messages=turns)

    with serving(clock) as url, openai.OpenAI(base_url=url, api_key="none") as client:
        _, (text,) = measured(chat, clock, TEXT)
    assert f"3 prompt tokens in the first run and {3 * len(turns)} in the last" in text


def test_every_run_of_a_conversation_is_its_first_turn(clock):
    class Message:
        def __init__(self, text):
            self.blocks = [{"text": text}]

    class Chat(Service):
        def predict(self, text):
            self.load()
            self.turns.append(Message(text))
            clock.spend(len(self.turns))

    chat = Chat(clock)
    chat.turns = [Message("Be brief.")]
    assert (measured(chat, clock, TEXT), len(chat.turns)) == ((2, []), 1)


@contextmanager
def beside_a_thread(work):
    def loop():
        while not done.wait(0.001):
            work()
            turns.release()

    def let_it_work():
        while turns.acquire(blocking=False):  # Those of earlier turns.
            pass
        for _ in range(3):
            turns.acquire()

    done, turns = threading.Event(), threading.Semaphore(0)
    thread = threading.Thread(target=loop)
    thread.start()
    try:
        yield let_it_work
    finally:
        done.set()
        thread.join()


class Waiting(Service):
    def predict(self, text):
        self.let_the_thread_work()
        super().predict(text)


def test_a_thread_that_cannot_reach_the_model_changes_nothing(clock):
    service, another = Waiting(clock, hash), Waiting(clock)
    with beside_a_thread(lambda: another.cache.clear()) as service.let_the_thread_work:
        totals = graphprof.profile(service, TEXT, clock=clock, repeats=3).totals
    assert (totals.mean_s, service.cache, service.vocabulary) == (2, {}, None)
    assert {"changing_work", "changed_model"}.isdisjoint(gap.kind for gap in totals.gaps)


def test_a_cache_that_a_working_thread_shares_is_left_to_it_and_named(clock):
    service = Waiting(clock, hash)
    with beside_a_thread(lambda: service.cache.setdefault("theirs", 1)) as service.let_the_thread_work:
        totals = graphprof.profile(service, TEXT, clock=clock, repeats=3).totals
    gaps = {gap.kind: gap for gap in totals.gaps}
    assert (set(service.cache), gaps["changing_work"].estimates) == ({"theirs", hash(TEXT)}, ("time",))
    assert "Waiting.cache" in gaps["changed_model"].text


def test_a_pool_or_a_librarys_client_does_not_hide_the_pipelines_cache(clock):
    requests = pytest.importorskip("requests")

    service = Service(clock, hash)
    with ThreadPoolExecutor(1) as service.pool, requests.Session() as service.session:
        service.ready = threading.Event()
        assert (measured(service, clock, TEXT), service.cache) == ((2, []), {})
