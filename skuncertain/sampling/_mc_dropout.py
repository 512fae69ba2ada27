"""Monte Carlo dropout."""

import warnings
from collections.abc import Iterator
from numbers import Integral
from typing import Any, Self

import numpy as np
from sklearn.utils import check_random_state, check_scalar
from tqdm import tqdm

from .._base import NESTING_ORDER, BaseWrapper, is_trained
from .._compose import final_step, transform
from .._fitting import fit_clone
from .._labels import encode
from .._measures import Chunk, average_passes
from .._reader import Reader, iter_transformed
from .._torch.nets import is_net, to_logits
from .._torch.passes import Passes
from .._torch.rows import count_rows, spread_rows, take_rows
from .._torch.seeding import draw_seed
from .._typing import Array, Data, Estimator, RandomState

MAX_PASSES = 10_000


class MCDropoutClassifier(BaseWrapper):
    """Average several predictions made with dropout on.

    A pass is one sampled network (Gal and Ghahramani, 2016). Its masks are fixed at
    fit and shared by all rows, so a row's result depends neither on the other rows nor
    on the call. Normalisation layers stay in evaluation mode, and the net is not
    changed.

    Parameters
    ----------
    estimator : estimator, default=None
        A skorch classifier or a `Pipeline` that ends in one. It is cloned and trained,
        unless it is inside a `FrozenEstimator`. `None` means :class:`MLPNet`.
    n_passes : int, default=20
        Number of passes, from 2 to 10,000.
    output : {"auto", "logits", "proba", "log_proba"}, default="auto"
        What the module returns. "auto" decides from the net's criterion.
    random_state : int, RandomState instance or None, default=None
        Controls the masks and the training.
    verbose : int, default=0
        If positive, show a progress bar while predicting.

    Attributes
    ----------
    estimator_ : estimator
        The trained estimator.
    classes_ : ndarray of shape (n_classes,)
        The labels, sorted.
    output_ : str
        What the module returns.
    n_passes_ : int
        Number of passes.
    seed_ : int
        The seed that the masks derive from.
    n_features_in_ : int
        Number of columns seen in fit, if X had columns.
    feature_names_in_ : ndarray of shape (n_features,)
        Their names, if they were all strings.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from skuncertain import MCDropoutClassifier
    >>> X, y = load_iris(return_X_y=True)
    >>> model = MCDropoutClassifier(random_state=0).fit(X, y)
    >>> model.sample_proba(X).shape
    (20, 150, 3)
    >>> model.predict_uncertainty(X, measure="mutual_information").shape
    (150,)
    """

    _learns = False

    def __init__(
        self,
        estimator: Estimator = None,
        *,
        n_passes: int = 20,
        output: str = "auto",
        random_state: RandomState = None,
        verbose: int = 0,
    ) -> None:
        self.estimator = estimator
        self.n_passes = n_passes
        self.output = output
        self.random_state = random_state
        self.verbose = verbose

    def fit(self, X: Data, y: Data = None, **fit_params: Any) -> Self:
        """Train the net, fix the masks, and check that the passes differ.

        Parameters
        ----------
        X : array-like, sparse matrix, frame or dict
            Training rows. A frozen net needs only a few, and takes a Dataset too.
        y : array-like of shape (n_samples,), default=None
            Labels. Optional for a frozen net.
        **fit_params : dict
            Passed to the estimator's `fit`.

        Returns
        -------
        self : object
        """
        check_scalar(self.n_passes, "n_passes", Integral, min_val=2, max_val=MAX_PASSES)
        check_scalar(self.verbose, "verbose", Integral, min_val=0)
        if not is_net(final := final_step(self._template())):
            raise TypeError(
                "MC dropout needs a skorch classifier, or a Pipeline that ends in one; "
                f"got {type(final).__name__}. {NESTING_ORDER}"
            )
        estimator = self._check_estimator()
        X, y = self._check_data(X, y, needs_y=not is_trained(estimator))
        rng = check_random_state(self.random_state)
        self.seed_, self.n_passes_ = draw_seed(rng), int(self.n_passes)
        reader = fit_clone(
            estimator,
            X,
            y,
            seed=draw_seed(rng),
            output=self.output,
            params=self._route(y, fit_params),
        )
        if y is not None:
            encode(y, reader.labels)  # a frozen net must know every label
        self._check_passes(reader, X)
        self.estimator_ = reader.model
        self._keep(reader, y)
        return self

    def _check_passes(self, reader: Reader, X: Data) -> None:
        """Refuse passes that are all the same, and warn of any that are unsound."""
        passes = Passes(final_step(reader.model), self.seed_, self.n_passes_)

        def sample(rows: Array) -> Array:
            outputs = passes.iterate(transform(reader.model, take_rows(X, rows)))
            logits = [to_logits(raw, str(reader.output)) for raw in outputs]
            return np.concatenate(logits, axis=1)

        rows = spread_rows(count_rows(X), 16)
        logits = sample(rows)
        if np.allclose(logits, logits[0], rtol=1e-6, atol=1e-7):
            raise ValueError(
                "All passes gave the same output, so every uncertainty would be zero. "
                "The module needs dropout with 0 < p < 1 that acts in training mode "
                "and reaches the output; a one-layer LSTM or GRU ignores its `dropout`."
                + "".join(f" {caveat}" for caveat in sorted(passes.caveats))
            )
        together = average_passes(logits[:, ::-2]).proba
        if not np.allclose(
            together, average_passes(sample(rows[::-2].copy())).proba, atol=5e-3
        ):
            passes.caveats.add(
                "A row's result depends on the other rows or on the call. The module "
                "uses statistics of the batch, or random numbers from outside torch."
            )
        for caveat in sorted(passes.caveats):
            warnings.warn(caveat, stacklevel=3)

    def _has_samples(self) -> bool:
        return True

    def _predict_chunks(self, X: Data) -> Iterator[Chunk]:
        reader = self._reader(self.estimator_)
        passes = Passes(final_step(self.estimator_), self.seed_, self.n_passes_)
        with tqdm(total=count_rows(X), unit="row", disable=not self.verbose) as bar:
            for block in iter_transformed(self.estimator_, X):
                for raw in passes.iterate(block):
                    logits = to_logits(raw, str(self.output_))
                    yield average_passes(reader.arrange(logits, self.classes_, -np.inf))
                    bar.update(raw.shape[1])
