"""
A year in service
=================

A model that sends its doubtful rows to a person gets labels for just those rows. They
say nothing about the rows that it decided alone, where a mistake goes unseen. So a
small random share of those is checked too: an *audit*. This example runs the whole loop
for twelve months: serve, review, audit, watch and, when a promise breaks, refresh.
"""

# %%
# A screening model
# -----------------
# The cases are simulated, and about a quarter are ill. From June on, the illness is
# more common than the measurements suggest, and no column shows that.
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd

from skuncertain import MatrixCalibratedClassifier, MLPNet, SelectiveClassifier
from skuncertain.monitoring import Monitor

rng = np.random.default_rng(0)


def cases(n_rows, month=0):
    X = pd.DataFrame(rng.normal(size=(n_rows, 3)), columns=["marker", "scan", "age"])
    risk = 3 * X["marker"] + 2 * X["scan"] - 3 + 2 * (month >= 6)
    return X, pd.Series(np.where(risk + rng.logistic(size=n_rows) > 0, "ill", "well"))


# %%
# The model promises that at most 5% of the ill are sent home unseen, and that at most
# 5% of those whom it calls ill are well. The monitor's reference is some rows that are
# new to the model.
model = SelectiveClassifier(
    MatrixCalibratedClassifier(MLPNet()),
    max_miss={"ill": 0.05},
    max_error={"ill": 0.05},
    random_state=0,
).fit(*cases(15_000))
monitors = [Monitor(model).fit(*cases(3000))]

# %%
# The loop
# --------
# Each month, every reviewed case gets a label, and so does one accepted case in twenty.
# The rest have a missing value. The monitor and `refresh` both weight the labels so
# that they stand for all the cases. A refreshed model gets a new monitor, whose
# reference needs no labels to test the promises.
lines = []
for month in range(1, 13):
    X, truth = cases(20_000, month)
    predicted, accepted = model.predict(X), model.accept(X)  # serve
    is_audited = rng.random(len(X)) < 0.05
    labels = truth.where(~accepted | is_audited)  # review and audit

    monitor = monitors[-1].update(X, labels, period=month)  # watch
    is_broken = any(alarm.kind == "promise" for alarm in monitor.alarms_)

    is_missed = accepted & (predicted == "well")
    lines.append(
        {
            "Reviewed": 1 - accepted.mean(),
            "True miss rate": is_missed[truth == "ill"].mean(),
            "The monitor's estimate": monitor.history_["max_miss={'ill': 0.05}"][-1],
            "Among the labelled cases": is_missed[labels == "ill"].mean(),
            "Refreshed": is_broken,
        }
    )
    if is_broken:
        model.refresh(X, labels)
        monitors.append(Monitor(model).fit(cases(3000, month)[0]))

year = pd.DataFrame(lines, index=pd.RangeIndex(1, 13, name="Month"))
print(year.round(3).to_string())

# %%
# What happened
# -------------
# Only a simulation knows the true miss rate. The monitor's estimate follows it, and
# raises an alarm when it breaks the promise. The plain rate among the labelled cases
# stays far below the limit all year, because nearly all of those went to review, where
# no case can be missed. The refresh restores the promise without training the net.
ax = year.iloc[:, 1:4].plot(marker="o", ylabel="Share of the ill who are missed")
ax.axhline(0.05, color="k", ls=":", label="The promise")
for month in year.index[year["Refreshed"]]:
    ax.axvline(month + 0.5, color="grey", lw=1, label="Refresh")
ax.legend()
plt.show()
