"""Run graphprof beside its peers and print the ratios: `python benchmarks/run.py [part ...]`.

Needs the `bench` extra and an otherwise idle machine. Nothing is downloaded.
"""

import sys
import warnings

import accuracy
import calls
import explain
import findings
import generation
import gpu
import inputs
import latency
import models
import roofline
import sampler
import scale
import shapes
import torch
import tracers

# The last two run peers that leave torch's and LangChain's functions wrapped.
PARTS = {
    "calls": calls.per_call,
    "kinds": calls.other_kinds,
    "pauses": calls.pauses,
    "traffic": calls.traffic,
    "what-if": calls.what_if,
    "slowdown": models.slowdown,
    "summary": models.summary,
    "large": shapes.speed,
    "identity": shapes.identity,
    "stopwatch": latency.against_a_stopwatch,
    "latency": latency.against_torchmeter,
    "op-times": explain.against_torch_profiler,
    "op-table": explain.cost_of_a_table,
    "findings": findings.first_findings,
    "roofs": roofline.against_real_ops,
    "sampler": sampler.against_a_stopwatch,
    "generation": generation.against_a_stopwatch,
    "gpu": gpu.check_all,
    "scale": scale.operations,
    "commands": scale.commands,
    "inputs": inputs.guessed_inputs,
    "langchain": tracers.langchain,
    "accuracy": accuracy.accuracy,
}

if __name__ == "__main__":
    if unknown := set(sys.argv[1:]) - set(PARTS):
        sys.exit(f"unknown part {unknown.pop()!r}; choose from: {', '.join(PARTS)}")
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    for name, part in PARTS.items():
        if name in sys.argv[1:] or not sys.argv[1:]:
            print(f"\n## {name}\n", flush=True)
            part()
