"""Why a run is slow, concluded from its recording alone.

The latency is divided by call path and cause (`latency.py`). The ways of calling a model that waste time take their
part of it first (`patterns.py`), and then decoding does (`decoding.py`). What is left is added up by stage and cause
(`places.py`), and each large sum is put into words (`causes.py`). No time is in two findings.
"""

from __future__ import annotations

from collections.abc import Sequence

from graphprof.core.analysis import Analysis
from graphprof.findings import causes, decoding, patterns
from graphprof.findings.latency import Finding, Latency

__all__ = ["Finding", "find", "headline"]
_MOST_FINDINGS = 5


def find(analysis: Analysis) -> tuple[Finding, ...]:
    """Largest first. Autograd and training mode are mistakes whatever they cost, so those always keep their place."""
    latency = Latency(analysis)
    mistakes = patterns.mistakes(latency)
    others = [*patterns.loops(latency), *patterns.padding(latency), *decoding.decoding(latency)]
    others += causes.bottlenecks(latency)
    kept = _largest_first([*mistakes, *_largest_first(others)[: _MOST_FINDINGS - len(mistakes)]])
    return tuple(_with_type(analysis, finding) if finding.node[:1].isdigit() else finding for finding in kept)


def _with_type(analysis: Analysis, finding: Finding) -> Finding:
    """A number alone, as in a `Sequential`, would not read as a name."""
    node = analysis.recording.nodes[analysis.by_name[finding.node]]
    return finding._replace(text=f"{node.name} ({node.type}){finding.text.removeprefix(node.name)}")


def _largest_first(findings: Sequence[Finding]) -> list[Finding]:
    return sorted(findings, key=lambda finding: -(finding.share_pct or 0))


def headline(costliest: Sequence[str], findings: Sequence[Finding]) -> list[str]:
    """The sentences that open a summary. Unless findings cover most of the time, the first says where the cost is."""
    is_covered = sum(finding.share_pct or 0 for finding in findings) > 50
    return [*filter(None, () if is_covered else costliest), *map(str, findings)]
