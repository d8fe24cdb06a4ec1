import collections
import dataclasses
import enum
import json
import logging

import numpy as np
import pytest
import torch
from helpers import Model, column

import graphprof


def names(model, **options):
    with graphprof.Profiler(model, **options) as profiler:
        return profiler.report().nodes


def test_models_are_found_in_attributes_and_containers_once_each():
    @dataclasses.dataclass
    class Parts:
        head: object

    root, shared = Model(None), Model(None)
    root.deep = Model(None)
    root.deep.shared = root.shared = shared
    root.stages = [Model(None), ("label", Model(None))]
    root.stages.append(root.stages)
    root.heads = {"en": Model(None), enum.Enum("Language", "FR").FR: Model(None)}
    root.parts = Parts(Model(None))
    root.net = torch.nn.Sequential(torch.nn.ModuleList([torch.nn.ReLU()]))
    expected = ["deep", "shared", "stages.0", "stages.1.1", "heads.en", "heads.FR", "parts.head", "net", "net.0.0"]
    assert names(root) == ["Model", *expected]


def test_names_prefer_the_configuration_key_and_never_repeat():
    keyed = Model(None)
    keyed.configuration_key = "real_name"
    root = Model(None, alias=keyed, a=Model(None, model=Model(None)), b=Model(None, model=Model(None)))
    assert names(root, name="a") == ["a", "real_name", "a~2", "b", "model", "model~2"]


def test_what_is_no_model_gets_no_row():
    class Label(str):
        pass

    class AppConfig:
        def __call__(self): ...

    root = Model(None)
    root.things = [logging.getLogger("x"), json.JSONEncoder(), Model, print, lambda: 1, Label("a"), AppConfig()]
    root.data = [np.ones(3), torch.ones(3), b"bytes", torch.ops.aten.add, json]
    assert names(root) == ["Model"]


def test_discovery_runs_none_of_an_objects_code():
    def refuse(*args):
        raise AssertionError("discovery ran this")

    members = dict.fromkeys(["__bool__", "__len__", "__eq__", "__hash__", "__getattr__", "__iter__"], refuse)
    Touchy = type("Touchy", (), {**members, "predict": lambda self: 1, "encode": property(refuse)})
    root = Model(None)
    root.touchy = Touchy()
    root.lazy = type("Lazy", (dict,), {"items": refuse, "values": refuse, **members})(inner=Touchy())
    assert names(root) == ["Model", "touchy", "lazy.inner"]


@pytest.mark.parametrize("shape", [list, lambda items: dict(enumerate(items)), lambda items: [items[:1000], items]])
def test_data_is_probed_and_not_crawled(shape):
    root = Model(None)
    root.data = shape([(1.5,)] * 1_000_000 + [Model(None)])
    root.models = [Model(None) for _ in range(5000)]
    assert len(names(root)) == 5001


def test_a_method_bound_before_attaching_is_recorded(clock):
    class Holder:
        def __init__(self):
            self.classify = Model(clock, 1).predict

        def predict(self):
            self.classify()

    holder = Holder()
    with graphprof.Profiler(holder, clock=clock) as profiler:
        holder.predict()
    assert column(profiler.report(), "net_s") == {"Holder": 0.0, "classify": 1.0}


def test_an_early_bound_method_stored_after_attaching_is_recorded_once_metering_catches_up(clock):
    class Pipeline:
        def __init__(self):
            self.encoder = Model(clock, 2)

        def predict(self):
            self.embed()

    pipeline = Pipeline()
    embed = pipeline.encoder.predict
    with graphprof.Profiler(pipeline, clock=clock) as profiler:
        pipeline.embed = embed
        for _ in range(2):
            with profiler.metering():
                pipeline.predict()
        pipeline.predict()
    assert column(profiler.report(), "calls") == {"Pipeline": 1, "encoder": 1}
    assert column(profiler.report(), "net_s") == {"Pipeline": 0, "encoder": 2}
    assert pipeline.embed is embed


def test_a_stage_path_through_a_collection_runs_none_of_its_overrides(clock):
    class Lazy(list):
        def __len__(self):
            raise AssertionError("the search ran the user's code")

    class Cleaner:
        def clean(self):
            clock.spend(3)

    class Pipeline:
        def __init__(self):
            self.steps = Lazy([Cleaner()])

        def predict(self):
            self.steps[0].clean()

    pipeline = Pipeline()
    with graphprof.Profiler(pipeline, stages=["steps.0.clean"], clock=clock) as profiler:
        pipeline.predict()
    assert column(profiler.report(), "net_s") == {"Pipeline": 0, "steps.0.clean": 3}


def test_an_adapter_teaches_entries_stages_and_children(clock):
    inner = Model(clock, 1)

    class Engine:
        def load(self):
            clock.spend(2)

        def run(self):
            self.load()
            inner.predict()

    graphprof.register_adapter(Engine, entries=["run"], stages=["load"], children=lambda engine: [("core", inner)])
    engine = Engine()
    with graphprof.Profiler(engine, clock=clock) as profiler:
        engine.run()
    assert column(profiler.report(), "net_s") == {"Engine": 0.0, "load": 2.0, "core": 1.0}
    with pytest.raises(TypeError, match=r"package\.ClassName"):
        graphprof.register_adapter("Engine")


def test_models_are_found_behind_helpers_and_in_other_containers():
    class Retriever:
        def __init__(self):
            self.encoder, self.codec = torch.nn.Linear(2, 2), Document()

        def search(self): ...

    root = Model(None)
    root.retriever = Retriever()
    root.queue, root.group = collections.deque([Model(None)]), {Model(None)}
    root.table = collections.UserDict(a=Model(None))
    assert names(root) == ["Model", "retriever.encoder", "queue.0", "group.0", "table.data.a"]


class Document:
    def encode(self): ...


def test_a_crowd_of_objects_that_merely_encode_is_data():
    root = Model(None)
    root.corpus = [Document() for _ in range(300_000)]
    assert names(root) == ["Model"]


def test_a_layer_does_not_count_the_network_that_it_points_back_to():
    network = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 100))
    network[0].owner = [network]
    assert graphprof.summary(network[0]).totals.params == 20
