"""A status in words, as the terminal and the page both show it."""

from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Any, get_args

from tabulate import tabulate

from nucfl.errors import visible
from nucfl.runs.folder import RunFolder
from nucfl.runs.status import SiteState, Status

_MEASURES = {"nll": ("Log loss", ".4f"), "accuracy": ("Accuracy", ".1%"), "ece": ("ECE", ".1%")}
_SILENT_SECONDS = 60  # a live run writes every few seconds
_ROUNDS_SHOWN = 8
_WIDTH, _HEIGHT = 300, 100  # of a curve's area on the page


def word_duration(seconds: float) -> str:
    if seconds < 90:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"


def _state_run(status: Status, folder: RunFolder, now: datetime) -> list[str]:
    of_all = f" of {status.rounds}" * bool(status.rounds)
    done = [f"Rounds finished: {status.round}{of_all}."] * bool(status.round or status.rounds)
    if status.state == "finished":
        return ["The run has finished.", *done]
    advice = ["Add --resume to its command to go on."] * folder.checkpoint_path.exists()
    advice += ["Its earlier results are as they were."] * folder.finished
    if status.state != "running":
        first = "The run was stopped." if status.state == "stopped" else "The run has failed."
        return [first, *[status.doing] * bool(status.doing), *done, *advice]
    if (silence := (now - status.updated).total_seconds()) > _SILENT_SECONDS:
        first = f"The run has written nothing for {word_duration(silence)}."
        return [first, *done, *(f"If its process is gone: {each}" for each in advice[:1])]
    lines = [status.doing or "The run is under way.", *done]
    if status.seconds_per_round and (left := status.rounds - status.round) > 0:
        each = status.seconds_per_round
        pace = f"{each:.1f} s" if each < 10 else word_duration(each)
        lines.append(f"At {pace} a round, the rest take about {word_duration(left * each)}.")
    return lines


def _list_sites(status: Status) -> list[list[str]]:
    """Those that need attention come first."""
    order, rows = get_args(SiteState), []
    for name, site in sorted(status.sites.items(), key=lambda p: (order.index(p[1].state), p[0])):
        details = [f"Last time: {site.reason.rstrip('.')}."] * bool(site.reason)
        if site.seconds is not None and status.timeout:
            waited, most = map(word_duration, (site.seconds, status.timeout))
            details.insert(0, f"Awaited for {waited}, of at most {most}.")
        rows.append([visible(name), site.state, visible(" ".join(details))])
    return rows


def _list_rounds(status: Status) -> list[list[str]]:
    numbers = sorted({number for curve in status.curves.values() for number in curve})
    shown = numbers[:: -max(1, -(-len(numbers) // _ROUNDS_SHOWN))][::-1]
    curves = [(curve, _MEASURES[key][1]) for key, curve in status.curves.items()]
    return [[str(n), *(format(c[n], form) if n in c else "" for c, form in curves)] for n in shown]


def for_terminal(status: Status, folder: RunFolder) -> str:
    now = datetime.now(UTC)
    blocks = ["\n".join(_state_run(status, folder, now))]
    if status.sites and (now - status.updated).total_seconds() <= _SILENT_SECONDS:
        blocks.append(
            tabulate(_list_sites(status), ["Site", "State", "Details"], disable_numparse=True)
        )
    if status.curves:
        headings = ["Round", *(_MEASURES[key][0] for key in status.curves)]
        rows = _list_rounds(status)
        blocks.append(tabulate(rows, headings, stralign="right", disable_numparse=True))
    page = folder.path / "report.html" if status.state == "finished" else folder.status_page_path
    return "\n\n".join(blocks + [f"In a browser: {page}"] * page.exists())


def for_page(status: Status, folder: RunFolder, refresh_seconds: int) -> dict[str, Any]:
    return {
        "title": folder.path.resolve().name,
        "status": status,
        "refresh_seconds": refresh_seconds,
        "lines": _state_run(status, folder, status.updated),
        "sites": _list_sites(status),
        "curves": [_draw(*_MEASURES[key], own, status) for key, own in status.curves.items()],
    }


def _draw(name: str, form: str, curve: Mapping[int, float], status: Status) -> dict[str, Any]:
    """A few numbers for the template's SVG. Matplotlib would take a good part of a short round."""
    low, high, last = min(curve.values()), max(curve.values()), max(status.rounds, *curve)
    points = (
        (_WIDTH * (number - 1) / max(1, last - 1), _HEIGHT * (high - value) / (high - low or 1))
        for number, value in curve.items()
    )
    return {
        "name": name,
        "points": [(round(x, 1), round(y, 1)) for x, y in points],
        "latest": f"{curve[max(curve)]:{form}} after round {max(curve)}",
        "low": format(low, form),
        "high": format(high, form),
        "last_round": last,
    }
