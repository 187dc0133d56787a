"""Image and text models in the format of transformers and sentence-transformers."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from PIL import Image
from torch import Tensor, nn

from nucfl.data.images.resizing import Framing
from nucfl.models.backbones.folders import read_settings
from nucfl.models.backbones.recipe import ImageInput, Pooling, TextInput

_MOST_TOKENS = 512
_POOLING: dict[str, Pooling] = {"cls": "first", "lasttoken": "last"}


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


def describe_images(folder: Path, side: int | None) -> ImageInput:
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
    framing = Framing.model_validate(
        {
            "size": cut,
            "resized": resized,
            "resampling": Image.Resampling(own["resample"]).name.lower(),
            "kept": cut[0] / (resized if isinstance(resized, int) else resized[0]),
        }
    )
    scale = own["rescale_factor"] if own.get("do_rescale") else 1
    mean, deviation = (own["image_mean"], own["image_std"]) if own["do_normalize"] else ([0], [1])
    # EfficientNet's processor has two more steps of the same kind.
    offset = 1 if own.get("do_rescale") and own.get("rescale_offset") else 0
    power = 2 if own.get("include_top") else 1
    return ImageInput(
        framing=framing.at_side(side) if side else framing,
        mean=[(value + offset) / scale for value in mean],
        deviation=[value**power / scale for value in deviation],
    )


def describe_text(folder: Path, config: dict[str, Any]) -> tuple[TextInput, Pooling]:
    from transformers import AutoTokenizer

    with _quietly():
        own = AutoTokenizer.from_pretrained(folder, trust_remote_code=False, local_files_only=True)
    # With no files to read, transformers makes a tokenizer that knows only its special tokens.
    if len(own) <= len(own.all_special_tokens):
        raise ValueError("it has neither a tokenizer nor a preprocessor_config.json")
    positions = config.get("max_position_embeddings", config.get("n_positions", _MOST_TOKENS))
    tokens = read_settings(folder, "sentence_bert_config.json").get("max_seq_length")
    tokens = tokens or min(own.model_max_length, positions, _MOST_TOKENS)
    tokenizer = own.backend_tokenizer
    tokenizer.no_padding()
    tokenizer.enable_truncation(tokens)
    text = TextInput(
        tokenizer=tokenizer.to_str(), max_tokens=tokens, padding_id=own.pad_token_id or 0
    )
    modes = read_settings(folder, "1_Pooling/config.json")
    for mode, pooling in _POOLING.items():
        flagged = modes.get(f"pooling_mode_{mode}") or modes.get(f"pooling_mode_{mode}_token")
        if flagged or modes.get("pooling_mode") == mode:
            return text, pooling
    return text, "mean"


def plain_config(stored: dict[str, Any]) -> dict[str, Any]:
    """Drop the keys that make transformers fetch code, such as a kernel for attention."""
    return {
        key: plain_config(value) if isinstance(value, dict) else value
        for key, value in stored.items()
        if not key.startswith("_") and "_implementation" not in key and key != "auto_map"
    }


def build(
    stored: dict[str, Any], pooling: Pooling, weights: dict[str, Tensor] | None
) -> tuple[nn.Module, Pooling]:
    """Return the bare encoder and its pooling, which changes if the weights hold no pooler."""
    import torch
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
        architecture = MODEL_MAPPING[type(config)]
        missing: set[str] = set()
        if weights is None:
            model = architecture(config).float()
        else:
            model, report = architecture.from_pretrained(
                None,
                config=config,
                state_dict=weights,
                dtype=torch.float32,
                output_loading_info=True,
            )
            missing = set(report["missing_keys"])
    if pooling == "own" and any(key.startswith("pooler.") for key in missing):
        pooling = "first"
    if pooling != "own" and isinstance(getattr(model, "pooler", None), nn.Module):
        model.pooler = None
    if missing := {key for key in missing if not key.startswith(("pooler.", "decoder."))}:
        raise ValueError(f"its weights lack {min(missing)}")
    return model.get_encoder() if config.is_encoder_decoder else model, pooling
