"""The federated temperature and ECE, for a ServerApp of your own."""

import logging
from typing import Any

import numpy as np
from flwr.app import ArrayRecord, Message, RecordDict
from flwr.serverapp import Grid

from nucfl.calibration.assessment import added, metrics_of
from nucfl.calibration.calibrator import Calibrator
from nucfl.calibration.temperature import LOG_GRID, bound_warning, temperature_from_slopes
from nucfl.errors import RunError, reasons
from nucfl.protocol.messages import ENVELOPE, Orders, envelope, field
from nucfl.protocol.questions import Question, check_shapes, given_calibrator, under, unpack_answers
from nucfl.protocol.records import ARRAYS, Arrays

log = logging.getLogger("nucfl")


def calibrate(
    grid: Grid, arrays: ArrayRecord, *, bins: int = 20, timeout: float = 600
) -> dict[str, Any]:
    """Fit `temperature` on the nodes' holdouts, and measure `raw` and `calibrated` on their tests.

    The nodes reply from `@app.query("calibrate")` with `nucfl.client.answer`.
    """

    def ask(question: Question, given: Arrays) -> Arrays:
        record = envelope("", Orders(questions=[question]), given)
        messages = {
            node: Message(RecordDict({ARRAYS: arrays, ENVELOPE: record}), node, "query.calibrate")
            for node in sorted(grid.get_node_ids())
        }
        replies = grid.send_and_receive(list(messages.values()), timeout=timeout)
        answers: list[Arrays] = []
        left_out = {f"node {node}": "it did not reply" for node in messages}
        for reply in sorted(replies, key=lambda reply: reply.metadata.src_node_id):
            name = f"node {reply.metadata.src_node_id}"
            try:
                answers += _read(reply, question, answers)
                left_out.pop(name, None)
            except ValueError as reason:
                left_out[name] = str(reason)
        if not answers:
            raise RunError(f"No node had rows to answer with. {reasons(left_out)}")
        if left_out:
            log.warning("Calibration went on without: %s", reasons(left_out))
        return added(answers)

    temperature = temperature_from_slopes(ask("slopes", {})["slopes"])
    if warning := bound_warning(temperature):
        log.warning(warning)
    given = given_calibrator(Calibrator.temperature(temperature))
    sums = ask("assessment", {**given, "bins": np.array(bins)})
    stages = {stage: metrics_of(under(stage, sums)) for stage in ("raw", "calibrated")}
    return {"temperature": temperature, **stages}


def _read(reply: Message, question: Question, earlier: list[Arrays]) -> list[Arrays]:
    if reply.has_error():
        raise ValueError(reply.error.reason)
    answers = list(unpack_answers(field(reply, "answers"), [question]).values())
    for answer in answers:
        if question == "slopes":
            check_shapes(answer, {"slopes": LOG_GRID.shape})
        elif earlier:
            check_shapes(answer, {name: array.shape for name, array in earlier[0].items()})
    return answers
