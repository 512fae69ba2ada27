"""scikit-learn's estimator checks, on every estimator that the package exports."""

import pickle

import pytest
from numpy.testing import assert_array_equal
from sklearn.base import MetaEstimatorMixin
from sklearn.datasets import make_blobs
from sklearn.utils import estimator_checks, get_tags

import skuncertain
from skuncertain import calibration
from tests.toys import WRAPPERS, linear_dropout, tabular_net

META_ESTIMATORS = [
    item
    for item in (getattr(skuncertain, name) for name in skuncertain.__all__)
    if isinstance(item, type) and issubclass(item, MetaEstimatorMixin)
]

# The checks' data is tiny and often separable or random, which we rightly warn of.
pytestmark = pytest.mark.filterwarnings(
    "ignore:Every calibration row",
    "ignore:.*no better than chance",
    "ignore:.*does not take sample_weight",
    "ignore:false_alarm_rate=0.01 takes",
    "ignore:The class .* has a mean probability",
    "ignore:Many rows have the same uncertainty",
    "ignore:.*held-out rows are of a class",
)


CANNOT_PASS = {
    f"check_sample_weight_equivalence_on_{kind}_data": pytest.mark.xfail(
        reason="A net's training is random, so copies of a row are not its weight."
    )
    for kind in ("dense", "sparse")
}


def tiny_net():
    """The default net takes 100 epochs. This one just meets the checks' accuracy."""
    return skuncertain.MLPNet(module__hidden=24, max_epochs=3, lr=0.1)


def around_a_tiny_net(cls):
    model = cls(tiny_net())
    fewer = {"n_estimators": 2, "n_passes": 4}
    return model.set_params(**{k: v for k, v in fewer.items() if hasattr(model, k)})


@pytest.mark.parametrize(
    ("estimator", "check"),
    [
        # scikit-learn's own ids would show a set, whose order varies by process.
        pytest.param(
            estimator,
            check,
            id=f"{cls.__name__}-{check.func.__name__}",
            marks=CANNOT_PASS.get(check.func.__name__, ()),
        )
        for cls in [*META_ESTIMATORS, linear_dropout]
        for estimator, check in estimator_checks.estimator_checks_generator(
            around_a_tiny_net(cls)
        )
    ],
)
def test_meta_estimators(estimator, check):
    check(estimator)


@pytest.mark.parametrize(
    "cls", [*META_ESTIMATORS, skuncertain.MLPNet, skuncertain.TabularNet]
)
@pytest.mark.parametrize(
    "check",
    [
        "check_estimator_cloneable",
        "check_estimator_repr",
        "check_estimators_unfitted",
        "check_get_params_invariance",
        "check_parameters_default_constructible",
        "check_valid_tag_types",
        "check_estimators_overwrite_params",
    ],
)
def test_default_estimators(cls, check):
    getattr(estimator_checks, check)(cls.__name__, cls())


@pytest.mark.slow
@pytest.mark.parametrize("cls", [*META_ESTIMATORS, skuncertain.MLPNet])
def test_default_estimators_learn(cls):
    """The data and the bar of `check_classifiers_train`, which would fit six times."""
    X, y = make_blobs(n_samples=300, random_state=0)
    model = cls(random_state=0).fit(X, y)
    assert model.score(X, y) > 0.83
    assert get_tags(model).input_tags == get_tags(tiny_net()).input_tags
    copy = pickle.loads(pickle.dumps(model))
    assert_array_equal(copy.predict_proba(X), model.predict_proba(X))


def test_every_meta_estimator_is_deterministic_and_in_the_shared_tests():
    assert set(META_ESTIMATORS) == set(WRAPPERS)
    assert not any(get_tags(cls()).non_deterministic for cls in META_ESTIMATORS)


@pytest.mark.parametrize("cls", [*META_ESTIMATORS, linear_dropout])
def test_column_names(cls):
    estimator_checks.check_dataframe_column_names_consistency(
        cls.__name__, around_a_tiny_net(cls)
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("net", "check"),
    [
        pytest.param(
            net,
            check,
            id=f"{type(net).__name__}-{check.func.__name__}",
            marks=CANNOT_PASS.get(check.func.__name__, ()),
        )
        for template in (tiny_net(), tabular_net(max_epochs=3, lr=0.05))
        for net, check in estimator_checks.estimator_checks_generator(template)
        # No skorch net passes these: it keeps its own books in __init__ and set_params.
        if check.func.__name__
        not in ("check_no_attributes_set_in_init", "check_set_params")
    ],
)
def test_nets(net, check):
    check(net)


@pytest.mark.parametrize("name", calibration.__all__)
@pytest.mark.parametrize(
    "check",
    [
        # The other checks pass features, whose width is not the number of classes.
        "check_estimator_cloneable",
        "check_estimator_repr",
        "check_estimators_unfitted",
        "check_get_params_invariance",
        "check_no_attributes_set_in_init",
        "check_parameters_default_constructible",
        "check_set_params",
        "check_complex_data",
        "check_estimators_empty_data_messages",
        "check_estimators_nan_inf",
        "check_estimators_pickle",
        "check_fit_idempotent",
        "check_fit_check_is_fitted",
        "check_methods_sample_order_invariance",
        "check_methods_subset_invariance",
        "check_n_features_in",
        "check_requires_y_none",
    ],
)
def test_scalings(name, check):
    getattr(estimator_checks, check)(name, getattr(calibration, name)())
