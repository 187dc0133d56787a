"""What secure aggregation costs: in the weights, and in the time of a deployed round.

    python benchmarks/masking.py weights
    python benchmarks/masking.py mlp
    python benchmarks/masking.py resnet34

`weights` reads Fashion-MNIST's files from the folder that FASHION_MNIST names.
"""

import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from deployed import SITES, Processes, free_port
from safetensors.numpy import load_file

STRATEGIES = ("fedavg", "fedprox", "scaffold", "feddyn", "fednova")
# The shape of a site's rows, then epochs and rounds.
DEPLOYED = {"mlp": ((600, 28, 28), 5, 8), "resnet34": ((48, 32, 32, 3), 1, 3)}


def compare_weights(folder):
    from workloads import DATA

    import nucfl

    def train(name, label, **changes):
        data = {"source": str(DATA), "limit": 3000, "clients": 5}
        config = {"rounds": 5, "data": data, "strategy.name": name, **changes}
        config |= {"training.device": "cpu", "posthoc.method": "none", "evaluation.every": 0}
        summary = nucfl.run(config, folder / f"{name}-{label}", "inline")
        weights = load_file(folder / f"{name}-{label}/model.safetensors")
        return np.concatenate([weights[key].ravel() for key in sorted(weights)]), summary

    print("Fashion-MNIST, 3,000 rows at 5 sites, MLP with NUCFL, 5 rounds")
    for name in STRATEGIES:
        plain, first = train(name, "plain")
        masked, second = train(name, "masked", privacy={"secure_aggregation": True})
        # The yardstick: a plain run whose learning rate differs by one part in ten million.
        nudged, _ = train(name, "nudged", **{"training.lr": 0.01 * (1 + 1e-7)})
        print(
            f"{name}: largest difference {np.abs(masked - plain).max():.1e} masked, "
            f"{np.abs(nudged - plain).max():.1e} nudged; accuracy "
            f"{first['raw']['accuracy']:.4f} plain, {second['raw']['accuracy']:.4f} masked"
        )


def time_round(folder, model, masked):
    (shape, epochs, rounds), rng = DEPLOYED[model], np.random.default_rng(0)
    folder.mkdir()
    with Processes(folder) as processes:

        def output(command):
            done = subprocess.run(
                command.split(),
                cwd=folder,
                env=processes.environment,
                capture_output=True,
                check=True,
            )
            return done.stdout.decode().strip()

        address = f"127.0.0.1:{free_port()}"
        output(f"nucfl provision --server {address} --sites {','.join(SITES)} --out kits")
        lines = " ".join(output(f"nucfl identity kits/{site}") for site in SITES)
        terms = f"--secure-aggregation --roster {output(f'nucfl roster kits/server {lines}')}"
        started = []
        for site in SITES:
            pixels = rng.integers(256, size=shape, dtype=np.uint8)
            np.savez(folder / f"{site}.npz", x=pixels, y=np.arange(shape[0]) % 10)
            client = f"nucfl client kits/{site} --data {site}.npz --device cpu"
            started.append(processes.start(f"{client} {terms if masked else ''}"))
        server = processes.start(
            f"nucfl server kits/server --out run --set rounds={rounds + 1} "
            f"--set model.name={model} --set training.epochs={epochs} "
            f"--set privacy.secure_aggregation={str(masked).lower()}"
        )
        history, cpu, lines = folder / "run/rounds.jsonl", [], []
        while len(cpu) < rounds:
            time.sleep(0.01)
            if server.poll() is not None:
                sys.exit(processes.log.read_text())
            lines = history.read_text().split("\n")[:-1] if history.exists() else []
            if len(lines) > len(cpu):
                cpu.append(sum(sum(each.cpu_times()[:2]) for each in (server, *started)))
    # The first round warms things up.
    return [json.loads(line) for line in lines[1:rounds]], (cpu[-1] - cpu[0]) / (rounds - 1)


def compare_rounds(folder, model):
    print(f"A deployed round, {len(SITES)} sites, {model}. CPU time is that of all processes.")
    for label, masked in (("plain", False), ("masked", True)):
        records, cpu = time_round(folder / label, model, masked)
        assert all(len(record["clients"]) == len(SITES) for record in records)
        seconds = [record["seconds"] for record in records]
        print(
            f"{label}: {statistics.median(seconds):.2f} s ({min(seconds):.2f} to "
            f"{max(seconds):.2f}), {cpu:.2f} s of CPU, "
            f"{records[-1]['bytes_received'] / len(SITES) / 1e6:.2f} MB from each site"
        )


if __name__ == "__main__":
    if sys.argv[1:] not in (["weights"], ["mlp"], ["resnet34"]):
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as scratch:
        if sys.argv[1] == "weights":
            compare_weights(Path(scratch))
        else:
            compare_rounds(Path(scratch), sys.argv[1])
