"""
Calibrate a net, and find the rows to review
============================================

Train a net for too long on scikit-learn's handwritten digits, compare four ways to
read it, and list the test rows that a person should look at.
"""

import pandas as pd
from sklearn.datasets import load_digits
from sklearn.frozen import FrozenEstimator
from sklearn.metrics import log_loss
from sklearn.model_selection import train_test_split

from skuncertain import (
    MCDropoutClassifier,
    MLPNet,
    TemperatureCalibratedClassifier,
    predict_frame,
)
from skuncertain.metrics import expected_calibration_error

X, y = load_digits(return_X_y=True, as_frame=True)
X_train, X_rest, y_train, y_rest = train_test_split(
    X, y, train_size=400, stratify=y, random_state=0
)
X_cal, X_test, y_cal, y_test = train_test_split(
    X_rest, y_rest, train_size=400, stratify=y_rest, random_state=0
)

# %%
# Without a validation split the net never stops early, and ends up overconfident.
# ``FrozenEstimator`` lets each wrapper use this one net without training it again.

net = MLPNet(train_split=None, max_epochs=300, random_state=0)
trained = FrozenEstimator(net.fit(X_train, y_train))
sampler = MCDropoutClassifier(trained, random_state=0)
models = {
    "plain": trained,
    "calibrated": TemperatureCalibratedClassifier(trained),
    "MC dropout": sampler,
    "both": TemperatureCalibratedClassifier(sampler),
}

scores = {}
for name, model in models.items():
    proba = model.fit(X_cal, y_cal).predict_proba(X_test)
    scores[name] = {
        "accuracy": model.score(X_test, y_test),
        "log loss": log_loss(y_test, proba),
        "ECE": expected_calibration_error(y_test, proba),
    }
print(pd.DataFrame(scores).T.round(3))

# %%
# The least confident rows hold most of the errors.

rows = predict_frame(models["both"], X_test, measure="least_confidence")
rows = rows.assign(truth=y_test).sort_values("uncertainty", ascending=False)
print("\nRows to review first:")
print(rows[["prediction", "truth", "uncertainty"]].head(8).round(2))

wrong = rows["prediction"] != rows["truth"]
print(
    f"\nThe first 100 of {len(rows)} hold {wrong[:100].sum()} of {wrong.sum()} errors."
)
