"""`generating`, with which a decoding loop tells every profiler of its tokens."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from threading import get_ident

from graphprof.core.errors import check_count
from graphprof.core.recording import Generations
from graphprof.patching.usage import count_of
from graphprof.tracing.paths import DECODE, LATER_PREFILL
from graphprof.tracing.phases import Phases, running_call
from graphprof.tracing.tracer import Tracer

tracers: list[Tracer] = []  # Those that are attached.
_open: set[tuple[int, int]] = set()  # The calls that are generating, by id and thread.


class Generation:
    """The counts of one generation, for all the sequences of its batch. They may be set until its block ends.

    kv_bytes: the size of the key-value cache, or None if that is unknown.
    proposed_tokens, accepted_tokens: in assisted decoding.
    is_counted: set it to False if the numbers of prompt and new tokens turn out to be unknown.
    """

    __slots__ = (
        *("prompt_tokens", "new_tokens", "kv_bytes", "proposed_tokens", "accepted_tokens", "is_counted"),
        *("_phases", "_is_decoding", "_steps", "_first_tokens"),
    )

    def __init__(self, prompt_tokens: int, phases: list[Phases]) -> None:
        self.prompt_tokens, self._phases = prompt_tokens, phases
        self.new_tokens = self.proposed_tokens = self.accepted_tokens = self._steps = self._first_tokens = 0
        self.kv_bytes: int | None = None
        self.is_counted, self._is_decoding = True, False

    @property
    def is_recorded(self) -> bool:
        return bool(self._phases)

    def step(self, tokens: int = 1, output: object = None) -> None:
        """Call it when a step has chosen its new tokens. The first ends the prefill.

        output: a tensor that the step made. On a GPU that other threads use too, it shows whose work to wait for.
        """
        check_count("tokens", tokens, 0)
        self.new_tokens += tokens
        if self._is_decoding:
            self._steps += 1
            for phases in self._phases:
                phases.count_work()
        else:
            self._is_decoding, self._first_tokens = True, self._first_tokens + tokens
            for phases in self._phases:
                phases.begin(DECODE, output)

    def next_prompt(self) -> None:
        """Begin another prefill in the same generation, as for the next window of a long recording."""
        if self._is_decoding:
            self._is_decoding = False
            for phases in self._phases:
                phases.begin(LATER_PREFILL)

    def keep_model(self) -> None:
        """The steps will run in the `generate` of a part of the model, and the generation is still the whole's."""
        for phases in self._phases:
            phases.may_move = False

    def _counts(self) -> Generations:
        prompt, new = map(count_of, (self.prompt_tokens, self.new_tokens)) if self.is_counted else (0, 0)
        return Generations(
            counted=int(self.is_counted),
            prompt_tokens=prompt,
            new_tokens=new,
            followed=1,
            decodes=1,
            decoded_tokens=count_of(new - self._first_tokens),
            local=1,
            decode_steps=self._steps,
            proposed_tokens=count_of(self.proposed_tokens),
            accepted_tokens=count_of(self.accepted_tokens),
            caches=int(self.kv_bytes is not None),
            kv_bytes=count_of(self.kv_bytes),
        )


@contextmanager
def generating(prompt_tokens: int = 0, *, since_call: bool = False) -> Iterator[Generation]:
    """A block that is one generation of the model that is running. With no profiler attached, it records nothing.

    A block inside another of the same call, as for drafts, is part of the outer one's steps and is not counted.

    since_call: the prefill began with the model's call, and not with this block.
    """
    check_count("prompt_tokens", prompt_tokens, 0)
    calls = {(call.id, get_ident()): (tracer, call) for tracer in tracers[:] if (call := running_call(tracer))}
    keys = calls.keys() - _open
    generation = Generation(prompt_tokens, [])
    try:
        _open.update(keys)
        generation._phases.extend(Phases(*calls[key], since_call) for key in keys)
        yield generation
    finally:
        _open.difference_update(keys)
        counts = generation._counts()
        while generation._phases:
            generation._phases.pop().end(counts)
