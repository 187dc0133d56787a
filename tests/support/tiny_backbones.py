"""Backbones with a few thousand random weights, saved as the hub would hold them."""

import json

import numpy as np
import torch
from safetensors.torch import save_file

WORDS = ["fever", "cough", "rash", "well", "rested", "walks", "today", "patient", "zanzibar"]


def timm_resnet(folder, seed=0, channels=3):
    import timm

    arguments = {"channels": [8, 8, 16, 16], "in_chans": channels}
    torch.manual_seed(seed)
    model = timm.create_model("test_resnet", num_classes=5, **arguments)
    settings = {
        **model.pretrained_cfg,
        "input_size": [channels, 32, 32],
        "mean": [0.4, 0.5, 0.6][:channels],
        "std": [0.2, 0.25, 0.3][:channels],
    }
    return _save_timm(folder, model, "test_resnet", arguments, settings)


def timm_vit(folder, crop_mode="squash"):
    import timm

    arguments = {"img_size": 32, "patch_size": 8, "embed_dim": 16, "depth": 1, "num_heads": 2}
    torch.manual_seed(0)
    model = timm.create_model("test_vit", num_classes=5, **arguments)
    settings = {**model.pretrained_cfg, "input_size": [3, 32, 32], "crop_mode": crop_mode}
    return _save_timm(folder, model, "test_vit", arguments, settings)


def _save_timm(folder, model, architecture, arguments, settings):
    folder.mkdir(parents=True)
    save_file(model.state_dict(), folder / "model.safetensors")
    config = {"architecture": architecture, "num_classes": 5, "model_args": arguments}
    (folder / "config.json").write_text(json.dumps({**config, "pretrained_cfg": settings}))
    return folder


def transformers_images(folder, family):
    import transformers as hf

    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    sizes["num_attention_heads"] = 2
    vision = {**sizes, "image_size": 32, "patch_size": 8}
    if family == "vit":
        model = hf.ViTForImageClassification(hf.ViTConfig(**vision))
        processor = hf.ViTImageProcessor(size={"height": 32, "width": 32})
    elif family == "mae":
        model = hf.ViTMAEModel(hf.ViTMAEConfig(**vision))
        processor = hf.ViTImageProcessor(size={"height": 32, "width": 32})
    elif family == "clip":
        model = hf.CLIPModel(hf.CLIPConfig(vision_config=vision, text_config=sizes))
        processor = hf.CLIPImageProcessor(size={"shortest_edge": 40}, crop_size=32)
    else:
        config = hf.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1])
        model = hf.ResNetForImageClassification(config)
        processor = hf.ConvNextImageProcessor(size={"shortest_edge": 32}, crop_pct=0.8)
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return folder


def bert(folder):
    import transformers as hf

    vocabulary = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS]
    torch.manual_seed(0)
    config = hf.BertConfig(
        vocab_size=len(vocabulary),
        hidden_size=16,
        intermediate_size=16,
        num_hidden_layers=1,
        num_attention_heads=2,
        max_position_embeddings=12,
        initializer_range=0.3,
    )
    hf.BertForMaskedLM(config).save_pretrained(folder)
    tokenizer = hf.BertTokenizer(vocab={word: place for place, word in enumerate(vocabulary)})
    tokenizer.save_pretrained(folder)
    return folder


def picture(seed, size=(48, 40), bright=False):
    """Smooth, so that two correct ways to resize it agree."""
    from PIL import Image

    coarse = np.random.default_rng(seed).integers(0, 128, (4, 4, 3), np.uint8)
    return Image.fromarray(coarse + np.uint8(110 * bright)).resize(size, Image.Resampling.BILINEAR)


def write_manifest(folder, name, patients, seed):
    """Three views of each patient, as PNG or DICOM. The pictures of the ill are brighter."""
    from dicom_files import save, scan

    (folder / name).mkdir(parents=True, exist_ok=True)
    lines = ["file,patient,scanner,label"]
    for row in range(3 * patients):
        patient, ill = f"{name}-{row // 3:04}", row // 3 % 2
        image, file = picture(1000 * seed + row, bright=ill), f"{name}/{row}.png"
        if row % 3:
            image.save(folder / file)
        else:
            file = f"{name}/IM{row}"
            stored = 4095 - 16 * np.asarray(image.convert("L"), np.uint16)
            window = {"WindowCenter": 2048, "WindowWidth": 4096}
            save(scan(stored, "MONOCHROME1", 12, **window), folder / file)
        lines.append(f"{file},{patient},Acme,{'ill' if ill else 'well'}")
    (folder / f"{name}.csv").write_text("\n".join(lines))
    return str(folder / f"{name}.csv")


def write_notes(path, count, seed):
    rng, lines = np.random.default_rng(seed), ["note,label"]
    for row in range(count):
        words = rng.choice(WORDS[:3] if row % 2 else WORDS[3:6], rng.integers(3, 8))
        lines.append(f'"Zanzibar, {" ".join(words)},\ntoday, patient",{("well", "ill")[row % 2]}')
    path.write_text("\n".join(lines))
    return str(path)
