"""Secure aggregation with real processes, from the commands in its docs."""

import re

import pytest
from deployment import ROWS

from nucfl.deploy.identities import make_identity, make_roster

MASKED = "privacy.secure_aggregation=true"


@pytest.mark.slow
@pytest.mark.oldest
def test_a_killed_site_and_a_killed_server_end_with_a_plain_simulations_weights(deployed):
    deployed.server(MASKED).exits_with(2)
    assert "needs a roster" in deployed.processes[-1].output
    lines = [make_identity(deployed.kits / site)[0] for site in ROWS]
    terms = (
        "--secure-aggregation",
        "--roster",
        make_roster(deployed.kits / "server", lines).fingerprint,
    )

    deployed.hold("b", 2), deployed.hold("a", 3)
    server = deployed.server(MASKED)
    sites = {name: deployed.site(name, *terms) for name in ROWS}
    deployed.wait_until_held("b", 2)
    sites["b"].end()
    deployed.release("b", 2)
    sites["b"] = deployed.site("b", *terms)

    deployed.wait_until_held("a", 3)
    server.end()
    deployed.release("a", 3)
    deployed.resume().exits_with(0)
    for site in sites.values():
        site.exits_with(0)
    assert deployed.taking_part() == ["abc"] * 4
    assert re.search("round 4: sent .*a model update, masked", deployed.sent("c"))
    deployed.assert_same_as_simulation()
