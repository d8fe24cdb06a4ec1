"""What kind of work each node does, judged by its class, its name, its ops and the layer that it is in."""

from __future__ import annotations

import re

from graphprof.core.sums import Sums

KINDS = ("attention", "MLP", "convolution", "norm", "embedding", "other", "mixed")
_HEAD = "head"  # It counts as "other", and so does all that is in it.

_NORM = re.compile(r"Norm(Act|Gated|Zero)?(\d[dD]?)?$")
_ATTENTION = re.compile(r"Attention|Attn|MHA")
_MLP = re.compile(r"(MLP|Mlp|FeedForward|FFN|LayerFF|ActDense|Intermediate|Experts|Mo[eE])(Block|Network|Layer)?$")
_EMBEDDING = re.compile(r"Embed(dings?|dingBag)?$|PositionalEncoding$")
_LINEAR = re.compile(r"Linear|^Conv1D$")  # The second is the linear layer of transformers' GPT-2.
_CONVOLUTION = re.compile(r"Conv(Transpose)?\dd$")
_RECURRENT = re.compile(r"LSTM|GRU|RNN")
_WHOLE = re.compile(r"Block|Layer$|Model|Encoder$|Decoder$|Net$|Transformer$|Classifier|For[A-Z]")  # Of several kinds.
_BY_NAME = {
    "attention": re.compile(r"(\w+_)?(attn|attention)\d?"),
    "MLP": re.compile(r"mlp|ffn?|feed_forward"),
    _HEAD: re.compile(r"(\w+_)?heads?|cls|proj_out|embed_out|vocab_projector"),
}
_LAST = ("fc", "classifier", "score", "qa_outputs")  # A head, if it is directly in a whole model.
_BY_OP = {
    "mixed": re.compile(r"transformer_encoder_layer"),
    "attention": re.compile(r"attention|Attention"),
    "convolution": re.compile(r"[cC]onv"),
    "MLP": re.compile(r"^(addmm|mm|Gemm)$|linear"),
}


def kinds_of(sums: Sums) -> list[str]:
    """For each node. One is "mixed" if it ran several kinds of layer that were not recorded apart."""
    kinds, within = ["other"] * len(sums.paths_of), [""] * len(sums.paths_of)
    for index in sums.dag.top_down:
        parents = sums.dag.parents[index]
        around = within[parents[0]] if parents and index not in sums.stages else ""
        kind, within[index] = _kind(sums, index, around)
        kinds[index] = "other" if kind in ("", _HEAD) else kind
    return kinds


def _kind(sums: Sums, index: int, around: str) -> tuple[str, str]:
    """The node's kind, and the one that it hands to the layers in it."""
    node, paths = sums.recording.nodes[index], sums.paths_of[index]
    if around == "mixed" and not paths:  # It is part of a fused layer.
        return around, around
    around = "" if around == "mixed" else around
    is_leaf = not any(sums.children[path] for path in paths)
    ops = {op.name for path in paths for op in sums.meterings[path].ops if op.macs}
    ran = {kind for kind, pattern in _BY_OP.items() if any(map(pattern.search, ops))}
    if not node.mode:
        return ("mixed" if is_leaf and ops else ""), ""
    if _NORM.search(node.type):
        return "norm", around
    is_whole = bool(_WHOLE.search(node.type))
    if _ATTENTION.search(node.type) and not is_whole:
        return "attention", "attention"
    if around == "attention":
        return around, around
    if _MLP.search(node.type):
        return "MLP", "MLP"
    if _EMBEDDING.search(node.type):
        return "embedding", "embedding"
    name = "" if index in sums.stages else node.name.rpartition(".")[2]
    named = next((kind for kind, pattern in _BY_NAME.items() if pattern.fullmatch(name)), "")
    if named in ("attention", "MLP") or around == "MLP":
        return (named if named == "attention" else "MLP",) * 2
    if name in _LAST and all(parent in sums.stages for parent in sums.dag.parents[index]):
        named = _HEAD
    around = named or around
    if _CONVOLUTION.search(node.type):
        return "convolution", "convolution"
    if _RECURRENT.search(node.type) and is_leaf:
        return "", ""
    if _LINEAR.search(node.type) and (is_leaf or not is_whole):
        return (around or "MLP",) * 2
    if "mixed" in ran or len(ran) > 1 or (is_leaf and ops and index in sums.holders):
        return "mixed", "mixed"
    if "attention" in ran:
        return "attention", around if is_whole else "attention"
    return ("convolution" if "convolution" in ran else around or next(iter(ran), "")), around
