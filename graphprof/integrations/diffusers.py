"""diffusers. A pipeline's models are found like any others. Its scheduler and image processor need to be told."""

from collections.abc import Iterable
from typing import Any

from graphprof.discovery.adapters import register_adapter

# A call of the scheduler is one step. What pipelines call around each step would double that count.
register_adapter(
    "diffusers.SchedulerMixin",
    entries=["step", "step_pred"],
    stages=["set_timesteps", "scale_model_input"],
    children=lambda scheduler: (),
)
for _name in ("VaeImageProcessor", "MarigoldImageProcessor"):
    register_adapter(
        f"diffusers.{_name}", entries=["preprocess", "postprocess", "preprocess_video", "postprocess_video"]
    )


def _layers(attention: Any) -> Iterable[tuple[str, object]]:
    """Its `processor` is only the body of its `forward`, unless that is a module too."""
    return attention._modules.items()


for _name in ("Attention", "AttentionModuleMixin", "MochiAttention", "SanaMultiscaleLinearAttention"):
    register_adapter(f"diffusers.{_name}", children=_layers)
