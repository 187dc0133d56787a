"""A run as TensorBoard's event files, in RUN/tensorboard."""

import textwrap
from collections.abc import Sequence

from tensorboard.backend.event_processing.event_accumulator import SCALARS, EventAccumulator
from torch.utils.tensorboard import SummaryWriter

from nucfl.report.drawing import AFTER, BEFORE
from nucfl.report.plots import reliability
from nucfl.runs.folder import RunFolder
from nucfl.runs.model import load_model
from nucfl.tracking import Ending, Scalar

_LARGEST = 1e19  # TensorBoard's bins end near here, and it refuses a histogram that misses them all


class TensorBoardTracker:
    def __init__(self, folder: RunFolder) -> None:
        self._folder, self._logs = folder, str(folder.path / "tensorboard")
        self._writer = SummaryWriter(self._logs)
        self._log_text("settings", folder.config_path.read_text("utf-8"), 0)

    def read_scalars(self) -> list[Scalar]:
        events = EventAccumulator(self._logs, size_guidance={SCALARS: 0}).Reload()  # 0 keeps all
        names = events.Tags()[SCALARS]
        return [Scalar(name, e.step, e.value) for name in names for e in events.Scalars(name)]

    def log_scalars(self, scalars: Sequence[Scalar]) -> None:
        for scalar in scalars:
            self._writer.add_scalar(scalar.name, scalar.value, scalar.round)
        self._writer.flush()

    def log_results(self) -> None:
        """TensorBoard stores no files, so it gets reliability diagrams and weights' histograms."""
        folder, summary = self._folder, self._folder.summary()
        step = summary.rounds
        report = "\n".join([str(folder.path / "report.html"), *summary.notes])
        self._log_text("report", report, step)
        stages = ("raw", summary.raw, BEFORE), ("calibrated", summary.calibrated, AFTER)
        for stage, metrics, colour in stages:
            if metrics:
                diagram = reliability(stage.capitalize(), metrics, colour)
                self._writer.add_figure(f"report/{stage}", diagram, step, close=False)
        self._log_text("model", str(folder.model_path), step)
        for name, tensor in load_model(folder.model_path)[0].items():
            if tensor.is_floating_point() and len(shown := tensor[tensor.abs() < _LARGEST]):
                self._writer.add_histogram(f"model/{name}", shown, step)

    def close(self, ending: Ending) -> None:
        self._writer.close()

    def _log_text(self, tag: str, text: str, step: int) -> None:
        # The text is indented, or TensorBoard would read the user's names as Markdown.
        self._writer.add_text(tag, textwrap.indent(text, "    "), step)
