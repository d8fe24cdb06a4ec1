"""`profile` times the work of a request: neither a cached answer, nor what is set up once."""

import functools
import hashlib
import io
import threading
from collections import deque

import pytest
import torch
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


def with_a_class_attribute(clock):
    service = type("Shared", (Service,), {"cache": {}})(clock)
    del service.cache
    return service


def memoized(clock, size):
    @functools.lru_cache(size)
    def cache(text):
        clock.spend(2)

    return lambda text: cache(text)


HIDDEN = [with_a_connection, *(functools.partial(memoized, size=size) for size in (8, None))]


@pytest.mark.parametrize("make", HIDDEN)
def test_a_cache_that_cannot_be_emptied_is_named_though_no_op_shows_its_work(clock, make):
    _, (text,) = measured(make(clock), clock, TEXT)
    assert "cache, which graphprof cannot empty" in text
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
