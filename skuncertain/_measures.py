"""From probabilities to uncertainty."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.special import entr, logsumexp

from ._typing import Array
from ._validation import check_option

# The most values that a sampler holds at once, over passes, rows and classes.
CHUNK_VALUES = 2**20


class Chunk(NamedTuple):
    """What a model says about a run of consecutive rows.

    Every prediction method reduces a stream of chunks, so that none but
    `sample_proba` holds all the passes of all the rows.
    """

    log_proba: Array  # (n_rows, n_classes)
    samples: Array | None = None  # (n_passes, n_rows, n_classes), probabilities

    @property
    def proba(self) -> Array:
        return np.exp(self.log_proba)


def average_passes(logits: Array) -> Chunk:
    """Average the probabilities of logits of shape (n_passes, n_rows, n_classes)."""
    samples = logits - logits.max(axis=2, keepdims=True)
    np.exp(samples, out=samples)
    samples /= samples.sum(axis=2, keepdims=True)
    mean = samples.mean(axis=0)
    with np.errstate(divide="ignore"):
        log_proba = np.log(mean)
        # A calibrator needs the logarithm even where the probability underflows.
        if (lost := mean.min(axis=1) < 1e-300).any():
            extreme = logits[:, lost]
            log_samples = extreme - logsumexp(extreme, axis=2, keepdims=True)
            log_proba[lost] = logsumexp(log_samples, axis=0) - np.log(len(logits))
    return Chunk(log_proba, samples)


def _entropy(proba: Array) -> Array:
    return entr(proba).sum(axis=-1)


def _least_confidence(proba: Array) -> Array:
    # Summing the rest keeps the order of rows whose top probability rounds to 1.
    return np.partition(proba, -1, axis=1)[:, :-1].sum(axis=1)


def _margin(proba: Array) -> Array:
    ordered = np.partition(proba, -2, axis=1)
    return ordered[:, :-1].sum(axis=1) + ordered[:, -2]


def _variance(samples: Array) -> Array:
    favoured = samples.mean(axis=0).argmax(axis=1)
    return samples[:, np.arange(len(favoured)), favoured].var(axis=0)


def _expected_entropy(samples: Array) -> Array:
    return _entropy(samples).mean(axis=0)


def _mutual_information(samples: Array) -> Array:
    return _entropy(samples.mean(axis=0)) - _expected_entropy(samples)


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


def resolve_measure(measure: str, has_samples: bool) -> str:
    """Return the name of the measure to use, or refuse one that cannot be had."""
    check_option(measure, "measure", ["auto", *_OF_SAMPLES, *_OF_PROBA])
    if measure == "auto":
        return "variance" if has_samples else "least_confidence"
    if measure in _OF_SAMPLES and not has_samples:
        raise ValueError(
            f"measure={measure!r} needs several predictions of each row, and this "
            "model makes one. Wrap the net in MCDropoutClassifier or "
            f"DeepEnsembleClassifier, or use one of {list(_OF_PROBA)}."
        )
    return measure


def get_measure(measure: str, has_samples: bool) -> Callable[[Chunk], Array]:
    """Return the function that gives each row of a chunk its uncertainty."""
    measure = resolve_measure(measure, has_samples)

    def apply(chunk: Chunk) -> Array:
        if measure in _OF_SAMPLES and chunk.samples is not None:
            values = _OF_SAMPLES[measure](chunk.samples)
        else:
            values = _OF_PROBA[measure](chunk.proba)
        return np.maximum(values, 0.0)  # rounding can leave -1e-16

    return apply
