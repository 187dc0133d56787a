"""What a site's operator gives to nucfl client with --config or --set binds the server."""

import pytest
from real_sites import PRIVATE

from nucfl import InputError
from nucfl.cli import main


@pytest.fixture
def start(tmp_path, base, real_sites, monkeypatch):
    """Site a gets the policy that the command line gives it. Returns the sites."""
    policies = []
    monkeypatch.setattr("nucfl.deploy.join.join", lambda *_, policy, **__: policies.append(policy))

    def command(*arguments):
        with pytest.raises(SystemExit) as ended:
            main([*map(str, arguments)])
        return ended.value.code

    def go(*options, config=None):
        if config:
            (tmp_path / "study.toml").write_text(config)
            options += ("--config", tmp_path / "study.toml")
        data = ("--data", base["data"]["sites"][0], "--allow", "toys:small")
        if status := command("client", tmp_path / "kits/a", *data, *options):
            return status
        (sites := real_sites()).start("a", **vars(policies.pop()))
        return sites

    command(
        "provision", "--out", tmp_path / "kits", "--server", "127.0.0.1:9092", "--sites", "a,b,c"
    )
    return go


@pytest.mark.slow
@pytest.mark.parametrize(
    ("key", "own", "other"),
    [
        ("seed", 3, 4),
        ("rounds", 1, 2),
        ("data.holdout", 0.2, 0.21),
        ("data.test", 0.2, 0.004),
        ("data.limit", 50, 51),
        ("training.batch_size", 16, 8),
        ("training.weight_decay", 0, 0.01),
        ("strategy.min_clients", 3, 2),
        ("evaluation.bins", 10, 1000),
    ],
)
@pytest.mark.parametrize("in_file", [False, True])
def test_a_run_with_another_value_is_refused_before_anything_leaves(
    run, start, key, own, other, in_file
):
    sites = start(config=f"{key} = {own}") if in_file else start("--set", f"{key}={own}")
    with pytest.raises(InputError, match=rf"a: a setting differs .*\({key}\)"):
        run({"rounds": 1, key: other}, engine=sites)
    assert all(reply.has_error() for name, _, reply in sites.exchanged if name == "a")
    assert "a" in run({"rounds": 1, key: own}, engine=sites).history[0]["clients"]


@pytest.mark.slow
def test_its_epsilon_binds_each_run_and_their_total(run, start):
    sites = start("--set", "privacy.epsilon=2")
    for changes in ({}, PRIVATE | {"privacy.epsilon": 3}):
        with pytest.raises(InputError, match=r"a: .*privacy\.epsilon"):
            run(changes, engine=sites)
    run(PRIVATE | {"rounds": 1}, engine=sites)
    with pytest.raises(InputError, match="a: its privacy budget is spent"):
        run(PRIVATE | {"rounds": 1}, engine=sites)
    run(PRIVATE | {"rounds": 1}, engine=start("--set", "privacy.epsilon=2", "--epsilon", 4))


@pytest.mark.parametrize(
    ("options", "config", "share"),
    [
        (["--set", "data.share=none"], None, "none"),
        ([], 'data.share = { a = "none", b = "samples" }', "none"),
        ([], 'data.share = "samples"', "statistics"),
        (["--share", "none"], 'data.share = "statistics"', "none"),
        (["--share", "samples"], "rounds = 3", "samples"),
    ],
)
def test_data_share_narrows_the_policy_and_never_widens_it(start, options, config, share):
    assert start(*options, config=config).sites["a"].gate.policy.share == share


@pytest.mark.parametrize(
    ("assignment", "words"),
    [
        ("privacy.secure_aggregation=true", "nucfl identity"),
        ("data.share=samples", "Add --share samples"),
        ("strategy.timeout=3", "would do nothing"),
        ("data.clients=3", "would do nothing"),
        ("training.device=cpu", "--device"),
        ("data.share.A=none", "this site is a"),
    ],
)
def test_a_key_that_the_site_cannot_enforce_is_refused(start, capsys, assignment, words):
    assert start("--set", assignment) == 2 and words in capsys.readouterr().err


def test_a_studys_file_may_hold_the_servers_own_keys(run, start):
    sites = start(config='rounds = 1\ndata.sites = ["x.csv"]\nstrategy.timeout = 5')
    assert "a" in run({"rounds": 1}, engine=sites).history[0]["clients"]


@pytest.mark.slow
def test_a_runs_own_config_and_a_stricter_epsilon_are_accepted(run, start):
    fedprox = {"rounds": 1, "strategy.name": "fedprox"}
    sites = start(config=(run(fedprox).path / "config.toml").read_text())
    assert "a" in run(fedprox, engine=sites).history[0]["clients"]
    sites = start("--set", "privacy.epsilon=3")
    assert "a" in run(PRIVATE | {"rounds": 1}, engine=sites).history[0]["clients"]
