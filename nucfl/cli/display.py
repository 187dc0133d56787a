"""What a run shows on the screen."""

import shlex
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import typer
from rich import box
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn
from rich.table import Table

from nucfl.config.plugins import is_custom
from nucfl.config.sections import Config
from nucfl.runs.folder import RunFolder
from nucfl.runs.history import latest_metrics


@contextmanager
def progress(rounds: int) -> Iterator[Callable[[dict[str, Any]], None]]:
    """A bar on a terminal, and a line a round in a log."""
    console = Console(stderr=True)
    columns = BarColumn(), MofNCompleteColumn(), TimeRemainingColumn()
    bar = Progress(
        "Round",
        *columns,
        TextColumn("{task.description}"),
        console=console,
        refresh_per_second=2,
        disable=not console.is_terminal,
        transient=True,
    )
    task = bar.add_task("", total=rounds)

    def on_round(record: dict[str, Any]) -> None:
        text = latest_metrics(record)
        bar.update(task, completed=record["round"], description=text or None)
        if bar.disable:
            print(f"Round {record['round']}/{rounds}  {text}".rstrip(), file=sys.stderr, flush=True)

    bar.start()
    try:
        yield on_round
    finally:
        if not bar.disable:
            bar.stop()


def resume_command(arguments: list[str], out: Path, config: Config, file: Path | None) -> str:
    """A resume reads no config file, so it must be told where the modules beside that file are."""
    names = (config.model.name, config.strategy.name, config.calibration.loss)
    path = ["env", f"PYTHONPATH={file.parent}"] if file and any(map(is_custom, names)) else []
    return shlex.join([*path, "nucfl", *arguments, "--out", str(out), "--resume"])


@contextmanager
def interruptible(how_to_resume: str, out: Path) -> Iterator[None]:
    """Ctrl-C and SIGTERM unwind the run, and say how to go on."""
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    except KeyboardInterrupt:
        if RunFolder(out).checkpoint_path.exists():
            print(
                f"Stopped. Finished rounds are saved. Continue with:\n  {how_to_resume}",
                file=sys.stderr,
            )
        else:
            print("Stopped before training began.", file=sys.stderr)
        raise typer.Exit(1) from None
    finally:
        signal.signal(signal.SIGTERM, before)


def show_summary(summary: dict[str, Any], path: Path) -> None:
    if raw := summary["raw"]:
        table = Table("", box=box.SIMPLE_HEAD)
        for heading in ("Accuracy", "ECE", "SCE", "NLL"):
            table.add_column(heading, justify="right")
        stages = {"As trained": raw}
        if summary["calibrated"]:
            temperature = summary["temperature"]
            name = summary["posthoc"]["method"].capitalize()
            name += f" {temperature:.2f}" if temperature else ""
            stages[name] = summary["calibrated"]
        for name, metrics in stages.items():
            shares = (f"{metrics[key]:.2%}" for key in ("accuracy", "ece", "sce"))
            table.add_row(name, *shares, f"{metrics['nll']:.3f}")
        Console().print(table)
        print(
            f"Measured on {raw['count']:,} test rows, where noise alone gives an ECE of about "
            f"{list(stages.values())[-1]['noise_floor']:.2%}."
        )
    decision = summary["decision"] or {}
    if decision.get("accept_threshold") is not None:
        threshold = decision["accept_threshold"]
        which = f"from confidence {threshold:.2%}" if threshold else "every prediction"
        print(
            f"Accept {which}: at most {100 * decision['max_error']:g}% of those accepted are "
            "wrong, with 95% confidence."
        )
    if decision.get("set_threshold") is not None:
        print(f"Prediction sets cover at least {100 * decision['coverage']:g}% of rows.")
    print(f"Run folder: {path}\nReport:     {path / 'report.html'}")
