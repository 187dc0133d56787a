"""Runs what is missing of a sweep, and keeps its tables up to date."""

import logging
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from pathlib import Path

from filelock import FileLock, Timeout
from pebble import ProcessExpired

from nucfl.compare.formats import tables_output, write_tables
from nucfl.compare.results import RunResult, SettingTable, build_tables, results_of
from nucfl.compare.store import jobs_of
from nucfl.compare.sweep import Cell, read_sweep
from nucfl.compare.worker import JobFailure, run_cell, worker_pool
from nucfl.config.data import BUILT_IN_DATA
from nucfl.config.sections import SITE_SOURCES
from nucfl.errors import InputError
from nucfl.report.html import writing
from nucfl.runs.folder import RunFolder

log = logging.getLogger("nucfl")


def compare(
    sweep: Path, out: Path, jobs: int = 1, assignments: Sequence[str] = ()
) -> tuple[list[SettingTable], list[str]]:
    """Run the sweep, and return its tables and a sentence for each failure, as written in `out`."""
    cells = read_sweep(sweep, assignments)
    out = out.absolute()
    _check_paths(cells, out)
    with writing(out):
        out.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(out / ".lock").acquire(blocking=False)
    except Timeout as error:
        raise InputError(f"Another nucfl compare is working in {out}. Wait for it.") from error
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
    from nucfl.compare.page import page_output, write_page

    tables_output(out).check()
    page_output(out).check()
    by_key = {cell.key: cell for cell in cells}
    results: dict[tuple[str, str, int], list[RunResult]] = {}
    todo = []
    filled = [_borrow_weight(listed, by_key, out) for listed in cells]
    for listed, cell in zip(cells, filled, strict=True):
        results[cell.key] = [] if cell.weight_from else results_of(cell, out)
        if len(results[cell.key]) <= len(cell.variants):
            todo.append(listed)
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
        results[cell.key] = [] if cell.weight_from else results_of(cell, out)
        for failure in failures:
            problems.append(f"{cell}: {failure.message}")
            all_bad_input &= failure.bad_input or bool(cell.weight_from)
            log.warning("[%d/%d] %s failed: %s", count, len(todo), cell, failure.message)
        if not failures:
            plain = results[cell.key][0].metrics
            scores = f"accuracy {plain['accuracy']:.2%}, ECE {plain['ece']:.2%}"
            log.info("[%d/%d] %s: %s (%.0f s)", count, len(todo), cell, scores, seconds)
        publish()
    if problems and all_bad_input and not any(results.values()):
        raise InputError(problems[0])
    tables = publish()
    write_page(title, tables, problems, out)
    return tables, problems


def _borrow_weight(cell: Cell, by_key: dict[tuple[str, str, int], Cell], out: Path) -> Cell:
    """Fill in a weight that comes from another method, if that method's run has finished."""
    if cell.weight_from is None:
        return cell
    source = jobs_of(by_key[cell.setting, cell.weight_from, cell.seed], out)[0]
    if not source.finished:
        return cell
    return cell.with_weight(RunFolder(source.folder).summary().mean_beta)


def _run(
    todo: list[Cell], by_key: dict[tuple[str, str, int], Cell], out: Path, jobs: int
) -> Iterator[tuple[Cell, list[JobFailure], float]]:
    """Yield each cell as it ends, with its failures and the seconds that it took."""
    waiting, unfinished = list(todo), {cell.key for cell in todo}
    jobs = max(1, min(jobs, len(todo)))
    running: dict[Future[list[JobFailure]], tuple[Cell, float]] = {}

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
                    failures = [JobFailure(f"{ending}, perhaps out of memory.")]
                yield cell, failures, time.monotonic() - started


def _why_not_runnable(cell: Cell, out: Path) -> JobFailure | None:
    if cell.weight_from:
        return JobFailure(f"its weight comes from {cell.weight_from}, which failed.")
    try:
        for job in jobs_of(cell, out):
            job.check_unchanged()
    except InputError as error:  # the weight's source ran again, with another mean beta
        return JobFailure(str(error), bad_input=True)
    return None
