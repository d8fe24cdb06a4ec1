import pytest

import graphprof
from graphprof.core.durations import Durations
from graphprof.core.recording import NO_PARENT, Explanation, Metering, Node, Path, Recording, Timing

SECOND = 10**9


@pytest.mark.parametrize(("op_ns", "kinds"), [(90, []), (10, ["unknown_stage"])])
def test_a_slow_stage_that_computes_nothing_is_no_gap_if_its_time_is_in_ops(op_ns, kinds):
    durations = Durations(1, SECOND, SECOND**2, SECOND, SECOND, (2083,), (1,))
    timing = Timing(1, total_ns=SECOND, net_ns=SECOND, critical_ns=SECOND, durations=durations)
    explanation = Explanation(1, op_ns=op_ns, python_ns=100 - op_ns)
    path = Path(NO_PARENT, 0, timing=timing, metering=Metering(1), explanation=explanation)
    report = graphprof.Report(Recording((Node("sorter", "Sorter"),), (0,), (path,), runs=1, metered_runs=1))
    assert [gap.kind for gap in report.totals.gaps] == kinds
