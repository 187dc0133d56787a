"""The keys that depend on model.backbone."""

from typing import Any

from nucfl.config.plugins import is_custom
from nucfl.config.sections import Config
from nucfl.config.settings import Settings
from nucfl.errors import InputError

_HEADS = ("linear", "mlp")


def check_backbone(config: Config) -> Config:
    """Check the keys, and fill in the defaults that a backbone changes. Sites get these too."""
    model, data = config.model, config.data
    if not model.backbone:
        if data.text:
            raise InputError(
                "data.text needs a text model as model.backbone, such as "
                "sentence-transformers/all-MiniLM-L6-v2."
            )
        if model.finetune:
            raise InputError("model.finetune trains model.backbone, which is not set.")
        return config
    if data.augment and not model.finetune and not data.text:
        raise InputError(
            "A frozen backbone sees each image once, so data.augment can do nothing. Remove it, "
            "or set model.finetune = true."
        )
    if model.name not in _HEADS and not is_custom(model.name):
        raise InputError(
            f"With model.backbone, model.name is the head on its features: {' or '.join(_HEADS)}, "
            f"or your own module:name. It cannot be {model.name}."
        )
    defaults: dict[str, Any] = {"model": _with_defaults(model, name="linear")}
    if not model.finetune and "optimizer" not in config.training.model_fields_set:
        # A head on strong features overfits under the settings that suit a model from scratch.
        defaults["training"] = _with_defaults(config.training, epochs=1, lr=0.003)
    return config.model_copy(update=defaults)


def _with_defaults(section: Settings, **defaults: object) -> Settings:
    unset = {key: value for key, value in defaults.items() if key not in section.model_fields_set}
    return section.model_copy(update=unset)
