"""The recording: a tree of call paths with aggregates on it. Plain values only; docs/formats.md lists them."""

from __future__ import annotations

from typing import Literal

from graphprof.core.durations import Durations
from graphprof.core.record import BigInt, Finite, Int, Record

NO_PARENT = -1
# In a kept run, a wait for a call that was shared with other requests is a span without children on this track.
WAIT_TRACK = "shared call"
Figures = Literal["time", "parameters", "compute", "memory"]


class Node(Record, frozen=True, order=True):
    """One model object, stage or section."""

    name: str
    type: str
    declares: tuple[Int, ...] = ()
    device: str = "cpu"
    details: str = ""
    mode: str = ""
    opaque: bool = False  # It computes outside torch, where the meters cannot see.
    replaced: bool = False  # Its model was replaced while attached, so its weights are no longer counted.
    method: str = ""  # At a root of `summary` or `profile`: the method that was called.
    package: str = ""  # Of a model that is no torch module: the top-level package of its class.


class Weight(Record, frozen=True):
    """One distinct parameter or buffer. The first name and node are its owner's."""

    names: tuple[str, ...]
    nodes: tuple[Int, ...]
    kind: str  # trainable, frozen or buffer
    shape: str
    elements: Int
    bytes: Int
    pruned: Int = 0
    used: bool = True
    idle: Int = 0  # The elements that one token does not use, as in the other experts of a mixture.


class Generations(Record, frozen=True):
    """Sums over a language model's generations. Each group begins with the number of those that it covers."""

    counted: Int = 0
    prompt_tokens: Int = 0
    new_tokens: Int = 0

    followed: Int = 0  # Their first token was seen as it came.
    first_token_ns: Int = 0

    decodes: Int = 0  # Their later tokens were too.
    decode_ns: Int = 0
    decoded_tokens: Int = 0
    uncounted_ns: Int = 0  # The part of `decode_ns` in streams that reported no tokens.

    local: Int = 0  # Their steps ran where graphprof could see them.
    prefill_ns: Int = 0
    decode_steps: Int = 0
    prefill_macs: BigInt = 0
    decode_macs: BigInt = 0
    decode_moved_bytes: BigInt = 0
    proposed_tokens: Int = 0  # In assisted decoding.
    accepted_tokens: Int = 0

    caches: Int = 0
    kv_bytes: Int = 0


class Timing(Record, frozen=True):
    calls: Int = 0
    errors: Int = 0
    total_ns: Int = 0
    net_ns: Int = 0
    critical_ns: Int = 0  # Own time that the root waited for.
    waited_ns: Int = 0  # Total time that the direct caller waited for.
    streams: Int = 0
    first_item_ns: Int = 0
    overhead_ns: Int = 0  # The estimated cost of recording these calls. It sits in the callers' times, so 0 at a root.
    durations: Durations = Durations()
    generations: Generations = Generations()


class OpCount(Record, frozen=True):
    """The executions of one op with one output shape, summed over the metered runs."""

    name: str
    output_shape: str
    calls: Int
    macs: BigInt
    other_flops: BigInt
    known: bool = True
    after: Int = NO_PARENT  # The node last called before the op first ran, which places it among the rows.
    outside: bool = False  # It is of a backward pass that ran after the call, and so is in none of its times.
    moved_bytes: BigInt | None = None  # Read and written.
    device: str = "cpu"


class Values(Record, frozen=True):
    """Statistics of scanned outputs. `mean` to `max` cover the finite elements."""

    state: str
    elements: Int = 0
    zeros: Int = 0
    nans: Int = 0
    infs: Int = 0
    mean: Finite | None = None
    variance: Finite | None = None
    min: Finite | None = None
    max: Finite | None = None


class Patterns(Record, frozen=True):
    """How the metered calls were made, as counts."""

    autograd_ops: Int = 0  # Those that autograd recorded.
    backward_ops: Int = 0
    training_ops: Int = 0  # Dropout, and batch norm that updated its statistics.
    positions: Int = 0  # In the padding masks that the calls were given.
    padded_positions: Int = 0
    chained_loops: Int = 0  # Loops of these calls in which one read what the last had computed.
    independent_loops: Int = 0  # Those in which it did not. A loop over Python values is in neither.


