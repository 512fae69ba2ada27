"""A Laplace approximation of a net's last layer."""

from collections.abc import Callable, Iterator
from numbers import Integral, Real
from typing import Any

import numpy as np
from sklearn.utils import check_scalar, gen_batches

from .._arrays.containers import namespace
from .._arrays.logits import two_columns
from .._arrays.rows import count_rows, sample_rows
from .._arrays.validation import check_weights, count_fitted_rows
from .._base import NESTING_ORDER, BaseWrapper
from .._fit.trainer import Fitted, Trainer
from .._model.description import Description
from .._model.inspection import check_batches
from .._model.predictor import Predictor
from .._model.sources import NetSource
from .._seeding import draw_seed, seeded
from .._steps.averaging import average_passes
from .._steps.block import BLOCK_VALUES, Block
from .._steps.chain import Chain, Source
from .._typing import Array, Data, Estimator, MemoryLike, RandomState
from ._mc_dropout import MAX_PASSES
from ._posterior import Posterior

_MAX_EXPORTED = 2**26  # drawn weights, which take half a gigabyte


class LaplaceClassifier(BaseWrapper):
    """Average predictions over a Gaussian on the weights of the last linear layer.

    This estimates uncertainty for a net that has no dropout [1]_. Each pass predicts
    with one random draw of the last layer, while the rest of the net runs only once.
    The draws are fixed in `fit` and shared by all rows, so a row's result is the same
    in every call and in any batch.

    The Gaussian is centred on the trained weights and bias. Its precision is the
    Kronecker-factored Hessian of the log loss [2]_, plus `prior_precision`. If the net
    is frozen, give `fit` the rows that it was trained on; labels are then optional.

    Read more in the :doc:`User Guide </uncertainty>`.

    Parameters
    ----------
    estimator : estimator, default=None
        A skorch classifier or a `Pipeline` that ends in one. It is cloned and trained,
        unless it is inside a `FrozenEstimator`. `None` means :class:`MLPNet`.
    n_passes : int, default=100
        Number of draws, from 2 to 10,000.
    prior_precision : float or "auto", default="auto"
        One over the prior variance of each weight. Higher values keep the draws closer
        to the trained weights. "auto" maximises the marginal likelihood, but is raised
        if the passes would then change the net's probabilities.
    layer : str, default=None
        The linear layer that gives the logits, as in the module's `named_modules()`.
        `None` finds it. Only a softmax, log-softmax or sigmoid may follow it.
    output : {"auto", "logits", "proba", "log_proba"}, default="auto"
        What the module returns. "auto" decides from the net's criterion.
    memory : str, path or joblib.Memory, default=None
        A folder that keeps trained estimators; see
        :class:`TemperatureCalibratedClassifier`.
    random_state : int, RandomState instance or None, default=None
        Controls the draws and the training.

    Attributes
    ----------
    prior_precision_ : float
        The prior precision in use.
    layer_ : str
        The layer that is sampled.
    seed_ : int
        The seed that the draws derive from.
    estimator_ : estimator
        The trained estimator.
    classes_ : ndarray of shape (n_classes,)
        The labels, sorted. Other attributes are as in :class:`MCDropoutClassifier`.

    See Also
    --------
    skuncertain.MCDropoutClassifier : Samples the dropout of a net that has some.
    skuncertain.DeepEnsembleClassifier : Trains several nets, and averages them.

    References
    ----------
    .. [1] A. Kristiadi, M. Hein and P. Hennig, "Being Bayesian, even just a bit, fixes
       overconfidence in ReLU networks", ICML, 2020.
    .. [2] H. Ritter, A. Botev and D. Barber, "A scalable Laplace approximation for
       neural networks", ICLR, 2018.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from skuncertain import LaplaceClassifier, MLPNet
    >>> X, y = load_iris(return_X_y=True)
    >>> model = LaplaceClassifier(MLPNet(module__dropout=0), random_state=0).fit(X, y)
    >>> model.sample_proba(X).shape
    (100, 150, 3)
    """

    _is_sampler = True
    _needs_labels = _takes_many_answers = False

    def __init__(
        self,
        estimator: Estimator | None = None,
        *,
        n_passes: int = 100,
        prior_precision: float | str = "auto",
        layer: str | None = None,
        output: str = "auto",
        memory: MemoryLike = None,
        random_state: RandomState = None,
    ) -> None:
        self.estimator = estimator
        self.n_passes = n_passes
        self.prior_precision = prior_precision
        self.layer = layer
        self.output = output
        self.memory = memory
        self.random_state = random_state

    def _check_params(self, template: Description) -> None:
        check_scalar(self.n_passes, "n_passes", Integral, min_val=2, max_val=MAX_PASSES)
        prior = self.prior_precision
        if not (0 < prior < np.inf if isinstance(prior, Real) else prior == "auto"):
            raise ValueError(
                f"prior_precision must be 'auto' or a positive number; got {prior!r}."
            )
        if not isinstance(self.layer, str | None):
            raise TypeError(f"layer must be a layer's name; got {self.layer!r}.")
        if not template.is_net:
            raise TypeError(
                "LaplaceClassifier needs a skorch classifier, or a Pipeline that ends "
                f"in one; got {type(template.final).__name__}. {NESTING_ORDER}"
            )

    def _fit(self, trainer: Trainer) -> None:
        from .._torch.inference.features import find_feature_layer
        from .._torch.inference.last_layer import read_weights

        fitted, data = trainer.fit_clone(), trainer.data
        self.seed_ = draw_seed(trainer.random_state())
        self.n_passes_ = int(self.n_passes)
        predictor = self._inspect_net(trainer, fitted)
        if isinstance(fitted.validation, np.ndarray):  # those rows set no weight
            data = data.take(np.setdiff1d(np.arange(len(data)), fitted.validation))
        X = data.X
        net = predictor.description.final
        few = predictor.description.transform(sample_rows(X, 16))
        weights = check_weights(data.weights, count_rows(X))
        if data.weights is not None:
            weights = weights * (count_fitted_rows(weights) / weights.sum())
        prior = None if self.prior_precision == "auto" else float(self.prior_precision)
        with seeded(0):  # a net may use random numbers even in evaluation mode
            self._feature_layer = find_feature_layer(net, few, self.layer)
            mean, self._has_bias = read_weights(net, few, self._feature_layer)
            # Try a few rows first: a wrong layer's Hessian might not fit in memory.
            some = zip(
                *self._iter_linear(predictor, sample_rows(X, 256), mean), strict=True
            )
            features, logits = map(np.vstack, some)
            batches = self._iter_linear(predictor, X, mean)
            self._posterior = Posterior.fit(mean, batches, weights, prior)
        if prior is None:
            self._posterior = self._posterior.narrowed(features, logits)
        self.layer_ = self._feature_layer[0]
        self.prior_precision_ = self._posterior.prior_precision
        self._adopt(predictor, trainer.classes(predictor))

    def _inspect_net(self, trainer: Trainer, fitted: Fitted) -> Predictor:
        predictor = trainer.inspect(fitted)
        if (
            predictor.method == "sample_proba"
        ):  # the passes replace the net's own samples
            predictor = predictor._replace(method="module")
        if predictor.method != "module":
            raise ValueError(
                f"The net's own {predictor.method} is not the softmax of its module's "
                "logits, which are what LaplaceClassifier samples. To read the module "
                "instead, set `output` to what it returns."
            )
        trainer.check_labels(trainer.classes(predictor))
        check_batches(predictor, trainer.data.X)
        return predictor

    def _iter_linear(
        self, predictor: Predictor, X: Data, mean: Array
    ) -> Iterator[tuple[Array, Array]]:
        """Yield each batch's features and logits, at the net's own weights."""
        from .._torch.inference.last_layer import iter_linear

        net, output = predictor.description.final, str(predictor.output)
        for rows, _ in predictor.chain(None).iter_inputs(X):
            yield from iter_linear(
                net, rows, output, self._feature_layer, mean, self._has_bias
            )

    def _extend(self, chain: Chain) -> Chain:
        assert isinstance(chain.source, NetSource)
        return chain._replace(source=LaplaceSource(self, chain.source))


