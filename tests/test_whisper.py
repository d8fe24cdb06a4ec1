"""Whisper's feature extractor keeps NumPy filters, but computes in torch."""

import numpy as np
import pytest
from torch import nn

import graphprof


def test_the_feature_extractor_is_counted_and_is_no_gap():
    transformers = pytest.importorskip("transformers")

    class Service:
        def __init__(self):
            self.extractor, self.net = transformers.WhisperFeatureExtractor(), nn.Conv1d(80, 2, 1)

        def predict(self, sound):
            return self.net(self.extractor(sound, sampling_rate=16_000, return_tensors="pt").input_features)

    totals = graphprof.summary(Service(), np.zeros(1_600, "float32")).totals
    assert (totals.macs, totals.gaps) == (80 * (201 + 2) * 3_000, ())
