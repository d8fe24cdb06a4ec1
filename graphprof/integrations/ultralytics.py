"""Ultralytics. Its first prediction builds a predictor, which runs a fused copy of the network or an exported one."""

from graphprof.discovery.adapters import register_adapter
from graphprof.tracing.objects import state_of


def _predictor(model: object) -> list[tuple[str, object]]:
    """Never both, so that the weights count once."""
    if (predictor := state_of(model).get("predictor")) is not None:
        return [("predictor", predictor)]
    return list(state_of(model)["_modules"].items())


def _network(predictor: object) -> list[tuple[str, object]]:
    """From behind the layers that only choose a runtime."""
    runner = state_of(predictor).get("model")
    backend = state_of(state_of(runner).get("backend"))
    return [("model", next((backend[name] for name in ("session", "model") if backend.get(name) is not None), runner))]


register_adapter("ultralytics.Model", entries=["track"], children=_predictor, default_method="predict")
register_adapter("ultralytics.BasePredictor", stages=["preprocess", "postprocess"], children=_network)
