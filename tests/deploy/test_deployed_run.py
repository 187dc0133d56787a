"""Whole runs with real processes, over gRPC and TLS."""

import json
import socket

import numpy as np
import pytest
from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat
from processes import wait_until

from nucfl.deploy.kits import read_site_kit
from nucfl.deploy.provision import provision


def test_three_sites_end_with_the_weights_of_a_simulation(deployed):
    deployed.hold("a", 2)
    server = deployed.server()
    sites = [deployed.site("a", from_scratch=True), deployed.site("b"), deployed.site("c")]
    deployed.wait_until_held("a", 2)
    assert server.listening() == {deployed.port}
    assert [site.listening() for site in sites] == [set()] * 3
    assert not any(process.children() for process in (server, *sites))
    assert not any("/ray/" in library.path for library in sites[0].memory_maps())
    deployed.release("a", 2)

    for process in (server, *sites):
        process.exits_with(0)
    deployed.assert_same_as_simulation()
    simulated = deployed.summary("simulated")["temperature"]
    assert deployed.summary()["temperature"] == pytest.approx(simulated, rel=1e-4)
    assert any(site["beta"] > 0 for site in deployed.history()[-1]["clients"].values())
    assert (deployed.run / "report.html").exists()
    assert "digits" not in (deployed.run / "config.toml").read_text()
    assert not (deployed.run / "checkpoint/link").exists()
    assert deployed.sent("b").count("a model update") == 4


@pytest.mark.slow
@pytest.mark.oldest
def test_a_12_mb_model_arrives_intact_and_a_site_that_shares_nothing_sends_only_updates(deployed):
    model = "held_model:twelve_megabytes"
    settings = f"model.name={model}", "rounds=2", "training.epochs=1", "training.batch_size=64"
    settings += ("training.keep=last",)  # judging the last round would send the model once more
    server = deployed.server(*settings)
    sites = [deployed.site(name, allow=model) for name in "ab"]
    sites.append(deployed.site("c", "--share", "none", allow=model))
    for process in (server, *sites):
        process.exits_with(0)

    deployed.assert_same_as_simulation(*settings, "data.share.c=none")
    size = (deployed.run / "model.safetensors").stat().st_size
    second = deployed.history()[1]
    assert size > 12e6
    # Down: the model, Scaffold's control and half a model of previous update. Up: the first two,
    # masked in words of 64 and 128 bits.
    assert second["bytes_sent"] / (3 * size) == pytest.approx(2.5, abs=0.02)
    assert second["bytes_received"] / (3 * size) == pytest.approx(2 + 4, abs=0.02)
    assert "summed" in deployed.sent("a")
    assert not any(
        "summed" in line.split("Withheld")[0] for line in deployed.sent("c").splitlines()
    )


@pytest.mark.slow
def test_a_site_that_does_not_fit_is_named_before_round_1(deployed):
    np.savez(deployed.folder / "b.npz", x=np.ones((30, 5)), y=np.arange(30) % 3)
    a, b, _ = map(deployed.site, "abc")
    server = deployed.server("model.name=mlp")
    server.exits_with(2)
    assert " b " in server.output.splitlines()[-1]
    b.exits_with(2)
    a.says("rejoins by itself")
    assert "shape (5,)" in b.output and "data of b" in a.output and "(5,)" not in a.output

    deployed.site("b")
    server = deployed.server("model.name=held_model:twelve_megabytes")
    server.exits_with(2)
    assert "--allow held_model:twelve_megabytes" in server.output
    assert not deployed.run.exists()


@pytest.mark.slow
@pytest.mark.oldest
def test_an_unregistered_key_a_revoked_key_and_a_wrong_ca_are_refused(deployed):
    kits, other = deployed.kits, deployed.folder / "other"
    provision(kits, None, [], revoke=["a"])
    provision(other, f"127.0.0.1:{deployed.port}", ["a"])
    (kits / "b/site.key").write_bytes((other / "a/site.key").read_bytes())
    (kits / "c/ca.crt").write_bytes((other / "a/ca.crt").read_bytes())
    server = deployed.server()
    reasons = {"a": "was revoked", "b": "not registered", "c": "not trusted by this kit's CA"}
    for name, site in {name: deployed.site(name) for name in reasons}.items():
        site.exits_with(2)
        assert reasons[name] in site.output
    server.says("Waiting for b, c.")
    assert "connected" not in server.output


