"""The federated temperature and ECE, for a ServerApp of your own."""

import logging
from typing import Any

import numpy as np
from flwr.app import ArrayRecord, Message, RecordDict
from flwr.serverapp import Grid

from nucfl.calibration.assessment import added, metrics_of
from nucfl.calibration.calibrator import Calibrator
from nucfl.calibration.temperature import bound_warning, temperature_from_slopes
from nucfl.errors import RunError, listing, reasons
from nucfl.protocol.expected import check_answer
from nucfl.protocol.messages import ENVELOPE, Orders, envelope, field
from nucfl.protocol.questions import Question, given_calibrator, under, unpack_answers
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
        answers: dict[str, Arrays] = {}
        left_out = {f"node {node}": "it did not reply" for node in messages}
        for reply in sorted(replies, key=lambda reply: reply.metadata.src_node_id):
            name = f"node {reply.metadata.src_node_id}"
            try:
                if answer := _read(reply, question, bins):
                    answers[name] = answer
                left_out.pop(name, None)
            except ValueError as reason:
                left_out[name] = str(reason)
        if len(counts := {_classes(answer) for answer in answers.values()}) > 1:
            raise RunError(f"The nodes' logits differ in their classes: {listing(sorted(counts))}.")
        if not answers and question == "slopes":
            raise RunError(f"No node had rows to answer with. {reasons(left_out)}")
        if left_out:
            log.warning("Calibration went on without: %s", reasons(left_out))
        return added(list(answers.values())) if answers else {}

    temperature = temperature_from_slopes(ask("slopes", {})["slopes"])
    if warning := bound_warning(temperature):
        log.warning(warning)
    given = given_calibrator(Calibrator.temperature(temperature))
    sums = ask("assessment", {**given, "bins": np.array(bins)})
    stages = {
        stage: metrics_of(under(stage, sums)) if sums else None for stage in ("raw", "calibrated")
    }
    return {"temperature": temperature, **stages}


def _read(reply: Message, question: Question, bins: int) -> Arrays | None:
    if reply.has_error():
        raise ValueError(reply.error.reason)
    if answer := unpack_answers(field(reply, "answers"), [question]).get(question):
        check_answer(question, answer, {}, _classes(answer), bins)
    return answer


def _classes(answer: Arrays) -> int:
    by_class = answer.get("raw/by_class")
    return max(2, by_class.shape[1]) if by_class is not None and by_class.ndim == 3 else 2
