"""A calibrator that also asks which classes lie near a row."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from numbers import Integral
from typing import Any

import numpy as np
from scipy import sparse
from sklearn.utils import check_scalar

from .._arrays.labels import encode
from .._arrays.logits import make_finite
from .._arrays.points import Features
from .._arrays.rows import take_rows
from .._arrays.validation import FEWEST_STORED, check_weights
from .._fit.data import FitData
from .._fit.outputs import Outputs
from .._fit.splits import Need
from .._model.description import Description, describe
from .._model.features import FeatureMap, FeatureSource
from .._model.predictor import Predictor
from .._steps.block import Block
from .._steps.chain import Chain
from .._typing import Array, Estimator, MemoryLike, RandomState
from ._points import ClassPoints, fit_coefficients
from ._scaling import BaseScaling
from ._shrinkage import ShrunkTemperature
from ._wrappers import BaseCalibrated

MAX_ROWS = 10_000  # to store, and to fit the coefficients on
_MAX_SCORES = 2**21  # of each layer, in the fit of the coefficients
_N_FOLDS, _ENOUGH_ROWS = 5, 2000

Layers = list[tuple[slice, ClassPoints]]  # each one's columns in the features


class NeighborCalibratedClassifier(BaseCalibrated):
    """Calibrate a classifier by asking which classes lie near a row in its layers.

    A net's hidden layers know more than its logits show. This wrapper stores means of a
    few training rows of one class, in up to three layers. After a temperature, it moves
    probability toward the classes whose nearest mean lies closest, as far as held-out
    rows show that to help [1]_ [2]_. It may change the predicted class.

    It needs one label a row, and stores the means of at most 10,000 rows. Around a
    frozen model, the rows of `fit` or `refresh` serve for both jobs: each is scored
    against the means of other rows only. Otherwise `refresh` keeps the means.

    Read more in the :doc:`User Guide </neighbors>`.

    Parameters
    ----------
    estimator, shuffle, output, memory, random_state : optional
        See :class:`TemperatureCalibratedClassifier`. In an ensemble, the first member's
        layers are read. For a classifier that is not a net, its table serves as one.
    layers : "auto", str or list of str, default="auto"
        The layers whose inputs are read, as in the module's `named_modules()`. An input
        with tokens or pixels is averaged over them. "auto" takes the last linear layer
        and up to two earlier ones.
    rows_per_point : int, default=5
        The fewest rows in a stored mean. A class with fewer rows has none, and keeps
        about the probability that a temperature gives it. With 1, the model holds the
        features of single rows, with their labels.
    cv : "auto", float or "train_split", default="auto"
        Chooses the held-out rows, as in :class:`TemperatureCalibratedClassifier`. Folds
        are refused, since each fold's net would have other hidden layers.

    Attributes
    ----------
    layers_ : list of str or None
        The layers that are read. `None` is the table, or the output of a module that
        has no linear layer.
    coef_ : ndarray of shape (1 + n_layers,)
        The weight of the model's log-probabilities, and of the nearness in each layer.
        If the layers add nothing, it is close to `[1, 0, ...]`.
    estimator_ : estimator
        The trained estimator.
    classes_ : ndarray of shape (n_classes,)
        The labels, sorted.

    See Also
    --------
    skuncertain.TemperatureCalibratedClassifier : Stores one number, and is quicker.
    skuncertain.NoveltyAwareClassifier : Flags the rows that lie far from all classes.

    References
    ----------
    .. [1] N. Papernot and P. McDaniel, "Deep k-nearest neighbors: towards confident,
       interpretable and robust deep learning", arXiv:1803.04765, 2018.
    .. [2] H. Jiang, B. Kim, M. Y. Guan and M. Gupta, "To trust or not to trust a
       classifier", NeurIPS, 2018.

    Examples
    --------
    >>> from sklearn.datasets import load_digits
    >>> from skuncertain import NeighborCalibratedClassifier
    >>> X, y = load_digits(return_X_y=True)
    >>> model = NeighborCalibratedClassifier(random_state=0).fit(X, y)
    >>> model.layers_
    ['layers.0', 'layers.3', 'layers.6']
    >>> bool(model.coef_[1:].sum() > 1)
    True
    """

    by = None
    _takes_many_answers = False
    _layers: Layers
    _stores_own_rows: bool  # whether the points come from the calibration rows

    def __init__(
        self,
        estimator: Estimator | None = None,
        *,
        layers: str | Sequence[str] = "auto",
        rows_per_point: int = FEWEST_STORED,
        cv: float | str = "auto",
        shuffle: bool = True,
        output: str = "auto",
        memory: MemoryLike = None,
        random_state: RandomState = None,
    ) -> None:
        self.estimator = estimator
        self.layers = layers
        self.rows_per_point = rows_per_point
        self.cv = cv
        self.shuffle = shuffle
        self.output = output
        self.memory = memory
        self.random_state = random_state

    def _check_params(self, template: Description) -> None:
        super()._check_params(template)
        check_scalar(self.rows_per_point, "rows_per_point", Integral, min_val=1)
        if self._need().has_folds:
            raise ValueError(
                'cv must be "auto", "train_split" or a float, the share of rows to '
                f"hold out; got {self.cv!r}. Each fold's net would have other hidden "
                "layers than the final one."
            )
        if self._layer_names() and not (end := template.nested[-1]).is_net:
            raise ValueError(
                f"layers={self.layers!r} names parts of a net, but the estimator is a "
                f"{type(end.final).__name__}, whose table is read. Leave it 'auto'."
            )

    def _layer_names(self) -> list[str] | None:
        given: Any = [self.layers] if isinstance(self.layers, str) else self.layers
        names = list(given) if np.iterable(given) else []
        if not (names and all(isinstance(name, str) for name in names)):
            raise TypeError(
                f"layers must be 'auto' or names of layers; got {self.layers!r}."
            )
        return None if names == ["auto"] else list(map(str, names))

    def _need(self) -> Need:
        is_refresh = self.__sklearn_is_fitted__()
        return Need(self.cv, memorises=not is_refresh or self._stores_own_rows)

    def _adopt(self, predictor: Predictor, classes: Array) -> None:
        super()._adopt(predictor, classes)
        self._layers = []

    def _make_calibrator(self, outputs: Outputs) -> BaseScaling:
        return _QuietTemperature()

    def _fit_step(self, outputs: Outputs) -> None:
        answers, data, rng = outputs.answers(), outputs.data, outputs.rng
        super()._fit_step(replace(outputs, out_of_fold=lambda: answers))
        if not self._layers:  # this is no refresh
            self._stores_own_rows = outputs.is_frozen
            if not outputs.is_frozen:
                self._store(outputs.whole, outputs.trained_on, rng)
        n_wanted = min(MAX_ROWS, max(_MAX_SCORES // len(self.classes_), 200))
        weights = check_weights(data.weights, len(data))[answers.rows]
        if self._stores_own_rows:
            chosen, nearness = self._store_and_score(outputs, answers.logits, n_wanted)
        else:
            chosen = np.sort(rng.permutation(np.flatnonzero(weights))[:n_wanted])
            features = self._held_out_features(outputs, answers.rows[chosen])
            log_proba = self._scaled(answers.logits[chosen])
            nearness = np.array(_scores(self._layers, features, log_proba))
        true = encode(answers.labels[chosen], self.classes_)
        self.coef_ = fit_coefficients(nearness, true, weights[chosen])

    def _scaled(self, logits: Array) -> Array:
        """Return the log-probabilities after the temperature."""
        unsourced: Any = None
        return super()._extend(Chain(unsourced)).fold(Block(logits)).log_proba

    def _store(
        self, data: FitData, rows: Array, rng: np.random.RandomState
    ) -> tuple[Array, Features]:
        """Keep the points of some of these rows. Return those, and their features."""
        rows = data.to_store(rows, MAX_ROWS, rng)
        # The mean of all rows, less the points, would show those of a rare class.
        true = encode(data.y[rows], self.classes_)
        is_common = np.bincount(true)[true] >= self.rows_per_point
        rows = rows[is_common] if is_common.any() else rows
        model, X = self._predictor().description, take_rows(data.X, rows)
        self._features, widths = FeatureMap.of_first(model, X, self._layer_names())
        features, ends = (
            self._features.transform(model, X),
            np.cumsum([*widths.values()]),
        )
        columns = map(slice, [0, *ends.tolist()], ends.tolist())
        self._layers = self._find_points(list(columns), features, data.y[rows])
        self._features.forget_outliers()
        self.layers_ = list(widths)
        return rows, features

    def _find_points(
        self, columns: list[slice], features: Features, y: Array
    ) -> Layers:
        labels = encode(y, self.classes_), len(self.classes_), self.rows_per_point
        return [(part, ClassPoints.fit(features[:, part], *labels)) for part in columns]

    def _store_and_score(
        self, outputs: Outputs, logits: Array, n_wanted: int
    ) -> tuple[Array, Array]:
        """Store the calibration rows, and score each against the points of others."""
        data, rng = outputs.data, outputs.rng
        rows, features = self._store(data, np.arange(len(data)), rng)
        _, first, units = np.unique(data.units[rows], True, True)
        # Rows in time order are left out in spells, since neighbours in time are alike.
        ranks = (
            rng.permutation(len(first)) if data.shuffle else first.argsort().argsort()
        )
        folds, columns = (
            ranks[units] * _N_FOLDS // len(first),
            [c for c, _ in self._layers],
        )
        chosen, scores = list[Array](), list[Array]()
        for fold in np.unique(folds)[::-1]:
            held, rest = np.flatnonzero(folds == fold)[:n_wanted], folds != fold
            chosen.append(rows[held])
            log_proba = self._scaled(logits[rows[held]])
            if not rest.any():  # one group can tell nothing about its neighbours
                return chosen[0], np.array([log_proba, *[0 * log_proba] * len(columns)])
            layers = self._find_points(columns, features[rest], data.y[rows[rest]])
            scores.append(np.array(_scores(layers, features[held], log_proba)))
            if sum(map(len, chosen)) >= min(n_wanted, _ENOUGH_ROWS):
                break
        return np.concatenate(chosen), np.concatenate(scores, axis=1)

    def _held_out_features(self, outputs: Outputs, rows: Array) -> Features:
        model, X = describe(outputs.chain.source.estimator), outputs.data.X
        inputs = outputs.chain.iter_inputs(take_rows(X, rows))
        parts = [self._features.transform(model, chunk) for chunk, _ in inputs]
        return sparse.vstack(parts) if sparse.issparse(parts[0]) else np.vstack(parts)

    def _extend(self, chain: Chain) -> Chain:
        name = f"features {id(self)}"  # another such wrapper may lie inside
        chain = chain._replace(source=FeatureSource(chain.source, self._features, name))
        return (
            super()._extend(chain).then(partial(_ask, name, self._layers, self.coef_))
        )


class _QuietTemperature(ShrunkTemperature):
    def _check_result(self, logits: Array, y: Array, weights: Array) -> None:
        """The neighbours come next, so a bias here need not remain."""


def _scores(layers: Layers, features: Features, log_proba: Array) -> list[Array]:
    log_proba = make_finite(log_proba)
    return [log_proba, *(at.nearness(features[:, c], log_proba) for c, at in layers)]


def _ask(name: str, layers: Layers, coef: Array, block: Block) -> Block:
    scores = _scores(layers, block.scores[name](), block.log_proba)
    return block.with_logits(block.xp.stack(scores, axis=-1) @ block.xp.asarray(coef))
