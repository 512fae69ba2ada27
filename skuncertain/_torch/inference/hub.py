"""What a Hugging Face model's configuration says about its output."""

import sys
from typing import Any, NamedTuple

from torch import nn

from ..._arrays.labels import NO_LABEL
from ..._messages import warn
from ...exceptions import NetWarning
from ..compat import uncompiled

# transformers' lists of the models for a task, and the axis of classes in their logits.
_AXES = {"TOKEN_CLASSIFICATION": -1, "AUDIO_FRAME_CLASSIFICATION": -1}
_AXES |= {"SEMANTIC_SEGMENTATION": 1}


class Hub(NamedTuple):
    """A model with a `config`, whose logits a module passes on."""

    model: Any
    is_direct: bool  # whether no code of the user's lies around it

    @property
    def config(self) -> Any:
        return self.model.config

    def _is_for(self, task: str) -> bool:
        registry = sys.modules.get("transformers.models.auto.modeling_auto")
        listed = getattr(registry, f"MODEL_FOR_{task}_MAPPING_NAMES", {})
        names = listed.get(getattr(self.config, "model_type", None), ())
        names = [names] if isinstance(names, str) else names
        return any(kind.__name__ in names for kind in type(self.model).__mro__)

    @property
    def class_axis(self) -> int | None:
        """The axis, if the model is known to give a class for each token or pixel."""
        return next((axis for task, axis in _AXES.items() if self._is_for(task)), None)

    @property
    def task(self) -> str:
        """Only the heads that give one answer a row heed `problem_type`."""
        is_plain = self.class_axis is None and not self._is_for("MULTIPLE_CHOICE")
        kind = getattr(self.config, "problem_type", None) if is_plain else None
        if kind == "regression":
            raise ValueError(
                "The model's problem_type is 'regression', so a softmax would misread "
                "it. If one output is the logit of yes or no, pass "
                "`select=lambda output: output.logits[:, column]`."
            )
        is_binary = getattr(self.config, "num_labels", None) == 1
        is_multilabel = kind == "multi_label_classification" and not is_binary
        return "multilabel" if is_multilabel else "multiclass"

    @property
    def ignore_index(self) -> int:
        names = "semantic_loss_ignore_index", "loss_ignore_index"
        found = (getattr(self.config, name, None) for name in names)
        given = next((index for index in found if index is not None), NO_LABEL)
        return given if self.class_axis == 1 else NO_LABEL

    @property
    def classes(self) -> list[str] | None:
        """The outputs' names, unless other code may have dropped or reordered them."""
        is_named = self.is_direct and not self._is_for("MULTIPLE_CHOICE")
        names = (is_named and getattr(self.config, "id2label", None)) or {}
        labels = [names[key] for key in sorted(names, key=int)]
        is_default = labels == [f"LABEL_{number}" for number in range(len(labels))]
        if len(set(labels)) < len(labels):
            warn(
                NetWarning,
                "The model's id2label gives two outputs one name, so its classes are "
                "the outputs' numbers. Pass `classes` to choose others.",
            )
            is_default = True
        return None if is_default or len(labels) < 2 else labels


def find_hub(module: nn.Module) -> Hub | None:
    """Find the model in a module that adds no layer to it, such as `DataParallel`."""
    while isinstance(module := uncompiled(module), _PARALLEL):
        module = module.module
    if hasattr(module, "get_base_model"):  # of PEFT, whose adapters lie in that model
        return Hub(module.get_base_model(), True)
    hubs = [p for p in module.modules() if hasattr(vars(p).get("config"), "id2label")]
    if not hubs:
        return Hub(module, True) if hasattr(module, "config") else None
    # The module may pass the model's configuration on, or hold a twin, as for an EMA.
    owner = next((p for p in hubs if hasattr(p, "base_model_prefix")), hubs[0])
    twins = (p for p in hubs if type(p) is type(owner) and p.config == owner.config)
    inside = {id(weight) for part in twins for weight in part.parameters()}
    if any(w.ndim > 1 for w in module.parameters() if id(w) not in inside):
        return Hub(module, True) if hubs[0] is module else None
    return Hub(owner, module in (owner, hubs[0]))


_PARALLEL = nn.DataParallel, nn.parallel.DistributedDataParallel
