"""NUCFL's cost over plain training, with the contestants taking turns a round at a time.

On a shared machine the speed drifts by more than this cost, so whole runs cannot resolve it.
The inline engine on one thread does what a Ray worker does, and leaves out Ray's own time, which
would only make the cost look smaller.
"""

import multiprocessing
import statistics

import torch
from product import run_rounds

from nucfl.config.sections import SIMILARITIES


def _contest(config, pipe):
    def wait_for_turn(seconds):
        pipe.send(seconds)
        pipe.recv()

    torch.set_num_threads(1)
    run_rounds(config, wait_for_turn, "inline")


def costs(workload, turns):
    """For each similarity, the median of its round's time over the plain round's beside it."""
    penalties = {w: {"calibration.loss": "dca", "calibration.weight": w} for w in SIMILARITIES}
    context, pipes = multiprocessing.get_context("spawn"), {}
    processes = []
    for method, changes in {"plain": {}, **penalties}.items():
        pipes[method], theirs = context.Pipe()
        config = workload.config(rounds=turns + 1, **changes)
        processes.append(context.Process(target=_contest, args=(config, theirs), daemon=True))
        processes[-1].start()
        theirs.close()

    def take_turn(pipe):
        pipe.send(None)
        return pipe.recv()

    for pipe in pipes.values():
        pipe.recv()  # round 1 has no penalty
    seconds = [{method: take_turn(pipe) for method, pipe in pipes.items()} for _ in range(turns)]
    for pipe, process in zip(pipes.values(), processes, strict=True):
        pipe.send(None)
        process.join()
    return {
        w: statistics.median(turn[w] / turn["plain"] for turn in seconds) - 1 for w in penalties
    }
