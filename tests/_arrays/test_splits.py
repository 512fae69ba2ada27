import numpy as np
import pytest
from numpy.random import RandomState
from numpy.testing import assert_allclose, assert_array_equal, assert_equal
from sklearn.model_selection import (
    KFold,
    PredefinedSplit,
    StratifiedGroupKFold,
    StratifiedKFold,
)

from skuncertain._arrays.splits import (
    keep_whole,
    make_folds,
    make_holdout,
    restrict_splits,
)


def assert_whole(split, units, rows):
    train, held = split
    assert sorted([*train, *held]) == sorted(rows)
    assert not set(units[train]) & set(units[held])


@pytest.mark.parametrize("labels", ["none", "by unit", "by row", "multilabel"])
def test_a_holdout_takes_its_share_of_whole_units(labels):
    for rng in map(RandomState, range(40)):
        units, fraction = 7 * rng.randint(50, size=120), rng.uniform(0.1, 0.7)
        y = {
            "by unit": units % 3,
            "by row": rng.randint(3, size=120),
            "multilabel": np.c_[units % 2, units % 3 == 0],
        }.get(labels)
        split = make_holdout(fraction, y, units, rng)
        assert_whole(split, units, range(120))
        assert abs(len(set(units[split[1]])) - fraction * len(set(units))) < 1


def test_a_holdout_is_stratified_by_unit():
    units = np.arange(100).repeat(np.arange(100) % 3 + 1)
    y = np.where(units < 10, "rare", "common")
    for rng in map(RandomState, range(10)):
        held = np.unique(units[make_holdout(0.2, y, units, rng)[1]])
        assert (len(held), np.sum(held < 10)) == (20, 2)


@pytest.mark.parametrize("is_stratified", [False, True])
def test_large_and_small_units_are_held_out_equally_often(is_stratified):
    units, rng = np.arange(8).repeat([1, 1, 1, 2, 2, 3, 10, 20]), RandomState(0)
    y = units % 2 if is_stratified else None
    held = [make_holdout(0.25, y, units, rng)[1] for _ in range(800)]
    assert_allclose(np.bincount(np.concatenate(held)) / 800, 0.25, atol=0.05)


def test_without_an_rng_the_last_rows_are_held_out():
    rows = np.arange(100)  # 0.29 * 100 is just under 29
    assert_equal(make_holdout(0.29, rows % 2, -rows, None), (rows[:71], rows[71:]))
    # A unit is as late as its first row.
    units = np.array(list("zzbyazay"))
    assert_equal(make_holdout(0.5, None, units, None), ([0, 1, 2, 5], [3, 4, 6, 7]))


@pytest.mark.parametrize("kind", ["last", "random", "stratified"])
def test_a_few_large_units_give_one_to_hold_out_but_never_the_only_one(kind):
    rng = None if kind == "last" else RandomState(0)
    for n_units, n_held in [(4, 10), (1, 0)]:
        units = np.arange(n_units).repeat(10)
        y = units % 2 if kind == "stratified" else None
        assert len(make_holdout(0.1, y, units, rng)[1]) == n_held


def test_a_split_that_parts_no_unit_stays_as_it_is():
    split, rng = (np.array([3, 0, 1]), np.array([4, 2])), RandomState(0)
    assert keep_whole(split, np.array([0, 0, 1, 2, 1]), rng) is split
    assert rng.rand() == RandomState(0).rand()


def test_only_parted_units_change_sides():
    for rng in map(RandomState, range(100)):
        units = rng.randint(40, size=70)
        train, held, _ = np.split(rng.permutation(70), [45, 60])  # ten are unused
        new = keep_whole((train, held), units, rng)
        assert_whole(new, units, [*train, *held])
        assert set(units[held]) - set(units[train]) <= set(units[new[1]])
        assert set(units[train]) - set(units[held]) <= set(units[new[0]])


def test_whole_units_keep_the_held_share_on_average():
    units, rng = np.arange(40).repeat([1, 2, 3, 10] * 10), RandomState(0)
    splits = (np.split(rng.permutation(160), [128]) for _ in range(500))
    held = np.concatenate([keep_whole(split, units, rng)[1] for split in splits])
    chance = (np.bincount(held) / 500)[np.unique(units, return_index=True)[1]]
    assert_allclose(chance.reshape(10, 4).mean(axis=0), 0.2, atol=0.025)


@pytest.mark.parametrize(
    "held", [[0], [0, *range(10, 19)], [*range(1, 10), *range(11, 20)]]
)
def test_whole_units_leave_neither_side_empty(held):
    units, split = (
        np.arange(2).repeat(10),
        (np.setdiff1d(range(20), held), np.array(held)),
    )
    assert list(map(len, keep_whole(split, units, RandomState(0)))) == [10, 10]


def test_folds_are_those_of_scikit_learn():
    X, y, groups = np.zeros((30, 1)), np.arange(30) // 15, np.arange(30) % 10
    many = np.c_[y, y]
    assert_equal(make_folds(3, {"a": X}, y, None), [*StratifiedKFold(3).split(X, y)])
    assert_equal(make_folds(3, X, many, None), [*KFold(3).split(X)])
    expected = [*StratifiedGroupKFold(3).split(X, y, groups)]
    assert_equal(make_folds(3, X, y, groups), expected)


@pytest.mark.parametrize(
    ("cv", "message"),
    [("prefit", "FrozenEstimator"), ([], "no splits"), ([([0, 1], [1])], "same row")],
)
def test_bad_folds_are_refused(cv, message):
    with pytest.raises(ValueError, match=message):
        make_folds(cv, np.zeros((4, 1)), np.arange(4) % 2, None)


def test_restricted_splits_name_the_same_rows():
    rows, whole = np.array([1, 2, 4, 5]), PredefinedSplit([0, 1, 0, 1, 0, 1])
    expected = [([0, 3], [1, 2]), ([1, 2], [0, 3])]
    assert_equal(restrict_splits([*whole.split()], rows, 6), expected)
    assert_array_equal(restrict_splits(whole, rows, 6).test_fold, [1, 0, 0, 1])
