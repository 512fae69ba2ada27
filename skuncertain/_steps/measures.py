"""From probabilities to uncertainty."""

from collections.abc import Callable, Collection

import numpy as np

from .._arrays.containers import is_tensor, namespace, to_host
from .._arrays.logits import pick
from .._arrays.validation import check_option
from .._typing import Array, Measure
from .answers import reduce_answers
from .block import BLOCK_VALUES, Block, Reducer


def _in_float64(values: Array) -> Array:
    xp = namespace(values)
    return xp.astype(values, xp.float64, copy=False)


def _entropy(proba: Array) -> Array:
    xp, proba = namespace(proba), _in_float64(proba)
    return 0 - xp.sum(proba * xp.log(xp.where(proba > 0, proba, 1)), axis=-1)


def _split_top(proba: Array) -> tuple[Array, Array, Array]:
    """Return each row's top probability, the lower ones, and the sum of its ties.

    Summing the rest is more exact than 1 - top. NumPy's argmax is slow on few classes.
    """
    top = namespace(proba).max(proba, axis=-1)
    lower = proba * (proba < top[..., None])
    return top, lower, (proba - lower).sum(-1) - top


def _least_confidence(proba: Array) -> Array:
    _, lower, ties = _split_top(proba)
    return lower.sum(-1) + ties


def _margin(proba: Array) -> Array:
    (top, lower, ties), xp = _split_top(proba), namespace(proba)
    return lower.sum(-1) + ties + xp.where(ties > 0, top, xp.max(lower, axis=-1))


def _variance(samples: Array) -> Array:
    favoured = _in_float64(pick(samples, samples.sum(0).argmax(-1)))
    deviations = favoured - favoured.mean(0)
    return (deviations * deviations).mean(0)


def _expected_entropy(samples: Array) -> Array:
    if not is_tensor(samples) and samples.size > 4 * BLOCK_VALUES:
        return np.mean([_entropy(one_pass) for one_pass in samples], axis=0)
    return _entropy(samples).mean(0)


def _mutual_information(samples: Array) -> Array:
    mean = samples.mean(0, dtype=namespace(samples).float64)
    return _entropy(mean) - _expected_entropy(samples)


_OF_SAMPLES = {
    "variance": _variance,
    "mutual_information": _mutual_information,
    "expected_entropy": _expected_entropy,
}
_OF_PROBA = {
    "entropy": _entropy,
    "least_confidence": _least_confidence,
    "margin": _margin,
}


def reads_proba(measure: Measure) -> bool:
    """Tell whether calibrating the probabilities can change a measure's values."""
    return measure != "novelty" and measure not in tuple(_OF_SAMPLES)


def resolve_measure(
    measure: Measure, has_samples: bool, added: Collection[str] = ()
) -> Measure:
    """Resolve "auto", and refuse a measure that the model cannot provide.

    `added` names the measures that the model's wrappers supply.
    """
    if callable(measure):
        return measure
    names = ["auto", *_OF_SAMPLES, *_OF_PROBA, *added]
    if not isinstance(measure, str) or measure not in names:
        raise ValueError(
            f"measure must be one of {names}, or a function; got {measure!r}. Some "
            "come from a wrapper: 'novelty' needs NoveltyAwareClassifier, and 'review' "
            "needs SelectiveClassifier."
        )
    if measure == "auto":
        return "variance" if has_samples else "least_confidence"
    if measure in _OF_SAMPLES and not has_samples:
        raise ValueError(
            f"measure={measure!r} needs several predictions of each row, and there is "
            "only one. Wrap the net in MCDropoutClassifier or DeepEnsembleClassifier, "
            f"or use one of {list(_OF_PROBA)}."
        )
    return measure


def reducer_of(measure: Measure, reduce: str | None = "mean") -> Reducer:
    """Return the function that applies a resolved measure to a block."""
    if reduce is not None:
        check_option(reduce, "reduce, if not None,", ["mean", "max"])

    def reducer(block: Block) -> Array:
        if isinstance(measure, str) and measure not in _OF_SAMPLES | _OF_PROBA:
            values = block.scores[measure]()
        else:  # measures of the passes ignore `proba`, so skip the exp
            proba = block.log_proba if measure in [*_OF_SAMPLES] else block.proba
            values = apply_measure(measure, proba, block.samples)
        return reduce_answers(values, block, reduce)

    return reducer


def apply_measure(measure: Measure, proba: Array, samples: Array | None) -> Array:
    """Return each row's uncertainty, by a resolved measure."""
    if callable(measure):
        return _apply_function(measure, proba, samples)
    if measure in _OF_SAMPLES and samples is not None:
        values = _OF_SAMPLES[measure](samples)
    else:
        values = _OF_PROBA[measure](proba)
    return values.clip(min=0)  # rounding can leave -1e-16


def _apply_function(
    function: Callable[..., object], proba: Array, samples: Array | None
) -> Array:
    if is_tensor(proba):
        raise TypeError(
            "Cannot export a measure that is a function. Pass the name of a built-in "
            "measure to to_onnx, to_module and SelectiveClassifier."
        )
    if proba.ndim > 2:  # the function expects rows, so treat each answer as a row
        flat = proba.reshape(-1, proba.shape[-1])
        samples = None if samples is None else samples.reshape(-1, *flat.shape)
        return _apply_function(function, flat, samples).reshape(proba.shape[:-1])
    # Pass copies, since the function may sort or overwrite its arguments.
    result = function(proba.copy(), None if samples is None else samples.astype(float))
    values = np.asarray(to_host(result), dtype=float)
    if values.shape != (len(proba),):
        raise ValueError(
            f"measure must give one number a row, but for {len(proba)} rows it gave "
            f"shape {values.shape}."
        )
    if not np.isfinite(values).all():
        raise ValueError(
            "measure gave NaN or infinity. Make sure that the function handles "
            "probabilities of exactly 0 and 1."
        )
    return values
