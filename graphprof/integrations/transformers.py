"""transformers: pipelines, tokenizers, processors, the entries of models, and the tokens of `generate`.

Every decoding loop asks its stopping criteria once in each step, so that is where a step ends. In assisted
decoding some versions also ask them about the draft, so there a step ends when the drafter is told how it did.
"""

from __future__ import annotations

import functools
import sys
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from types import ModuleType
from typing import Any

from graphprof import generating, register_adapter
from graphprof.patching.generation import Generation
from graphprof.patching.process import Shared, Undo, patch_everywhere, when_imported
from graphprof.tracing.objects import Function

_LOOPS = ("_sample", "_beam_search", "_assisted_decoding")
_CACHES = ("cache", "past_key_values", "cache_params", "state", "mems")
# Their `generate` does part of the prefill, such as encoding an image, before it calls the usual one.
_OWN_GENERATES = (
    "whisper.generation_whisper",
    *(f"{name}.modeling_{name}" for name in ("blip", "blip_2", "instructblip", "instructblipvideo", "kosmos2")),
)


class _Call:
    """One call of `generate`. Whisper's runs a loop for each window of the recording, and for each retry."""

    def __init__(self, model: Any, generation: Generation) -> None:
        self.model, self.generation = model, generation
        self.loop: _Loop | None = None

    def includes(self, model: object) -> bool:
        parts = getattr(self.model, "_modules", {}).values()
        return any(model is part for part in (self.model, *parts))


_current: ContextVar[_Call | None] = ContextVar("graphprof_generate", default=None)


class _Loop:
    """One decoding loop. Its counts stay on the device until it has ended."""

    def __init__(self, model: Any, generation: Generation, name: str, input_ids: Any, arguments: dict[str, Any]):
        self.model, self._generation = model, generation
        self._arguments, self._config = arguments, arguments["generation_config"]
        self.criteria, self._has_beams = arguments["stopping_criteria"], name == "_beam_search"
        self.note_cache(arguments)
        rows, self._start = input_ids.shape
        beams, returned = self._config.num_beams or 1, self._config.num_return_sequences or 1
        self._prompts = rows // max(beams, returned)
        self._sequences = self._prompts * returned
        self._length, self._rows = self._start, rows
        self._finished: Any = None  # For each row: whether it has ended,
        self._padding: Any = 0  # and how many steps it has been padded in since.

    def note_cache(self, arguments: dict[str, Any]) -> None:
        """A model may replace the cache that it was given, or make its own."""
        self._cache = next((arguments[name] for name in _CACHES if arguments.get(name) is not None), None)

    def end_draft(self, input_ids: Any, scores: Any, num_matches: Any) -> None:
        self.step(input_ids)
        proposed, accepted = scores.shape[1] - 1, int(num_matches)
        self._generation.proposed_tokens += proposed
        self._generation.accepted_tokens += accepted

    def step(self, input_ids: Any, is_done: Any = None) -> None:
        added, self._length = input_ids.shape[1] - self._length, input_ids.shape[1]
        self._generation.step(added * self._sequences, input_ids)
        if self._rows > 1 and not self._has_beams:
            with _unwatched():
                if self._finished is not None:
                    self._padding, is_done = self._padding + self._finished, self._finished | is_done
                self._finished = is_done.clone()

    def end(self, result: Any) -> None:
        generation = self._generation
        try:
            generation.new_tokens -= self._unused_tokens(getattr(result, "sequences", result))
            generation.prompt_tokens += self._prompt_tokens()
        except Exception:
            generation.is_counted = False
        if (size := _bytes_of(self._cache)) or not self._config.use_cache:
            generation.kv_bytes = max(generation.kv_bytes or 0, size)

    def _prompt_tokens(self) -> int:
        """Without padding, and without the token that merely starts the decoder of a text."""
        arguments, model = self._arguments, self.model
        mask, embeds = arguments.get("attention_mask"), arguments.get("inputs_embeds")
        if not model.config.is_encoder_decoder:
            return self._real(mask, self._start if embeds is None else embeds.shape[1])
        tokens = self._real(arguments.get("decoder_attention_mask"), self._start)
        if getattr(model, "main_input_name", "") == "input_ids":
            tokens += self._real(mask, arguments["encoder_outputs"][0].shape[1]) - self._prompts
        return tokens

    def _real(self, mask: Any, length: int) -> int:
        if getattr(mask, "ndim", 0) != 2:
            return length * self._prompts
        return int(mask.count_nonzero()) * self._prompts // len(mask)

    def _unused_tokens(self, sequences: Any) -> int:
        """What the steps have counted, and the result lacks or only pads its sequences with."""
        if self._finished is not None:
            return 0 if type(self._padding) is int else int(self._padding.sum())
        if sequences is None:
            return 0
        new, ends = sequences[:, self._start :], self._config._eos_token_tensor
        kept = new.numel()
        if self._has_beams and ends is not None:
            is_end = (new[..., None] == ends.to(new.device)).any(-1).int()
            kept = int((is_end.cumsum(1) == is_end).sum())  # Up to and with the first end.
        return (self._length - self._start) * self._sequences - kept


def _unwatched() -> Any:
    from graphprof.meters.dispatch import unwatched  # A tokenizer needs no torch.

    return unwatched()


def _bytes_of(cache: object) -> int:
    """A cache also keeps its lengths in tensors, which have fewer dimensions."""
    from graphprof.meters.memory import tensors_held

    return sum(tensor.nbytes for tensor in tensors_held(cache) if tensor.ndim > 1)


