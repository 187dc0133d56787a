"""Image models in timm's format."""

from typing import Any

from torch import Tensor, nn

from nucfl.data.images.resizing import Framing
from nucfl.models.backbones.recipe import ImageInput

# The other keys describe the input, or say where timm itself should fetch weights or files from.
_KEPT = ("input_size", "fixed_input_size", "first_conv", "classifier", "label_offset")
_LOADERS = ("pretrained", "checkpoint", "cache_dir")


def describe(stored: dict[str, Any], side: int | None) -> tuple[dict[str, Any], ImageInput]:
    """Return what `build` needs from config.json, and the preprocessing for evaluation."""
    own = stored.get("pretrained_cfg", stored)
    channels, height, width = own["input_size"]
    kept = own.get("crop_pct") or 0.875
    resized = int(width / kept), int(height / kept)
    squashes = own.get("crop_mode") == "squash" or width != height
    framing = Framing(
        size=(width, height),
        resized=resized if squashes else resized[0],
        resampling=own.get("interpolation", "bicubic"),
        kept=kept,
    )
    config = {
        "architecture": stored["architecture"],
        "model_args": {"in_chans": channels, **(stored.get("model_args") or {})},
        "pretrained_cfg": {key: own[key] for key in _KEPT if key in own},
        "num_classes": stored.get("num_classes", own.get("num_classes")),
        "global_pool": stored.get("global_pool"),
    }
    return config, ImageInput(
        framing=framing.at_side(side) if side else framing,
        mean=[255 * value for value in own["mean"][:channels]],
        deviation=[255 * value for value in own["std"][:channels]],
    )


def build(
    config: dict[str, Any], size: tuple[int, int], weights: dict[str, Tensor] | None
) -> nn.Module:
    """Build the model without its classifier, for images of `size` (width, height)."""
    import timm

    architecture, classes = config["architecture"], config["num_classes"]
    # timm would follow a name such as hf-hub:other/model to files that no operator allowed.
    if ":" in architecture or not timm.is_model(architecture):
        raise ValueError(f"timm {timm.__version__} has no architecture {architecture}")
    if loaders := [key for key in config["model_args"] if key.startswith(_LOADERS)]:
        raise ValueError(f"its config.json sets {loaders[0]}, which would load another file")
    settings = {**config["pretrained_cfg"], "num_classes": classes, "state_dict": weights}
    # With its own number of classes, timm refuses weights that leave any layer unfilled.
    arguments = {"global_pool": config["global_pool"], **config["model_args"]}
    arguments["num_classes"] = classes
    model: Any = timm.create_model(
        architecture, pretrained=weights is not None, pretrained_cfg=settings, **arguments
    )
    model.reset_classifier(0)
    if size[::-1] != tuple(settings["input_size"][1:]) and hasattr(model, "set_input_size"):
        model.set_input_size(img_size=size[::-1])
    assert isinstance(model, nn.Module)
    return model
