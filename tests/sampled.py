"""Work that goes on until it has been sampled often enough, so that no test depends on a duration."""

import threading

import pytest

from graphprof.meters.explain.sampler import Sampler

SAMPLE_NS = 1000
_PATIENCE = 20_000  # Samples of any kind, after which a test goes on and fails.
_counting = []


class Enough:
    """Is done once the sampler has found enough running, or enough waiting."""

    def __init__(self, field="python_ns", then=lambda: None, function="", samples=25):
        self.field, self.then, self.function = field, then, function
        self.left, self.patience, self.done = samples, _PATIENCE, False
        _counting.append(self)

    def count(self, samples):
        # A thread that got no processor was found in the same place again, which is no further evidence.
        self.left -= any(
            getattr(s, self.field) >= SAMPLE_NS / 10 and s.function.endswith(self.function) for s in samples
        )
        self.patience -= 1
        if not (self.left and self.patience):
            _counting.remove(self)
            self.done = True
            self.then()


@pytest.fixture
def counted_samples(monkeypatch):
    """Samples are taken only while some work counts them, and all stand for the same time."""
    sample = Sampler.sample

    def counting(self, ns):
        if waiting := _counting[:]:
            before = self._taken[-1] if self._taken else None
            sample(self, SAMPLE_NS)
            new = []
            for taken in reversed(self._taken.copy()):
                if taken is before:
                    break
                new.append(taken.sample)
            for enough in waiting:
                enough.count(new)

    monkeypatch.setattr(Sampler, "sample", counting)
    yield
    _counting.clear()


class Stage:
    def __init__(self, work, **dependencies):
        self.work, self.model_dependencies = work, dependencies

    def predict(self):
        return self.work()


def spin():
    enough = Enough()
    while not enough.done:
        pass


def repeat(function, *args, **options):
    enough = Enough(**options)
    while not enough.done:
        function(*args)


def block():
    event = threading.Event()
    Enough("wait_ns", event.set)
    event.wait()
