"""The federated temperature and ECE, for a ServerApp of your own."""

import logging
from typing import Any

from flwr.app import ArrayRecord, Message, RecordDict
from flwr.serverapp import Grid

from nucfl.calibration.calibrator import Calibrator
from nucfl.calibration.metrics import compute_metrics
from nucfl.calibration.posthoc.temperature import Temperature
from nucfl.config.sections import Config
from nucfl.config.settings import validate
from nucfl.core import Federation, Observer, Request, Total, UnansweredError, select_prefix
from nucfl.errors import RunError, listing
from nucfl.evaluation.assessment import Assessment
from nucfl.protocol.answers import StatisticSum
from nucfl.protocol.faults import Failure, explain_failures
from nucfl.protocol.messages import ENVELOPE, Instruction, encode_requests, read_field
from nucfl.protocol.records import ARRAYS

log = logging.getLogger("nucfl")


class _Nodes(Federation):
    def __init__(self, grid: Grid, arrays: ArrayRecord, timeout: float) -> None:
        self._grid, self._arrays, self._timeout = grid, arrays, timeout
        self.failed = ""

    def sum(self, request: Request, observe: Observer | None = None) -> Total:
        envelope = Instruction(requests=encode_requests([request])).to_record()
        content = RecordDict({ARRAYS: self._arrays, ENVELOPE: envelope})
        nodes = sorted(self._grid.get_node_ids())
        messages = [Message(content.copy(), node, "query.calibrate") for node in nodes]
        received = self._grid.send_and_receive(messages, timeout=self._timeout)
        replies = {reply.metadata.src_node_id: reply for reply in received}
        # There is no schema here, so the nodes say how many classes they have.
        field = f"{request.name}.classes"
        widths = (str(read_field(r, field)) for r in replies.values() if r.has_content())
        if len(counts := {int(width) for width in widths if width.isdecimal()}) > 1:
            raise RunError(f"The nodes' logits differ in their classes: {listing(sorted(counts))}.")
        self.classes = max(counts, default=2)
        total = StatisticSum(request, [f"node {node}" for node in nodes], self.classes, observe)
        for name, node in zip(total.asked, nodes, strict=True):
            if node in replies:
                total.take(name, replies[node])
            else:
                total.failures[name] = Failure("no reply")
        if total.failures:
            self.failed = explain_failures(total.failures)
            if 2 * (replied := len(nodes) - len(total.failures)) <= len(nodes):
                raise RunError(
                    f"Calibration needs most of the nodes, and {replied} of {len(nodes)} replied. "
                    f"{self.failed}"
                )
            self.note(f"The temperature or the metrics do not cover: {self.failed}")
        if not total.counted:
            raise UnansweredError(self.explain_silence(request))
        return Total(total.sums, tuple(total.counted))

    def note(self, sentence: str) -> None:
        log.warning(sentence)


def calibrate(
    grid: Grid, arrays: ArrayRecord, *, bins: int = 20, timeout: float = 600
) -> dict[str, Any]:
    """Fit `temperature` on the nodes' holdouts, and measure `raw` and `calibrated` on their tests.

    The nodes reply from `@app.query("calibrate")` with `nucfl.client.answer`.

    >>> from nucfl.strategies import calibrate
    >>> def report(grid, arrays):
    ...     measured = calibrate(grid, arrays)
    ...     return measured["temperature"], measured["calibrated"]["ece"]
    """
    nodes = _Nodes(grid, arrays, timeout)
    config = validate(Config, {"evaluation": {"bins": bins}})
    try:
        calibrator = Calibrator.of("temperature", Temperature().fit(nodes, config).values)
    except UnansweredError as error:
        raise RunError(f"No node had rows to answer with. {nodes.failed}") from error
    try:
        sums = nodes.sum(Assessment(bins=bins, calibrator=calibrator)).sums
    except UnansweredError:  # the nodes have no test rows
        return {"temperature": calibrator.temperature, "raw": None, "calibrated": None}
    stages = {name: compute_metrics(select_prefix(name, sums)) for name in ("raw", "calibrated")}
    return {"temperature": calibrator.temperature, **stages}
