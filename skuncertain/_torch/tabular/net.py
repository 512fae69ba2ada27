"""A skorch classifier for tables that are not preprocessed."""

import math
from collections.abc import Mapping
from numbers import Integral
from typing import Any, ClassVar, NoReturn, Self

import numpy as np
import torch
from sklearn.utils import Tags, check_scalar
from sklearn.utils.validation import validate_data
from skorch.callbacks import Callback
from skorch.utils import to_tensor
from torch import Tensor, nn

from ..._arrays.copies import find_originals
from ..._arrays.labels import check_label_count, encode
from ..._arrays.rows import (
    count_rows,
    has_fitted_columns,
    take_rows,
)
from ..._arrays.sketch import RowSketch
from ..._arrays.validation import check_groups, check_weights
from ..._typing import Array, Data, RandomState
from ..built_in_net import BuiltInNet, flush_gradient
from ..data.inputs import check_precision
from ..tensors import has_float64
from .cut_points import find_cut_points
from .encoder import CategoryEncoder
from .folds import OutOfFold, deal_folds
from .layout import Layout
from .module import Members
from .optimizer import MuonAdam
from .schema import ParsedTable, Schema, as_table
from .weighting import class_factors, count_copies

_MIN_STEPS = 4  # in an epoch
_GATE_PENALTY = 2e-3
_GATE_ROWS = 5000  # beyond this many rows, the penalty weakens, as a prior would


