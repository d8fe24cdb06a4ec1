"""A diffusion pipeline has a stage for each of its parts, and a call of the denoiser and scheduler for each step."""

import functools
import runpy
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import column

import graphprof

diffusers = pytest.importorskip("diffusers")
pytest.importorskip("transformers")

EXAMPLE = str(Path(__file__).parents[1] / "examples" / "diffusion.py")
tiny_pipeline = runpy.run_path(EXAMPLE)["tiny_pipeline"]
STEPS = 2
SETTINGS = {"num_inference_steps": STEPS, "height": 16, "width": 16, "output_type": "np"}
CALLS = {"text_encoder": 2, "unet": STEPS, "scheduler": STEPS, "vae": 1}  # The empty prompt is encoded too.


@pytest.fixture
def pipeline():
    return tiny_pipeline()


def draw(pipeline):
    return pipeline("a fox", generator=torch.Generator().manual_seed(0), **SETTINGS).images


def of_stages(report, metric):
    return {name: column(report, metric)[name] for name in CALLS}


@functools.cache
def costs_of_parts():
    """Parameters and MACs of one image, from each part alone."""
    pipeline = tiny_pipeline()
    parts = {
        "text_encoder": graphprof.summary(pipeline.text_encoder, torch.zeros(1, 77, dtype=torch.long)),
        "unet": graphprof.summary(pipeline.unet, (torch.ones(2, 4, 8, 8), 1, torch.ones(2, 77, 32))),
        "vae": graphprof.summary(pipeline.vae, torch.ones(1, 4, 8, 8), method="decode"),
    }
    params = {name: sum(p.numel() for p in getattr(pipeline, name).parameters()) for name in parts}
    macs = {name: CALLS[name] * part.totals.macs for name, part in parts.items()}
    return params | {"scheduler": 0}, macs | {"scheduler": 0}


def test_each_stage_has_its_own_time(pipeline, clock):
    class SlowScheduler(diffusers.DDIMScheduler):
        def _get_variance(self, *args):
            clock.spend(0.01)
            return super()._get_variance(*args)

    pipeline.scheduler = SlowScheduler.from_config(pipeline.scheduler.config)
    for layer, seconds in [
        (pipeline.text_encoder.encoder, 0.1),
        (pipeline.unet.conv_in, 1),
        (pipeline.vae.decoder, 0.5),
    ]:
        layer.register_forward_hook(lambda *_, seconds=seconds: clock.spend(seconds))
    expected = draw(pipeline)
    with graphprof.Profiler(pipeline, clock=clock, layers=0) as profiler:
        assert np.array_equal(draw(pipeline), expected)
    report = profiler.report()
    assert of_stages(report, "calls") == CALLS
    assert of_stages(report, "net_s") == pytest.approx({"text_encoder": 0.2, "unet": 2, "scheduler": 0.02, "vae": 0.5})
    helpers = {"tokenizer", "image_processor", "scheduler.set_timesteps", "scheduler.scale_model_input"}
    assert set(report.graph) == {"StableDiffusionPipeline", *CALLS, *helpers}


def test_a_scheduler_still_gets_the_arguments_that_its_signature_asks_for(pipeline):
    pipeline.scheduler = diffusers.EulerAncestralDiscreteScheduler(steps_offset=1)  # It draws noise in each step.
    expected = draw(pipeline)
    with graphprof.Profiler(pipeline, layers=0):
        assert np.array_equal(draw(pipeline), expected)


def test_a_scheduler_that_is_swapped_in_gets_a_row(pipeline):
    with graphprof.Profiler(pipeline, layers=0) as profiler:
        pipeline.scheduler = diffusers.DDIMScheduler.from_config(pipeline.scheduler.config)
        draw(pipeline)
    rows = [row for _, row in profiler.report().graph.nodes(data=True) if row["type"] == "DDIMScheduler"]
    assert [row["calls"] for row in rows] == [STEPS]


def offload_layers(pipeline):
    """As `enable_sequential_cpu_offload` does. That itself needs a device with an index."""
    for model in (pipeline.text_encoder, pipeline.unet, pipeline.vae):
        pytest.importorskip("accelerate").cpu_offload(model, torch.device("cpu"))


OFFLOADS = {
    "none": lambda pipeline: None,
    "models": lambda pipeline: pytest.importorskip("accelerate") and pipeline.enable_model_cpu_offload(device="cpu"),
    "layers": offload_layers,
    "groups": lambda pipeline: pipeline.enable_group_offload(torch.device("cpu"), offload_type="leaf_level"),
}


@pytest.mark.parametrize("offload", OFFLOADS)
@pytest.mark.parametrize("live", [False, True])
def test_stages_cost_what_their_models_do_however_they_are_offloaded(pipeline, offload, live):
    OFFLOADS[offload](pipeline)
    expected = draw(pipeline)
    if live:
        with graphprof.Profiler(pipeline) as profiler:
            assert all(np.array_equal(draw(pipeline), expected) for _ in range(2))
            with profiler.metering():
                draw(pipeline)
        report = profiler.report()
    else:
        report = graphprof.profile(pipeline, "a fox", SETTINGS, warmup=0, repeats=2, layers=0)
    params, macs = costs_of_parts()
    assert of_stages(report, "calls") == {name: 2 * calls for name, calls in CALLS.items()}
    assert (of_stages(report, "params"), of_stages(report, "macs")) == (params, macs)
    assert (report.totals.params, report.totals.macs) == (sum(params.values()), sum(macs.values()))
    assert not report.totals.unknown_ops
    assert np.array_equal(draw(pipeline), expected)


def test_image_to_image_runs_both_halves_of_the_vae(pipeline):
    pipeline = diffusers.StableDiffusionImg2ImgPipeline(**pipeline.components, requires_safety_checker=False)
    pipeline.set_progress_bar_config(disable=True)
    report = graphprof.summary(
        pipeline, ("a fox", torch.rand(1, 3, 16, 16)), {"num_inference_steps": 4, "strength": 0.5}
    )
    assert of_stages(report, "calls") == CALLS | {"vae": 2}
    assert report.totals.unused_params == 0


def test_a_transformer_denoiser_is_a_stage_too(pipeline):
    transformer = diffusers.DiTTransformer2DModel(2, 4, in_channels=4, out_channels=8, num_layers=1, sample_size=8)
    pipeline = diffusers.DiTPipeline(transformer, pipeline.vae, diffusers.DDIMScheduler())
    pipeline.set_progress_bar_config(disable=True)
    calls = column(graphprof.summary(pipeline, [1], {"num_inference_steps": 3}, layers=0), "calls")
    assert {name: count for name, count in calls.items() if "." not in name} == {
        "DiTPipeline": 1,
        "transformer": 3,
        "scheduler": 3,
        "vae": 1,
    }
    assert not any(name.startswith("transformer.") for name in calls)


def test_the_example_runs(capsys):
    runpy.run_path(EXAMPLE, run_name="__main__")
    assert "scheduler (EulerDiscreteScheduler)" in capsys.readouterr().out
