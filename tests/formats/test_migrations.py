"""What earlier releases stored is read in today's shape."""

import json
import shutil
from pathlib import Path

import pytest
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

from nucfl import InputError
from nucfl.report import write_report
from nucfl.runs.folder import RunFolder
from nucfl.runs.model import SiteSummary, load_model, read_simulated_sites, read_site_summary

HERE = Path(__file__).parent


def test_the_splits_and_the_flag_of_a_format_1_site_get_todays_names(tmp_path):
    site = shutil.copytree(HERE / "ede32cb/site", tmp_path / "site")
    stored = json.loads((site / "site.json").read_text()) | {"lacks_promise": True}
    (site / "site.json").write_text(json.dumps(stored))
    summary, rows = read_site_summary(site), stored["rows"]
    assert (stored["format"], summary.format, summary.lacks_guarantee) == (1, 2, True)
    assert list(summary.rows) == ["train", "calibration", "conformal", "test"]
    assert list(summary.rows.values()) == [rows[k] for k in ("train", "fit", "reserved", "test")]
    assert SiteSummary.model_validate_json(summary.model_dump_json()) == summary
    assert f"From {rows['reserved']} other rows" in write_report(site).read_text("utf-8")


def test_simulated_sites_of_format_1_get_todays_names():
    stored = json.loads((HERE / "ede32cb/run/sites.json").read_text())["sites"]
    sites = read_simulated_sites(HERE / "ede32cb/run")
    assert {name: site.summary.rows["conformal"] for name, site in sites.items()} == {
        name: site["summary"]["rows"]["reserved"] for name, site in stored.items()
    }


@pytest.mark.parametrize(
    ("content", "words"), [({"format": 1, "rows": 3}, "is damaged"), ({"format": 3}, "format 3")]
)
def test_a_damaged_or_newer_site_summary_is_named(tmp_path, content, words):
    (tmp_path / "site.json").write_text(json.dumps(content))
    with pytest.raises(InputError, match=words):
        read_site_summary(tmp_path)


def test_the_first_releases_summary_gains_its_kept_round_and_a_privacy_statement():
    stored = json.loads((HERE / "run-1/summary.json").read_text())
    summary = RunFolder(HERE / "run-1").summary()
    assert not {"kept_round", "privacy"} & stored.keys()
    assert summary.kept_round == stored["rounds"] and not summary.privacy.secure_aggregation


def test_a_format_1_model_takes_the_rows_behind_its_sets_from_its_summary(tmp_path):
    run = shutil.copytree(HERE / "run-1", tmp_path / "run")
    path, summary = run / "model.safetensors", json.loads((run / "summary.json").read_text())
    with safe_open(path, "np") as file:
        stored = json.loads(file.metadata()["nucfl"])
    stored["content"] |= {"coverage": 0.9, "set_threshold": 0.3}
    save_file(load_file(path), path, {"nucfl": json.dumps(stored)})
    (run / "summary.json").write_text(json.dumps(summary | {"decision": {"rows": 41}}))
    assert (stored["format"], load_model(path)[1].rows) == (1, 41)
    (run / "summary.json").unlink()
    assert load_model(path)[1].rows == 0
