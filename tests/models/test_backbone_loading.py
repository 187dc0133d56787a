import json
import shutil
from functools import partial

import huggingface_hub
import numpy as np
import pytest
import tiny_backbones as tiny
import torch
from PIL import Image
from safetensors.torch import load_file, save_file

from nucfl.config.data import ReadOptions
from nucfl.data.dataset import Dataset
from nucfl.errors import InputError
from nucfl.models.backbones.folders import find_allowed, find_folder, hash_folder, is_on_disk
from nucfl.models.backbones.module import Backbone, extract, input_rows, load_backbone
from nucfl.models.backbones.recipe import Recipe

PICTURES = [tiny.picture(0), tiny.picture(1, (40, 70)).convert("L").convert("RGB")]
TEXTS = ["Fever today", "patient walks well rested today", "cough " * 10]


def load(folder, side=None):
    return load_backbone(str(folder), find_folder(str(folder)), side)


def picture_features(backbone):
    return extract(backbone, np.stack([backbone.recipe.input.framing.apply(p) for p in PICTURES]))


def text_features(backbone):
    texts = Dataset(np.array(TEXTS, object), np.zeros(len(TEXTS), np.int64), ["a"], "texts")
    return extract(backbone, np.asarray(input_rows(texts, ReadOptions(), backbone.recipe)))


def rebuilt(backbone):
    again = Backbone(Recipe.model_validate_json(backbone.recipe.model_dump_json()))
    again.load_state_dict(backbone.state_dict())
    return again


def edited(folder, to, **settings):
    shutil.copytree(folder, to)
    config = json.loads((to / "config.json").read_text())
    (to / "config.json").write_text(json.dumps(config | settings))
    return to


@pytest.mark.parametrize(
    "make", [tiny.timm_resnet, tiny.timm_vit, partial(tiny.timm_vit, crop_mode="border")]
)
def test_a_timm_model_gives_the_features_that_timm_gives(make, tmp_path):
    import timm

    folder = make(tmp_path / "model")
    model = timm.create_model(f"local-dir:{folder}", pretrained=True, num_classes=0).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    expected = model(torch.stack([transform(picture) for picture in PICTURES])).detach()
    backbone = load(folder)
    np.testing.assert_allclose(picture_features(backbone), expected, atol=1e-5)
    larger = load(folder, side=48)
    assert larger.input_shape == (3, 48, 48)
    np.testing.assert_array_equal(picture_features(rebuilt(larger)), picture_features(larger))


@pytest.mark.slow
@pytest.mark.parametrize("family", ["vit", "resnet", "clip"])
def test_an_image_model_of_transformers_gives_its_own_features(family, tmp_path):
    import transformers as hf

    folder = tiny.transformers_images(tmp_path, family)
    inputs = hf.AutoImageProcessor.from_pretrained(folder)(PICTURES, return_tensors="pt")
    model = hf.AutoModel.from_pretrained(folder)
    outputs = getattr(model, "vision_model", model)(**inputs)
    # This ViT has no pooler in its weights, so the one that AutoModel adds is random.
    expected = outputs.last_hidden_state[:, 0] if family == "vit" else outputs.pooler_output
    np.testing.assert_allclose(
        picture_features(load(folder)), expected.flatten(1).detach(), atol=5e-3
    )
    larger = load(folder, side=48)
    np.testing.assert_array_equal(picture_features(rebuilt(larger)), picture_features(larger))


def test_a_model_of_one_channel_takes_grey_and_colour(tmp_path):
    assert picture_features(load(tiny.timm_resnet(tmp_path / "grey", channels=1))).shape == (2, 16)


POOLINGS = {
    "cls_token": lambda states: states[0],
    "max_tokens": lambda states: states.max(0),
    "mean_tokens": lambda states: states.mean(0),
    "mean_sqrt_len_tokens": lambda states: states.sum(0) / len(states) ** 0.5,
    "weightedmean_tokens": lambda states: np.average(states, 0, np.arange(len(states)) + 1),
    "lasttoken": lambda states: states[-1],
}


@pytest.mark.parametrize("modes", [*([mode] for mode in POOLINGS), ["cls_token", "max_tokens"]])
def test_a_text_is_pooled_as_its_model_says_whatever_shares_its_batch(modes, bert, tmp_path):
    import transformers as hf

    folder = edited(bert, tmp_path / "model")
    (folder / "1_Pooling").mkdir()
    flags = {f"pooling_mode_{mode}": mode in modes for mode in POOLINGS}
    (folder / "1_Pooling/config.json").write_text(json.dumps(flags))
    tokenizer, model = hf.AutoTokenizer.from_pretrained(bert), hf.AutoModel.from_pretrained(bert)
    backbone = load(folder)
    for text, found in zip(TEXTS, text_features(backbone), strict=True):
        states = model(**tokenizer(text, return_tensors="pt")).last_hidden_state[0].detach().numpy()
        expected = np.concatenate([POOLINGS[mode](states) for mode in modes])
        np.testing.assert_allclose(found, expected, atol=1e-5)
    np.testing.assert_array_equal(text_features(rebuilt(backbone)), text_features(backbone))


def test_an_unknown_pooling_is_refused(bert, tmp_path):
    folder = edited(bert, tmp_path / "model")
    (folder / "1_Pooling").mkdir()
    (folder / "1_Pooling/config.json").write_text('{"pooling_mode": "median"}')
    with pytest.raises(InputError, match="its pooling, median"):
        load(folder)


