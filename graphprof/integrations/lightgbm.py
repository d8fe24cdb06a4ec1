"""LightGBM. A booster is one stage, whose compute is unknown."""

from graphprof.discovery.adapters import register_adapter

for _name in ("Booster", "LGBMModel"):
    register_adapter(f"lightgbm.{_name}", children=lambda model: (), opaque=True)