class LaplaceSource(Source):
    """A net whose last layer is drawn anew for each pass."""

    def __init__(self, fitted: LaplaceClassifier, net: NetSource) -> None:
        self.estimator, self._net = net.estimator, net
        self._posterior = fitted._posterior
        self._layer, self._has_bias = fitted._feature_layer, fitted._has_bias
        self._normals = self._posterior.draw_normals(fitted.seed_, fitted.n_passes_)

    def blocks(self, X: Data) -> Iterator[Block]:
        from .._torch.inference.last_layer import iter_linear

        mean, net = self._posterior.mean, self._net
        # Every chunk rescales all the draws, so large chunks save time.
        size = max(1, 4 * BLOCK_VALUES // (len(self._normals) * mean.shape[1]))
        for features, logits in iter_linear(
            net.estimator, X, net.output, self._layer, mean, self._has_bias
        ):
            for rows in gen_batches(len(features), size):
                yield self._average(features[rows], logits[rows])

    def trace(self, tracer: Any) -> Callable[[], Block]:
        if self._normals.size > _MAX_EXPORTED:
            raise ValueError(
                f"Cannot export LaplaceClassifier, whose passes draw "
                f"{self._normals.size:,} weights; the limit is {_MAX_EXPORTED:,}. Fit "
                "it with fewer `n_passes`."
            )
        given = tracer.features(self.estimator, self._layer)

        def block() -> Block:
            xp = namespace(features := given())
            if self._has_bias:
                features = xp.concat([features, xp.ones_like(features[:, :1])], axis=1)
            return self._average(features, features @ xp.asarray(self._posterior.mean))

        return block

    def _average(self, features: Array, logits: Array) -> Block:
        passes = logits + self._posterior.deviations(features, self._normals)
        return average_passes(self._net.arrange.columns(two_columns(passes)))