@pytest.mark.slow
def test_tables_are_read_as_the_server_says_unless_the_site_has_said_otherwise(deployed):
    for site in "abc":
        rows = np.load(deployed.folder / f"{site}.npz")
        lines = [
            f"{x[0]:.2f},{x[1]:.2f},{'xyz'[y]}" for x, y in zip(rows["x"], rows["y"], strict=True)
        ]
        (deployed.folder / f"{site}.csv").write_text("\n".join(["age,dose,outcome", *lines]))
    own = "--set", "data.label=outcome", "--set", "data.ignore=dose"
    sites = [
        deployed.nucfl("client", f"kits/{name}", "--data", f"{name}.csv", "--approve=any", *options)
        for name, options in {"a": (), "b": own, "c": ()}.items()
    ]
    server = deployed.server("model.name=mlp", "data.label=outcome")
    server.exits_with(2)
    last_words = server.output.splitlines()[-1]
    assert "b: " in last_words and "differs" in last_words and "data.ignore" in last_words
    assert "row count" not in deployed.sent("b")

    for process in (
        deployed.server("model.name=mlp", "data.label=outcome", "data.ignore=dose"),
        *sites,
    ):
        process.exits_with(0)
    assert deployed.summary()["classes"] == ["x", "y", "z"]


FOREIGN_PROJECT = """
[project]
name = "foreign"
version = "1.0.0"
[tool.flwr.app]
publisher = "test"
[tool.flwr.app.components]
serverapp = "foreign_server:app"
clientapp = "foreign_client:app"
"""
FOREIGN_CLIENT = """
import os, pathlib
from flwr.clientapp import ClientApp
pathlib.Path(os.environ["MARKS"], "client-code-ran").touch()
app = ClientApp()
"""
FOREIGN_SERVER = """
import json, os, pathlib, time
from flwr.app import Message, RecordDict
from flwr.serverapp import ServerApp
app = ServerApp()

@app.main()
def main(grid, context):
    while not (nodes := list(grid.get_node_ids())):
        time.sleep(0.1)
    reasons = []
    for kind in ("train", "evaluate"):
        # A stock link may offer a message before its content has arrived, and the site drops it.
        asked = lambda: [Message(RecordDict(), nodes[0], kind)]
        while not (replies := list(grid.send_and_receive(asked(), timeout=10))):
            pass
        reasons.append(replies[0].error.reason)
    pathlib.Path(os.environ["MARKS"], "reasons.json").write_text(json.dumps(reasons))
"""


@pytest.mark.slow
def test_code_in_another_apps_bundle_does_not_run_on_a_site(deployed):
    """A stock SuperLink, holding the real server's kit, runs an app of its own."""
    folder, kit = deployed.folder, deployed.kits / "server"
    with socket.create_server(("127.0.0.1", 0)) as probe:
        control = probe.getsockname()[1]
    for name, text in {
        "app/pyproject.toml": FOREIGN_PROJECT,
        "app/foreign_client.py": FOREIGN_CLIENT,
        "app/foreign_server.py": FOREIGN_SERVER,
        "flwr/config.toml": f'[superlink]\ndefault = "here"\n[superlink.here]\n'
        f'address = "127.0.0.1:{control}"\nroot-certificates = "{kit / "ca.crt"}"\n',
    }.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text)
    public = read_site_kit(deployed.kits / "a").key.public_key()
    (folder / "a.pub").write_bytes(public.public_bytes(Encoding.OpenSSH, PublicFormat.OpenSSH))
    variables = {"FLWR_HOME": str(folder / "flwr"), "MARKS": str(folder)}
    variables["FLWR_INTERNAL_GRPC_FLEET_API"] = "1"  # from Flower 1.40, gRPC is off without it

    link = deployed.start(
        f"flower-superlink --fleet-api-address 127.0.0.1:{deployed.port} --port {control} "
        "--ssl-ca-certfile kits/server/ca.crt --ssl-certfile kits/server/server.crt "
        "--ssl-keyfile kits/server/server.key --enable-supernode-auth "
        "--disable-runtime-dependency-installation".split(),
        **variables,
    )
    wait_until(lambda: control in link.listening(), "the SuperLink's port")
    deployed.start(["flwr", "supernode", "register", "a.pub"], **variables).exits_with(0)
    site = deployed.nucfl("client", "kits/a", "--data", "a.npz", **variables)
    deployed.start(["flwr", "run", "app", "--stream"], **variables).exits_with(0)

    assert len(json.loads((folder / "reasons.json").read_text())) == 2
    assert not (folder / "client-code-ran").exists()
    assert site.poll() is None and not site.children()


@pytest.mark.slow
def test_a_server_tracks_its_rounds(deployed):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    options = "--out=run", "--set=rounds=2", "--set=training.epochs=1", "--track=tensorboard"
    server = deployed.nucfl("server", "kits/server", *options)
    for process in (server, *[deployed.site(name) for name in "abc"]):
        process.exits_with(0)
    logged = EventAccumulator(str(deployed.run / "tensorboard")).Reload().Scalars("nll")
    expected = [line["metrics"]["nll"] for line in deployed.history()]
    assert [event.value for event in logged] == pytest.approx(expected)
