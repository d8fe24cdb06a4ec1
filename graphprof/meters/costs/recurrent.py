"""The cost of fused recurrent kernels, which is that of the ops that they replace."""

from __future__ import annotations

from math import prod

from torch import Tensor

from graphprof.meters.costs.elementwise import DROPOUT, Args, Cost, Formula, first, given, table, total

# The number of gates, and the FLOPs of one step for each hidden unit, biases aside.
_PLAIN, _LSTM, _GRU = (1, 2), (4, 13), (3, 10)


def _steps(cell: Cost, x: Tensor, hidden: int, biased: bool, layers: int = 1, ways: int = 1, proj: int = 0) -> Cost:
    (gates, flops), steps, state = cell, prod(x.shape[:-1]) * ways, proj or hidden
    inputs = x.shape[-1] + (layers - 1) * ways * state
    macs = hidden * (gates * (inputs + layers * state) + layers * proj)
    return steps * macs, steps * layers * hidden * (flops + 2 * gates * biased)


def _stack(cell: Cost, a: Args, hidden: int, biased: bool) -> Cost:
    layers, ways, proj = a["num_layers"], 1 + a["bidirectional"], a.get("proj_size", 0)
    between = (layers - 1) * ways * prod(a[0].shape[:-1]) * (proj or hidden)
    dropout = DROPOUT * between if a["train"] and a["dropout"] else 0
    return total([_steps(cell, a[0], hidden, biased, layers, ways, proj), (0, dropout)])


def _cudnn_rnn(a: Args, out: Tensor) -> Cost:
    biased = any(weight.dim() == 1 for weight in a["weight"])
    return _stack((_PLAIN, _PLAIN, _LSTM, _GRU)[a["mode"]], a, a["hidden_size"], biased)


def _layers_of(cell: Cost) -> Formula:
    return lambda a, out: _stack(cell, a, first(a["hx"]).shape[-1], a["has_biases"])


def _quantized_cell(cell: Cost) -> Formula:
    return lambda a, out: _steps(cell, a[0], first(out).shape[-1], a["w_ih"].bias() is not None)


def _fused_gates(cell: Cost) -> Formula:
    return lambda a, out: (0, a[2].numel() * (cell[1] + cell[0] * given(a, "input_bias", "hidden_bias")))


def _backward(forward: Formula) -> Formula:
    """These kernels always give the gradients of the input and the state. cuDNN's may skip the weights'."""

    def formula(a: Args, out: Tensor) -> Cost | None:
        cost = forward({**a, 0: a["input"]}, out)
        return cost and ((1 + a.get("output_mask", [True])[-1]) * cost[0], 2 * cost[1])

    return formula


def _gates_backward(cell: Cost, state: str) -> Formula:
    return lambda a, out: (0, 2 * a[state].numel() * (cell[1] + 2 * cell[0] * a["has_bias"]))


def _mkldnn_lstm(a: Args, out: Tensor) -> Cost:
    return _steps(_LSTM, a[0], a["hidden_size"], a["has_biases"])


FORMULAS = table(
    {
        "mkldnn_rnn_layer": _mkldnn_lstm,
        "mkldnn_rnn_layer_backward": _backward(_mkldnn_lstm),
        "_cudnn_rnn_backward miopen_rnn_backward": _backward(_cudnn_rnn),
        "lstm_mps_backward": _backward(_layers_of(_LSTM)),
        "_thnn_fused_lstm_cell_backward_impl": _gates_backward(_LSTM, "cx"),
        "_thnn_fused_gru_cell_backward": _gates_backward(_GRU, "grad_hy"),
        "_cudnn_rnn miopen_rnn": _cudnn_rnn,
        "quantized_lstm _lstm_mps": _layers_of(_LSTM),
        "quantized_gru": _layers_of(_GRU),
        "_thnn_fused_lstm_cell": _fused_gates(_LSTM),
        "_thnn_fused_gru_cell": _fused_gates(_GRU),
        "quantized.quantized_lstm_cell_dynamic": _quantized_cell(_LSTM),
        "quantized.quantized_gru_cell_dynamic": _quantized_cell(_GRU),
        """quantized.quantized_rnn_tanh_cell_dynamic
        quantized.quantized_rnn_relu_cell_dynamic""": _quantized_cell(_PLAIN),
    }
)
