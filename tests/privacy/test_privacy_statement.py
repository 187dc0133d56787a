"""What summary.json and the reports say of a run's privacy."""

import ast
import json
from pathlib import Path

import dp_accounting as google
import pytest
from masked_sites import MASKED, UPDATES, MaskedSites
from real_sites import PRIVATE, RealSites

import nucfl
from nucfl.cli import main
from nucfl.config.policy import SitePolicy
from nucfl.evaluation.bins import HoldoutBins
from nucfl.privacy.statement import ERRORS, state_privacy
from nucfl.protocol.records import EFFECTIVE_STEPS, UPDATE_NORM
from nucfl.protocol.requests import LocalTraining
from nucfl.runs.checkpoint import Member, ServerState
from nucfl.runs.folder import RunFolder
from nucfl.server.aggregator import Aggregator
from nucfl.server.app import Started
from nucfl.server.outliers import compare_updates
from nucfl.server.transport import Transport
from nucfl.study.config import load_config
from nucfl.study.parts import make_study, preview_rules


def protections(statement):
    return {release["what"]: release["protection"] for release in statement["sent"]}


def test_a_plain_run_says_that_nothing_protected_it_and_lists_what_left(run, real_sites):
    sites = real_sites()
    statement = run({"rounds": 2, "calibration.loss": "global-dca"}, engine=sites).summary[
        "privacy"
    ]
    assert "no secure aggregation and no differential privacy" in statement["headline"]
    assert statement["epsilon"] is None
    assert set(protections(statement).values()) == {"none"}
    log = "\n".join(line.partition(". Withheld")[0] for line in sites.logs["a"])
    requests = preview_rules(load_config(), SitePolicy()).requests.values()
    wordings = {request.wording for request in requests}
    wordings |= {detail.wording for request in requests for detail in request.details.values()}
    assert {w for w in wordings if w in log} == protections(statement).keys() - {ERRORS}
    assert "the training loss" in protections(statement)
    assert "the training loss" not in protections(run({"data.share": "none"}).summary["privacy"])


def test_a_requests_own_declaration_is_what_the_log_check_and_statement_say(
    run, base, real_sites, monkeypatch, capsys
):
    monkeypatch.setattr(LocalTraining, "wording", "a brand-new wording")
    details = {key: own for key, own in LocalTraining.details.items() if key != "beta"}
    monkeypatch.setattr(LocalTraining, "details", details)
    result = run({"rounds": 1}, engine=(sites := real_sites()))
    with pytest.raises(SystemExit, match="0"):
        main(["check", base["data"]["sites"][0]])
    for text in (str(sites.logs["a"]), capsys.readouterr().out, str(result.summary["privacy"])):
        assert "a brand-new wording" in text and "a model update" not in text and "beta" not in text
    assert result.history[0]["clients"]["a"]["beta"] is None  # what is not declared does not leave


def test_only_the_privacy_package_and_the_config_read_its_keys():
    root = Path(nucfl.__file__).parent
    readers = {
        path.relative_to(root).parts[0]
        for path in root.rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Attribute)
        and node.attr == "privacy"
        and not ast.unparse(node.value).endswith("summary")  # the stored statement
    }
    assert readers == {"privacy", "config"}


@pytest.mark.parametrize(("changes", "word"), [({}, "masked"), (PRIVATE, "noised and masked")])
def test_a_masked_run(run, changes, word):
    statement = run(changes | {"privacy.secure_aggregation": True, "rounds": 1}).summary["privacy"]
    assert "only sums over several sites" in statement["headline"]
    assert protections(statement)["the sums that scale each input"] == word
    assert "the training loss" not in protections(statement)
    assert "outside audit" in statement["not_covered"][-1]
    assert any("half of the smallest cohort" in limit for limit in statement["not_covered"])


def test_a_second_accountant_agrees_with_the_reported_epsilon(run):
    statement = run(PRIVATE).summary["privacy"]
    assert statement["sites"].keys() == {"a", "b", "c"}
    for site in statement["sites"].values():
        step = google.GaussianDpEvent(site["noise_multiplier"])
        steps = google.SelfComposedDpEvent(
            google.PoissonSampledDpEvent(site["sample_rate"], step), site["steps"]
        )
        training = google.ComposedDpEvent([steps, google.ZCDpEvent(site["scaling_rho"])])
        for part in (training, google.ZCDpEvent(site["statistics_rho"])):
            epsilon = google.rdp.RdpAccountant().compose(part).get_epsilon(statement["delta"])
            assert epsilon == pytest.approx(statement["epsilon"], rel=0.01)


