"""Translating a net's settings that name rows, when it trains on only some rows."""

from skorch.dataset import ValidSplit
from torch.utils.data import WeightedRandomSampler

from ..._arrays.splits import restrict_splits
from ..._typing import Array, Net
from .label_encoding import predefined_rows

_REMEDY = (
    "which refers to the rows of the whole table, but the net will train on only some "
    "of them. Train the net yourself and wrap it in FrozenEstimator"
)


def restrict_positions(net: Net, rows: Array, n_rows: int) -> None:
    """Restrict a clone's split and sampler to `rows`, or raise if we cannot."""
    if isinstance(net.train_split, ValidSplit):
        net.train_split.cv = restrict_splits(net.train_split.cv, rows, n_rows)
    if len(rows) == n_rows:
        return
    if not callable(net.dataset):
        raise ValueError(f"The net's dataset is an instance, {_REMEDY}.")

    splits_again = bool(net.train_split) and predefined_rows(net.train_split) is None
    for loader in ["train", "valid"] if splits_again else ["train"]:
        for kind in ("sampler", "batch_sampler"):
            option = f"iterator_{loader}__{kind}"
            sampler = getattr(net, option, None)
            if sampler is None:
                continue
            is_weighted = type(sampler) is WeightedRandomSampler
            if splits_again or not is_weighted or len(sampler.weights) != n_rows:
                raise ValueError(
                    f"The net has {option}={type(sampler).__name__}, {_REMEDY}, or use "
                    "a WeightedRandomSampler with one weight a row and "
                    "train_split=None."
                )
            sampler.weights = sampler.weights[rows]
            sampler.num_samples = max(1, sampler.num_samples * len(rows) // n_rows)
