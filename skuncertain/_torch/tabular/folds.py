"""Early stopping and calibration, on the rows that each member leaves out."""

import copy
import math
from typing import Any

import numpy as np
import torch
from skorch.callbacks import Callback
from skorch.utils import to_tensor
from torch import Tensor
from torch.optim.swa_utils import get_ema_multi_avg_fn

from ..._arrays.rows import iter_chunks
from ..._typing import Array, Data, Net
from .scaling import fit_mean, fit_members

MIN_FOLDS = 8
_SHORT_EPOCH = 20  # in steps; a shorter epoch counts as this long
_GAIN = 1e-3  # the least relative fall of the loss that counts as an improvement
_CHUNK_ROWS = 2048
_SHARED_ROWS = 256  # the number of rows on which the members' disagreement is measured


def deal_folds(target: Array, origins: Array, units: Array, n_members: int) -> Array:
    """Assign rows to folds, stratified by class. Member m leaves out fold m.

    The rows of a unit share a fold. Other rows with the same value in `origins` were
    made from one weighted row, and go to consecutive folds.
    """
    shuffled = torch.randperm(len(target), device="cpu").numpy()[origins]
    first, of_row = np.unique(units, return_index=True, return_inverse=True)[1:]
    order = np.lexsort((shuffled[first], target[first]))
    folds = np.empty(len(first), int)
    folds[order] = np.arange(len(first)) % max(n_members, MIN_FOLDS)
    return folds[of_row]


class OutOfFold(Callback):
    """Average the weights, calibrate, and stop once the out-of-fold loss has stalled.

    Between epochs, the module holds the moving average of its weights and is
    calibrated, so other callbacks see and save a finished model. The best such model is
    restored at the end. `patience` is in epochs. By default it is as many epochs as
    take 300 steps, but at least 2 and at most 6.
    """

    def __init__(self, patience: int | None = None) -> None:
        self.patience = patience

    def on_train_begin(self, net: Net, **kwargs: Any) -> None:
        self.best_loss_, self.bar_ = math.inf, math.inf
        self.misses_ = self.steps_ = 0
        self.epoch_steps_ = _SHORT_EPOCH
        self.best_: dict[str, Tensor] = {}
        self.live_ = list(net.module_.parameters())
        self.others_ = [weight.detach().clone() for weight in self.live_]

    def on_epoch_begin(self, net: Net, **kwargs: Any) -> None:
        # Stop here, so that every callback has finished the previous epoch.
        usual = min(max(300 / self.epoch_steps_, 2), 6)
        if self.misses_ >= (usual if self.patience is None else self.patience):
            net.history.pop()
            raise KeyboardInterrupt  # skorch's signal to stop training
        if self.steps_:
            self._swap()
            net.module_.set_scaling(1, 0)

    def on_batch_end(self, net: Net, **kwargs: Any) -> None:
        self.steps_ += 1
        self.epoch_steps_ = max(self.epoch_steps_, len(net.history[-1]["batches"]))
        # The average spans a few epochs, but less at first, to forget the early steps.
        span = min(2.5 * self.epoch_steps_, (self.steps_ + 8) / 9)
        get_ema_multi_avg_fn(1 - 1 / span)(self.others_, self.live_, self.steps_)
        # Muon takes a third of a step's time, so long epochs run it less often.
        for group in net.optimizer_.param_groups:
            group["period"] = min(self.epoch_steps_ // _SHORT_EPOCH, 4)

    def on_epoch_end(self, net: Net, dataset_train: Data, **kwargs: Any) -> None:
        self._swap()
        slope, intercept, loss = fit_members(*_predict_left_out(net, dataset_train))
        logits, weights = _predict_shared(net, dataset_train)
        factor, shift = fit_mean(slope * logits + intercept, weights)
        net.module_.set_scaling(factor * slope, factor * intercept + shift)
        net.history.record("valid_loss", loss)
        net.history.record("valid_loss_best", loss < self.best_loss_)
        if loss < self.best_loss_:
            self.best_loss_, self.best_ = loss, copy.deepcopy(net.module_.state_dict())
        self.misses_ += 1
        if loss < self.bar_:
            self.bar_, self.misses_ = loss * (1 - _GAIN), 0

    def on_train_end(self, net: Net, **kwargs: Any) -> None:
        if self.best_:
            net.module_.load_state_dict(self.best_)
        del self.best_, self.live_, self.others_

    def _swap(self) -> None:
        """Exchange the weights in training with their average."""
        for weight, other in zip(self.live_, self.others_, strict=True):
            weight.data, other.data = other.data, weight.data


@torch.no_grad()
def _predict_left_out(net: Any, dataset: Any) -> tuple[Array, Array, Array]:
    """Return each member's logits for its fold, and those rows' labels and weights."""
    module, rows, logits = net.module_.eval(), [], []
    for member in range(net.n_members):
        left_out = np.flatnonzero(dataset.X["fold"] == member)
        for chunk in iter_chunks(left_out, _CHUNK_ROWS):
            X = to_tensor(dataset.X["X"][chunk], net.device)
            logits.append(module.run(X, slice(member, member + 1))[1][0].cpu())
            rows.append(chunk)
    order = np.concatenate(rows)
    return torch.cat(logits).numpy(), dataset.y[order], dataset.X["weight"][order]


@torch.no_grad()
def _predict_shared(net: Any, dataset: Any) -> tuple[Array, Array]:
    """Return all members' logits for a few rows, and those rows' weights."""
    rows = np.random.default_rng(0).permutation(len(dataset))[:_SHARED_ROWS]
    _, logits = net.module_.run(to_tensor(dataset.X["X"][rows], net.device))
    return logits.cpu().numpy(), dataset.X["weight"][rows]
