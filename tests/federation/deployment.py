"""A federation of real `nucfl` processes on loopback."""

import json
import os
import sys
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
from safetensors.numpy import load_file

from nucfl.engines.federation.provision import provision
from nucfl.engines.simulation import simulate
from nucfl.experiment import load_config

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
PATIENCE = 180


def wait_until(condition, what):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, f"never saw {what}"
        time.sleep(0.05)


class Process(psutil.Popen):
    def __init__(self, command, log, **options):
        self.log = log
        with log.open("w") as file:
            super().__init__(command, stdout=file, stderr=file, **options)

    @property
    def output(self):
        return self.log.read_text()

    def says(self, words):
        wait_until(lambda: words in self.output or self.poll() is not None, repr(words))
        assert words in self.output, self.output

    def exits_with(self, status):
        wait_until(lambda: self.poll() is not None, "the process end")
        assert self.poll() == status and "Traceback" not in self.output, self.output

    def listening(self):
        return {c.laddr.port for c in self.net_connections() if c.status == psutil.CONN_LISTEN}

    def end(self):
        if self.poll() is None:
            for member in [self, *self.children(recursive=True)]:
                with suppress(psutil.NoSuchProcess):
                    member.kill()
            self.wait()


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

    def start(self, command, **variables):
        inherited = {k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy")}
        environment = inherited | {
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
            "PYTHONPATH": str(Path(__file__).parent),
            "OMP_NUM_THREADS": "1",
            **variables,
        }
        log = self.folder / f"{len(self.processes)}.log"
        self.processes.append(Process(command, log, cwd=self.folder, env=environment))
        return self.processes[-1]

    def nucfl(self, *arguments, **variables):
        return self.start([sys.executable, "-m", "nucfl", *arguments], **variables)

    def server(self, *settings):
        options = [f"--set={setting}" for setting in (*SETTINGS, *settings)]
        return self.nucfl("server", "kits/server", "--out", "run", *options)

    def resume(self, *options):
        return self.nucfl("server", "kits/server", "--out", "run", "--resume", *options)

    def site(self, name, *options, allow="held_model:small"):
        arguments = "client", f"kits/{name}", "--data", f"{name}.npz", "--device", "cpu"
        return self.nucfl(*arguments, "--allow", allow, *options, HOLD=f"hold-{name}")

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
        simulate(config, self.folder / "simulated", "inline")
        expected = load_file(self.folder / "simulated/model.safetensors")
        found = load_file(self.run / "model.safetensors")
        assert found.keys() == expected.keys()
        for name in expected:
            np.testing.assert_allclose(found[name], expected[name], rtol=0, atol=1e-5)
        for ours, theirs in zip(self.history(), self.history("simulated"), strict=True):
            assert ours["clients"].keys() == theirs["clients"].keys()
            assert ours["metrics"]["count"] == theirs["metrics"]["count"]
