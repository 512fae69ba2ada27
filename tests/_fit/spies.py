"""Models that note which rows they were given. A row is known by its first column."""

from sklearn.linear_model import LogisticRegression
from skorch.callbacks import Callback

FITS = []  # for each fit of a net: the rows that it trained on, and validated on


class Log(Callback):
    def on_epoch_begin(self, net, dataset_train, dataset_valid, **kwargs):
        if len(net.history) == 1:
            sides = dataset_train, dataset_valid or []
            FITS.append([set(map(_id_of, side)) for side in sides])


class Logistic(LogisticRegression):
    def fit(self, X, y):
        FITS.append([ids(X), set()])
        return super().fit(X, y)


def ids(X):
    return set(X[:, 0].tolist())


def _id_of(item):
    return _id_of(item[0]) if isinstance(item, tuple) else float(item[0])
