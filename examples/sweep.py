"""Latency, throughput and memory of two MobileNets over batch sizes. Writes sweep.pdf."""

import torchvision

import graphprof

models = {"MobileNetV3-S": torchvision.models.mobilenet_v3_small(), "MobileNetV2": torchvision.models.mobilenet_v2()}


def measure(model, batch):
    return graphprof.profile(model, input_shape=(batch, 3, 96, 96), max_time_s=0.5)


images = graphprof.Column("Images per second", "items_per_s")
table = graphprof.sweep(measure, model=models, batch=[1, 4, 16], columns=["macs", "p50_s", images, "peak_bytes"])
table.show()
table.plot(x="batch", y=["p50_s", "items_per_s"]).savefig("sweep.pdf")
