import pytest
import torch
from torch.utils import data

from skuncertain._arrays.datasets import collate_of, rows_of_loader, subset

ROWS = data.TensorDataset(torch.arange(6))


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"shuffle": True, "drop_last": True}, range(6)),
        ({"sampler": data.SubsetRandomSampler([4, 1, 2])}, [1, 2, 4]),
        ({"sampler": data.WeightedRandomSampler([1] * 6, 3)}, range(6)),
    ],
)
def test_a_loader_gives_its_rows_in_their_own_order(options, expected):
    rows = rows_of_loader(data.DataLoader(ROWS, 4, collate_fn=list, **options))
    assert [int(rows[row][0]) for row in range(len(rows))] == list(expected)
    assert collate_of(subset(rows, [0])) is list


@pytest.mark.parametrize("options", [{"sampler": [0, 1]}, {"batch_sampler": [[0, 1]]}])
def test_a_loader_that_skips_rows_is_refused(options):
    with pytest.raises(ValueError, match="does not draw each row"):
        rows_of_loader(data.DataLoader(ROWS, **options))
