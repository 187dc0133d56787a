"""What a coordinator sees of real sites, and what one that is left out is told."""

import pytest
from processes import wait_until

from nucfl.status.reading import read_status


@pytest.mark.slow
def test_the_status_follows_each_site_and_one_that_never_approved_is_told_so(deployed):
    def wait_for(**states):
        def is_shown():
            if not (deployed.run / "status.json").exists():
                return False
            shown = read_status(deployed.run).sites
            return all(name in shown and shown[name].state == own for name, own in states.items())

        wait_until(is_shown, states)

    deployed.hold("a", 1)
    sites, undecided = deployed.ready_sites("ab"), deployed.site("c", approve=None)
    undecided.says("Waiting for")
    server = deployed.server("strategy.timeout=10", "strategy.min_clients=2", "rounds=2")
    wait_for(c="awaiting approval")
    wait_for(a="training", b="ready")
    assert "awaiting approval" in (deployed.run / "status.html").read_text()
    deployed.release("a", 1)
    for process in (server, *sites.values()):
        process.exits_with(0)
    undecided.exits_with(1)
    assert "has not approved the study" in undecided.output.rpartition("The server says")[2]
    assert read_status(deployed.run).state == "finished"
