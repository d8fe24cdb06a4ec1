import pytest
import torch
from torch import nn

import graphprof


def items_of_a_call(clock, layer, *inputs, shapes=False):
    """Each call takes a second."""

    class Timed:
        def __init__(self):
            self.layer = layer

        def predict(self, x):
            clock.spend(1)
            return self.layer(x)

    model = Timed()
    with graphprof.Profiler(model, clock=clock, shapes=shapes) as profiler:
        for x in inputs:
            model.predict(x)
            with profiler.metering():
                model.predict(x)
    return profiler.report().totals.items_per_s


@pytest.mark.parametrize(
    ("layer", "x", "items"),
    [
        (nn.Linear(4, 4), torch.ones(64, 4), 64),
        (nn.Linear(4, 4), torch.ones(4), None),
        (nn.Conv2d(3, 8, 1), torch.ones(2, 3, 4, 4), 2),
        (nn.Conv2d(3, 8, 1), torch.ones(3, 4, 4), None),
        (nn.LSTM(4, 4, batch_first=True), torch.ones(7, 2, 4), 7),
        (nn.LSTM(4, 4), torch.ones(7, 2, 4), 2),
        (sorted, ["a", "b", "c"], 3),
        (len, "one question", 1),
        (len, {"a": 1}, None),
    ],
)
def test_the_items_of_a_call_are_its_batch_where_that_is_clear(clock, layer, x, items):
    assert items_of_a_call(clock, layer, x, x) == items


def test_batches_of_several_sizes_need_their_shapes(clock):
    inputs = torch.ones(2, 4), torch.ones(8, 4)
    assert items_of_a_call(clock, nn.Linear(4, 4), *inputs) is None
    assert items_of_a_call(clock, nn.Linear(4, 4), *inputs, shapes=True) == 5
