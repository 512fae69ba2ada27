import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_equal

from skuncertain._arrays.answers import as_target, flatten_answers, is_one_hot


def test_tags_are_numbered_in_the_order_of_the_classes():
    y = [["noun", "verb"], ["verb", -100]]
    assert_equal(as_target(y), ([[0, 1], [1, -100]], ["noun", "verb"]))
    assert_equal(as_target(y, ["verb", "noun"])[0], [[1, 0], [0, -100]])
    with pytest.raises(ValueError, match=r"does not know: \['noun'\]"):
        as_target(y, ["verb", "adverb"])


def test_a_frames_labels_are_aligned_by_name():
    y = pd.DataFrame({"b": [1, 1], "a": [0, 1]})
    assert_equal(as_target(y, ["a", "b"]), ([[0, 1], [1, 1]], ["a", "b"]))
    with pytest.raises(ValueError, match="the model's labels are"):
        as_target(y, ["a", "c"])


def test_one_hot_is_seen_along_either_axis():
    masks = np.eye(3)[np.random.default_rng(0).integers(3, size=(4, 5, 5))]
    assert is_one_hot(masks)
    assert is_one_hot(np.moveaxis(masks, -1, 1))
    assert not is_one_hot(np.array([[1, 0], [1, 1]]))


def test_flattening_keeps_labelled_answers_and_their_places():
    scores, y = np.arange(12).reshape(2, 2, 3), np.array([[-100, 2], [1, 0]])
    expected = scores.reshape(4, 3)[1:], [2, 1, 0], [0, 1, 1], [1, 0, 1]
    assert_equal(flatten_answers(scores, y), expected)
    with pytest.raises(ValueError, match=r"y holds \[3\]"):
        flatten_answers(scores, np.array([[-100, 3], [1, 0]]))
