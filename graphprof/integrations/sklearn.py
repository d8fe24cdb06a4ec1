"""scikit-learn: pipelines, ensembles and other estimators made of estimators."""

from collections.abc import Iterator

from graphprof import register_adapter


def _estimators(model: object) -> Iterator[tuple[str, object]]:
    """The fitted children. Constructor arguments such as `transformers` hold templates that never run."""
    state = vars(model)
    skipped = ("transformers_", "named_estimators_", *(["estimator_"] if "estimators_" in state else []))
    for attribute in ("steps", "transformers_", "transformer_list"):
        for name, estimator, *_ in state.get(attribute, ()):
            yield name, estimator
    for attribute, value in state.items():
        if attribute == "estimators_" and hasattr(value, "tolist"):  # Boosting keeps an array of trees.
            yield attribute, value.tolist()
        elif attribute.endswith("_") and attribute not in skipped:
            yield attribute, value
    if type(model).__name__ == "FrozenEstimator":  # It runs the one that it was given.
        yield "estimator", state["estimator"]


register_adapter(
    "sklearn.BaseEstimator",
    entries=["score_samples", "inverse_transform", "kneighbors"],
    children=_estimators,
    opaque=True,
)
