from types import SimpleNamespace

import numpy as np
from numpy.testing import assert_equal

from skuncertain._steps import chain
from skuncertain._steps.block import score_named
from skuncertain._steps.chain import Chain, InputStep
from tests._steps.sources import Echo


def transforming(function, score=None):
    return InputStep(SimpleNamespace(transform=function), True, score=score)


def test_steps_run_in_order_and_scores_follow_their_rows(monkeypatch):
    monkeypatch.setattr(chain, "_CHUNK_ROWS", 5)
    X = np.arange(24).reshape(12, 2)
    model = (
        Chain(Echo())
        .after(transforming(lambda X: X + 1))
        .after(transforming(lambda X: 2 * X), transforming(np.negative, "negated"))
        .then(lambda block: block._replace(log_proba=block.log_proba**2))
        .then(lambda block: block._replace(log_proba=block.log_proba - 3))
    )
    found = model.collect(X, lambda block: block.log_proba, score_named("negated"))
    assert_equal(found, [(2 * X + 1) ** 2 - 3, -2 * X])