@pytest.mark.slow
def test_the_default_data_gives_a_private_report_with_no_declarations(tmp_path):
    config = {"privacy.epsilon": 3, "rounds": 1, "training.epochs": 1, "data.clients": 2}
    nucfl.run(config | {"decision.max_error": 0.1}, tmp_path / "run", "inline")
    page = (tmp_path / "run" / "report.html").read_text()
    assert "epsilon 3 and delta 1e-05" in page
    assert "These metrics carry privacy noise" in page
    assert "The protected unit is the row" in page
    assert "This model gives no guarantee" in page


@pytest.mark.slow
def test_a_site_fits_its_own_model_without_a_sum_and_marks_it(run, rows, real_sites, tmp_path):
    sites, out = real_sites([rows("a", 600)]), tmp_path / "own"
    sites.start("a", out=out, epsilon=5)
    run(PRIVATE | {"rounds": 1, "decision.coverage": 0.8}, engine=sites)
    assert not sites.exchanged[-1][2].content
    assert nucfl.load(out).card.set_threshold is not None
    assert "outside the run's epsilon" in json.loads((out / "site.json").read_text())["notes"][0]
    assert "have cost epsilon 2 and delta 1e-05 in all" in (out / "report.html").read_text()


@pytest.mark.slow
@pytest.mark.parametrize("insists", [False, True])
def test_a_site_that_did_not_insist_does_not_vouch_for_the_run(run, base, tmp_path, insists):
    kind, masks = (MaskedSites, MASKED) if insists else (RealSites, UPDATES)
    sites, out = kind(base["data"]["sites"], tmp_path / "state"), tmp_path / "own"
    RealSites.start(sites, "a", out, epsilon=5 if insists else None, secure_aggregation=insists)
    run(PRIVATE | masks | {"rounds": 1}, engine=sites)
    limits = " ".join(json.loads((out / "site.json").read_text())["privacy"]["not_covered"])
    for option in ("--epsilon", "--secure-aggregation"):
        assert (f"started without {option}" in limits) != insists


def test_the_server_does_not_learn_that_a_sites_own_fit_failed(
    run, real_sites, tmp_path, monkeypatch, caplog
):
    monkeypatch.setattr(
        "nucfl.tasks.classification.Classification.fit_own_model", lambda *_, **__: 1 / 0
    )
    assert not run(PRIVATE | {"rounds": 1}, engine=real_sites()).summary["undelivered"]
    assert "ZeroDivisionError" in caplog.text


def test_with_groups_it_says_that_the_unit_is_the_person():
    config = load_config({"privacy.epsilon": 1, "data.group": "patient_id"})
    statement = state_privacy(config, {"a": 100}, [])
    assert "Each person" in statement.headline and "patient_id" in statement.headline
    assert "unit is the person" in statement.not_covered[0]
    assert "about twice as much" in statement.not_covered[1]


def test_a_small_sites_larger_noise_is_no_outlier():
    norms = {"small": 20.0, "b": 1.0, "c": 1.0}
    accepted = {site: {UPDATE_NORM: norm, EFFECTIVE_STEPS: 4.0} for site, norm in norms.items()}
    assert compare_updates(accepted)
    assert not compare_updates(accepted, {"small": 1.0, "b": 0.05, "c": 0.05}.get)


def test_two_requests_in_the_same_words_keep_their_protection(base, real_sites):
    sites = real_sites()
    config = load_config({**base, "data.test": 0})
    started = Started(Aggregator(Transport(sites, sites.names, 1)), test=object(), real_sites=True)
    state = ServerState(fixed={}, server_evaluates=True, statistics=[HoldoutBins.wording])
    state.sites["a"] = Member(examples=60, share="statistics", digest="")
    statement = (
        make_study(config, RunFolder(sites.folder), started)
        .state_privacy(state, False)
        .model_dump()
    )
    assert "at least 5 people" in protections(statement)[HoldoutBins.wording]
