"""Deep ensembles."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from itertools import groupby
from numbers import Integral
from typing import Any

import numpy as np
from joblib.parallel import get_active_backend
from sklearn.utils import check_scalar
from sklearn.utils.parallel import Parallel, delayed
from tqdm import tqdm

from .._arrays.labels import is_among, preview
from .._arrays.rows import iter_chunks, sample_rows
from .._arrays.validation import check_patterns
from .._base import NESTING_ORDER, BaseWrapper
from .._fit.trainer import Fitted, Trainer, clear_seeds
from .._model.description import Description, describe
from .._model.inspection import check_batches
from .._model.net_proxy import clone_deeply
from .._model.pickling import PicklableNets
from .._model.predictor import Predictor
from .._model.routing import check_weighted_fit, pass_on
from .._seeding import draw_seed
from .._steps.answers import subsample_answers
from .._steps.averaging import average_members
from .._steps.block import BLOCK_VALUES, Block, collect, samples_by_row, score_named
from .._steps.chain import Chain, Source
from .._typing import Array, Data, Estimator, MemoryLike, Net, RandomState


class DeepEnsembleClassifier(BaseWrapper):
    """Average the predictions of several models, whose disagreement shows uncertainty.

    By default, the members are clones of one estimator. Each trains on all rows, from
    its own random initial weights [1]_. `sample_proba` returns one prediction for each
    member or, if the members are :class:`MCDropoutClassifier`, every pass of each.

    Read more in the :doc:`User Guide </uncertainty>`.

    Parameters
    ----------
    estimator : estimator or list of estimators, default=None
        A skorch classifier, a sampler, any classifier with `predict_proba`, or a
        `Pipeline` that ends in one. `None` means :class:`MLPNet`. Each member gets its
        own value for every `random_state`, `seed` and `random_seed` in it, and keeps
        its checkpoints in a subfolder. A list gives the members themselves, frozen or
        not, with their own seeds. Their columns are aligned by label.
    n_estimators : int, default=5
        Number of members, at least 2. Unused for a list.
    reset : {"auto", "all", "none"} or list of str, default="auto"
        Which layers get new random weights in each member, if the net was given a
        module instance: all trainable layers, none, or those whose names match these
        glob patterns. "auto" is "all", but refuses weights that look trained.
        Weights that are not trainable are never reset, and the members share them.
    output : {"auto", "logits", "proba", "log_proba"}, default="auto"
        What the module returns. "auto" decides from the net's criterion.
    n_jobs : int, default=None
        Number of members to fit at once.
    memory : str, path or joblib.Memory, default=None
        A folder that keeps trained estimators; see
        :class:`TemperatureCalibratedClassifier`.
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
        Number of predictions that `sample_proba` gives for each row, over all members.
    n_features_in_ : int
        Number of columns seen in fit, if X had columns.
    feature_names_in_ : ndarray of shape (n_features,)
        Their names, if they were all strings.

    See Also
    --------
    skuncertain.MCDropoutClassifier : Trains only one net, and samples its dropout.
    skuncertain.LaplaceClassifier : Trains only one net, and samples its last layer.
    sklearn.ensemble.BaggingClassifier : Trains each member on resampled rows.

    References
    ----------
    .. [1] B. Lakshminarayanan, A. Pritzel and C. Blundell, "Simple and scalable
       predictive uncertainty estimation using deep ensembles", NeurIPS, 2017.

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
    _has_members = True
    _learns_from_rows = _needs_labels = False

    def __init__(
        self,
        estimator: Estimator | Sequence[Estimator] | None = None,
        *,
        n_estimators: int = 5,
        reset: str | Sequence[str] = "auto",
        output: str = "auto",
        n_jobs: int | None = None,
        memory: MemoryLike = None,
        random_state: RandomState = None,
        verbose: int = 0,
    ) -> None:
        self.estimator = estimator
        self.n_estimators = n_estimators
        self.reset = reset
        self.output = output
        self.n_jobs = n_jobs
        self.memory = memory
        self.random_state = random_state
        self.verbose = verbose

    @property
    def _is_list(self) -> bool:
        return isinstance(self.estimator, list | tuple)

    def _templates(self) -> list[Estimator]:
        if not isinstance(self.estimator, list | tuple):
            return super()._templates()
        if len(self.estimator) < 2:
            raise ValueError("estimator is a list, so it needs at least two members.")
        return list(self.estimator)

    def _reset_patterns(self) -> tuple[str, ...] | None:
        if isinstance(self.reset, str) and self.reset in ("auto", "all", "none"):
            return () if self.reset == "none" else None
        return check_patterns(self.reset, "reset, if not 'auto', 'all' or 'none',")

    def _check_params(self, template: Description) -> None:
        check_scalar(self.n_estimators, "n_estimators", Integral, min_val=2)
        self._reset_patterns()
        check_scalar(self.verbose, "verbose", Integral, min_val=0)
        if template.columns and not template.is_selective:
            raise TypeError(
                "An ensemble cannot average its members' "
                f"{' and '.join(template.columns)}, so the wrapper that adds them must "
                f"be outside it. {NESTING_ORDER}"
            )

    def _fit(self, trainer: Trainer) -> None:
        trainers = self._trainers(trainer) if self._is_list else [trainer]
        for net in (net for each in trainers for net in each.template.nets):
            from .._torch.training.reinitialisation import check_reset

            check_reset(net, self._reset_patterns(), self.reset == "auto")
        n_clones = 1 if self._is_list else self.n_estimators
        members = self._fit_members(trainers * n_clones, trainer.random_state())
        self.estimators_ = [member.model for member in members]

        # Of several clones, only the first is inspected.
        predictors = list(map(Trainer.inspect, trainers, members))
        for predictor in predictors:
            check_batches(predictor, trainer.data.X)
        classes = _all_classes(
            list(map(Trainer.classes, trainers, predictors)), predictors
        )
        trainer.check_labels(classes)
        self._readings = (
            [predictor[1:] for predictor in predictors] if self._is_list else None
        )
        chains = [
            predictor.chain(classes)
            for predictor in self._member_predictors(predictors[0])
        ]
        few = sample_rows(trainer.data.X, 10 if predictors[0].task else 100)
        samples = [
            chain.collect(
                few, lambda block: subsample_answers(samples_by_row(block), 2)
            )[0].swapaxes(0, 1)
            for chain in chains
        ]
        _check_members_differ(samples, trainer.template)
        self.n_passes_ = sum(map(len, samples))
        first = (
            predictors[0]._replace(labels=classes, offsets=None)
            if self._is_list
            else predictors[0]
        )
        self._adopt(first, trainer.classes(first))

    def _trainers(self, trainer: Trainer) -> list[Trainer]:
        """Return a `Trainer` for each listed member, with any weights it accepts."""
        trainers = []
        for template in map(describe, self._templates()):
            params = {} if template.is_trained else dict(trainer.params)
            given = {
                "sample_weight": trainer.data.weights,
                "groups": trainer.data.groups,
            }
            params |= pass_on(
                template, **{k: v for k, v in given.items() if v is not None}
            )
            check_weighted_fit(template, trainer.data.y, trainer.data.weights)
            trainers.append(replace(trainer, template=template, params=params))
        return trainers

    def _fit_members(
        self, trainers: list[Trainer], rng: np.random.RandomState
    ) -> list[Fitted]:
        only, reseeds = self._reset_patterns(), not self._is_list
        # Frozen members need no training, so other processes would only copy them.
        n_jobs = 1 if all(t.template.is_trained for t in trainers) else self.n_jobs
        is_lazy = get_active_backend()[0].supports_return_generator
        fits = Parallel(n_jobs, return_as="generator" if is_lazy else "list")(
            delayed(_fit_member)(trainer, number, draw_seed(rng), only, reseeds)
            for number, trainer in enumerate(trainers)
        )
        members: list[Fitted] = []
        nets: list[Net] = []
        bar = tqdm(fits, total=len(trainers), unit="fit", disable=not self.verbose)
        for parcel, trainer in zip(bar, trainers, strict=True):
            members.append(parcel.value)
            if not trainer.template.is_trained:
                for net in _nets(parcel.value.model):
                    from .._torch.training.shared_weights import share_weights

                    nets.append(net)
                    share_weights(nets[0], net)
        return members

    def __getstate__(self) -> dict[str, Any]:
        """Store only one copy of the weights that the members have in common."""
        state = dict(super().__getstate__())
        nets = [net for member in state.get("estimators_", ()) for net in _nets(member)]
        if len(nets) > 1:
            from .._torch.training.shared_weights import find_equal_weights

            if same := find_equal_weights(nets[0], nets[1:]):
                same |= find_equal_weights(nets[0], describe(self).nets)
                both = state.pop("estimator"), state.pop("estimators_")
                state["_parcel"] = PicklableNets(both, same)
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = dict(state)
        if "_parcel" in state:
            state["estimator"], state["estimators_"] = state.pop("_parcel").value
        super().__setstate__(state)

    def _member_predictors(self, predictor: Predictor) -> list[Predictor]:
        """Return each member's predictor. Clones of one estimator are read alike."""
        alike = [predictor[1:]] * len(self.estimators_)
        readings = self._readings or alike
        pairs = zip(self.estimators_, readings, strict=True)
        return [Predictor(describe(member), *reading) for member, reading in pairs]

    def _extend(self, chain: Chain) -> Chain:
        predictors = self._member_predictors(self._predictor())
        members = [
            self._inner_chain(predictor, self._answer_classes)
            for predictor in predictors
        ]
        # Members may differ in their thresholds, whose mean then applies.
        rules = [m.offsets / len(members) for m in members if m.offsets is not None]
        return Chain(
            MemberSource(self, members),
            offsets=np.sum(rules, axis=0) if rules else None,
            nets=tuple(net for member in members for net in member.nets),
        )


