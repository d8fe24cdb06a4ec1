"""One report from all the ranks of a `torch.distributed` job."""

from __future__ import annotations

from typing import TYPE_CHECKING

from msgspec.structs import replace

from graphprof.core import storage
from graphprof.core.analysis import Analysis
from graphprof.core.merge import merge
from graphprof.report import Report

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup


def gather(report: Report, group: ProcessGroup | None = None) -> Report:
    """Merge every rank's report, and note the slowest rank of each node. All ranks call it, and all get it."""
    import torch.distributed as dist

    if not isinstance(report, Report):
        raise TypeError(f"expected a Report, not a {type(report).__name__}: pass profiler.report()")
    if not (dist.is_available() and dist.is_initialized()):
        raise RuntimeError("gather needs torch.distributed.init_process_group(); without it, use graphprof.merge")
    texts = [""] * dist.get_world_size(group)
    dist.all_gather_object(texts, report.render("json"), group)
    recordings = [storage.loads(text) for text in texts]
    merged = merge(recordings)
    rank_ns = []
    for recording in recordings:
        analysis = Analysis(recording)
        totals = {node.name: analysis.share(index).total_ns for index, node in enumerate(recording.nodes)}
        rank_ns.append(tuple(totals.get(node.name, 0) for node in merged.nodes))
    return Report(replace(merged, rank_ns=tuple(rank_ns)))
