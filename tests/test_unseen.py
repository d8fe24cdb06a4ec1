"""Work that the dispatcher does not see is a gap, and work after a call is counted."""

import ctypes
import subprocess
import sys

import numpy as np
import pytest
import torch
from helpers import column
from torch import nn
from torch.nn.utils import rnn
from torch.utils.checkpoint import checkpoint

import graphprof

X = torch.ones(4, 8)


def view_of(tensor):
    """What a kernel makes of an address."""
    memory = (ctypes.c_float * tensor.numel()).from_address(tensor.data_ptr())
    return np.frombuffer(memory, np.float32).reshape(tensor.shape)


def raw_address(tensor):
    """As C++ reads it, without passing any Python method."""
    memory = (ctypes.c_float * tensor.numel()).from_address(torch._C.TensorBase.data_ptr(tensor))
    return np.frombuffer(memory, np.float32).reshape(tensor.shape)


def in_numpy(x, weight):
    return torch.from_numpy(x.detach().numpy() @ weight.detach().numpy())


def on_a_converted_weight(x, weight):
    return torch.tensor(np.asarray(x.detach()) @ np.asarray(weight.detach().double())).float() + 1


def in_place(x, weight):
    view_of(x)[:] = view_of(x) @ view_of(weight)
    return x


def in_an_extension(x, weight):
    out = torch.empty_like(x)
    raw_address(out)[:] = raw_address(x) @ raw_address(weight)
    return out


def with_a_bias_added(x, weight):
    return in_an_extension(x, weight).add_(1)


class Layer(nn.Module):
    def __init__(self, work):
        super().__init__()
        self.weight, self.work = nn.Parameter(torch.ones(8, 8)), work

    def forward(self, x):
        return self.work(x, self.weight)


@pytest.mark.parametrize("work", [in_numpy, on_a_converted_weight, in_place, in_an_extension, with_a_bias_added])
def test_a_kernel_outside_the_dispatcher_is_a_gap_at_its_layer(work):
    totals = graphprof.summary(nn.Sequential(Layer(work), nn.Linear(8, 2)), X).totals
    assert [(gap.kind, gap.node) for gap in totals.gaps] == [("unseen_kernel", "0")]
    assert (totals.lower_bound, totals.macs, totals.unused) == (True, 64, ())


def fills_by_slices(x, weight):
    out = x.new_empty(4, 8)
    out[:2], out[2:] = x[:2], x[2:]
    return out @ weight


@pytest.mark.parametrize(
    "work",
    [
        fills_by_slices,
        lambda x, weight: torch.mm(x, weight, out=torch.empty(4, 8)),
        lambda x, weight: torch.addmm(torch.empty(4, 8), x, weight, beta=0),
        lambda x, weight: x @ weight + torch.empty(8).normal_(),
        lambda x, weight: x @ weight + torch.from_numpy(np.ones(8, np.float32)),
        lambda x, weight: x @ weight if weight.data_ptr() else x,
        lambda x, weight: (x @ weight).numpy(),
        lambda x, weight: rnn.pad_packed_sequence(rnn.pack_padded_sequence(x @ weight, [4] * 8)),
    ],
)
def test_work_that_only_looks_like_one_is_no_gap(work):
    totals = graphprof.summary(Layer(work), X).totals
    assert (totals.gaps, totals.macs) == ((), 256)


def test_what_a_custom_op_does_inside_is_its_rule_s_business():
    @torch.library.custom_op("unseen_tests::product", mutates_args=())
    def product(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        return in_numpy(x, weight)

    graphprof.register_rule("unseen_tests::product", lambda args, kwargs, out: graphprof.OpCost(256, 0))
    totals = graphprof.summary(Layer(product), X).totals
    assert (totals.gaps, totals.macs) == ((), 256)


class Network(nn.Module):
    """Its layers take 512 and 128 MACs, and each gradient as much again."""

    def __init__(self, reentrant=None):
        super().__init__()
        self.block, self.reentrant = nn.Sequential(nn.Linear(8, 16), nn.Linear(16, 2), nn.Tanh()), reentrant

    def forward(self, x):
        return self.block(x) if self.reentrant is None else checkpoint(self.block, x, use_reentrant=self.reentrant)


@pytest.mark.parametrize(("reentrant", "passes"), [(None, 3), (True, 4), (False, 4)])
def test_a_backward_pass_after_the_call_goes_to_the_layers(reentrant, passes):
    network = Network(reentrant)
    with graphprof.Profiler(network) as profiler, profiler.metering():
        for _ in range(2):
            network(X.clone().requires_grad_()).sum().backward()
    report = profiler.report()
    assert column(report, "net_macs") == {
        **dict.fromkeys(["Network", "block", "block.2"], 0),
        "block.0": 512 * passes,
        "block.1": 128 * passes,
    }
    assert (report.totals.metered_runs, report.totals.gaps) == (2, ())


def test_each_model_gets_its_own_backward_pass_and_a_strangers_is_left_out():
    first, second, stranger = nn.Linear(8, 8), nn.Linear(8, 2), nn.Linear(2, 100)
    with graphprof.Profiler({"first": first, "second": second}) as profiler, profiler.metering():
        torch.autograd.grad(stranger(second(first(X))).sum(), [first.weight, second.weight])
    assert column(profiler.report(), "macs") == {"first": 2 * 256, "second": 3 * 64}


def test_a_checkpoint_around_the_root_is_one_run():
    network = Network()
    with graphprof.Profiler(network) as profiler, profiler.metering():
        checkpoint(network, X.clone().requires_grad_(), use_reentrant=True).sum().backward()
    assert (profiler.report().totals.metered_runs, profiler.report().totals.macs) == (1, 4 * 640)


def test_gradients_are_in_the_peak():
    layer = nn.Linear(8, 1000, bias=False)
    with graphprof.Profiler(layer) as profiler, profiler.metering():
        layer(X).sum().backward()
    assert profiler.report().totals.peak_bytes >= layer.weight.nbytes


def test_a_device_runs_its_backward_pass_where_the_meters_see_it():
    """torch gives each device but the CPU a thread for that, and a device cannot be taken out of a process again."""
    if not hasattr(torch.utils.backend_registration, "_setup_privateuseone_for_python_backend"):
        pytest.skip("this torch cannot make a device in Python")
    program = """
import torch, graphprof
torch.utils.backend_registration._setup_privateuseone_for_python_backend("toy")
class Step:
    def predict(self, x):
        self.layer(x).sum().backward()
with torch._subclasses.FakeTensorMode():
    step, x = Step(), torch.ones(4, 8, device="toy:0")
    step.layer = torch.nn.Linear(8, 8, device="toy:0")
    with graphprof.Profiler(step, device="cpu") as profiler, profiler.metering():
        step.predict(x)
    print(profiler.report().totals.macs, torch.autograd.is_multithreading_enabled(), flush=True)
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.stdout.split() == ["512", "True"], done.stderr[-2000:]


def test_tensors_inside_a_returned_object_are_output():
    class Cache:
        def __init__(self, *layers):
            self.layers, self.itself = layers, self

    def work(x, weight):
        return x + 1, Cache(Cache(x * 2, x), {"values": x * 3}, weight)

    assert graphprof.summary(Layer(work), X).totals.output_bytes == 3 * X.nbytes
