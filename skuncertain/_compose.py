"""Looking through pipelines, fitted searches and frozen estimators."""

from sklearn.frozen import FrozenEstimator
from sklearn.pipeline import Pipeline

from ._typing import Data, Estimator


def unwrap(model: Estimator) -> tuple[list[Estimator], Estimator]:
    """Return the transformers that rows pass through, and the classifier after them."""
    transformers: list[Estimator] = []
    while True:
        if isinstance(model, FrozenEstimator):
            model = model.estimator
        elif isinstance(model, Pipeline):
            *steps, model = (step for _, step in model.steps)
            transformers += filter(_transforms, steps)
        elif hasattr(model, "best_estimator_"):
            model = model.best_estimator_
        else:
            return transformers, model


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
