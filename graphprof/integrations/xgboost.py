"""XGBoost. A booster is one stage, whose compute is unknown."""

from typing import Any

import numpy as np

from graphprof.discovery.adapters import register_adapter


def _predict(booster: Any, data: object, *args: object, **kwargs: object) -> object:
    from xgboost import DMatrix

    if not isinstance(data, DMatrix):
        return booster.inplace_predict(data, *args, **kwargs)
    if type(data) is DMatrix:  # A booster caches its predictions for each matrix, so every run needs a new one.
        data = data.slice(np.arange(data.num_row()), allow_groups=True)
    return booster.predict(data, *args, **kwargs)


register_adapter(
    "xgboost.Booster", entries=["inplace_predict"], opaque=True, default_method="predict", default_call=_predict
)
register_adapter("xgboost.XGBModel", entries=["apply"], children=lambda model: (), opaque=True)