@dataclass
class MemberSource(Source):
    """The mean of an ensemble's members, each of which is a chain."""

    estimator: DeepEnsembleClassifier
    members: list[Chain]

    def blocks(self, X: Data) -> Iterator[Block]:
        fitted = self.estimator
        width = fitted.n_passes_ * len(fitted._answer_classes)
        width *= fitted._task.n_answers if fitted._task else 1
        for rows in iter_chunks(X, max(4 * BLOCK_VALUES // width, 1)):
            each = [_read_member(member, rows) for member in self.members]
            yield from map(average_members, zip(*each, strict=True))

    def trace(self, tracer: Any) -> Callable[[], Block]:
        members = list(map(tracer.chain, self.members))
        return lambda: average_members([member() for member in members])


def _read_member(member: Chain, X: Data) -> Iterator[Block]:
    """Yield a member's passes, in one block for each run of rows of one shape."""
    for _, run in groupby(member.blocks(X), lambda block: block.log_proba.shape[1:]):
        blocks = list(run)
        n_rows = sum(len(block.log_proba) for block in blocks)
        reducers = [score_named("mask")] if "mask" in blocks[0].scores else []
        log_proba, samples, *masks = collect(
            blocks, n_rows, lambda block: block.log_proba, samples_by_row, *reducers
        )
        scores = {"mask": masks[0].copy} if masks else {}
        yield Block(log_proba, samples.swapaxes(0, 1), scores)


def _nets(member: Estimator) -> list[Net]:
    return [leaf.final for leaf in describe(member).leaves if leaf.is_net]


def _all_classes(each: list[Array], predictors: list[Predictor]) -> Array:
    if any(predictor.task for predictor in predictors):
        kinds = [(r.task and r.task[1:3], r.labels) for r in predictors]
        if len(set(map(repr, kinds))) > 1:
            raise ValueError(
                "Members that give several answers a row (labels, tokens or pixels) "
                "must all give the same answers, with the classes in the same order."
            )
        return each[0]
    if any(not is_among(classes, each[0]).any() for classes in each):
        raise ValueError(
            f"Some members have no class in common: {', '.join(map(preview, each))}. "
            "Name each net's outputs with `classes`."
        )
    return reduce(np.union1d, each)


def _fit_member(
    trainer: Trainer,
    number: int,
    seed: int,
    only: tuple[str, ...] | None,
    reseeds: bool,
) -> PicklableNets:
    member = clone_deeply(trainer.template)
    if reseeds:
        clear_seeds(member, seed)
    for net in describe(member).nets:
        from .._torch.training.checkpoints import nest_checkpoints
        from .._torch.training.reinitialisation import redraw_weights

        redraw_weights(net, seed + 1, only)
        nest_checkpoints(net, f"member_{number}")
    trainer = replace(trainer, template=describe(member), seed=seed)
    return PicklableNets(trainer.fit_clone())


def _check_members_differ(samples: list[Array], template: Description) -> None:
    first, *others = samples
    if all(
        s.shape == first.shape and np.allclose(s, first, 1e-6, 1e-9) for s in others
    ):
        cause = (
            "A frozen estimator cannot be trained again: pass a list of different ones."
            if template.is_trained
            else "Its training must be random. If its code fixes a seed, remove that "
            "or make it a parameter named random_state. If it has no randomness, "
            "resample the rows with scikit-learn's BaggingClassifier."
        )
        raise ValueError(
            "The members came out identical, so they add no uncertainty. " + cause
        )
