"""Deep ensembles."""

from collections.abc import Iterator
from numbers import Integral
from typing import Any, Self

import numpy as np
from scipy.special import logsumexp
from sklearn.base import clone
from sklearn.utils import check_random_state, check_scalar
from sklearn.utils.parallel import Parallel, delayed
from tqdm import tqdm

from .._base import BaseWrapper, is_trained
from .._fitting import fit_clone, random_state_keys
from .._labels import encode
from .._measures import CHUNK_VALUES, Chunk
from .._reader import Reader, collect
from .._torch.rows import count_rows, iter_blocks, spread_rows, take_rows
from .._torch.seeding import draw_seed
from .._torch.transport import Parcel
from .._torch.weights import redraw_weights
from .._typing import Array, Data, Estimator, RandomState


class DeepEnsembleClassifier(BaseWrapper):
    """Average several fits that differ only in their seed.

    Each member trains on all rows, from its own first weights (Lakshminarayanan et al.,
    2017). A member's prediction is one sample; around :class:`MCDropoutClassifier`,
    every pass of every member is.

    Parameters
    ----------
    estimator : estimator, default=None
        A skorch classifier, a sampler, any classifier with `predict_proba`, or a
        `Pipeline` that ends in one. `None` means :class:`MLPNet`. Each member gets its
        own value for every `random_state` in it. If the net holds a module instance,
        each member's copy has its trainable layers reset; to start from pretrained
        weights, give the net a class that loads them.
    n_estimators : int, default=5
        Number of members, at least 2.
    output : {"auto", "logits", "proba", "log_proba"}, default="auto"
        What the module returns. "auto" decides from the net's criterion.
    n_jobs : int, default=None
        Number of members to fit at once.
    random_state : int, RandomState instance or None, default=None
        Controls every member's training.
    verbose : int, default=0
        If positive, show a progress bar while fitting.

    Attributes
    ----------
    estimators_ : list of estimators
        The trained members.
    classes_ : ndarray of shape (n_classes,)
        The labels, sorted.
    output_ : str or None
        What the module returns, if the estimator is a net.
    n_passes_ : int
        Number of samples of each row, over all members.
    n_features_in_ : int
        Number of columns seen in fit, if X had columns.
    feature_names_in_ : ndarray of shape (n_features,)
        Their names, if they were all strings.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from skuncertain import DeepEnsembleClassifier
    >>> X, y = load_iris(return_X_y=True)
    >>> model = DeepEnsembleClassifier(n_estimators=3, random_state=0).fit(X, y)
    >>> model.sample_proba(X).shape
    (3, 150, 3)
    """

    _learns = False

    def __init__(
        self,
        estimator: Estimator = None,
        *,
        n_estimators: int = 5,
        output: str = "auto",
        n_jobs: int | None = None,
        random_state: RandomState = None,
        verbose: int = 0,
    ) -> None:
        self.estimator = estimator
        self.n_estimators = n_estimators
        self.output = output
        self.n_jobs = n_jobs
        self.random_state = random_state
        self.verbose = verbose

    def fit(self, X: Data, y: Data = None, **fit_params: Any) -> Self:
        """Train the members, and check that they differ.

        Parameters
        ----------
        X : array-like, sparse matrix, frame or dict
            Rows in any form that the estimator takes.
        y : array-like of shape (n_samples,)
            Labels.
        **fit_params : dict
            Passed to each member's `fit`.

        Returns
        -------
        self : object
        """
        check_scalar(self.n_estimators, "n_estimators", Integral, min_val=2)
        check_scalar(self.verbose, "verbose", Integral, min_val=0)
        estimator = self._check_estimator()
        X, y = self._check_data(X, y)
        params = self._route(y, fit_params)
        rng = check_random_state(self.random_state)
        fits = Parallel(n_jobs=self.n_jobs, return_as="generator")(
            delayed(_fit_member)(estimator, X, y, draw_seed(rng), self.output, params)
            for _ in range(self.n_estimators)
        )
        bar = tqdm(fits, total=self.n_estimators, unit="fit", disable=not self.verbose)
        readers = [parcel.value for parcel in bar]

        classes = self._classes_of(readers[0], y)
        encode(y, classes)  # a frozen net must know every label
        few = take_rows(X, spread_rows(len(y), 100))
        samples = [_read(reader, few, classes)[1] for reader in readers]
        if all(np.allclose(other, samples[0], 1e-6, 1e-9) for other in samples[1:]):
            cause = (
                "A frozen estimator cannot be trained again."
                if is_trained(estimator)
                else "Its training must be random: use a net that fixes no seed of "
                "its own, or a classifier whose random_state matters."
            )
            raise ValueError(
                "The members came out identical, so they add no uncertainty. " + cause
            )
        self.n_passes_ = sum(map(len, samples))
        self.estimators_ = [reader.model for reader in readers]
        self._keep(readers[0], y)
        return self

    def _has_samples(self) -> bool:
        return True

    def _inner(self) -> Estimator:
        return self.estimators_[0]

    def _predict_chunks(self, X: Data) -> Iterator[Chunk]:
        size = 4 * CHUNK_VALUES // (self.n_passes_ * len(self.classes_))
        for block in iter_blocks(X, max(size, 1)):
            log_proba, samples = zip(
                *(
                    _read(self._reader(m), block, self.classes_)
                    for m in self.estimators_
                ),
                strict=True,
            )
            mean = logsumexp(log_proba, axis=0) - np.log(len(log_proba))
            yield Chunk(mean, np.concatenate(samples))


def _fit_member(
    estimator: Estimator, X: Data, y: Array, seed: int, output: str, params: Any
) -> Parcel:
    member = clone(estimator)
    member.set_params(**dict.fromkeys(random_state_keys(member)))
    redraw_weights(member, estimator, seed + 1)
    return Parcel(fit_clone(member, X, y, seed=seed, output=output, params=params))


def _read(reader: Reader, X: Data, classes: Array) -> tuple[Array, Array]:
    """Return a member's log-probabilities, and its samples or else its one sample."""

    def by_row(chunk: Chunk) -> Array:
        samples = chunk.proba[None] if chunk.samples is None else chunk.samples
        return samples.swapaxes(0, 1)

    chunks = reader.stream(X, classes)
    log_proba, samples = collect(chunks, count_rows(X), lambda c: c.log_proba, by_row)
    return log_proba, samples.swapaxes(0, 1)
