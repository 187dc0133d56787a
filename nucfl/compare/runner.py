"""Running what is missing of a sweep. Cells run in worker processes, so a crash costs only one."""

import logging
import multiprocessing
import os
import shutil
import threading
import time
import traceback
from collections.abc import Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from pebble import ProcessExpired, ProcessPool

from nucfl.compare.formats import tables_output, write_tables
from nucfl.compare.results import SettingTable, build_tables, results_of
from nucfl.compare.sweep import Cell, SweepRun, is_older_sweep, jobs_of, read_sweep
from nucfl.config.data import BUILT_IN_DATA
from nucfl.config.sections import SITE_SOURCES
from nucfl.engines.launch import Simulation, launch
from nucfl.errors import InputError, RunError
from nucfl.runs.folder import RunFolder
from nucfl.runs.records import Summary
from nucfl.runtime import usable_cpus
from nucfl.runtime.files import take_lock, writing

log = logging.getLogger("nucfl")

LOG = "log.txt"
_NOT_MEASURED = "gave no metrics. Check data.test and data.share, and remove any data.test_source."
Failure = InputError | RunError
Cells = dict[tuple[str, str, int], Cell]  # by key


def compare(
    sweep: Path, out: Path, jobs: int = 1, assignments: Sequence[str] = ()
) -> tuple[list[SettingTable], list[str]]:
    """Run the sweep, and return its tables and a sentence for each failure, as written in `out`."""
    cells = read_sweep(sweep, assignments, is_older_sweep(out))
    out = out.absolute()
    _check_paths(cells, out)
    with writing(out):
        out.mkdir(parents=True, exist_ok=True)
        lock = take_lock(out / ".lock", f"Another nucfl compare is working in {out}. Wait for it.")
    with lock:
        return _complete(sweep.stem, cells, out, jobs)


def _check_paths(cells: list[Cell], out: Path) -> None:
    if out.exists() and not out.is_dir():
        raise InputError(f"--out should be a folder, and {out} is a file.")
    for cell in cells:
        data = cell.trained.data
        sources = [config.posthoc.source for config in cell.variants.values()]
        for path in (data.source, data.test_source, *data.sites, *sources):
            if path and path not in (*BUILT_IN_DATA, *SITE_SOURCES) and not Path(path).exists():
                raise InputError(f"{cell} reads {path}, which does not exist.")


def _complete(
    title: str, cells: list[Cell], out: Path, jobs: int
) -> tuple[list[SettingTable], list[str]]:
    from nucfl.compare.formats import page_output, write_page  # Matplotlib is slow to import

    tables_output(out).check()
    page_output(out).check()
    by_key = {cell.key: cell for cell in cells}
    filled = [_borrow_weight(cell, by_key, out) for cell in cells]
    results = {cell.key: results_of(cell, out) for cell in filled}
    todo = [cell for cell in cells if len(results[cell.key]) <= len(cell.variants)]
    for cell in filled:
        for job in jobs_of(cell, out):
            job.check_unchanged(("calibration.weight",) if cell.weight_from else (), not todo)
    log.info("%d cells, of which %d are still to run.", len(cells), len(todo))

    problems: list[str] = []
    all_bad_input = True

    def publish() -> list[SettingTable]:
        tables = build_tables(cells, [result for each in results.values() for result in each])
        write_tables(tables, problems, out)
        return tables

    for count, (cell, failures, seconds) in enumerate(_run(todo, by_key, out, jobs), 1):
        results[cell.key] = results_of(cell, out)
        if not (failures or results[cell.key]):
            failures = [InputError(f"{cell.site} {_NOT_MEASURED}")]
        for failure in failures:
            problems.append(f"{cell}: {failure}")
            all_bad_input &= isinstance(failure, InputError) or bool(cell.weight_from)
            log.warning("[%d/%d] %s failed: %s", count, len(todo), cell, failure)
        if not failures:
            plain = results[cell.key][0].metrics
            scores = f"accuracy {plain['accuracy']:.2%}, ECE {plain['ece']:.2%}"
            if plain.get("is_risk") and plain.get("log_loss"):
                scores = f"log loss {plain['log_loss']:.4f}"
            log.info("[%d/%d] %s: %s (%.0f s)", count, len(todo), cell, scores, seconds)
        publish()
    if problems and all_bad_input and not any(results.values()):
        raise InputError(problems[0])
    tables = publish()
    write_page(title, tables, problems, out)
    return tables, problems