def test_a_masked_autoencoder_sees_the_whole_image_every_time(tmp_path):
    import transformers as hf

    folder = tiny.transformers_images(tmp_path, "mae")
    inputs = hf.AutoImageProcessor.from_pretrained(folder)(PICTURES, return_tensors="pt")
    whole = hf.AutoModel.from_pretrained(folder, mask_ratio=0.0)(**inputs).last_hidden_state
    np.testing.assert_allclose(picture_features(load(folder)), whole[:, 0].detach(), atol=5e-3)
    larger = load(folder, side=48)
    np.testing.assert_array_equal(picture_features(rebuilt(larger)), picture_features(larger))


def test_a_backbone_with_random_features_is_refused(resnet, monkeypatch):
    monkeypatch.setattr(Backbone, "forward", lambda _, rows: torch.rand(len(rows), 4))
    with pytest.raises(InputError, match="other features each time"):
        load(resnet)


def test_a_processor_that_was_saved_whole_is_read_and_hashed(bert, tmp_path):
    import transformers as hf

    folder = tiny.transformers_images(tmp_path, "clip")
    expected, images = picture_features(load(folder)), hf.AutoImageProcessor.from_pretrained(folder)
    (folder / "preprocessor_config.json").unlink()
    hf.CLIPProcessor(images, hf.AutoTokenizer.from_pretrained(bert)).save_pretrained(folder)
    assert not (folder / "preprocessor_config.json").exists()
    np.testing.assert_array_equal(picture_features(load(folder)), expected)
    digest, path = hash_folder(folder), folder / "processor_config.json"
    path.write_text(path.read_text().replace("40", "44"))
    assert hash_folder(folder) != digest


def test_the_ends_of_a_long_picture_count(resnet):
    strip = np.zeros((20, 100), np.uint8)
    strip[:, :10] = 255
    assert load(resnet).recipe.input.framing.apply(Image.fromarray(strip))[:, 0].min() == 255
    released = load_backbone("earlier", resnet, None, as_released=True)
    assert not released.recipe.input.framing.apply(Image.fromarray(strip)).any()


def test_pickled_weights_are_refused(resnet, tmp_path):
    folder = edited(resnet, tmp_path / "model")
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    with pytest.raises(InputError, match=r"no model\.safetensors"):
        load(folder)


def test_code_that_comes_with_a_model_is_never_run(bert, tmp_path):
    code = {"auto_map": {"AutoConfig": "own.Config", "AutoModel": "own.Model"}}
    known = edited(bert, tmp_path / "known", **code, _attn_implementation_internal="some/kernel")
    unknown = edited(bert, tmp_path / "unknown", **code, model_type="own")
    for folder in (known, unknown):
        (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    np.testing.assert_array_equal(text_features(load(known)), text_features(load(bert)))
    with pytest.raises(InputError, match=r"custom code|runs no code"):
        load(unknown)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"architecture": "local-dir:other"}, "no architecture"),
        ({"model_args": {"checkpoint_path": "other.pth"}}, "would load another file"),
        ({"pretrained_cfg": {}}, "lack 'input_size'"),
    ],
)
def test_settings_that_lead_elsewhere_or_nowhere_are_refused(settings, cause, resnet, tmp_path):
    with pytest.raises(InputError, match=cause):
        load(edited(resnet, tmp_path / "model", **settings))


@pytest.mark.parametrize("which", ["resnet", "bert"])
def test_weights_that_are_cut_short_or_leave_a_layer_random_are_refused(which, request, tmp_path):
    path = edited(request.getfixturevalue(which), tmp_path / "model") / "model.safetensors"
    weights = {name: tensor.clone() for name, tensor in load_file(path).items()}
    del weights[next(name for name in weights if "layer" in name and name.endswith("weight"))]
    save_file(weights, path)
    with pytest.raises(InputError, match=r"Missing key|weights lack"):
        load(path.parent)
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(InputError, match="cannot be loaded"):
        load(path.parent)


def test_the_hash_follows_weights_and_settings_but_not_the_place(resnet, tmp_path):
    copy = shutil.copytree(resnet, tmp_path / "copy")
    (copy / "README.md").write_text("A model card")
    assert hash_folder(copy) == hash_folder(resnet)
    others = tiny.timm_resnet(tmp_path / "other", seed=1), edited(resnet, tmp_path / "e", a=1)
    assert len({hash_folder(folder) for folder in (resnet, *others)}) == 3


def test_a_site_loads_only_what_its_operator_allowed(resnet, tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub, "snapshot_download", None)
    digest, other = hash_folder(resnet), str(tiny.timm_resnet(tmp_path / "other", seed=1))
    assert find_allowed("owner/model", digest, ["code:name", other, str(resnet)]) == resnet
    for name, allowed in (("owner/model", []), (str(resnet), [other])):
        with pytest.raises(InputError, match="--allow") as refusal:
            find_allowed(name, digest, allowed)
        assert refusal.value.public.code == "code-not-allowed"
    with pytest.raises(InputError, match="not the one that the run uses"):
        find_allowed(other, digest, [other])


def test_with_no_network_the_message_says_how_to_supply_a_folder(tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    with pytest.raises(InputError, match="hf download owner/model --local-dir model"):
        find_folder("owner/model")
    with pytest.raises(InputError, match="neither a folder nor a name"):
        find_folder("./models/absent")


def test_a_copy_that_another_library_fetched_in_part_is_not_taken_for_the_model(
    bert, tmp_path, monkeypatch
):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    repository, commit = tmp_path / "models--owner--model", "a" * 40
    copy = shutil.copytree(bert, repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)
    assert not is_on_disk("owner/model")
    with pytest.raises(InputError, match=r"only partly.*hf download"):
        find_folder("owner/model")
    assert find_folder("owner/model", hash_folder(copy)) == copy
    assert find_folder("owner/model", as_released=True) == copy
