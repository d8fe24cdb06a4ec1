"""The `generation` view: a row for each node that generates."""

from __future__ import annotations

from graphprof.core import generation
from graphprof.core.analysis import Analysis, Share
from graphprof.core.metrics import METRICS, marks_of
from graphprof.views.listing import Item, Listing, headings_of, need

_ALWAYS = ("prompt_tokens", "new_tokens")
_IF_KNOWN = ("first_token_s", "prefill_s", "decode_s", "tokens_per_s", "prefill_macs", "decode_macs", "kv_bytes")
_COLUMNS = ("type", "device", "calls", *_ALWAYS, *_IF_KNOWN, "accepted_pct")
_REMEDY = "no model generated; call transformers' generate or a remote model, or use graphprof.generating() in a loop"


def _item(share: Share) -> Item:
    values = {id: METRICS[id].read(share) for id in _COLUMNS}
    name = share.analysis.recording.nodes[share.nodes[0]].name
    return Item(name, values, share.total_ns or share.macs, marks_of(share, values))


def generations(analysis: Analysis, fold: bool | None, max_rows: int | None) -> Listing:
    items = list(map(_item, generation.generators(analysis)))
    need(bool(items), "generation", _REMEDY)
    default = [*_ALWAYS, *(id for id in (*_IF_KNOWN, "accepted_pct") if any(i.values[id] is not None for i in items))]
    note = "Each row is the mean for one generation. The first new token belongs to the prefill."
    return Listing(items, headings_of(*_COLUMNS), default, note=note)
