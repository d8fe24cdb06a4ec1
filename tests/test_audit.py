import pytest

import graphprof
from graphprof.core.durations import Durations
from graphprof.core.recording import NO_PARENT, Explanation, Metering, Node, Path, Recording, Sample, Timing

SECOND = 10**9


def gaps_of_a_slow_stage(explanation):
    durations = Durations(1, SECOND, SECOND**2, SECOND, SECOND, (2083,), (1,))
    timing = Timing(1, total_ns=SECOND, net_ns=SECOND, critical_ns=SECOND, durations=durations)
    path = Path(NO_PARENT, 0, timing=timing, metering=Metering(1), explanation=explanation)
    report = graphprof.Report(Recording((Node("stage", "Stage"),), (0,), (path,), runs=1, metered_runs=1))
    return [gap.kind for gap in report.totals.gaps]


@pytest.mark.parametrize(("op_ns", "kinds"), [(90, []), (10, ["unknown_stage"])])
def test_a_slow_stage_that_computes_nothing_is_no_gap_if_its_time_is_in_ops(op_ns, kinds):
    assert gaps_of_a_slow_stage(Explanation(1, op_ns=op_ns, python_ns=100 - op_ns)) == kinds


@pytest.mark.parametrize(
    ("file", "caller", "field", "may_be_a_model"),
    [
        ("copy.py", "predict (app.py:3)", "python_ns", False),
        ("json/decoder.py", "predict (app.py:3)", "python_ns", False),
        ("pkg/app.py", "", "wait_ns", False),
        ("pkg/app.py", "predict (app.py:3)", "wait_ns", False),
        ("pkg/app.py", "", "python_ns", True),
        ("faiss/swigfaiss.py", "predict (app.py:3)", "python_ns", True),
        ("concurrent/futures/thread.py", "", "python_ns", True),
        ("requests/api.py", "predict (app.py:3)", "wait_ns", True),
        ("subprocess.py", "predict (app.py:3)", "wait_ns", True),
    ],
)
def test_samples_can_show_that_a_slow_stage_hides_no_model(file, caller, field, may_be_a_model):
    sample = Sample("work", file, 1, count=50, caller=caller, **{field: 100})
    assert bool(gaps_of_a_slow_stage(Explanation(1, samples=(sample,), **{field: 100}))) == may_be_a_model