class TabularNet(BuiltInNet):
    """A calibrated ensemble of small nets, for tables that are not preprocessed.

    It takes numbers, strings, categories, booleans, dates and missing values, and needs
    no tuning. It learns piecewise-linear functions of each numeric column [1]_.

    The members train at the same time, and each leaves out a different eighth of the
    rows. Their predictions for the rows that they left out decide when training stops,
    and calibrate the probabilities. So no separate validation set is needed.

    Read more in the :doc:`User Guide </tables>`.

    Parameters
    ----------
    n_members : int, default=8
        Number of nets in the ensemble, at least 2. With more than eight, each leaves
        out `1 / n_members` of the rows.
    class_weight : dict, "balanced" or None, default=None
        A weight for each class, which multiplies `sample_weight`. "balanced" gives all
        classes the same total weight. The probabilities are then calibrated for the
        weighted rows, and not for the real shares of the classes.
    module__hidden : int, default=96
        Width of each member's two hidden layers.
    module__dropout : float, default=0.15
        Dropout rate after each hidden layer.
    lr : float, default=0.006
        Learning rate. The hidden layers' weight matrices are trained by the Muon
        optimiser [2]_, and all other weights by Adam.
    max_epochs : int, default=200
        Maximum number of epochs.
    batch_size : int, default=256
        Maximum number of rows in a training step. A small table gets smaller batches,
        so that an epoch has about four steps. If an epoch has 40 steps or more, Muon
        accumulates the gradients of two to four steps for each update.
    verbose : int, default=0
        Set to 1 to print each epoch's losses. `valid_loss` is the members' loss on the
        rows that they left out.
    random_state : int, RandomState instance or None, default=None
        Makes training repeatable. `None` draws from torch's global generator.
    **kwargs : dict
        Other parameters of :class:`skorch.classifier.NeuralNetClassifier`, such as
        `device` or `callbacks`, but not `train_split` or `warm_start`. Use `classes` to
        list all classes if some do not occur in y.

    Attributes
    ----------
    classes_ : ndarray of shape (n_classes,)
        The labels, sorted.
    is_categorical_ : ndarray of shape (n_features,) and dtype bool
        Which columns were read as categories: strings, and pandas' dtype "category".
    n_features_in_ : int
        Number of columns seen in fit.
    feature_names_in_ : ndarray of shape (n_features,)
        Names of those columns, if X was a frame whose column names are all strings.

    See Also
    --------
    skuncertain.MLPNet : A single net for numeric tables, with `partial_fit`.
    skuncertain.DeepEnsembleClassifier : An ensemble of any classifier.
    sklearn.ensemble.HistGradientBoostingClassifier : Boosted trees for tables.

    References
    ----------
    .. [1] Y. Gorishniy, I. Rubachev and A. Babenko, "On Embeddings for Numerical
       Features in Tabular Deep Learning", NeurIPS, 2022.
    .. [2] K. Jordan et al., "Muon: An optimizer for hidden layers in neural networks",
       https://kellerjordan.github.io/posts/muon/, 2024.

    Examples
    --------
    >>> import pandas as pd
    >>> from skuncertain import TabularNet
    >>> X = pd.DataFrame({"age": [25, 60, None, 41], "job": ["cook", None] * 2})
    >>> y = ["no", "yes", "no", "no"]
    >>> net = TabularNet(random_state=0).fit(pd.concat([X] * 50), y * 50)
    >>> net.predict(X).tolist()
    ['no', 'yes', 'no', 'no']
    >>> net.sample_proba(X).shape
    (8, 4, 2)
    """

    # With metadata routing on, request `groups` by default, as GroupKFold does.
    __metadata_request__fit: ClassVar = {"groups": True}

    def __init__(
        self,
        *,
        n_members: int = 8,
        class_weight: Mapping[Any, float] | str | None = None,
        module__hidden: int = 96,
        module__dropout: float = 0.15,
        lr: float = 6e-3,
        max_epochs: int = 200,
        batch_size: int = 256,
        verbose: int = 0,
        random_state: RandomState = None,
        **kwargs: Any,
    ) -> None:
        defaults = {
            "module": Members,
            "criterion": nn.CrossEntropyLoss,
            "criterion__reduction": "none",
            "optimizer": MuonAdam,
            "optimizer__param_groups": [("hidden.*.weight", {"muon": True})],
            "train_split": None,
        }
        super().__init__(
            module__hidden=module__hidden,
            module__dropout=module__dropout,
            lr=lr,
            max_epochs=max_epochs,
            batch_size=batch_size,
            verbose=verbose,
            **defaults | kwargs,
        )
        self.n_members = n_members
        self.class_weight = class_weight
        self.random_state = random_state

    def fit(
        self,
        X: Data,
        y: Data,
        sample_weight: Data | None = None,
        *,
        groups: Data | None = None,
    ) -> Self:
        """Encode the table, and train and calibrate the members.

        Parameters
        ----------
        X : frame, array-like or sparse matrix of shape (n_samples, n_features)
            Columns of numbers, booleans, strings, categories or dates. Any value may be
            missing.
        y : array-like of shape (n_samples,)
            Labels.
        sample_weight : array-like of shape (n_samples,), default=None
            Weights of the rows, such as the counts of an aggregated table. Only their
            ratios matter. A row of weight zero is left out.
        groups : array-like of shape (n_samples,), default=None
            No member validates on a group that it trains on. Without groups, that holds
            for the exact copies of a row, such as those from oversampling.

        Returns
        -------
        self : object
        """
        check_scalar(self.n_members, "n_members", Integral, min_val=2)
        if self.train_split or self.warm_start:
            raise ValueError(
                "TabularNet takes neither train_split nor warm_start: each member "
                "validates on rows that it has never trained on. Leave them unset."
            )
        with self._fitting():
            y, X = self._check_labels(X, y), as_table(X)
            validate_data(self, X, skip_check_array=True)
            check_label_count(y, count_rows(X))
            self._learn_classes(y)
            target = encode(y, self.classes_)
            weights = check_weights(sample_weight, len(y))
            groups = None if groups is None else check_groups(groups, len(y))
            cells, target, weights, folds = self._read(X, target, weights, groups)
            table = self._start(cells, target, weights, folds)
            self._run_epochs(
                {"X": table, "fold": folds, "weight": self._for_device(weights)}, target
            )
            self.row_sketches_ = [RowSketch.of(self.encoder_.transform(X))]
        self.initialize_optimizer()  # old moments would triple the saved size
        self.module_.zero_grad()
        return self

    def sample_proba(self, X: Data) -> Array:
        """Return each member's probabilities. Their mean is `predict_proba`.

        Parameters
        ----------
        X : frame, array-like or sparse matrix of shape (n_samples, n_features)
            Rows with the columns seen in fit.

        Returns
        -------
        samples : ndarray of shape (n_members, n_samples, n_classes)
        """
        logits = torch.cat([logits for _, logits in self.forward_iter(X)])
        return logits.double().softmax(dim=2).transpose(0, 1).numpy()

    @property
    def partial_fit(self) -> NoReturn:
        raise AttributeError(
            "TabularNet has no partial_fit, since its members would validate on rows "
            "that they had trained on. Fit it again on all rows, or use MLPNet."
        )

    def load_params(self, *args: Any, **kwargs: Any) -> None:
        """Refuse, except during `fit`: weights alone do not say how to read a table."""
        if not hasattr(self, "labels_in_training_"):
            raise TypeError(
                "TabularNet's weights suit only the categories of their own fit, so it "
                "has no load_params. Save and load the whole net with joblib."
            )
        super().load_params(*args, **kwargs)

    def _read(
        self, X: Data, target: Array, weights: Array, groups: Array | None
    ) -> tuple[ParsedTable, Array, Array, Array]:
        """Return the parsed rows, their labels, their weights (mean 1) and folds."""
        totals = np.bincount(target, weights, len(self.classes_))
        factors = class_factors(self.class_weight, self.classes_, totals)
        rows = np.flatnonzero(weights * factors[target])
        X, target, weights = take_rows(X, rows), target[rows], weights[rows]
        schema = Schema.of(X)
        self.encoder_ = CategoryEncoder(schema)
        self.is_categorical_ = schema.is_categorical
        cells = schema.read(schema.split(X))
        copies = count_copies(cells, target, weights) if groups is None else None
        if copies is None:
            copies = np.ones(len(rows), int)
            units = find_originals(X) if groups is None else groups[rows]
        else:
            units = np.arange(copies.sum())
        if (units == units[0]).all():  # there would be nothing to validate on
            units = np.arange(len(units))
        origins = np.repeat(np.arange(len(rows)), copies)
        weights, target = (weights * factors[target] / copies)[origins], target[origins]
        folds = deal_folds(target, origins, units, self.n_members)
        cells = ParsedTable(cells.numbers[origins], cells.words[origins])
        return cells, target, weights / weights.mean(), folds

    def _start(
        self, cells: ParsedTable, target: Array, weights: Array, folds: Array
    ) -> Array:
        """Fit the encoder, build the module, and return the encoded table."""
        table = self.encoder_.fit_transform(cells, target, weights, folds)
        cuts = find_cut_points(table, target, weights, folds, self.n_members)
        self.layout_ = Layout.of(table, table.shape[1] - cells.words.shape[1], cuts)
        counts = np.bincount(target, weights, len(self.classes_)) + 0.5
        self.shares_ = counts / counts.sum()
        self.gate_penalty_ = _GATE_PENALTY * min(_GATE_ROWS / len(table), 1)
        self._new_module(len(table))
        check_precision(table, narrow := self._for_device(table))
        return narrow

    def _for_device(self, table: Array) -> Array:
        with np.errstate(over="ignore"):
            return table if has_float64(self.device) else table.astype(np.float32)

    def _check_table(self, X: Data) -> Array:
        self.check_is_fitted()
        if isinstance(X, Mapping) and "fold" in X:  # encoded rows, from a callback
            return X["X"]
        X = as_table(X)
        if not has_fitted_columns(X, self):
            validate_data(self, X, reset=False, skip_check_array=True)
        return self._for_device(self.encoder_.transform(X))

    def _batch_rows(self, n_rows: int) -> int:
        return min(super()._batch_rows(n_rows), math.ceil(n_rows / _MIN_STEPS))

    def initialize_module(self) -> Self:
        self.module_ = self.module(
            self.layout_, self.shares_, self.n_members, **self.get_params_for("module")
        )
        if not has_float64(self.device):
            self.module_.float()
        return self

    def get_default_callbacks(self) -> list[tuple[str, Callback]]:
        return [*super().get_default_callbacks(), ("stop", OutOfFold())]

    def infer(self, x: Any, **fit_params: Any) -> tuple[Tensor, Tensor]:
        if isinstance(x, Mapping):
            return super().infer(x["X"], readout=False, **fit_params)
        return super().infer(x, **fit_params)

    def get_loss(
        self, y_pred: Any, y_true: Any, X: Any = None, training: bool = False
    ) -> Tensor:
        """Return the members' mean loss on their training rows, plus an L1 penalty."""
        flush_gradient(logits := y_pred[1])
        target, rows = to_tensor(y_true, self.device), to_tensor(X, self.device)
        members = torch.arange(self.n_members, device=logits.device)
        weights = rows["weight"][:, None] * (rows["fold"][:, None] != members)
        losses = self.criterion_(logits.mT, target[:, None].expand_as(weights))
        gates = self.module_.columns.gates.abs().sum(dim=1).mean()
        return (losses * weights).mean() + self.gate_penalty_ * gates

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.string = True
        return tags
