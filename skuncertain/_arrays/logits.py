"""Converting a module's output to logits."""

from typing import Any

import numpy as np

from .._typing import Array
from .containers import is_tensor, namespace

OUTPUTS = ("logits", "proba", "log_proba")
_LOG_EPSILON = float(np.log(np.finfo(float).eps))


def as_logits(values: Array, output: str, precision: tuple[float, float]) -> Array:
    """Return logits with one column a class, along the last axis.

    `precision` is the epsilon and the smallest positive number of the dtype that the
    module computed in. A probability that rounded to 0 or 1 is moved by that much.
    """
    xp, (eps, tiny) = namespace(values), precision
    if not is_tensor(values):  # an exported model marks bad rows, and cannot raise
        _check_output(values, output, eps)
    if output == "logits":
        return two_columns(values)
    log_proba = xp.log(_at_least(values, tiny)) if output == "proba" else values
    if values.shape[-1] > 1:
        return log_proba
    rest = 1 - (values if output == "proba" else xp.exp(values))
    return two_columns(log_proba - xp.log(_at_least(rest, eps / 2)))


def _at_least(values: Array, floor: float) -> Array:
    xp = namespace(values)
    return xp.maximum(values, xp.asarray(np.array(floor)))  # ONNX rounds a bare float


def _check_output(values: Array, output: str, eps: float) -> None:
    if not values.max() < np.inf or (output == "logits" and _has_no_class(values)):
        raise ValueError(
            "The net returned NaN or infinite values. Either X has NaN or huge values "
            "(impute and scale it), or training diverged (lower `lr`)."
        )
    if output == "logits":
        return
    proba = values if output == "proba" else np.exp(np.minimum(values, 1))
    if not are_probabilities(proba, tolerance=max(1e-3, 4 * eps)):
        raise ValueError(
            f"The module's output is read as {output!r}, but it is not that: it runs "
            f"from {values.min():.3g} to {values.max():.3g}. skorch's default "
            "criterion, NLLLoss, needs a module that returns probabilities. If yours "
            "returns logits or log-probabilities, train it with "
            "criterion=torch.nn.CrossEntropyLoss. If the weights were trained "
            "elsewhere, set `output` to what the module returns."
        )


def _has_no_class(logits: Array) -> bool:
    """Tell whether some row is -inf throughout. Masking some classes is fine."""
    return logits.min() == -np.inf and logits.max(axis=-1).min() == -np.inf


def log_softmax(logits: Any) -> Array:
    """Apply log-softmax to the last axis. SciPy's is slower than a small net."""
    if not isinstance(logits, np.ndarray):
        return logits.log_softmax(-1)
    shifted = logits - logits.max(axis=-1, keepdims=True)
    shifted -= np.log(np.exp(shifted).sum(axis=-1, keepdims=True))
    return shifted


def pick(values: Any, columns: Any) -> Array:
    """Return each row's value in one column of the last axis, in every pass."""
    if is_tensor(values):  # `take_along_dim` would fix the number of rows in an export
        return values.gather(-1, columns.expand(values.shape[:-1])[..., None])[..., 0]
    return values[..., *np.indices(columns.shape, sparse=True), columns]


def two_columns(logits: Array) -> Array:
    """Write a single logit z as [0, z], whose softmax ends in sigmoid(z)."""
    if logits.shape[-1] > 1:
        return logits
    xp = namespace(logits)
    return xp.concat([xp.zeros_like(logits), logits], axis=-1)


def are_probabilities(values: Array, tolerance: float = 1e-3) -> bool:
    """Tell whether rows are distributions, or a single column lies in [0, 1]."""
    if not -tolerance <= values.min() <= values.max() <= 1 + tolerance:
        return False
    if values.shape[-1] == 1:
        return True
    sums = values @ np.ones(values.shape[-1], values.dtype)  # quicker than `sum`
    return bool(1 - tolerance <= sums.min() <= sums.max() <= 1 + tolerance)


def refuse_probabilities(logits: Array) -> None:
    """Refuse supposed logits to which a softmax or a sigmoid was clearly applied."""
    # A few lone logits may lie between 0 and 1, but many do not just fill that range.
    is_clear = logits.shape[-1] > 1 or (logits.size >= 100 and np.ptp(logits) > 0.8)
    if is_clear and are_probabilities(logits, tolerance=1e-5):
        raise ValueError(
            "These logits are probabilities, so a softmax or sigmoid would be applied "
            "twice. For a module, leave output='auto'. For saved probabilities, pass "
            "np.log(proba), with a column for each class."
        )


def make_finite(log_proba: Array) -> Array:
    """Replace log-probabilities of -inf with finite ones, which can be calibrated.

    The replacement is the logarithm of float64's epsilon, where scikit-learn's log loss
    clips too, or the row's lowest finite value if that is lower.
    """
    xp, impossible = namespace(log_proba), log_proba == -np.inf
    if not (is_tensor(log_proba) or impossible.any()):
        return log_proba
    lowest = xp.min(xp.where(impossible, 0, log_proba), axis=-1, keepdims=True)
    return xp.where(impossible, lowest.clip(max=_LOG_EPSILON), log_proba)
