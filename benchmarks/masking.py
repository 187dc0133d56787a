"""What secure aggregation costs: in the weights, and in the time of a deployed round.

    python benchmarks/masking.py weights
    python benchmarks/masking.py mlp [true]
    python benchmarks/masking.py resnet34 [true]

`weights` reads Fashion-MNIST's files from the folder that FASHION_MNIST names. The others compare
a plain round with a default one, or with one under `secure_aggregation = true`.
"""

import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from deployed import Processes, free_port, stop
from safetensors.numpy import load_file

STRATEGIES = ("fedavg", "fedprox", "scaffold", "feddyn", "fednova")
# The shape of a site's rows, then epochs, rounds and the numbers of sites.
DEPLOYED = {"mlp": ((600, 28, 28), 5, 8, (3, 10)), "resnet34": ((48, 32, 32, 3), 1, 3, (3,))}


def compare_weights(folder):
    from workloads import DATA

    import nucfl

    def train(name, label, **changes):
        data = {"source": str(DATA), "limit": 3000, "clients": 5}
        config = {"rounds": 5, "data": data, "strategy.name": name, **changes}
        config |= {"training.keep": "last"}
        config |= {"training.device": "cpu", "posthoc.method": "none", "evaluation.every": 0}
        summary = nucfl.run(config, folder / f"{name}-{label}", "inline")
        weights = load_file(folder / f"{name}-{label}/model.safetensors")
        return np.concatenate([weights[key].ravel() for key in sorted(weights)]), summary

    print("Fashion-MNIST, 3,000 rows at 5 sites, MLP with NUCFL, 5 rounds")
    for name in STRATEGIES:
        plain, first = train(name, "plain")
        masked, second = train(name, "masked", privacy={"secure_aggregation": "updates"})
        everything, _ = train(name, "everything", privacy={"secure_aggregation": True})
        # The yardstick: a plain run whose learning rate differs by one part in ten million.
        nudged, _ = train(name, "nudged", **{"training.lr": 0.01 * (1 + 1e-7)})
        print(
            f"{name}: largest difference {np.abs(masked - plain).max():.1e} with masked updates, "
            f"{np.abs(everything - plain).max():.1e} with all sums masked, "
            f"{np.abs(nudged - plain).max():.1e} nudged; accuracy "
            f"{first['raw']['accuracy']:.4f} plain, {second['raw']['accuracy']:.4f} masked"
        )


def start_sites(processes, shape, names, is_strict):
    def output(command):
        options = {"cwd": processes.folder, "env": processes.environment, "check": True}
        return subprocess.run(command.split(), capture_output=True, **options).stdout.decode()

    terms, rng = "--device cpu --approve any", np.random.default_rng(0)
    if is_strict:
        lines = " ".join(output(f"nucfl identity kits/{site}") for site in names)
        terms += f" --secure-aggregation --roster {output(f'nucfl roster kits/server {lines}')}"
    for site in names:
        pixels = rng.integers(256, size=shape, dtype=np.uint8)
        np.savez(processes.folder / f"{site}.npz", x=pixels, y=np.arange(shape[0]) % 10)
    return [processes.start(f"nucfl client kits/{s} --data {s}.npz {terms}") for s in names]


def time_rounds(processes, sites, model, masks):
    """The server is stopped before its run ends, so the same sites can serve the next one."""
    _, epochs, rounds, _ = DEPLOYED[model]
    server = processes.start(
        f"nucfl server kits/server --out run-{masks} --set rounds={rounds + 100} "
        f"--set model.name={model} --set training.epochs={epochs} --set training.keep=last "
        f"--set privacy.secure_aggregation={masks}"
    )
    history, cpu, lines = processes.folder / f"run-{masks}/rounds.jsonl", [], []
    while len(cpu) < rounds:
        time.sleep(0.01)
        if server.poll() is not None:
            sys.exit(processes.log.read_text())
        lines = history.read_text().split("\n")[:-1] if history.exists() else []
        if len(lines) > len(cpu):
            cpu.append(sum(sum(each.cpu_times()[:2]) for each in (server, *sites)))
    stop(server)
    records = [json.loads(line) for line in lines[1:rounds]]  # the first round warms things up
    assert all(len(record["clients"]) == len(sites) for record in records)
    seconds = [record["seconds"] for record in records]
    print(
        f"{len(sites)} sites, secure_aggregation = {masks}: {statistics.median(seconds):.2f} s "
        f"({min(seconds):.2f} to {max(seconds):.2f}), {(cpu[-1] - cpu[0]) / (rounds - 1):.2f} s of "
        f"CPU, {records[-1]['bytes_received'] / len(sites) / 1e6:.2f} MB from each site"
    )
    return statistics.median(seconds)


def compare_rounds(folder, model, masks="updates"):
    print(f"A deployed round, {model}. CPU time is that of all processes.")
    shape, *_, counts = DEPLOYED[model]
    for count in counts:
        names = [f"s{index}" for index in range(count)]
        (folder / str(count)).mkdir()
        with Processes(folder / str(count)) as processes:
            processes.environment["NUCFL_HOME"] = str(folder / "home")
            address = f"127.0.0.1:{free_port()}"
            processes.run(f"nucfl provision --server {address} --sites {','.join(names)}")
            sites = start_sites(processes, shape, names, is_strict=False)
            plain = time_rounds(processes, sites, model, "false")
            if masks == "true":
                for site in sites:
                    stop(site)
                sites = start_sites(processes, shape, names, is_strict=True)
            print(f"Masks add {time_rounds(processes, sites, model, masks) - plain:.2f} s.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        match sys.argv[1:]:
            case ["weights"]:
                compare_weights(Path(scratch))
            case ["mlp" | "resnet34"] | ["mlp" | "resnet34", "true"]:
                compare_rounds(Path(scratch), *sys.argv[1:])
            case _:
                sys.exit(__doc__)
