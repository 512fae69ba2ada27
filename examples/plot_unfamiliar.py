"""
Unfamiliar input
================

A net's confidence is a poor guide to rows that are unlike its training data. Here it
falls only somewhat for a digit that the net has never seen, and it even rises for
images that are too bright. Novelty, the distance to the nearest known row, finds both.
"""

from matplotlib import pyplot as plt
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

from skuncertain import NoveltyAwareClassifier, drift_test, predict_frame

X, y = load_digits(return_X_y=True)
X_train, X_test, y_train, _ = train_test_split(X[y != 4], y[y != 4], random_state=0)
# At the default rate of 1%, the one strangest held-out row would set the threshold.
model = NoveltyAwareClassifier(false_alarm_rate=0.05, random_state=0)
model.fit(X_train, y_train)
batches = {"Known digits": X_test, "Fours": X[y == 4], "Too bright": 3 * X_test}

# %%
# Each curve is the cumulative distribution of one batch. The further right it lies, the
# more uncertain (left plot) or unfamiliar (right plot) its rows are.

_, (left, right) = plt.subplots(1, 2, figsize=(9, 3.5), layout="constrained")
for name, rows in batches.items():
    frame = predict_frame(model, rows)
    left.ecdf(frame["uncertainty"], label=name)
    right.ecdf(frame["novelty"])
left.set(xlabel="Least confidence", ylabel="Share of rows below", xscale="log")
right.set(xlabel="Novelty", xscale="log")
right.axvline(model.threshold_, color="k", linestyle=":", label="Threshold")
left.legend()
legend = right.legend()

# %%
# ``drift_test`` asks whether a whole batch differs from the rows seen in fit. It needs
# no labels.

for name, rows in batches.items():
    result = drift_test(model, rows)
    print(f"{name}: {result.unfamiliar:.0%} flagged, p = {result.pvalue:.2g}")
