import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import tiny_backbones as tiny
from dicom_files import PATIENT
from flwr.app import ArrayRecord
from safetensors.numpy import load_file

import nucfl
from nucfl.data import storage
from nucfl.errors import InputError
from nucfl.models.backbones import module
from nucfl.study.config import load_config
from nucfl.use.adapt import adapt_model
from nucfl.use.check import check_file
from nucfl.use.monitor import monitor_file
from nucfl.use.predict.export import export_onnx
from nucfl.use.predict.output import predict_file

FINETUNE = {"model.finetune": True, "training.lr": 0.01}


@pytest.fixture(scope="module")
def manifests(tmp_path_factory):
    folder = tmp_path_factory.mktemp("manifests")
    return [tiny.write_manifest(folder, name, 20, seed) for seed, name in enumerate("ab")]


@pytest.fixture
def base(manifests, resnet):
    return {
        "rounds": 2,
        "data": {"sites": manifests, "image": "file", "group": "patient", "holdout": 0.2},
        "model": {"backbone": str(resnet)},
        "training": {"epochs": 3, "batch_size": 8, "lr": 0.05, "device": "cpu"},
    }


@pytest.fixture
def notes(base, bert, tmp_path):
    paths = [tiny.write_notes(tmp_path / f"{name}.csv", 60, n) for n, name in enumerate("ab")]
    base.update(data={"sites": paths, "text": "note"}, model={"backbone": str(bert)})
    return paths


def allowing(sites, folder):
    for name in sites.paths:
        sites.start(name, allow=[str(folder)])
    return sites


def sent_by(sites):
    """The words in all replies, and the most bytes of arrays in any message or reply."""
    words = " ".join(repr(dict(reply.content.config_records)) for *_, reply in sites.exchanged)
    sizes = [
        sum(r.count_bytes() for r in m.content.values() if isinstance(r, ArrayRecord))
        for _, *messages in sites.exchanged
        for m in messages
    ]
    return words.lower(), max(sizes)


def test_real_sites_train_a_head_as_the_simulation_does(run, real_sites, resnet, tmp_path):
    sites = allowing(real_sites(), shutil.copytree(resnet, tmp_path / "own-copy"))
    exact = {"privacy.min_rows": 1}  # under 10 patients are tested on
    real, simulated = run(exact, engine=sites), run(exact)
    np.testing.assert_allclose(real.vector, simulated.vector, atol=1e-6)
    assert real.summary["raw"]["accuracy"] > 0.9
    words, largest = sent_by(sites)
    assert "ill" in words
    assert not any(secret in words for secret in (PATIENT[:6].lower(), "acme", ".png", "a-0001"))
    assert largest < (resnet / "model.safetensors").stat().st_size / 20


@pytest.mark.slow
@pytest.mark.parametrize("changes", [{}, FINETUNE], ids=["frozen", "finetuned"])
def test_a_site_that_gets_its_model_late_has_the_backbone_in_it(
    changes, run, real_sites, resnet, tmp_path
):
    sites = allowing(real_sites(), resnet)
    (tmp_path / "file").touch()
    sites.start("a", out=tmp_path / "file/own", allow=[str(resnet)])
    trained, pixels = run({**changes, "rounds": 1}, engine=sites), np.asarray(tiny.picture(0))[None]
    assert trained.summary["undelivered"] == ["a"]
    sites.start("a", out=tmp_path / "own", allow=[str(resnet)])
    run({**changes, "rounds": 1}, trained.path, sites, resume=True)
    own, shared = nucfl.load(tmp_path / "own"), nucfl.load(trained.path)
    np.testing.assert_array_equal(*(m.logits(m.read(pixels).x) for m in (own, shared)))


def test_a_site_refuses_a_backbone_that_was_not_allowed_or_differs(run, real_sites, tmp_path):
    other = tiny.timm_resnet(tmp_path / "other", seed=1)
    with pytest.raises(InputError, match="has not allowed the code or backbone"):
        run(engine=allowing(real_sites(), other))


def test_features_are_computed_once_and_again_for_a_changed_file(run, tmp_path, monkeypatch):
    changes = {"data.sites": [tiny.write_manifest(tmp_path, "c", 20, seed=7)], "rounds": 1}
    counts, extract = [], module.extract
    monkeypatch.setattr(module, "extract", lambda b, x: counts.append(len(x)) or extract(b, x))
    first = run(changes)
    run({**changes, "seed": 1})
    assert sum(counts) == 60
    tiny.picture(99).save(tmp_path / "c/1.png")
    with pytest.raises(InputError, match="has changed since this run began"):
        run({**changes, "rounds": 2}, first.path, resume=True)
    assert sum(counts) == 61


