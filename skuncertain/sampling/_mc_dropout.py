"""Monte Carlo dropout."""

from collections.abc import Callable, Iterator, Sequence
from numbers import Integral
from typing import TYPE_CHECKING, Any

import numpy as np
from sklearn.utils import check_scalar

from .._arrays.rows import count_rows, sample_rows
from .._arrays.validation import check_option, check_patterns
from .._base import NESTING_ORDER, BaseWrapper
from .._fit.trainer import Trainer
from .._messages import warn
from .._model.description import Description
from .._model.inspection import check_batches
from .._model.predictor import Predictor
from .._seeding import draw_seed, seeded
from .._steps.answers import subsample_answers
from .._steps.averaging import average_passes
from .._steps.block import Block, collect, samples_by_row
from .._steps.chain import Chain, Source
from .._steps.probabilities import Arrange
from .._typing import Array, Data, Estimator, MemoryLike, RandomState
from ..exceptions import NetWarning

if TYPE_CHECKING:
    from .._torch.dropout.passes import Decisions, Passes

MAX_PASSES = 10_000


class MCDropoutClassifier(BaseWrapper):
    """Estimate uncertainty by averaging several predictions made with dropout on.

    Each prediction, or pass, uses other dropout masks [1]_. The masks are fixed in
    `fit` and shared by all rows, so a row's result is the same in every call and in any
    batch. Other layers, such as batch normalisation, behave as in evaluation mode, and
    predicting does not change the net.

    Read more in the :doc:`User Guide </uncertainty>`.

    Parameters
    ----------
    estimator : estimator, default=None
        A skorch classifier or a `Pipeline` that ends in one. It is cloned and trained,
        unless it is inside a `FrozenEstimator`. `None` means :class:`MLPNet`.
    n_passes : int, default=20
        Number of passes, from 2 to 10,000.
    method : {"sample", "linear"}, default="sample"
        "sample" runs the net for each pass. "linear" approximates the passes by a
        Gaussian over each row's logits, from one forward and one to five backward
        passes, which is faster for a large net. It needs one class a row (not
        multilabel, tokens or pixels), and cannot be exported.
    layers : str or list of str, default=None
        Names or glob patterns, as in the module's `named_modules()`. Only dropout
        inside those layers is on, and whatever precedes it runs once for all passes.
    output : {"auto", "logits", "proba", "log_proba"}, default="auto"
        What the module returns. "auto" decides from the net's criterion.
    memory : str, path or joblib.Memory, default=None
        A folder that keeps trained estimators; see
        :class:`TemperatureCalibratedClassifier`.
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

    See Also
    --------
    skuncertain.LaplaceClassifier : Estimates uncertainty for a net without dropout.
    skuncertain.DeepEnsembleClassifier : Trains several nets, and averages them.
    skuncertain.TemperatureCalibratedClassifier : Calibrates the mean probabilities.

    References
    ----------
    .. [1] Y. Gal and Z. Ghahramani, "Dropout as a Bayesian approximation: representing
       model uncertainty in deep learning", ICML, 2016.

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

    _is_sampler = True
    _learns_from_rows = _needs_labels = False

    def __init__(
        self,
        estimator: Estimator | None = None,
        *,
        n_passes: int = 20,
        method: str = "sample",
        layers: str | Sequence[str] | None = None,
        output: str = "auto",
        memory: MemoryLike = None,
        random_state: RandomState = None,
        verbose: int = 0,
    ) -> None:
        self.estimator = estimator
        self.n_passes = n_passes
        self.method = method
        self.layers = layers
        self.output = output
        self.memory = memory
        self.random_state = random_state
        self.verbose = verbose

    def _check_params(self, template: Description) -> None:
        check_scalar(self.n_passes, "n_passes", Integral, min_val=2, max_val=MAX_PASSES)
        check_option(self.method, "method", ["sample", "linear"])
        check_scalar(self.verbose, "verbose", Integral, min_val=0)
        if self.layers is not None:
            check_patterns(self.layers, "layers")
        if not template.is_net:
            raise TypeError(
                "MC dropout needs a skorch classifier, or a Pipeline that ends in one; "
                f"got {type(template.final).__name__}. {NESTING_ORDER}"
            )

    def _refuses_many(self) -> str | None:
        is_linear = self.method == "linear"
        return "MCDropoutClassifier(method='linear')" if is_linear else None

    def _fit(self, trainer: Trainer) -> None:
        predictor = trainer.inspect(trainer.fit_clone())
        self.seed_ = draw_seed(trainer.random_state())
        self.n_passes_ = int(self.n_passes)
        if (
            predictor.method == "sample_proba"
        ):  # the passes replace the net's own samples
            predictor = predictor._replace(method="module")
        trainer.check_labels(trainer.classes(predictor))
        with seeded(0):  # trying out training mode uses random numbers
            self._decisions: Decisions | None = None
            self._layers: tuple[str, ...] | None = None
            if self.layers is not None:
                self._choose_layers(predictor, trainer.data.X)
            self._check_passes(predictor, trainer.data.X)
            self._is_linear = self.method == "linear"
            if self._is_linear:
                self._check_linear(predictor, trainer.data.X)
        self._adopt(predictor, trainer.classes(predictor))

    def _check_linear(self, predictor: Predictor, X: Data) -> None:
        rows = predictor.description.transform(sample_rows(X, 12))
        for n_passes in (24, 400):  # the few may disagree by chance
            linear, real = (self._passes(predictor, n_passes, b) for b in (True, False))
            if (problem := linear.compare(real, rows)) is None:
                return
        raise ValueError(problem)

    def _choose_layers(self, predictor: Predictor, X: Data) -> None:
        """Refuse `layers` if it matches no dropout, or some that cannot run alone."""
        from .._torch.layer_names import matching

        patterns = check_patterns(self.layers, "layers")
        row = predictor.description.transform(sample_rows(X, 1))
        draws = self._passes(predictor, 2).locate_draws(row)
        for pattern in patterns:
            if draws and not any(matching(around, pattern) for around in draws):
                names = list(dict.fromkeys(around[-1] for around in draws))
                raise ValueError(
                    f"layers has {pattern!r}, which matches no layer with dropout. "
                    f"Name one of these layers, or one that contains it: {names}."
                )
        self._layers = patterns
        chosen = [d for d in draws if any(matching(d, p) for p in patterns)]
        if len(self._passes(predictor, 2).locate_draws(row)) < len(chosen):
            raise ValueError(
                f"Some dropout in layers={self.layers!r} runs only while the layer "
                "around it is in training mode. Name that layer instead."
            )

    def _check_passes(self, predictor: Predictor, X: Data) -> None:
        """Refuse passes that are identical, or that are not just the net's dropout."""
        passes, differ = self._passes(predictor, min(self.n_passes_, 8)), False

        def predict_proba(rows: Data) -> Array:
            nonlocal differ
            ((inputs, _),) = predictor.chain(None).iter_inputs(rows)
            parts = passes.iter_logits(inputs, predictor.task)
            few = [subsample_answers(part.log_proba, 2) for part in parts]
            differ |= not all(np.allclose(z, z[0], rtol=1e-6, atol=1e-7) for z in few)
            return collect(map(average_passes, few), count_rows(rows), samples_by_row)[
                0
            ]

        check_batches(predictor, X, predict_proba)
        caveats, self._decisions = sorted(passes.caveats), passes.decisions
        if not differ:  # with a very low dropout rate, only later passes may differ
            passes = self._passes(predictor, self.n_passes_)
            predict_proba(sample_rows(X, 16))
        if not differ:
            raise ValueError(
                "All passes gave the same output, so every uncertainty would be zero. "
                "The module needs dropout with 0 < p < 1 that acts in training mode "
                "and reaches the output; a one-layer LSTM or GRU ignores its `dropout`."
                " For a net with no dropout, use LaplaceClassifier."
                + "".join(f" {caveat}" for caveat in caveats)
            )
        refuse_unsound(caveats)

    def _passes(
        self, predictor: Predictor, n_passes: int, is_linear: bool = False
    ) -> Any:
        from .._torch.dropout.linear import LinearPasses
        from .._torch.dropout.passes import Passes

        net, output = predictor.description.final, str(predictor.output)
        choices = self._decisions, self._layers
        kind = LinearPasses if is_linear else Passes
        return kind(net, output, predictor.method, self.seed_, n_passes, *choices)

    def _extend(self, chain: Chain) -> Chain:
        predictor = self._predictor()
        passes = self._passes(predictor, self.n_passes_, self._is_linear)
        kind = LinearSource if self._is_linear else DropoutSource
        source = kind(self, predictor, passes)
        return chain._replace(source=source, shows_progress=self.verbose > 0)