def _borrow_weight(cell: Cell, by_key: Cells, out: Path) -> Cell:
    """Fill in a weight that comes from another method, if that method's run has finished."""
    if cell.weight_from is None:
        return cell
    source = jobs_of(by_key[cell.setting, cell.weight_from, cell.seed], out)[0]
    if not source.finished:
        return cell
    return cell.with_weight(RunFolder(source.folder).summary().mean_beta)


def _run(
    todo: list[Cell], by_key: Cells, out: Path, jobs: int
) -> Iterator[tuple[Cell, list[Failure], float]]:
    """Yield each cell as it ends, with its failures and the seconds that it took."""
    waiting, unfinished = list(todo), {cell.key for cell in todo}
    jobs = max(1, min(jobs, len(todo)))
    running: dict[Future[list[Failure]], tuple[Cell, float]] = {}

    def next_ready() -> Cell | None:
        free = (c for c in waiting if (c.setting, c.weight_from, c.seed) not in unfinished)
        return next(free, None)

    with worker_pool(jobs) as pool:
        while waiting or running:
            while len(running) < jobs and (listed := next_ready()):
                waiting.remove(listed)
                cell = _borrow_weight(listed, by_key, out)
                if failure := _why_not_runnable(cell, out):
                    yield listed, [failure], 0.0
                else:
                    running[pool.schedule(run_cell, [jobs_of(cell, out)])] = cell, time.monotonic()
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                cell, started = running.pop(future)
                unfinished.remove(cell.key)
                try:
                    failures = future.result()
                except ProcessExpired as error:
                    ending = f"its process ended with status {error.exitcode}"
                    failures = [RunError(f"{ending}, perhaps out of memory.")]
                yield cell, failures, time.monotonic() - started


def _why_not_runnable(cell: Cell, out: Path) -> Failure | None:
    if cell.weight_from:
        return RunError(f"its weight comes from {cell.weight_from}, which failed.")
    try:
        for job in jobs_of(cell, out):
            job.check_unchanged()
    except InputError as error:  # the weight's source ran again, with another mean beta
        return error
    return None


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

    torch.set_num_threads(max(1, usable_cpus() // among))


def _end_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def run_cell(jobs: list[SweepRun]) -> list[Failure]:
    """Do what is left of a cell. One variant's failure does not stop the others."""
    trained, *variants = jobs
    log_path = trained.folder.with_name(LOG)
    log_path.parent.mkdir(parents=True, exist_ok=True)
    handler = logging.FileHandler(log_path, encoding="utf-8")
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


def _attempt(job: SweepRun, trained: SweepRun) -> Failure | None:
    place = f"post-hoc {job.variant}: " if job.variant else ""
    try:
        if job is trained:
            _train(job)
        else:
            _refit(job, trained)
    except (InputError, RunError, OSError) as error:
        log.error("%s%s", place, error)
        kind = InputError if isinstance(error, InputError) else RunError
        return kind(f"{place}{error}")
    except Exception as error:  # noqa: BLE001 - a user's own method may raise anything
        log.error("%s%s", place, traceback.format_exc())
        log_path = job.folder.with_name(LOG)
        return RunError(f"{place}{type(error).__name__}: {error} (traceback in {log_path})")
    return None


def _simulate(job: SweepRun, resume: bool) -> Summary:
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
