"""Where the time, compute and memory of a pipeline of composed models go."""

from importlib import import_module

__version__ = "0.1.0"

# Names load on first use, so that reading a report never waits for torch or numpy.
_HOMES = {
    "Profiler": "profiler",
    "summary": "oneshot",
    "profile": "oneshot",
    "explain": "oneshot",
    "Report": "report",
    "compare": "comparing",
    "sweep": "sweeping",
    "load": "report",
    "merge": "report",
    "gather": "distributed",
    "Table": "table",
    "Diagram": "table",
    "Column": "views.columns",
    "Style": "views.style",
    "Latex": "views.trusted",
    "register_adapter": "discovery.adapters",
    "Call": "discovery.costs",
    "OpInfo": "discovery.costs",
    "WeightInfo": "discovery.costs",
    "Gap": "core.recording",
    "register_stream": "discovery.adapters",
    "Usage": "patching.usage",
    "generating": "patching.generation",
    "register_rule": "meters.costs.rules",
    "OpCost": "meters.costs.rules",
}
__all__ = [
    "Call",
    "Column",
    "Diagram",
    "Gap",
    "Latex",
    "OpCost",
    "OpInfo",
    "Profiler",
    "Report",
    "Style",
    "Table",
    "Usage",
    "WeightInfo",
    "compare",
    "explain",
    "gather",
    "generating",
    "load",
    "merge",
    "profile",
    "register_adapter",
    "register_rule",
    "register_stream",
    "summary",
    "sweep",
]

TYPE_CHECKING = False
if TYPE_CHECKING:
    from graphprof.comparing import compare
    from graphprof.core.recording import Gap
    from graphprof.discovery.adapters import register_adapter, register_stream
    from graphprof.discovery.costs import Call, OpInfo, WeightInfo
    from graphprof.distributed import gather
    from graphprof.meters.costs.rules import OpCost, register_rule
    from graphprof.oneshot import explain, profile, summary
    from graphprof.patching.generation import generating
    from graphprof.patching.usage import Usage
    from graphprof.profiler import Profiler
    from graphprof.report import Report, load, merge
    from graphprof.sweeping import sweep
    from graphprof.table import Diagram, Table
    from graphprof.views.columns import Column
    from graphprof.views.style import Style
    from graphprof.views.trusted import Latex
else:

    def __getattr__(name):
        if name not in _HOMES:
            raise AttributeError(f"module 'graphprof' has no attribute {name!r}")
        globals()[name] = getattr(import_module(f"graphprof.{_HOMES[name]}"), name)
        return globals()[name]

    def __dir__():
        return __all__