def _is_compiling() -> bool:
    return sys.modules["torch"].compiler.is_dynamo_compiling()


def _running_loop() -> _Loop | None:
    return call.loop if not _is_compiling() and (call := _current.get()) else None


@contextmanager
def _call_of(model: object, since_call: bool = False) -> Iterator[_Call]:
    if (call := _current.get()) and call.loop is None and call.includes(model):
        if model is not call.model:
            call.generation.keep_model()
        yield call
        return
    with generating(since_call=since_call) as generation:
        token = _current.set(call := _Call(model, generation))
        try:
            yield call
        finally:
            _current.reset(token)


def _around_generate(original: Function) -> Function:
    @functools.wraps(original)
    def recorded_generate(model: object, /, *args: object, **kwargs: object) -> object:
        if _is_compiling():
            return original(model, *args, **kwargs)
        with _call_of(model) as call:
            call.generation.next_prompt()
            return original(model, *args, **kwargs)

    return recorded_generate


def _around_loop(name: str, original: Function) -> Function:
    @functools.wraps(original)
    def recorded_loop(model: Any, /, *args: Any, **kwargs: Any) -> object:
        if _is_compiling():
            return original(model, *args, **kwargs)
        # A model with a `generate` of its own may come straight here, with its encoder already run.
        with _call_of(model, since_call="encoder_outputs" in kwargs) as call:
            with suppress(Exception):  # Here and below: the program must go on, whatever this version passes.
                if call.generation.is_recorded:
                    call.loop = _Loop(model, call.generation, name, args[0] if args else kwargs["input_ids"], kwargs)
            result = None
            try:
                return (result := original(model, *args, **kwargs))
            finally:
                loop, call.loop = call.loop, None
                if loop:
                    with suppress(Exception), _unwatched():
                        loop.end(result)

    return recorded_loop


def _around_criteria(original: Function) -> Function:
    @functools.wraps(original)
    def __call__(criteria: object, input_ids: Any, *args: object, **kwargs: object) -> object:
        is_done = original(criteria, input_ids, *args, **kwargs)
        if (loop := _running_loop()) and loop.criteria is criteria:
            with suppress(Exception):
                loop.step(input_ids, is_done)
        return is_done

    return __call__


def _around_update(original: Function) -> Function:
    @functools.wraps(original)
    def _update_model_kwargs_for_generation(model: object, /, *args: object, **kwargs: object) -> object:
        updated = original(model, *args, **kwargs)
        if (loop := _running_loop()) and loop.model is model:
            with suppress(Exception):
                loop.note_cache(updated)
        return updated

    return _update_model_kwargs_for_generation


def _around_candidates(original: Function) -> Function:
    @functools.wraps(original)
    def _get_candidate_generator(*args: object, **kwargs: object) -> object:
        drafter = original(*args, **kwargs)
        if loop := _running_loop():
            with suppress(Exception):
                drafter.update_candidate_strategy = _telling(loop, drafter.update_candidate_strategy)
                loop.criteria = None
        return drafter

    return _get_candidate_generator


def _telling(loop: _Loop, update: Any) -> Function:
    weak_update: Any = weakref.WeakMethod(update)  # A cycle would keep the assistant's cache until the collector runs.

    def update_candidate_strategy(*args: object, **kwargs: object) -> object:
        with suppress(Exception):
            loop.end_draft(*args, **kwargs)
        return weak_update()(*args, **kwargs)

    return update_candidate_strategy


def _patch_own_generates(module: ModuleType) -> Undo:
    patches = ExitStack()
    for cls in vars(module).values():
        if isinstance(cls, type) and cls.__module__ == module.__name__ and "generate" in vars(cls):
            patches.callback(patch_everywhere(cls, "generate", _around_generate))
    return patches.close


def _patch() -> list[Undo]:
    """In a version that lacks a loop, one that is left might be taken for it, so no generation is recorded."""
    from transformers import GenerationMixin, StoppingCriteriaList

    methods = vars(GenerationMixin)
    if not all(name in methods for name in _LOOPS):
        return []
    hooks: dict[str, Any] = {name: functools.partial(_around_loop, name) for name in _LOOPS}
    hooks.update(
        generate=_around_generate,
        _get_candidate_generator=_around_candidates,
        _update_model_kwargs_for_generation=_around_update,
    )
    return [
        *(patch_everywhere(GenerationMixin, name, hook) for name, hook in hooks.items() if name in methods),
        patch_everywhere(StoppingCriteriaList, "__call__", _around_criteria),
        *(when_imported(f"transformers.models.{module}", _patch_own_generates) for module in _OWN_GENERATES),
    ]


register_adapter("transformers.GenerationMixin", patch=Shared(_patch).use)
register_adapter("transformers.Pipeline", stages=["preprocess", "forward", "postprocess"])
register_adapter(
    "transformers.PreTrainedTokenizerBase",
    entries=["batch_decode", "apply_chat_template", "tokenize", "pad"],
    children=lambda tokenizer: (),
)
register_adapter("transformers.PreTrainedModel", entries=["get_text_features", "get_image_features"])
register_adapter("transformers.ProcessorMixin", entries=["batch_decode", "apply_chat_template"])
register_adapter("transformers.ImageProcessingMixin", entries=["preprocess"])
# Its NumPy filters are only a constant of torch's ops.
register_adapter("transformers.WhisperFeatureExtractor", children=lambda extractor: ())
