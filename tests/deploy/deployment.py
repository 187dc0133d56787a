"""A federation of real `nucfl` processes on loopback."""

import json
import os
import re
import sys
from pathlib import Path

import numpy as np
from processes import executed, forked, wait_until
from safetensors.numpy import load_file

from nucfl.deploy.provision import provision
from nucfl.engines.launch import Simulation, launch
from nucfl.study.config import load_config

ROWS = {"a": 60, "b": 90, "c": 140}
SETTINGS = (
    "rounds=4",
    "model.name=held_model:small",
    "strategy.name=scaffold",
    "strategy.timeout=120",
    "training.epochs=2",
    "training.batch_size=16",
    "training.device=cpu",
)


class Deployment:
    def __init__(self, folder, port):
        self.folder, self.port = folder, port
        self.kits, self.run = folder / "kits", folder / "run"
        self.processes = []
        provision(self.kits, f"127.0.0.1:{port}", list(ROWS))
        rng = np.random.default_rng(0)
        centres = rng.normal(size=(3, 8))
        for (site, rows), shares in zip(ROWS.items(), np.eye(3) * 0.4 + 0.2, strict=True):
            labels = rng.choice(3, rows, p=shares)
            np.savez(folder / f"{site}.npz", x=rng.normal(centres[labels]), y=labels)

    def start(self, command, launch=executed, **variables):
        inherited = {k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy")}
        environment = inherited | {
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
            "PYTHONPATH": os.pathsep.join(
                [os.pathsep.join([str(Path(__file__).parent), *sys.path]), *sys.path]
            ),
            "OMP_NUM_THREADS": "1",
            **variables,
        }
        log = self.folder / f"{len(self.processes)}.log"
        self.processes.append(launch(command, self.folder, environment, log))
        return self.processes[-1]

    def nucfl(self, *arguments, from_scratch=False, **variables):
        if from_scratch:
            return self.start([sys.executable, "-m", "nucfl", *arguments], **variables)
        return self.start(list(arguments), forked, **variables)

    def server(self, *settings):
        options = [f"--set={setting}" for setting in (*SETTINGS, *settings)]
        return self.nucfl("server", "kits/server", "--out", "run", *options)

    def resume(self, *options):
        return self.nucfl("server", "kits/server", "--out", "run", "--resume", *options)

    def site(self, name, *options, allow="held_model:small", approve="any", **how):
        arguments = "client", f"kits/{name}", "--data", f"{name}.npz", "--device", "cpu"
        arguments += ("--approve", approve) if approve else ()
        return self.nucfl(*arguments, "--allow", allow, *options, HOLD=f"hold-{name}", **how)

    def ready_sites(self, names):
        """Sites that have loaded and are calling, so that a short timeout is enough for them."""
        sites = {name: self.site(name) for name in names}
        for site in sites.values():
            site.says("Waiting for")
        return sites

    def hold(self, site, round_number):
        (self.folder / f"hold-{site}").mkdir(exist_ok=True)
        (self.folder / f"hold-{site}/{round_number}").touch()

    def wait_until_held(self, site, round_number):
        held = self.folder / f"hold-{site}.{round_number}"
        wait_until(held.exists, f"{site} in round {round_number}")

    def release(self, site, round_number):
        (self.folder / f"hold-{site}/{round_number}").unlink()

    def sent(self, site):
        return (self.kits / site / "state/sent.log").read_text()

    def wait_for_update(self, site, round_number):
        """A round's first replies are the masking protocol's, and come before any training."""
        line = re.compile(f"round {round_number}: sent .*a model update")
        wait_until(lambda: line.search(self.sent(site)), f"{site}'s update in round {round_number}")

    def history(self, run="run"):
        lines = (self.folder / run / "rounds.jsonl").read_text().splitlines()
        return [json.loads(line) for line in lines]

    def summary(self, run="run"):
        return json.loads((self.folder / run / "summary.json").read_text())

    def taking_part(self):
        return ["".join(record["clients"]) for record in self.history()]

    def assert_same_as_simulation(self, *settings):
        files = ",".join(str(self.folder / f"{site}.npz") for site in ROWS)
        config = load_config(None, [*SETTINGS, *settings, f"data.sites={files}"])
        launch(config, Simulation("inline"), self.folder / "simulated", with_report=False)
        expected = load_file(self.folder / "simulated/model.safetensors")
        found = load_file(self.run / "model.safetensors")
        assert found.keys() == expected.keys()
        for name in expected:
            np.testing.assert_allclose(found[name], expected[name], rtol=0, atol=1e-5)
        for ours, theirs in zip(self.history(), self.history("simulated"), strict=True):
            assert ours["clients"].keys() == theirs["clients"].keys()
            assert ours["metrics"]["count"] == theirs["metrics"]["count"]
