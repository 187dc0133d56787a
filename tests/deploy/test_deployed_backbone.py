"""Manifests of PNG and DICOM files, through real processes."""

import pytest
from tiny_backbones import write_manifest

import nucfl


@pytest.mark.slow
def test_sites_with_manifests_train_a_head_on_the_backbone_that_they_allowed(deployed, resnet):
    settings = "data.image=file", "data.group=patient"
    options = [f"--set={setting}" for setting in settings]
    for seed, name in enumerate("abc"):
        write_manifest(deployed.folder, name, 50, seed)
    (deployed.folder / "c/4.png").rename(deployed.folder / "away.png")

    def start(name):
        arguments = "client", f"kits/{name}", "--data", f"{name}.csv", "--allow", str(resnet)
        return deployed.nucfl(*arguments, *options, "--approve", "any")

    refused = start("c")
    refused.exits_with(2)
    assert "4.png does not exist" in refused.output
    (deployed.folder / "away.png").rename(deployed.folder / "c/4.png")

    server = deployed.server(*settings, f"model.backbone={resnet}", "model.name=linear")
    for process in (server, *map(start, "abc")):
        process.exits_with(0)
    assert deployed.summary()["raw"]["accuracy"] > 0.9
    assert (deployed.run / "report.html").exists()
    own = nucfl.load(deployed.kits / "a/state/model")
    assert own.predict_proba(deployed.folder / "b.csv").shape == (150, 2)