def refuse_unsound(caveats: list[str]) -> None:
    from .._torch.dropout.passes import HARMLESS

    if faults := [caveat for caveat in caveats if caveat not in HARMLESS]:
        raise ValueError(" ".join(faults) + " Or use LaplaceClassifier.")
    for caveat in caveats:
        warn(NetWarning, caveat)


class DropoutSource(Source):
    """The passes of a net with its dropout on."""

    def __init__(self, fitted: Any, predictor: Predictor, passes: "Passes") -> None:
        self.estimator, self._predictor = predictor.description.final, predictor
        self._passes, self._draws = passes, (fitted.seed_, fitted.n_passes_)
        self._arrange = Arrange(predictor.labels, fitted._answer_classes)

    def blocks(self, X: Data) -> Iterator[Block]:
        return map(self._average, self._passes.iter_logits(X, self._predictor.task))

    def trace(self, tracer: Any) -> Callable[[], Block]:
        passes = tracer.passes(self._predictor, self._passes, *self._draws)
        return lambda: self._average(passes())

    def _average(self, passes: Block) -> Block:
        logits = self._arrange.columns(passes.log_proba)
        samples = passes.samples if logits is passes.log_proba else None
        return average_passes(logits, samples)._replace(scores=passes.scores)


class LinearSource(DropoutSource):
    """Draws from a Gaussian that stands in for the passes."""

    def trace(self, tracer: Any) -> Callable[[], Block]:
        raise TypeError("Cannot export method='linear'. Use method='sample'.")
