"""Latency, throughput and memory of MobileNetV3 over batch sizes."""

import torchvision

import graphprof

model = torchvision.models.mobilenet_v3_small()
reports = {
    f"batch {size}": graphprof.profile(model, input_shape=(size, 3, 224, 224), max_time_s=1) for size in (1, 4, 16)
}
images = graphprof.Column("Images per second", lambda row: int(row.name.split()[1]) * row.throughput)
graphprof.compare(reports, columns=["macs", "p50_s", "iqr_s", "peak_bytes", images]).show()
