"""rounds.jsonl while a run is going."""

import json
from typing import Any

from nucfl.errors import InputError
from nucfl.runs.folder import RunFolder

Record = dict[str, Any]


def latest_metrics(progress: Record) -> str:
    """The words for a progress line."""
    if not (measured := progress["measured"]):
        return ""
    metrics = measured["metrics"]
    when = f" (after round {measured['round']})" if measured["round"] < progress["round"] else ""
    return f"accuracy {metrics['accuracy']:.1%}  ECE {metrics['ece']:.1%}{when}"


class History:
    """Only the last two records can still change, because evaluation may arrive a round late."""

    def __init__(self, folder: RunFolder, latest: list[Record]) -> None:
        self._folder = folder
        self.latest = latest
        settled = latest[0]["round"] - 1 if latest else 0
        written = folder.history()
        self._lines = [json.dumps(record) for record in written[:settled]]
        for record, line in zip(latest, written[settled:], strict=False):
            record["seconds"] = line["seconds"]  # the line also counts writing the checkpoint
        if len(self._lines) < settled:
            raise InputError(f"{folder.history_path} has lost rounds. Restore it from a copy.")

    def add(self, record: Record) -> None:
        self.latest.append(record)
        if len(self.latest) > 2:
            self._lines.append(json.dumps(self.latest.pop(0)))

    def write(self) -> None:
        self._folder.write_history([*self._lines, *map(json.dumps, self.latest)])

    def mean_beta(self) -> float:
        records = [*map(json.loads, self._lines), *self.latest]
        betas = [site["beta"] for record in records for site in record["clients"].values()]
        return float(sum(betas) / len(betas))
