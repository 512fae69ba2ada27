from unittest.mock import Mock

import numpy as np
import pytest
from numpy.testing import assert_equal

from skuncertain._steps.block import Block, collect, samples_by_row, score_named

VALUES = np.arange(30.0).reshape(3, 5, 2)


def test_parts_collect_to_the_whole_and_compute_a_score_once():
    used, unused = Mock(return_value=np.arange(5)), Mock()
    block = Block(VALUES[0], VALUES).with_scores(used=used, unused=unused)
    parts = block.take(slice(2)), block.take(slice(2, 5))
    found = collect(parts, 5, score_named("used"), samples_by_row)
    assert_equal(found, [np.arange(5), VALUES.swapaxes(0, 1)])
    assert (used.call_count, unused.call_count) == (1, 0)


@pytest.mark.parametrize("n_rows", [3, 7, 16])
def test_added_or_dropped_rows_are_refused(n_rows):
    with pytest.raises(ValueError, match=f"X has {n_rows} rows, but .* predicted 15"):
        collect(map(Block, VALUES), n_rows, lambda block: block.log_proba)
