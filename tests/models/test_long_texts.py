"""Texts that are longer than the tiny backbone's window of 10 words."""

import numpy as np
import pytest
import tiny_backbones as tiny
import torch

import nucfl
from nucfl.models.backbones.module import extract, load_backbone
from nucfl.models.backbones.texts import token_rows
from nucfl.privacy.dp.clipping import clipping
from nucfl.use.predict.model import read_new_rows

FILLER = "today " * 10
ENDINGS = [FILLER + "fever " * 6, FILLER + "well " * 6]
FINETUNE = {"model.finetune": True, "training.lr": 0.01, "training.optimizer": "adamw"}


@pytest.fixture
def base(bert, tmp_path):
    rng, paths = np.random.default_rng(0), [tmp_path / "a.csv", tmp_path / "b.csv"]
    for path, most in zip(paths, (14, 22), strict=True):  # the sites' longest texts differ
        lines = ["note,label"]
        for row in range(60):
            words = ["today"] * rng.integers(10, most)
            finding = ["fever" if row % 2 else "well"] * 6
            lines.append(f"{' '.join([*words, *finding])},{('well', 'ill')[row % 2]}")
        path.write_text("\n".join(lines))
    return {
        "rounds": 3,
        "data": {"sites": list(map(str, paths)), "text": "note", "group": "none"},
        "model": {"backbone": str(bert)},
        "training": {"epochs": 3, "batch_size": 8, "lr": 0.05, "device": "cpu"},
    }


def tokens(backbone, texts):
    return np.asarray(token_rows(np.array(texts, object), backbone.recipe.input))


def test_the_features_are_the_mean_over_equal_windows(bert):
    import transformers as hf

    tokenizer, model = hf.AutoTokenizer.from_pretrained(bert), hf.AutoModel.from_pretrained(bert)
    words = np.random.default_rng(0).choice(tiny.WORDS, 200)
    cuts = {3: [], 10: [], 11: [5], 23: [7, 15], 200: range(10, 200, 10)}
    backbone = load_backbone("bert", bert, None)
    features = extract(backbone, tokens(backbone, [" ".join(words[:n]) for n in cuts]))
    for found, (length, places) in zip(features, cuts.items(), strict=True):
        parts = [" ".join(part) for part in np.split(words[:length], list(places))]
        states = [model(**tokenizer(p, return_tensors="pt")).last_hidden_state for p in parts]
        expected = torch.stack([own[0].mean(0) for own in states]).mean(0).detach()
        np.testing.assert_allclose(found, expected, atol=1e-5)


@pytest.mark.parametrize(("is_private", "margin"), [(False, 1e-3), (True, 0.15)])
def test_training_gets_the_whole_texts_features_and_gradient(is_private, margin, bert):
    backbone = load_backbone("bert", bert, None).requires_grad_()
    backbone.one_pass_a_row = is_private
    weight, halves = backbone.model.encoder.layer[0].output.dense.weight, ["rash " * 8, "well " * 8]

    def measure(texts):
        features = backbone(torch.tensor(tokens(backbone, texts))).mean(0)
        return features.detach(), torch.autograd.grad(features[0], weight)[0]

    torch.manual_seed(0)
    (found, gradient), (expected, exact) = measure(["".join(halves)] * 400), measure(halves)
    np.testing.assert_allclose(found, expected, atol=1e-5)
    assert (gradient - exact).norm() < margin * (measure(halves[:1])[1] - exact).norm()


def test_a_long_text_is_clipped_as_one_row(bert):
    backbone = load_backbone("bert", bert, None).requires_grad_(False).train()
    trained = backbone.model.encoder.requires_grad_()
    ids = torch.tensor(tokens(backbone, [FILLER * 3]))
    with clipping(backbone, 1e-3) as clipper:
        clipper.accumulate(ids, torch.tensor([0]), torch.nn.functional.cross_entropy)
    norm = torch.cat([p.grad.flatten() for p in trained.parameters()]).norm()
    assert norm == pytest.approx(1e-3, rel=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize(
    "changes",
    [{}, FINETUNE, {**FINETUNE, "strategy.name": "centralized"}],
    ids=["frozen", "finetuned", "pooled"],
)
def test_a_finding_at_the_end_is_learnt(changes, run, base):
    trained = run(changes)
    assert trained.summary["raw"]["accuracy"] > 0.9
    model = nucfl.load(trained.path)
    assert [model.classes[k] for k in model.predict_proba(ENDINGS).argmax(1)] == ["ill", "well"]
    assert model.reasons_to_refer(ENDINGS) == ["", ""]
    assert model.card.data_schema.shape in ((16,), (12,))  # it shows no text's length
    path = base["data"]["sites"][1]
    monitored = read_new_rows(path, model, model.card.reading).logits
    np.testing.assert_allclose(monitored, model.logits(model.read(path).x), atol=1e-5)


def test_a_run_that_cut_its_texts_keeps_doing_so_and_shares_no_cached_features(run):
    cutting = nucfl.load(run({"data.confirm": ["*"]}).path)
    np.testing.assert_allclose(*cutting.predict_proba(ENDINGS), atol=1e-6)
    assert cutting.reasons_to_refer([ENDINGS[0], "rash"]) == ["longer than this model reads", ""]
    assert run().summary["raw"]["accuracy"] > 0.9
