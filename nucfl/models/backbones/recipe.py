"""All that a backbone needs beside its weights: read from timm's or transformers' files, and built.

A finished model stores its recipe, and so needs no hub.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from nucfl.data.schema.features import StrictModel
from nucfl.models.backbones.folders import hash_folder, image_settings, read_settings, require_extra
from nucfl.models.backbones.framing import LONGEST, Framing
from nucfl.models.backbones.texts import TextInput, TextPooling

Pooling = Literal["own"] | TextPooling | list[TextPooling]
# The other keys describe the input, or say where timm itself should fetch weights or files from.
_KEPT = ("input_size", "fixed_input_size", "first_conv", "classifier", "label_offset")
_LOADERS = ("pretrained", "checkpoint", "cache_dir")
_MOST_TOKENS = 512
# The names in 1_Pooling/config.json, in the order in which several are joined.
_POOLING: dict[str, TextPooling] = {
    "cls": "first",
    "max": "max",
    "mean": "mean",
    "mean_sqrt_len": "mean_sqrt_len",
    "weightedmean": "weightedmean",
    "lasttoken": "last",
}


class ImageInput(StrictModel):
    framing: Framing
    # For each channel, in levels from 0 to 255.
    mean: list[float]
    deviation: list[float]


class Recipe(StrictModel):
    name: str
    digest: str  # of the files that it was loaded from
    library: Literal["timm", "transformers"]
    config: dict[str, Any]
    input: ImageInput | TextInput
    # How positions become one vector: by the model's own pooling, or from its last layer.
    pooling: Pooling = "own"


def read_recipe(name: str, folder: Path, side: int | None, as_released: bool = False) -> Recipe:
    """With `as_released`, rows are prepared as they were in a run that an earlier release began."""
    stored = read_settings(folder, "config.json")
    recipe = partial(Recipe, name=name, digest=hash_folder(folder))
    if "architecture" in stored:
        config, images = _describe_timm(stored, side, as_released)
        return recipe(library="timm", config=config, input=images)
    require_extra(name, "transformers")
    recipe = partial(recipe, library="transformers", config=_plain_config(stored))
    if image_settings(folder):
        return recipe(input=_describe_images(folder, side, as_released))
    text = _describe_text(folder, stored, as_released)
    return recipe(input=text, pooling=_read_pooling(folder, as_released))


def _describe_timm(
    stored: dict[str, Any], side: int | None, as_released: bool
) -> tuple[dict[str, Any], ImageInput]:
    """Return what `build_timm` needs from config.json, and the preprocessing for evaluation."""
    own = stored.get("pretrained_cfg", stored)
    channels, height, width = own["input_size"]
    kept = own.get("crop_pct") or 0.875
    resized = int(width / kept), int(height / kept)
    has_border = own.get("crop_mode") == "border" and not as_released
    squashes = own.get("crop_mode") == "squash" or width != height
    mean = [255 * value for value in own["mean"][:channels]]
    red, green, blue = map(round, (3 * mean)[:3])
    framing = Framing(
        size=(width, height),
        resized=resized if squashes or has_border else resized[0],
        resampling=own.get("interpolation", "bicubic"),
        kept=kept,
        longest=None if as_released else LONGEST,
        border=(red, green, blue) if has_border else None,
    )
    config = {
        "architecture": stored["architecture"],
        "model_args": {"in_chans": channels, **(stored.get("model_args") or {})},
        "pretrained_cfg": {key: own[key] for key in _KEPT if key in own},
        "num_classes": stored.get("num_classes", own.get("num_classes")),
        "global_pool": stored.get("global_pool"),
    }
    return config, ImageInput(
        framing=framing.at_side(side),
        mean=mean,
        deviation=[255 * value for value in own["std"][:channels]],
    )


def build_timm(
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


@contextmanager
def _quietly() -> Iterator[None]:
    """transformers reports the classifier that we leave out, and draws a bar of its own."""
    from transformers.utils import logging

    level, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(level)
        if bars:
            logging.enable_progress_bar()


def _describe_images(folder: Path, side: int | None, as_released: bool) -> ImageInput:
    from transformers import AutoImageProcessor

    with _quietly():
        processor = AutoImageProcessor.from_pretrained(
            folder, trust_remote_code=False, local_files_only=True
        )
    own = processor.to_dict()
    size, crop = dict(own["size"]), own.get("crop_size") if own.get("do_center_crop") else None
    resized = size.get("shortest_edge") or (size["width"], size["height"])
    cut = (resized, resized) if isinstance(resized, int) else resized
    if crop:
        cut = crop["width"], crop["height"]
    elif own.get("crop_pct") and isinstance(resized, int):
        # ConvNeXt's processor, which ResNet shares, crops below 384 pixels and squashes above.
        resized = int(resized / own["crop_pct"]) if resized < 384 else cut
    resampling: Any = Image.Resampling(own["resample"]).name.lower()
    kept = cut[0] / (resized if isinstance(resized, int) else resized[0])
    longest = None if as_released else LONGEST
    framing = Framing(size=cut, resized=resized, resampling=resampling, kept=kept, longest=longest)
    scale = own["rescale_factor"] if own.get("do_rescale") else 1
    mean, deviation = (own["image_mean"], own["image_std"]) if own["do_normalize"] else ([0], [1])
    # EfficientNet's processor has two more steps of the same kind.
    offset = 1 if own.get("do_rescale") and own.get("rescale_offset") else 0
    power = 2 if own.get("include_top") else 1
    return ImageInput(
        framing=framing.at_side(side),
        mean=[(value + offset) / scale for value in mean],
        deviation=[value**power / scale for value in deviation],
    )


def _describe_text(folder: Path, config: dict[str, Any], as_released: bool) -> TextInput:
    from transformers import AutoTokenizer

    with _quietly():
        own = AutoTokenizer.from_pretrained(folder, trust_remote_code=False, local_files_only=True)
    # With no files to read, transformers makes a tokenizer that knows only its special tokens.
    if len(own) <= len(own.all_special_tokens):
        raise ValueError("it has neither a tokenizer nor the settings of an image processor")
    positions = config.get("max_position_embeddings", config.get("n_positions", _MOST_TOKENS))
    tokens = read_settings(folder, "sentence_bert_config.json").get("max_seq_length")
    tokens = tokens or min(own.model_max_length, positions, _MOST_TOKENS)
    tokenizer = own.backend_tokenizer
    tokenizer.no_padding()
    tokenizer.no_truncation()
    is_word = [part is not None for part in tokenizer.encode("a").sequence_ids]
    added = is_word.index(True), is_word[::-1].index(True)
    if as_released:
        tokenizer.enable_truncation(tokens)
    return TextInput(
        tokenizer=tokenizer.to_str(),
        max_tokens=tokens,
        padding_id=own.pad_token_id or 0,
        added=None if as_released else added,
    )


def _read_pooling(folder: Path, as_released: bool) -> Pooling:
    """sentence-transformers has written its modes as flags, and as one key of names."""
    stored = read_settings(folder, "1_Pooling/config.json")
    flags = (key for key, is_on in stored.items() if is_on and key.startswith("pooling_mode_"))
    named = {re.sub("^pooling_mode_|_tokens?$", "", key) for key in flags}
    named.update(np.ravel(stored.get("pooling_mode") or []).tolist())
    modes = [mode for name, mode in _POOLING.items() if name in named]
    if as_released:
        return next((mode for mode in modes if mode in ("first", "last")), "mean")
    if unknown := named - _POOLING.keys():
        raise ValueError(f"nucfl does not know its pooling, {min(unknown)}")
    return modes or "mean"


def _plain_config(stored: dict[str, Any]) -> dict[str, Any]:
    """Drop the keys that make transformers fetch code, such as a kernel for attention."""
    return {
        key: _plain_config(value) if isinstance(value, dict) else value
        for key, value in stored.items()
        if not key.startswith("_") and "_implementation" not in key and key != "auto_map"
    }


def build_transformers(
    stored: dict[str, Any], pooling: Pooling, weights: dict[str, Tensor] | None
) -> tuple[nn.Module, Pooling]:
    """Return the bare encoder and its pooling, which changes if the weights hold no pooler."""
    from transformers import CONFIG_MAPPING, MODEL_MAPPING, AutoConfig

    if stored.get("model_type") not in CONFIG_MAPPING:
        raise ValueError(
            f"transformers has no model type {stored.get('model_type')}, and nucfl runs no code "
            "that comes with a model"
        )
    if "quantization_config" in stored:
        raise ValueError("its weights are quantised")
    with _quietly():
        config = AutoConfig.for_model(**stored)
        if pooling == "own" or "vision_config" in stored:
            config = getattr(config, "vision_config", config)
        if hasattr(config, "mask_ratio"):  # a masked autoencoder hides random patches in any mode
            config.mask_ratio = 0.0
        architecture = MODEL_MAPPING[type(config)]
        if weights is None:
            model, missing = architecture(config).float(), set[str]()
        else:
            options = {"state_dict": weights, "dtype": torch.float32, "output_loading_info": True}
            model, report = architecture.from_pretrained(None, config=config, **options)
            missing = set(report["missing_keys"])
    if pooling == "own" and any(key.startswith("pooler.") for key in missing):
        pooling = "first"
    if pooling != "own" and isinstance(getattr(model, "pooler", None), nn.Module):
        model.pooler = None
    if missing := {key for key in missing if not key.startswith(("pooler.", "decoder."))}:
        raise ValueError(f"its weights lack {min(missing)}")
    return model.get_encoder() if config.is_encoder_decoder else model, pooling
