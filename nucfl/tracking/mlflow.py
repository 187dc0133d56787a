"""A run in MLflow. It uses a client of its own, so the caller's active run is left alone."""

import json
import logging
import os
import tempfile
import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import urlparse
from urllib.request import url2pathname

from pydantic import BaseModel

from nucfl.config.policy import flatten
from nucfl.runs.folder import RunFolder
from nucfl.runtime.files import check_format, write_atomically
from nucfl.tracking import Ending, Scalar

# MLflow reads some of these when it is imported. A value that the user set stays.
os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
os.environ.setdefault("MLFLOW_DISABLE_AGENT_HINT", "true")
os.environ.setdefault("MLFLOW_LOGGING_LEVEL", "WARNING")
os.environ.setdefault("MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT", "true")
os.environ.setdefault("MLFLOW_ALLOW_FILE_STORE", "true")  # for a tracking URI that is a folder

import mlflow
from mlflow.entities import Metric, Param, RunTag
from mlflow.exceptions import MlflowException

log = logging.getLogger("nucfl")

FORMAT = 1
_ROOM_BYTES = 1 << 20  # a run's settings are a hundred small files
_STATUS = {"finished": "FINISHED", "failed": "FAILED", "stopped": "KILLED"}


class _Link(BaseModel):
    """RUN/mlflow/run.json links a run folder to its run in MLflow."""

    format: int  # required, so that a user's own file of this name is never taken for a link
    run_id: str | None
    # MLflow's default store depends on the working folder. A URI that the user set is not kept,
    # since it may hold a password.
    default_store: str | None = None


def _find_folder(uri: str) -> Path | None:
    """Where a store lies that is a folder on this machine."""
    parts = urlparse(uri)
    if parts.scheme == "file":
        return Path(url2pathname(parts.path))
    return Path(uri).absolute() if len(parts.scheme) < 2 else None  # one letter is a drive's


class MlflowTracker:
    def __init__(self, folder: RunFolder) -> None:
        self._folder, path = folder, folder.path / "mlflow" / "run.json"
        link = _Link(format=FORMAT, run_id=None)
        if path.exists():
            link = _Link.model_validate_json(path.read_bytes())
        check_format(link.format, FORMAT, path)
        store = None
        if not mlflow.is_tracking_uri_set():
            store = link.default_store or mlflow.get_tracking_uri()
        self._store = _find_folder(store or mlflow.get_tracking_uri())
        self._check_room()
        self._client = mlflow.MlflowClient(store)
        self._run = self._reopen(link.run_id) if link.run_id else None
        if self._run is None:
            self._run = self._client.create_run(self._find_experiment(), run_name=folder.path.name)
            link = _Link(format=FORMAT, run_id=self._run.info.run_id, default_store=store)
            write_atomically(path, link.model_dump_json())
        self._id, self._before = self._run.info.run_id, self._run.data
        self._log_settings()

    def read_scalars(self) -> list[Scalar]:
        history = partial(self._client.get_metric_history, self._id)
        metrics = [metric for name in self._before.metrics for metric in history(name)]
        return [Scalar(m.key, m.step, m.value) for m in sorted(metrics, key=lambda m: m.timestamp)]

    def log_scalars(self, scalars: Sequence[Scalar]) -> None:
        self._check_room()
        now = int(1000 * time.time())
        self._client.log_batch(self._id, [Metric(s.name, s.value, now, s.round) for s in scalars])

    def log_results(self) -> None:
        folder = self._folder
        report = folder.path / "report.html"
        for path in (folder.config_path, folder.summary_path, report, folder.model_path):
            self._client.log_artifact(self._id, str(path))

    def close(self, ending: Ending) -> None:
        self._check_room()
        self._client.set_terminated(self._id, _STATUS[ending])

    def _check_room(self) -> None:
        """On a full disk MLflow leaves empty files, of which it then complains at every call."""
        if self._store:
            place = next(path for path in (self._store, *self._store.parents) if path.is_dir())
            with tempfile.TemporaryFile(dir=place) as probe:
                probe.write(bytes(_ROOM_BYTES))

    def _reopen(self, run_id: str) -> Any:
        try:
            run = self._client.get_run(run_id)
        except MlflowException as error:
            if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                raise
        else:
            if run.info.lifecycle_stage == "active":
                self._client.update_run(run_id, status="RUNNING")
                return run
        log.warning(f"This MLflow store lacks the run {run_id}, so a new one gets every round.")
        return None

    def _find_experiment(self) -> str:
        # mlflow.set_experiment sets this variable too.
        if chosen := os.environ.get("MLFLOW_EXPERIMENT_ID"):
            return chosen
        name = os.environ.get("MLFLOW_EXPERIMENT_NAME") or "nucfl"
        found = self._client.get_experiment_by_name(name)
        return str(found.experiment_id if found else self._client.create_experiment(name))

    def _log_settings(self) -> None:
        """MLflow never changes a parameter, so the value that a resume gave it goes in a tag."""
        params, tags = [], [RunTag("nucfl.out", str(self._folder.path))]
        for key, value in flatten(self._folder.config_values()).items():
            text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
            text = text[:5000]  # within MLflow's limit. config.toml is logged whole.
            if key not in self._before.params:
                params.append(Param(key, text))
            elif self._before.params[key] != text or f"resumed.{key}" in self._before.tags:
                tags.append(RunTag(f"resumed.{key}", text))
        self._client.log_batch(self._id, params=params, tags=tags)
