"""The finding about a language model's decoding: what it costs, and what holds its steps back.

Its share is measured. Ops are not timed by phase, so its cause is the one that the model has enough time under.
"""

from __future__ import annotations

from collections.abc import Iterator

from graphprof.core import generation
from graphprof.core.analysis import Share
from graphprof.core.roofline import Cause
from graphprof.findings.latency import LEAST_PCT, MOST, MUCH, Finding, Latency, of_roof
from graphprof.views.units import human

_OF_SMALL_STEPS = ("memory", "overhead", "python")


def decoding(latency: Latency) -> Iterator[Finding]:
    for generator in generation.generators(latency.analysis, outermost=True) if latency.is_explained else ():
        timed, metered = generation.timed(generator), generation.metered(generator)
        if not (timed.decode_ns and timed.decode_steps and metered.decode_steps and metered.decode_moved_bytes):
            continue
        paths, pct = _paths_and_share(latency, generator)
        # A slow logits processor or streamer is better told by its function.
        if min(pct, latency.left(paths)) < LEAST_PCT or latency.left(paths, ["python", "waiting"]) > MUCH * pct:
            continue
        step_s = timed.decode_ns / timed.decode_steps / 1e9
        moved, macs = metered.decode_moved_bytes / metered.decode_steps, metered.decode_macs / metered.decode_steps
        roof = next((op.roof for op, _ in latency.ops(paths, "memory") if op.roof), None)
        traffic = f"moves {human(moved, 'B')} in {human(step_s, 's')}"
        traffic += of_roof(100 * moved / step_s / roof.bytes_per_s, roof.given, "bandwidth") if roof else ""
        cause: Cause
        if are_large := latency.left(paths, _OF_SMALL_STEPS) < MOST * pct:  # Then they are like the prefill.
            work = f"does {human(macs, 'amount')} MACs in {human(step_s, 's')}"
            cause, evidence = "compute", f"bound by compute: each step {work}"
            remedy = "A KV cache, fewer beams or a smaller model usually helps"
        elif latency.left(paths, ["memory"]) >= latency.left(paths, ["overhead"]):
            cause, evidence = "memory", f"bound by memory: each step reads the weights again, and {traffic}"
            remedy = "Smaller weights or a larger batch usually help"
        else:
            cause, evidence = "overhead", f"bound by the overhead of small ops: each step {traffic}"
            remedy = "A larger batch, or a static cache with torch.compile, usually helps"
        share = 0 if are_large else latency.take(paths, _OF_SMALL_STEPS, pct)
        share += latency.take(paths, most=pct - share)
        name = latency.name(generator.top[0])
        yield Finding(name, cause, share, f"{name}: {latency.words(share)} is decoding, {evidence}. {remedy}.")


def _paths_and_share(latency: Latency, generator: Share) -> tuple[list[int], float]:
    """What is called only once in a generation, as an encoder is, belongs to the prefill."""
    analysis, paths, pct = latency.analysis, [], 0.0
    for top in generator.top:
        if top not in analysis.apart and analysis.total_ns[top]:
            paths += [at for at in latency.below([top]) if at == top or analysis.calls[at] > analysis.calls[top]]
            pct += latency.inclusive[top] * min(analysis.timings[top].generations.decode_ns / analysis.total_ns[top], 1)
    return paths, pct
