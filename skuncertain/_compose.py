"""Looking through pipelines, fitted searches, thresholds and frozen estimators."""

from collections.abc import Iterator

from sklearn.frozen import FrozenEstimator
from sklearn.model_selection import FixedThresholdClassifier, TunedThresholdClassifierCV
from sklearn.pipeline import Pipeline

from ._typing import Data, Estimator

_THRESHOLDED = FixedThresholdClassifier | TunedThresholdClassifierCV


def _descend(model: Estimator) -> Iterator[Estimator]:
    """Yield the model, and each one inside it that its probabilities come from."""
    while True:
        yield model
        if isinstance(model, FrozenEstimator):
            model = model.estimator
        elif isinstance(model, Pipeline):
            model = model.steps[-1][1]
        elif isinstance(model, _THRESHOLDED):
            model = getattr(model, "estimator_", model.estimator)
        elif hasattr(model, "best_estimator_"):
            model = model.best_estimator_
        else:
            return


def unwrap(model: Estimator) -> tuple[list[Estimator], Estimator]:
    """Return the transformers that rows pass through, and the classifier after them."""
    *outer, final = _descend(model)
    pipelines = (layer for layer in outer if isinstance(layer, Pipeline))
    steps = (step for pipeline in pipelines for _, step in pipeline.steps[:-1])
    return list(filter(_transforms, steps)), final


def has_threshold(model: Estimator) -> bool:
    """Tell whether the model decides by a threshold, not by the top probability."""
    return any(isinstance(layer, _THRESHOLDED) for layer in _descend(model))


def is_search(model: Estimator) -> bool:
    return hasattr(type(model), "_run_search")  # what a custom search must define


def _transforms(step: Estimator) -> bool:
    # imbalanced-learn's resamplers act only in fit.
    return step not in (None, "passthrough") and not hasattr(step, "fit_resample")


def final_step(model: Estimator) -> Estimator:
    """Return the classifier that makes the model's predictions."""
    return unwrap(model)[1]


def transform(model: Estimator, X: Data) -> Data:
    """Return the rows as the model's final step receives them."""
    for transformer in unwrap(model)[0]:
        X = transformer.transform(X)
    return X


def open_end(model: Estimator) -> tuple[Pipeline | None, str, Estimator]:
    """Follow the last steps of unfrozen pipelines.

    Returns the innermost pipeline, the prefix that addresses its last step's fit
    parameters, and that step.
    """
    pipeline, prefix = None, ""
    while isinstance(model, Pipeline):
        pipeline = model
        name, model = pipeline.steps[-1]
        prefix += f"{name}__"
    return pipeline, prefix, model
