import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.datasets import load_breast_cancer, load_iris
from sklearn.metrics import log_loss
from sklearn.model_selection import train_test_split

from skuncertain import MLPNet
from tests import toys

X, y = toys.blobs()


@pytest.mark.parametrize("loader", [load_iris, load_breast_cancer])
def test_twenty_unscaled_rows(loader):
    X, y = loader(return_X_y=True)
    train, test = train_test_split(
        np.arange(len(y)), train_size=20, stratify=y, random_state=0
    )
    assert MLPNet(random_state=0).fit(X[train], y[train]).score(X[test], y[test]) > 0.85


@pytest.mark.slow
def test_tens_of_thousands_of_rows(load):
    table = load("covertype_sample").drop(columns="Wilderness_Area")
    labels = table.pop("target")
    net = MLPNet(max_epochs=12, random_state=0).fit(table[:45_000], labels[:45_000])
    # Logistic regression reaches 0.68.
    assert log_loss(labels[45_000:], net.predict_proba(table[45_000:])) < 0.58


def test_is_quiet_and_sized_by_its_parameters(capsys):
    net = MLPNet(max_epochs=2).set_params(module__hidden=[5, 6], module__dropout=0.4)
    layers = net.fit(X, y).module_.layers
    assert [layer.out_features for layer in layers[::3]] == [5, 6, 3]
    assert layers[2].p == 0.4
    assert capsys.readouterr() == ("", "")


def test_stops_early_with_its_best_weights():
    net = MLPNet(random_state=0).fit(X, y)
    losses = net.history[:, "valid_loss"]
    assert len(losses) < 100
    cut = MLPNet(random_state=0, max_epochs=int(np.argmin(losses)) + 1).fit(X, y)
    assert_array_equal(net.predict_proba(X), cut.predict_proba(X))


def test_units_of_the_columns_do_not_matter():
    rescaled = X * [1e-4, 1, 1e3, 1e6] + [0, 50, 0, 0]
    net = MLPNet(max_epochs=5, random_state=0)
    expected = net.fit(X, y).predict_proba(X)
    assert_allclose(net.fit(rescaled, y).predict_proba(rescaled), expected, atol=1e-3)


def test_partial_fit_keeps_its_classes():
    names = np.array(["a", "b", "c"])
    net = MLPNet(max_epochs=20, random_state=0)
    net.partial_fit(X[y < 2], names[y[y < 2]], classes=names)
    assert net.predict_proba(X).shape == (len(y), 3)
    assert net.partial_fit(X, names[y]).score(X, names[y]) > 0.75


@pytest.mark.parametrize(
    "params",
    [
        {"module__dropout": 1},
        {"module__hidden": 0},
        {"max_epochs": 0},
        {"batch_size": 0},
    ],
)
def test_bad_parameters(params):
    with pytest.raises(ValueError, match=next(iter(params))):
        MLPNet(**params).fit(X, y)