class Metering(Record, frozen=True):
    calls: Int = 0
    ops: tuple[OpCount, ...] = ()
    output_bytes: Int = 0
    peak_bytes: Int = 0
    input_shape: str = ""
    output_shape: str = ""
    values: Values | None = None
    runs: Int = 0  # At a root that `focus` made: the metered runs of the root that it was under.
    under: str = ""  # That root's name, if there were several.
    generations: Generations = Generations()
    moves: tuple[OpCount, ...] = ()  # The ops that move bytes and compute nothing, such as copies and lookups.
    patterns: Patterns = Patterns()


class OpTime(Record, frozen=True):
    """The executions of one op, summed over the explained runs."""

    name: str
    calls: Int
    ns: Int


class Sample(Record, frozen=True):
    """The time that the sampler found in one Python function, summed over the explained runs."""

    function: str
    file: str  # Relative to its package.
    line: Int
    python_ns: Int = 0
    wait_ns: Int = 0
    count: Int = 0  # Of the samples.
    caller: str = ""  # With its file's name and its line.


class Explanation(Record, frozen=True):
    """How the net time of the explained calls divides."""

    calls: Int = 0
    op_ns: Int = 0
    python_ns: Int = 0
    wait_ns: Int = 0
    ops: tuple[OpTime, ...] = ()
    samples: tuple[Sample, ...] = ()


class Roof(Record, frozen=True, order=True):
    """The most that a device computes in one dtype, and moves to and from its memory, in a second."""

    device: str
    dtype: str
    threads: Int
    macs_per_s: Finite
    bytes_per_s: Finite
    given: bool = False  # By the user, and not measured.


class Path(Record, frozen=True):
    """The calls of one node under one chain of callers. A parent comes before its children."""

    parent: Int
    node: Int
    shapes: str = ""
    timing: Timing = Timing()
    metering: Metering = Metering()
    explanation: Explanation = Explanation()


class Track(Record, frozen=True, order=True):
    """A thread, a task, or one job in a thread pool. A run numbers its pools from 1."""

    name: str
    pool: Int = 0
    workers: Int = 0
    queued_ns: Int = 0


class Run(Record, frozen=True, order=True):
    """One kept root call as columns with an entry per span. Parents precede children.

    The root is first. A generator has a span for each step, so as a root it has several.
    """

    started_ns: Int  # Since the Unix epoch; the spans count from here.
    process: Int
    tracks: tuple[Track, ...]
    path: tuple[Int, ...]
    parent: tuple[Int, ...]
    start_ns: tuple[Int, ...]
    end_ns: tuple[Int, ...]
    net_ns: tuple[Int, ...]
    track: tuple[Int, ...]
    failed: tuple[bool, ...]

    @property
    def roots(self) -> list[int]:
        return [span for span, parent in enumerate(self.parent) if parent == NO_PARENT]

    @property
    def duration_ns(self) -> int:
        return sum(self.end_ns[span] - self.start_ns[span] for span in self.roots)


class Gap(Record, frozen=True, order=True):
    """Something that a report has missed. It affects the node's figures, and those of all that called it."""

    kind: str
    node: str  # The node's name, or "" where it is the whole report's.
    text: str  # One sentence: what is missing, and how to get it.
    lower_bounds: tuple[Figures, ...] = ()  # The figures that are only part of the truth.
    estimates: tuple[Figures, ...] = ()  # Those that may be too high or too low.


class Recording(Record, frozen=True):
    nodes: tuple[Node, ...]
    roots: tuple[Int, ...]
    paths: tuple[Path, ...] = ()
    runs: Int = 0
    metered_runs: Int = 0
    weights: tuple[Weight, ...] | None = None
    timeline: tuple[Run, ...] = ()
    flops_per_mac: Int = 2
    outside_ops: tuple[str, ...] = ()  # Ops on the model's parameters that ran in no call.
    attention: bool = False
    made_up_input: bool = False
    optimizer_bytes: Int | None = None
    allocator_peak_bytes: Int | None = None
    configuration: tuple[tuple[str, str], ...] = ()
    rank_ns: tuple[tuple[Int, ...], ...] = ()  # For each rank, each node's total time.
    other_workers: bool = False  # While metering, a child process worked or a model kept a thread of its own.
    gaps: tuple[Gap, ...] = ()  # Those noticed while recording. Others follow from the figures.
    roofs: tuple[Roof, ...] = ()
