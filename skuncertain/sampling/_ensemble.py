"""Deep ensembles."""

from collections.abc import Iterator
from dataclasses import replace
from numbers import Integral

import numpy as np
from joblib.parallel import get_active_backend
from scipy.special import logsumexp
from sklearn.utils import check_scalar
from sklearn.utils.parallel import Parallel, delayed
from tqdm import tqdm

from .._arrays.blocks import BLOCK_VALUES, Block, samples_by_row
from .._arrays.labels import encode
from .._arrays.rows import iter_runs, take_few
from .._base import NESTING_ORDER, BaseWrapper
from .._model.description import Description, describe
from .._model.fitting import Training, params_named
from .._model.inspection import check_rows_apart
from .._model.reading import Reader
from .._model.trainee import clone_apart
from .._model.transport import Parcel
from .._seeding import draw_seed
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
        own value for every `random_state`, `seed` and `random_seed` in it, and keeps
        its checkpoints in a subfolder. If the net holds a module instance, each
        member's copy has its trainable layers reset; to keep pretrained weights,
        freeze them, or give the net a function that loads them.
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

    _is_sampler = True
    _learns_from_rows = False

    def __init__(
        self,
        estimator: Estimator | None = None,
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

    def _check_params(self, template: Description) -> None:
        check_scalar(self.n_estimators, "n_estimators", Integral, min_val=2)
        check_scalar(self.verbose, "verbose", Integral, min_val=0)
        if template.columns and not template.is_selective:
            raise TypeError(
                "An ensemble cannot average its members' "
                f"{' and '.join(template.columns)}, so the wrapper that adds them must "
                f"be outside it. {NESTING_ORDER}"
            )

    def _fit(self, training: Training, rng: np.random.RandomState) -> Reader:
        for net in training.template.nets:
            from .._torch.weights import warn_of_reset

            warn_of_reset(net)
        is_lazy = get_active_backend()[0].supports_return_generator
        fits = Parallel(self.n_jobs, return_as="generator" if is_lazy else "list")(
            delayed(_fit_member)(training, number, draw_seed(rng))
            for number in range(self.n_estimators)
        )
        bar = tqdm(fits, total=self.n_estimators, unit="fit", disable=not self.verbose)
        members = [parcel.value for parcel in bar]
        self.estimators_ = [member.model for member in members]

        reader = training.inspect(members[0])
        check_rows_apart(reader, training.X)
        classes = training.classes(reader)
        encode(training.y, classes)  # a frozen net must know every label
        _, samples = self._read_members(reader, take_few(training.X, 100), classes)
        _check_members_differ(samples, training.template)
        self.n_passes_ = sum(map(len, samples))
        return reader

    def _predict_blocks(self, reader: Reader, X: Data) -> Iterator[Block]:
        size = 4 * BLOCK_VALUES // (self.n_passes_ * len(self.classes_))
        for rows in iter_runs(X, max(size, 1)):
            log_proba, samples = self._read_members(reader, rows, self.classes_)
            mean = logsumexp(log_proba, axis=0) - np.log(len(log_proba))
            yield Block(mean, np.concatenate(samples))

    def _read_members(
        self, reader: Reader, X: Data, classes: Array
    ) -> tuple[list[Array], list[Array]]:
        """Return each member's log-probabilities, and its samples or its one sample."""
        results = [
            reader._replace(description=describe(member)).collect(
                X, classes, lambda block: block.log_proba, samples_by_row
            )
            for member in self.estimators_
        ]
        return [r[0] for r in results], [r[1].swapaxes(0, 1) for r in results]


def _fit_member(training: Training, number: int, seed: int) -> Parcel:
    member = clone_apart(training.template)
    member.set_params(**dict.fromkeys(params_named(member, "random_state")))
    # Unlike a random_state, these may not take None.
    others = params_named(member, "seed", "random_seed")
    member.set_params(**dict.fromkeys(others, seed))
    for net in describe(member).nets:
        from .._torch.checkpoints import nest_checkpoints
        from .._torch.weights import redraw_weights

        redraw_weights(net, seed + 1)
        nest_checkpoints(net, f"member_{number}")
    return Parcel(replace(training, template=describe(member)).fit_clone(seed))


def _check_members_differ(samples: list[Array], template: Description) -> None:
    first, *others = samples
    if all(
        s.shape == first.shape and np.allclose(s, first, 1e-6, 1e-9) for s in others
    ):
        cause = (
            "A frozen estimator cannot be trained again."
            if template.is_trained
            else "Its training must be random. If its code fixes a seed, remove that "
            "or make it a parameter named random_state. If it has no randomness, "
            "resample the rows with scikit-learn's BaggingClassifier."
        )
        raise ValueError(
            "The members came out identical, so they add no uncertainty. " + cause
        )