@pytest.mark.slow
@pytest.mark.parametrize(
    "changes",
    [{}, {**FINETUNE, "data.augment": True}, {"model.backbone": None, "model.name": "linear"}],
    ids=["frozen", "finetuned", "thumbnails"],
)
def test_rows_on_the_disk_give_what_rows_in_memory_give(changes, run, manifests, monkeypatch):
    changes = {**changes, "training.epochs": 1, "strategy.name": "centralized"}
    in_memory = run(changes)
    expected = nucfl.load(in_memory.path).predict_proba(manifests[0])
    monkeypatch.setattr(storage, "RESIDENT_BYTES", 0)
    streamed = run(changes)
    np.testing.assert_allclose(streamed.vector, in_memory.vector, atol=1e-6)
    model = nucfl.load(streamed.path)
    assert isinstance(model.read(manifests[0]).x, storage.LazyRows)
    np.testing.assert_allclose(model.predict_proba(manifests[0]), expected, atol=1e-5)


def test_a_finished_model_predicts_without_its_backbones_folder(run, resnet, manifests, tmp_path):
    folder = shutil.copytree(resnet, tmp_path / "copy")
    trained = run({"model.backbone": str(folder)})
    shutil.rmtree(folder)
    new = Path(tiny.write_manifest(tmp_path, "new", 6, seed=5))
    tiny.picture(0).point(lambda _: 90).save(tmp_path / "new/1.png")
    predict_file(trained.path, new, tmp_path / "out.csv")
    table = pd.read_csv(tmp_path / "out.csv", keep_default_na=False)
    assert table["reason"][1] == "blank"
    assert (table["label"] == table["input_label"]).drop(1).all()
    model, files = nucfl.load(trained.path), [tmp_path / name for name in table["file"]]
    for source in (files[2], files[2:3], np.asarray(tiny.picture(5002))[None] / 255):
        np.testing.assert_allclose(model.predict_proba(source)[0, 0], table["p_ill"][2], atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    "changes",
    [
        {"privacy.secure_aggregation": True},
        {"privacy.epsilon": 8, "data.classes": ["ill", "well"], "data.bounds": {"*": [0, 1]}},
    ],
    ids=["masked", "private"],
)
def test_privacy_works_on_top(changes, base, run, tmp_path):
    base["data"]["group"] = "none"
    base["data"]["sites"] = [*base["data"]["sites"], tiny.write_manifest(tmp_path, "c", 20, 2)]
    trained = run(changes)
    probs = nucfl.load(trained.path).predict_proba(tmp_path / "c.csv")
    assert probs.shape == (60, 2)
    assert probs[:, 0].std() > 0


def test_features_keep_to_their_bounds_in_prediction_as_in_training(run, manifests):
    model = nucfl.load(run({"rounds": 1, "data.bounds": {"*": [0, 0.01]}}).path)
    inputs = model.read(manifests[0])
    assert inputs.x.max() == np.float32(0.01)
    assert not any(inputs.reasons)


def test_a_manifest_gives_subgroups(run, tmp_path):
    path = Path(tiny.write_manifest(tmp_path, "c", 60, seed=3))
    table = pd.read_csv(path).assign(sex=np.repeat(["f", "f", "m", "m"] * 15, 3))
    table.to_csv(path, index=False)
    changes = {"evaluation.subgroups": ["sex"], "rounds": 1, "data.test": 0.6}
    trained = run({"data.sites": [str(path)], "privacy.min_rows": 1, **changes})
    by_sex = trained.summary["clinical"]["subgroups"]["sex"]
    assert sorted(by_sex) == ["f", "m"]
    assert sum(metrics["rows"] for metrics in by_sex.values()) == trained.summary["raw"]["count"]


@pytest.mark.slow
def test_an_adapted_model_holds_the_backbone(run, tmp_path):
    trained, new = run({"rounds": 1}), Path(tiny.write_manifest(tmp_path, "new", 12, seed=6))
    _, summary = adapt_model(trained.path, new, tmp_path / "adapted", ["decision.coverage=0.8"])
    assert (summary.rows["calibration"], summary.rows["conformal"]) == (18, 6)  # of 12 patients
    adapted, shared = nucfl.load(tmp_path / "adapted"), nucfl.load(trained.path)
    np.testing.assert_array_equal(*(m.logits(m.read(new).x) for m in (adapted, shared)))
    ungrouped = ["data.group=none"]  # so that rows are known by their features
    looks = [monitor_file(tmp_path / "adapted", new, None, None, ungrouped)[0] for _ in range(2)]
    assert [look.counted_before for look in looks] == [0, 36]


@pytest.mark.slow
def test_finetuning_moves_the_backbone_and_resumes_exactly(run, resnet):
    whole = run(FINETUNE)
    stopped = run({**FINETUNE, "rounds": 1})
    np.testing.assert_array_equal(run(FINETUNE, stopped.path, resume=True).vector, whole.vector)
    for name, before in load_file(resnet / "model.safetensors").items():
        if "conv" in name:
            assert not np.array_equal(whole.weights[f"backbone.model.{name}"], before)


