"""FSDP and collectives, on two real ranks that meet through a file and talk over loopback."""

import json
import os
import re
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
from torch import nn

import graphprof

pytestmark = pytest.mark.skipif(sys.platform != "linux" or not dist.is_available(), reason="needs gloo on loopback")
PARAMS = 7 * 8 + 4 * 8 * 9 + 8 * 9 + 7


class Net(nn.Module):
    """Sizes that two ranks do not divide, a tie, a layer that is used without a call, and a frozen one."""

    def __init__(self):
        super().__init__()
        self.embed, self.attention = nn.Embedding(7, 8), nn.MultiheadAttention(8, 2)
        self.hidden, self.head = nn.Linear(8, 8).requires_grad_(False), nn.Linear(8, 7)
        self.head.weight = self.embed.weight

    def forward(self, ids):
        x = self.embed(ids)
        return self.head(self.hidden(self.attention(x, x, x)[0]))


def figures(report):
    totals = report.totals
    layers = [data["params"] for _, data in report.graph.nodes(data=True) if re.search("Linear|Embed", data["type"])]
    sizes = [totals.params, totals.trainable_params, totals.param_bytes, totals.macs, sorted(layers)]
    return [*sizes, len(totals.tied), list(totals.unused), list(totals.unknown_ops), [gap.text for gap in totals.gaps]]


def sharded_models():
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
    from torch.distributed.fsdp import fully_shard

    mesh, cpu = init_device_mesh("cpu", (2,)), torch.device("cpu")
    yield "fsdp2 whole", fully_shard(Net(), mesh=mesh)
    model = Net()
    for part in (model.attention, model.hidden, model):
        fully_shard(part, mesh=mesh)
    yield "fsdp2 by layer", model
    yield "fsdp1 whole", FSDP(Net(), device_id=cpu, use_orig_params=True)
    for original in (False, True):
        model = Net()
        model.hidden = FSDP(model.hidden, device_id=cpu, use_orig_params=original)
        yield f"fsdp1 by layer {original}", FSDP(model, device_id=cpu, use_orig_params=original)


def collectives(x):
    from torch.distributed import _functional_collectives as functional

    dist.all_reduce(x)
    dist.broadcast(x, 0)
    dist.all_gather([torch.empty(6), torch.empty(6)], x)
    dist.barrier()
    return functional.wait_tensor(functional.all_reduce(x, "sum", dist.group.WORLD))


def work(rank, folder):
    dist.init_process_group("gloo", store=dist.FileStore(f"{folder}/store", 2), rank=rank, world_size=2)
    ids, results = torch.arange(3), {}
    for name, model in sharded_models():
        results[f"{name}, first call"] = figures(graphprof.summary(model, ids))
        model(ids).sum().backward()
        results[f"{name}, after a step"] = figures(graphprof.summary(model, ids))
        with graphprof.Profiler(model) as profiler, profiler.metering():
            model(ids)
        results[f"{name}, live"] = figures(profiler.report())
    totals = graphprof.summary(collectives, torch.ones(6)).totals
    print(json.dumps([results, [totals.flops, totals.unknown_ops]]))
    dist.barrier()
    dist.destroy_process_group()


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder, environment = tmp_path_factory.mktemp("ranks"), {**os.environ, "GLOO_SOCKET_IFNAME": "lo"}
    commands = [[sys.executable, __file__, str(rank), str(folder)] for rank in range(2)]
    workers = [subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) for command in commands]
    try:
        outputs = [worker.communicate(timeout=600)[0] for worker in workers]
    finally:
        for worker in workers:
            worker.kill()
    return [json.loads(output.splitlines()[-1]) for output in outputs]


def test_a_sharded_model_counts_as_the_plain_one_on_every_rank(ranks):
    expected = figures(graphprof.summary(Net(), torch.arange(3)))
    assert expected[:3] == [PARAMS, PARAMS - 72, 4 * PARAMS]
    for results, _ in ranks:
        assert len(results) == 15
        assert results == dict.fromkeys(results, expected)


def test_collectives_cost_what_they_add_up(ranks):
    assert [cost for _, cost in ranks] == [[12, {}]] * 2


if __name__ == "__main__":
    work(int(sys.argv[1]), sys.argv[2])
