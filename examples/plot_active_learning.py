"""
Choose what to label next
=========================

Start from 30 labels, with no 7 among them, and add 20 at a time. Uncertainty needs only
a plain loop; scikit-activeml's strategies work on ``sample_proba``.
"""

import numpy as np
from matplotlib import pyplot as plt
from skactiveml.classifier import SklearnClassifier
from skactiveml.pool import BatchBALD, GreedyBALD
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

from skuncertain import MCDropoutClassifier, MLPNet

X, X_test, y, y_test = train_test_split(
    *load_digits(return_X_y=True), train_size=600, random_state=0
)
model = MCDropoutClassifier(MLPNet(max_epochs=50), random_state=0)


def at_random(known):
    return np.flatnonzero(~known)[:20]  # the rows are shuffled


def by_margin(known):
    uncertainty = model.predict_uncertainty(X, measure="margin")
    return np.argsort(np.where(known, -1, uncertainty))[-20:]


def with_skactiveml(strategy):
    query = strategy(sample_predictions_method_name="sample_proba", random_state=0)
    wrapped = SklearnClassifier(model, classes=range(10))
    return lambda known: query.query(
        X, np.where(known, y, np.nan), wrapped, batch_size=20
    )


_, ax = plt.subplots(layout="constrained")
for name, choose in {
    "Random": at_random,
    "Margin": by_margin,
    "BALD": with_skactiveml(GreedyBALD),
    "BatchBALD": with_skactiveml(BatchBALD),
}.items():
    known = np.isin(np.arange(len(y)), np.flatnonzero(y != 7)[:30])
    scores = {}
    for _ in range(6):
        scores[known.sum()] = model.fit(X[known], y[known]).score(X_test, y_test)
        known[choose(known)] = True
    ax.plot(*zip(*scores.items(), strict=True), marker="o", label=name)
ax.set(xlabel="Labels", ylabel="Test accuracy")
legend = ax.legend()
