"""What other tools receive: OpenTelemetry's spans and TVM's JSON."""

import json
import re
import threading

import pytest
from torch import nn

import graphprof


@pytest.fixture(scope="module")
def report():
    """3,030 spans, which is more than the SDK's queue holds."""
    model = nn.Sequential(*(nn.Identity() for _ in range(100)))
    with graphprof.Profiler(model, keep_runs=30) as profiler:
        for _ in range(30):
            model(0)
    return profiler.report()


@pytest.fixture
def otel():
    return pytest.importorskip("opentelemetry.sdk.trace.export")


def provider_with(*processors, **options):
    from opentelemetry.sdk.trace import TracerProvider

    provider = TracerProvider(shutdown_on_exit=False, **options)
    for processor in processors:
        provider.add_span_processor(processor)
    return provider


class Exporter:
    def __init__(self, answer=lambda taken: None):
        self.spans, self.answer = [], answer

    def export(self, spans):
        result = self.answer(len(self.spans))
        self.spans += spans
        return result

    def shutdown(self):
        pass


@pytest.mark.parametrize("sizes", [{}, {"max_queue_size": 16, "max_export_batch_size": 4}])
def test_a_slow_exporter_gets_every_span(otel, report, sizes):
    flushing = threading.Event()

    class Processor(otel.BatchSpanProcessor):
        def force_flush(self, timeout_millis=None):
            flushing.set()
            try:
                return super().force_flush(timeout_millis)
            finally:
                flushing.clear()

    exporter = Exporter(lambda taken: flushing.wait(60))  # It gets on only while it is waited for.
    provider = provider_with(Processor(exporter, **sizes))
    assert report.export_spans(provider) == len({span.context.span_id for span in exporter.spans}) == 3030
    assert "export" not in vars(exporter)
    provider.shutdown()


@pytest.mark.parametrize("processor", ["BatchSpanProcessor", "SimpleSpanProcessor"])
@pytest.mark.parametrize("raises", [False, True])
def test_a_failing_exporter_is_an_error(otel, report, processor, raises):
    def answer(taken):
        if taken >= 512 and raises:
            raise ConnectionError
        return otel.SpanExportResult.FAILURE if taken >= 512 else otel.SpanExportResult.SUCCESS

    exporter = Exporter(answer)
    provider = provider_with(otel.SimpleSpanProcessor(Exporter()), getattr(otel, processor)(exporter))
    with pytest.raises(RuntimeError, match=r"stopped after 512 spans.*did not take 512"):
        report.export_spans(provider)
    assert "export" not in vars(exporter)
    provider.shutdown()


def test_spans_that_would_go_nowhere_are_an_error(otel, report, monkeypatch):
    with pytest.raises(RuntimeError, match="set_tracer_provider"):
        report.export_spans()
    with pytest.raises(RuntimeError, match="add_span_processor"):
        report.export_spans(provider_with())
    with pytest.raises(TypeError, match="must be a TracerProvider"):
        report.export_spans(Exporter())
    closed = provider_with(otel.BatchSpanProcessor(Exporter()))
    closed.shutdown()
    with pytest.raises(RuntimeError, match="stopped after 0 spans"):
        report.export_spans(closed)
    monkeypatch.setenv("OTEL_SDK_DISABLED", "true")
    with pytest.raises(RuntimeError, match="OTEL_SDK_DISABLED"):
        report.export_spans(provider_with(otel.SimpleSpanProcessor(Exporter())))


def test_spans_left_out_on_purpose_are_no_error(otel, report):
    from opentelemetry.sdk.trace.sampling import TraceIdRatioBased

    class RootsOnly(otel.SimpleSpanProcessor):
        def on_end(self, span):
            if span.parent is None:
                super().on_end(span)

    sampled, roots = Exporter(), Exporter()
    provider = provider_with(otel.SimpleSpanProcessor(sampled), RootsOnly(roots), sampler=TraceIdRatioBased(0.5))
    assert report.export_spans(provider) == len(sampled.spans) == 101 * len(roots.spans) < 3030


@pytest.mark.parametrize(
    ("name", "written"),
    [
        ("编码器 é 🙂 \x7f\u2028",) * 2,
        ('a"b\\u0041/\n\r\t',) * 2,
        ("a\x00\x08\x0c\x1b\ud800", r"a\x00\x08\x0c\x1b\ud800"),
    ],
    ids=["unicode", "escapes", "controls"],
)
def test_tvms_json_has_only_the_escapes_that_tvm_reads(name, written, tmp_path):
    path = tmp_path / "tvm.json"
    graphprof.profile(nn.Linear(2, 2), repeats=1, name=name).save(path, format="tvm-json")
    text = path.read_text(encoding="utf-8")
    assert set(re.findall(r"\\(.)", text)) <= set('\\"nrt')
    assert json.loads(text)["calls"][0]["Name"] == {"string": written}
    assert written in graphprof.load(path).nodes
