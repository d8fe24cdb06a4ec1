"""Stages' names in the trace of the user's own torch.profiler."""

import asyncio
from collections import Counter

import pytest
import torch
from helpers import FakeClock, column, documented_pipeline
from torch import nn

import graphprof


class Words:
    def predict(self):
        yield from (torch.ones(1).sin() for _ in range(3))


class Pipeline:
    def __init__(self):
        self.encoder, self.words = nn.Sequential(nn.Linear(2, 2)), Words()

    def predict(self, fails=False):
        self.encoder(torch.ones(1, 3 if fails else 2))
        return list(self.words.predict())


def labels(trace):
    return Counter(event.name for event in trace.events() if event.is_user_annotation)


def callers(trace, op):
    event, names = next(event for event in trace.events() if event.name == op), []
    while event := event.cpu_parent:
        names += [event.name] * event.is_user_annotation
    return names


def test_stages_are_labelled_around_their_ops_and_layers_are_not():
    pipeline, untouched = Pipeline(), torch.autograd.profiler.profile.__exit__
    with graphprof.Profiler(pipeline) as profiler:
        for _ in range(5):  # The wrappers have learnt their short cuts by now.
            pipeline.predict()
        with torch.profiler.profile() as trace:
            for _ in range(2):
                with profiler.section("request"):
                    pipeline.predict()
        assert torch.autograd.profiler.profile.__exit__ is untouched
    assert labels(trace) == {"request": 2, "Pipeline": 2, "encoder": 2, "words": 8}
    assert callers(trace, "aten::addmm") == ["encoder", "Pipeline", "request"]
    assert callers(trace, "aten::sin") == ["words", "Pipeline", "request"]


def test_the_figures_and_the_short_cuts_are_the_same_with_labels():
    clock = FakeClock()
    pipeline = documented_pipeline(clock)
    with graphprof.Profiler(pipeline, clock=clock) as profiler:
        with torch.profiler.profile() as trace:
            pipeline.predict()
        pipeline.predict()
        tracer, asked = profiler._attachment.tracer, []
        tracer.start = lambda *args, start=tracer.start: asked.append(args) or start(*args)
        pipeline.predict()
    assert labels(trace)["model_a"] == 2
    assert len(asked) == 1
    assert column(profiler.report(), "net_s")["model_a"] == 6


def test_a_call_that_raises_ends_its_label():
    pipeline = Pipeline()
    with graphprof.Profiler(pipeline), torch.profiler.profile() as trace:
        with pytest.raises(RuntimeError, match="shapes"):
            pipeline.predict(fails=True)
        torch.ones(1).cos()
    assert callers(trace, "aten::cos") == []


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_label_may_outlast_many_recordings():
    pipeline, found = Pipeline(), []
    schedule = torch.profiler.schedule(wait=0, warmup=0, active=1)
    recording = torch.profiler.profile(schedule=schedule, on_trace_ready=lambda trace: found.append(labels(trace)))
    with graphprof.Profiler(pipeline) as profiler, recording, profiler.section("epoch"):
        for _ in range(3):
            pipeline.predict()
            recording.step()
    assert [(one["epoch"], one["encoder"]) for one in found[:3]] == [(1, 1), (0, 1), (0, 1)]


def test_tasks_that_overlap_have_a_label_each():
    class Service:
        async def predict(self):
            await asyncio.sleep(0)

    async def main():
        await asyncio.gather(service.predict(), service.predict())

    service = Service()
    with graphprof.Profiler(service), torch.profiler.profile() as trace:
        asyncio.run(main())
    assert labels(trace) == {"Service": 2}
