"""The small tree that finds cut points, against scikit-learn's."""

import numpy as np
import pytest
from sklearn.tree import DecisionTreeClassifier

from skuncertain._torch.tabular.cut_points import N_CUTS, grow_tree


@pytest.mark.parametrize("n_classes", [2, 7, 300])
@pytest.mark.parametrize("least_bits", [0.002, 0.03, 9])
def test_it_is_scikit_learns_tree(n_classes, least_bits):
    rng = np.random.default_rng(n_classes)
    ranks = rng.integers([2, 5, 1, 40, 900, 900], size=(3000, 6))
    signal = (ranks % [2, 3, 1, 25, 400, 900] / [2, 3, 1, 25, 400, 900]).sum(axis=1)
    noisy = signal + rng.normal(0, 0.2, 3000)
    target = noisy.argsort().argsort() * n_classes // 3000
    weights = rng.exponential(size=3000) * (rng.random(3000) < 0.8)
    weights /= weights.sum()
    nodes = DecisionTreeClassifier(
        criterion="entropy", max_leaf_nodes=N_CUTS + 1, min_impurity_decrease=least_bits
    )
    nodes = nodes.fit(ranks, target, weights).tree_
    pairs = zip(nodes.feature, nodes.threshold.astype(int), strict=True)
    found = grow_tree(ranks.T, ranks.T.argsort(axis=1), target, weights, least_bits)
    assert found == [pair for pair in pairs if pair[0] >= 0]