@pytest.mark.slow
@pytest.mark.parametrize("changes", [{}, FINETUNE], ids=["frozen", "finetuned"])
def test_no_word_of_a_text_leaves(changes, notes, run, real_sites, bert, tmp_path):
    sites = allowing(real_sites(), bert)
    trained = run(
        {**changes, "training.epochs": 5, "rounds": 5, "calibration.loss": "none"}, engine=sites
    )
    words, _ = sent_by(sites)
    assert not any(word in words for word in ("zanzibar", "fever", "rested"))
    [table] = [value for name, value in trained.weights.items() if "word_embeddings" in name]
    before = load_file(bert / "model.safetensors")["bert.embeddings.word_embeddings.weight"]
    np.testing.assert_array_equal(table, before)
    model = nucfl.load(trained.path)
    texts = [
        "Zanzibar, fever cough rash fever, today, patient",
        "Zanzibar, well walks rested, today, patient",
    ]
    assert [model.classes[k] for k in model.predict_proba(texts).argmax(1)] == ["ill", "well"]
    assert model.read([texts[0], " "]).reasons == ["", "blank"]


@pytest.mark.slow
@pytest.mark.parametrize("changes", [{}, FINETUNE], ids=["frozen", "finetuned"])
def test_onnx_takes_token_ids_as_the_docs_show(changes, notes, run, tmp_path):
    import onnxruntime
    from tokenizers import Tokenizer

    trained = run(changes)
    export_onnx(trained.path, tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    tokenizer = json.loads(session.get_modelmeta().custom_metadata_map["tokenizer"])
    tokenizer = Tokenizer.from_str(tokenizer)
    tokenizer.enable_padding()
    for texts in (
        ["rash"],
        ["rash " * 10],
        ["well " * 10 + "rash"],
        ["well", "cough today " * 30, "patient walks"],
    ):
        encoded = tokenizer.encode_batch(texts)
        inputs = {"input_ids": [e.ids for e in encoded]}
        inputs["attention_mask"] = [e.attention_mask for e in encoded]
        expected = nucfl.load(trained.path).predict_proba(texts)
        np.testing.assert_allclose(session.run(None, inputs)[0], expected, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    "changes", [{"data.bounds": {"*": [0, 0.01]}}, FINETUNE], ids=["frozen", "finetuned"]
)
def test_onnx_takes_pixels_that_are_framed_as_the_docs_show(changes, run, tmp_path):
    import onnxruntime
    from torchvision import transforms

    trained, picture = run(changes), tiny.picture(3)
    export_onnx(trained.path, tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    image = json.loads(session.get_modelmeta().custom_metadata_map["image"])
    resize = transforms.Resize(image["resized"], transforms.InterpolationMode(image["resampling"]))
    pixels = np.asarray(transforms.CenterCrop(image["size"])(resize(picture)), np.float32)
    expected = nucfl.load(trained.path).predict_proba(np.asarray(picture)[None])
    np.testing.assert_allclose(session.run(None, {"input": pixels[None]})[0], expected, atol=1e-4)


@pytest.mark.slow
def test_a_real_backbone_loads_by_name(run):
    changes = {"model.backbone": "timm/resnet18.a1_in1k", "data.image_size": 32}
    trained = run(changes | {"privacy.min_rows": 1})  # these sites test under five patients each
    assert trained.weights["frozen_backbone.model.conv1.weight"].shape == (64, 3, 7, 7)
    assert trained.summary["raw"]["accuracy"] > 0.7


def test_check_tries_the_backbone_or_says_that_it_is_not_here(base, manifests):
    lines = check_file(Path(manifests[0]), load_config(base), min_rows=0)
    assert "each of its 16 features" in " ".join(lines)
    base["model"]["backbone"] = "owner/absent"
    lines = check_file(Path(manifests[0]), load_config(base), min_rows=0)
    assert "owner/absent is not on this machine" in " ".join(lines)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"data.augment": True}, "sees each image once"),
        ({"model.name": "cnn"}, "is the head"),
        ({"model.backbone": None, "model.finetune": True}, "which is not set"),
        ({"model.backbone": None, "data.image": None, "data.text": "file"}, "needs a text model"),
        ({"data.text": "scanner"}, "both set"),
        ({"data.image": "files"}, "no column files.*Did you mean file"),
        ({"data.image": None, "data.text": "scanner"}, "takes grey or colour images"),
    ],
)
def test_settings_that_cannot_work_are_named(changes, cause, run):
    with pytest.raises(InputError, match=cause):
        run(changes)
