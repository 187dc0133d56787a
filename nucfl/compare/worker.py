"""Cells run in worker processes, so that a crash costs one cell and no more."""

import logging
import multiprocessing
import os
import shutil
import threading
import traceback
from collections.abc import Iterator
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pebble import ProcessPool

from nucfl.compare.store import SweepRun
from nucfl.engines.launch import launch
from nucfl.errors import InputError, RunError
from nucfl.runs.folder import RunFolder

if TYPE_CHECKING:
    from nucfl.runs.records import Summary

LOG = "log.txt"


@dataclass(frozen=True)
class JobFailure:
    message: str
    bad_input: bool = False


@contextmanager
def worker_pool(count: int) -> Iterator[ProcessPool]:
    """Unlike the standard library's pool, pebble's goes on when one of its processes dies."""
    context: Any = multiprocessing.get_context("spawn")
    pool: Any = ProcessPool(count, initializer=_start_worker, initargs=[count], context=context)
    try:
        yield pool
    except BrokenProcessPool as error:
        raise RunError(
            "A worker's process ended before it could take a run, perhaps out of memory. "
            "Lower --jobs, and run the same command again."
        ) from error
    finally:
        pool.stop()  # every file is replaced atomically, so there is nothing to wait for
        pool.join()


def _start_worker(among: int) -> None:
    threading.Thread(target=_end_with_parent, daemon=True).start()
    import torch

    from nucfl.runtime import usable_cpus

    torch.set_num_threads(max(1, usable_cpus() // among))


def _end_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def run_cell(jobs: list[SweepRun]) -> list[JobFailure]:
    """Do what is left of a cell. One variant's failure does not stop the others."""
    trained, *variants = jobs
    log_path = trained.folder.with_name(LOG)
    log_path.parent.mkdir(parents=True, exist_ok=True)
    log, handler = logging.getLogger("nucfl"), logging.FileHandler(log_path, encoding="utf-8")
    log.setLevel(logging.INFO)
    log.addHandler(handler)
    try:
        if not trained.finished:
            for variant in variants:  # they belong to a model that is gone
                _remove(variant.folder)
            if failure := _attempt(trained, trained):
                return [failure]
        results = [_attempt(job, trained) for job in variants if not job.finished]
        return [failure for failure in results if failure]
    finally:
        log.removeHandler(handler)
        handler.close()


def _attempt(job: SweepRun, trained: SweepRun) -> JobFailure | None:
    place = f"post-hoc {job.variant}: " if job.variant else ""
    try:
        if job is trained:
            _train(job)
        else:
            _refit(job, trained)
    except (InputError, RunError, OSError) as error:
        logging.getLogger("nucfl").error("%s%s", place, error)
        return JobFailure(f"{place}{error}", isinstance(error, InputError))
    except Exception as error:  # noqa: BLE001 - a user's own method may raise anything
        logging.getLogger("nucfl").error("%s%s", place, traceback.format_exc())
        log_path = job.folder.with_name(LOG)
        return JobFailure(f"{place}{type(error).__name__}: {error} (traceback in {log_path})")
    return None


def _simulate(job: SweepRun, resume: bool) -> "Summary":
    from nucfl.engines.launch import Simulation

    return launch(job.config, Simulation("inline"), job.folder, resume, with_report=False).summary


def _train(job: SweepRun) -> None:
    resume = RunFolder(job.folder).checkpoint_path.exists()
    if not resume:
        _remove(job.folder)
    job.mark(finished=False)
    if _simulate(job, resume).raw is None:
        raise InputError("there are no rows to evaluate on. Set data.test_source or data.test.")
    job.mark(finished=True)
    _drop_site_state(job.folder)


def _refit(job: SweepRun, trained: SweepRun) -> None:
    _remove(job.folder)
    _drop_site_state(trained.folder)
    job.mark(finished=False)
    shutil.copytree(trained.folder, job.folder)
    try:
        summary = _simulate(job, resume=True)
        if summary.posthoc is None:
            raise RunError(" ".join(summary.notes) or "there were no rows to fit it on.")
    except BaseException:
        _remove(job.folder)  # it still holds the plain model, and could be taken for the variant
        raise
    job.mark(finished=True)
    _remove(RunFolder(job.folder).checkpoint_dir)


def _drop_site_state(run: Path) -> None:
    """Delete the sites' state, which can be as large as the model and which no variant needs."""
    for path in RunFolder(run).checkpoint_dir.iterdir():
        if path.is_dir():
            shutil.rmtree(path)


def _remove(folder: Path) -> None:
    if folder.exists():
        shutil.rmtree(folder)
