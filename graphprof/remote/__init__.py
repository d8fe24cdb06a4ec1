"""Calls that run in other processes. An exporter records them there, and a collector adds them to the log at home."""

from __future__ import annotations

import sys

from graphprof.attachment import Attachment
from graphprof.core.errors import import_extra
from graphprof.options import Options
from graphprof.remote.pools import PoolCollector


def attach(model: object, options: Options) -> Attachment:
    """An attachment that also follows the model's work into other processes."""
    handles = sys.modules.get("ray.serve.handle")
    if handles and isinstance(model, handles.DeploymentHandle):
        return import_extra("graphprof.remote.serve", "serve").ServeCollector.of(model, options)
    return PoolCollector.of(model, options)
