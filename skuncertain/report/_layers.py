"""What the page says about the model itself: its parts, and their warnings."""

import inspect
import re
from typing import Any

from sklearn.frozen import FrozenEstimator
from sklearn.pipeline import Pipeline

from .._arrays.containers import is_instance
from .._from_torch import from_torch
from .._model.description import Description, is_net


def list_layers(model: Description) -> list[tuple[str, str, dict[str, str]]]:
    """Return each part's name, purpose and non-default settings, in order of use."""
    steps = [step for part in model.nested for step in part.transformers]
    around = (step for part in model.nested[::-1] for step in part.path[::-1])
    steps += [s for s in around if not isinstance(s, Pipeline | FrozenEstimator)]
    layers = []
    for step in steps:
        maker, settings = _maker(step), {}
        for name, parameter in inspect.signature(maker).parameters.items():
            value = getattr(step, name, parameter.default)
            is_layer = name == "estimator" and not isinstance(value, list | tuple)
            is_private = name.startswith("_") or name == "memory"
            if not (is_layer or is_private) and repr(value) != repr(parameter.default):
                settings[name] = _show(value)
        purpose = inspect.cleandoc(maker.__doc__ or "").partition("\n\n")[0]
        layers.append((maker.__name__, purpose, settings))
    return layers


def _maker(part: object) -> Any:
    """Return the class or the function that a user calls to make this."""
    is_adapted = is_net(part) and hasattr(part, "has_positions_")
    return from_torch if is_adapted else type(part)


def _show(value: Any) -> str:
    if type(value) is list:
        return f"[{', '.join(map(_show, value[:100]))}]"
    if is_net(value) or is_instance(value, "torch.nn", "Module"):
        value = _maker(value)
    text = getattr(value, "__name__", None) or repr(value)
    return re.sub(r" at 0x\w+(?=>)|skuncertain\._[a-z_.]+", "", text)


def list_warnings(model: Description, unnamed: list[Any]) -> list[str]:
    """Return fit's warnings, without the subgroups that the page does not name."""
    texts = []
    for wrapper in model.wrappers[::-1]:
        for text in wrapper._fit_warnings + wrapper._step_warnings:
            for name in unnamed:
                text = text.replace(f"the subgroup {name!r}", "a small subgroup")
            texts.append(text)
    return list(dict.fromkeys(texts))
