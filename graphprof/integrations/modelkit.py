"""modelkit. Discovery itself reads `model_dependencies` and `configuration_key`, on any object."""

from graphprof import register_adapter

register_adapter("modelkit.AbstractModel", inner_entry="predict_gen")
register_adapter("modelkit.WrappedAsyncModel", wraps="async_model")
