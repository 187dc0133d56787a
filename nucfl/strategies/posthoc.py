"""The federated temperature and ECE, for a ServerApp of your own."""

import logging
from collections.abc import Iterator, Mapping
from typing import Any

from flwr.app import ArrayRecord, Error, Message, RecordDict
from flwr.serverapp import Grid

from nucfl.calibration.calibrator import Calibrator
from nucfl.calibration.metrics import compute_metrics
from nucfl.calibration.posthoc.temperature import Temperature
from nucfl.calibration.query import Query
from nucfl.config.sections import Config
from nucfl.config.settings import validate
from nucfl.core.request import UnansweredError, select_prefix
from nucfl.errors import RunError, listing
from nucfl.evaluation.evaluator import Assessment
from nucfl.protocol.answers import MessageFederation
from nucfl.protocol.faults import NO_REPLY, Failure, explain_failures
from nucfl.protocol.messages import ENVELOPE, Instruction, encode_queries, read_field
from nucfl.protocol.records import ARRAYS

log = logging.getLogger("nucfl")


class _Nodes(MessageFederation):
    def __init__(self, grid: Grid, arrays: ArrayRecord, timeout: float) -> None:
        self._grid, self._arrays, self._timeout = grid, arrays, timeout
        self.failed = ""

    def exchange(self, query: Query) -> Iterator[tuple[str, Message]]:
        envelope = Instruction(queries=encode_queries([query])).to_record()
        messages = [
            Message(RecordDict({ARRAYS: self._arrays, ENVELOPE: envelope}), node, "query.calibrate")
            for node in sorted(self._grid.get_node_ids())
        ]
        received = self._grid.send_and_receive(messages, timeout=self._timeout)
        replies = {reply.metadata.src_node_id: reply for reply in received}
        # There is no schema here, so the nodes say how many classes they have.
        widths = (read_field(r, "classes") for r in replies.values() if r.has_content())
        if len(counts := {width for width in widths if isinstance(width, int)}) > 1:
            raise RunError(f"The nodes' logits differ in their classes: {listing(sorted(counts))}.")
        self.classes = max(counts, default=2)
        for message in messages:
            node = message.metadata.dst_node_id
            reply = replies.get(node) or Message(Error(NO_REPLY, "no reply"), reply_to=message)
            yield f"node {node}", reply

    def report_failures(self, asked: int, failures: Mapping[str, Failure]) -> None:
        self.failed = explain_failures(failures)
        self.note(f"Calibration went on without: {self.failed}")

    def note(self, sentence: str) -> None:
        log.warning(sentence)


def calibrate(
    grid: Grid, arrays: ArrayRecord, *, bins: int = 20, timeout: float = 600
) -> dict[str, Any]:
    """Fit `temperature` on the nodes' holdouts, and measure `raw` and `calibrated` on their tests.

    The nodes reply from `@app.query("calibrate")` with `nucfl.client.answer`.
    """
    nodes = _Nodes(grid, arrays, timeout)
    config = validate(Config, {"evaluation": {"bins": bins}, "posthoc": {"shrink": False}})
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
