"""What lasts is said once."""


def test_a_site_that_stays_away_is_named_once_and_again_on_its_return(run, real_sites, caplog):
    sites = real_sites()

    def come_and_go(record):
        sites.offline = {"c"} if record["round"] < 4 else set()

    with caplog.at_level("INFO", "nucfl"):
        done = run({"rounds": 5, "strategy.timeout": 1}, engine=sites, on_round=come_and_go)
    assert [list(line.get("left_out", ())) for line in done.history] == [[], *[["c"]] * 3, []]
    assert caplog.text.count("went on without") == 1 and "Round 5 has c again" in caplog.text


def test_a_site_shows_each_kind_of_reply_once_and_logs_them_all(run, real_sites, caplog):
    sites = real_sites()
    with caplog.at_level("INFO", "nucfl"):
        run({"privacy.secure_aggregation": "updates"}, engine=sites)
    assert caplog.text.count("Sent: a model update") == caplog.text.count("Round 3/3") == 3
    assert caplog.text.count("Sent: the masking protocol") == 3
    assert sum("sent the masking protocol" in line for line in sites.logs["a"]) >= 4 * 3
