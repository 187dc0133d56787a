"""CCVR's exchange after training."""

import numpy as np

from nucfl.calibration.assessment import added
from nucfl.errors import InputError, RunError
from nucfl.models.network import last_linear
from nucfl.protocol.records import Arrays, to_record
from nucfl.runtime.seeds import derive_rng
from nucfl.server.model import ServerModel
from nucfl.server.sites import Sites
from nucfl.strategies.algorithms.ccvr import CCVR, gaussian

_BYTES_PER_ANSWER = 64 << 20


def check_ccvr(sites: Sites, model: ServerModel) -> None:
    assert sites.progress.data_schema
    last_linear(model.network.module, len(sites.progress.data_schema.classes))
    if not sites.willing("moments"):
        raise InputError(
            "CCVR needs feature moments, which no site consents to send. "
            'Set data.share = "samples", or start the sites with --share samples.'
        )


def retrain_head(ccvr: CCVR, sites: Sites, model: ServerModel) -> None:
    assert sites.progress.data_schema
    classes = len(sites.progress.data_schema.classes)
    head = last_linear(model.network.module, classes)
    rng, drawn = derive_rng(sites.config.seed, "ccvr"), {}
    at_once = max(1, _BYTES_PER_ANSWER // (8 * head.in_features**2))
    for first in range(0, classes, at_once):
        asked = np.arange(first, min(first + at_once, classes))
        given = {"classes": asked, "width": np.array(head.in_features)}
        sums: Arrays = {}
        for _, answer in sites.ask(model.record, ["moments"], given):
            if answer:
                sums = added([sums, answer["moments"]] if sums else [answer["moments"]])
        if not sums:
            raise RunError("No site sent CCVR's feature moments.")
        for label, *moments in zip(
            asked, sums["count"], sums["sum"], sums["products"], strict=True
        ):
            if moments[0] > 0:
                drawn[int(label)] = ccvr.draw(*gaussian(*moments), rng)
    if len(drawn) < classes:
        sites.note(f"CCVR saw only {len(drawn)} of the {classes} classes at the consenting sites.")
    ccvr.retrain(head, drawn, rng)
    if not model.is_finite_on_a_probe():
        model.adopt(model.record)
        raise RunError("CCVR's last layer overflowed. Start anew with a lower strategy.head_lr.")
    model.adopt(to_record(model.network.arrays()))
