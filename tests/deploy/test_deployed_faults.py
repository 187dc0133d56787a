"""Real processes that are killed, stopped, starved of disk, late or forgetful."""

import re
import shutil
import signal

import psutil
import pytest
from deployment import ROWS

from nucfl.client.site import Site
from nucfl.runs.checkpoint import load_checkpoint

pytestmark = pytest.mark.slow


def finished_rounds(deployed):
    return load_checkpoint(deployed.run / "checkpoint/server.safetensors").round


def test_a_killed_site_rejoins_at_once_with_its_state(deployed):
    deployed.hold("b", 3)
    server = deployed.server()
    sites = {name: deployed.site(name) for name in ROWS}
    deployed.wait_until_held("b", 3)
    sites["b"].end()
    deployed.release("b", 3)
    deployed.site("b").exits_with(0)
    server.exits_with(0)
    assert deployed.taking_part() == ["abc"] * 4
    deployed.assert_same_as_simulation()


@pytest.mark.oldest
def test_a_server_that_is_killed_or_stopped_resumes_to_the_same_weights(deployed):
    deployed.hold("a", 2), deployed.hold("c", 4)
    server = deployed.server()
    sites = [deployed.site(name) for name in ROWS]

    deployed.wait_until_held("a", 2)
    deployed.wait_for_update("b", 2)
    server.end()
    deployed.release("a", 2)
    checkpoint = deployed.run / "checkpoint/server.safetensors"
    half_written = checkpoint.with_name(f"{checkpoint.name}.0badf00d.partial")
    half_written.write_bytes(checkpoint.read_bytes()[:500])
    assert finished_rounds(deployed) == 1

    server = deployed.resume()
    deployed.wait_until_held("c", 4)
    server.send_signal(signal.SIGINT)
    server.exits_with(1)
    assert "nucfl server kits/server --out run --resume" in server.output
    assert finished_rounds(deployed) == 3 and not half_written.exists()
    deployed.release("c", 4)

    for process in (deployed.resume(), *sites):
        process.exits_with(0)
    deployed.assert_same_as_simulation()


@pytest.mark.skipif(not hasattr(psutil.Process, "rlimit"), reason="needs prlimit")
def test_a_full_disk_loses_no_finished_round(deployed):
    deployed.hold("a", 3)
    server = deployed.server("strategy.name=feddyn")
    sites = [deployed.site(name) for name in ROWS]
    deployed.wait_until_held("a", 3)
    server.rlimit(psutil.RLIMIT_FSIZE, (2000, 2000))  # room for its last words, and no more
    deployed.release("a", 3)
    server.exits_with(1)
    assert "Cannot write" in server.output and "--resume" in server.output
    assert finished_rounds(deployed) == 2

    for process in (deployed.resume(), *sites):
        process.exits_with(0)
    deployed.assert_same_as_simulation("strategy.name=feddyn")


@pytest.mark.oldest
def test_a_stragglers_late_update_is_dropped_and_its_state_does_not_advance(deployed, monkeypatch):
    deployed.hold("c", 2)
    sites = deployed.ready_sites("abc")
    server = deployed.server("strategy.timeout=8")
    server.says("Round 2/4")
    deployed.release("c", 2)
    server.exits_with(0)
    assert re.search("round 2: sent .*a model update", deployed.sent("c"))
    assert "deadline has passed" in sites["c"].output
    assert deployed.taking_part() == ["abc", "ab", "abc", "abc"]
    assert "no reply within 8 s" in deployed.history()[1]["left_out"]["c"]

    work = Site._answer

    def never_start_round_2_at_c(site, rules, request, job):
        if (site.name, job.instruction.round) == ("c", 2):
            raise ConnectionError
        return work(site, rules, request, job)

    monkeypatch.setattr(Site, "_answer", never_start_round_2_at_c)
    deployed.assert_same_as_simulation()


def test_a_late_joiner_takes_part_and_a_lost_quorum_ends_the_run(deployed):
    deployed.hold("a", 1), deployed.hold("c", 3), deployed.hold("b", 4)
    sites = deployed.ready_sites("abc")
    sites["c"].suspend()
    server = deployed.server("strategy.timeout=8", "rounds=6")
    deployed.wait_until_held("a", 1)
    assert "Waiting for c." in server.output
    sites["c"].resume()
    server.says("c connected")
    deployed.release("a", 1)

    for name, round_number in (("c", 3), ("b", 4)):
        deployed.wait_until_held(name, round_number)
        sites[name].end()
    server.exits_with(1)
    assert deployed.taking_part() == ["ab", "abc", "ab"]
    last_words = server.output.splitlines()[-1]
    assert "b: no reply within 8 s" in last_words and "c: not connected" in last_words
    assert "--resume" in last_words and finished_rounds(deployed) == 3
    sites["a"].terminate()
    sites["a"].exits_with(1)
    assert "The same command rejoins" in sites["a"].output


def test_a_site_whose_state_is_gone_is_noticed(deployed):
    deployed.hold("a", 3)
    server = deployed.server()
    sites = {name: deployed.site(name) for name in ROWS}
    deployed.wait_until_held("a", 3)
    deployed.wait_for_update("b", 3)
    [experiment] = [path for path in (deployed.kits / "b/state").iterdir() if path.is_dir()]
    shutil.rmtree(experiment)
    deployed.release("a", 3)
    for process in (server, *sites.values()):
        process.exits_with(0)
    assert "In round 4, b had lost its algorithm state." in deployed.summary()["notes"]
    assert deployed.taking_part() == ["abc"] * 4
