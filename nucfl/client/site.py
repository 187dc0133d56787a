"""A site: its data and its policy, kept warm between messages."""

import hashlib
from collections.abc import Callable, Collection, Mapping

import torch
from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict

from nucfl.client.answers import answer_all
from nucfl.client.local_round import local_round, workbench
from nucfl.client.rows import Rows, divide
from nucfl.client.state import StateStore
from nucfl.config.data import Reading, Share
from nucfl.config.plugins import is_custom
from nucfl.data.dataset import Dataset
from nucfl.data.splits import SiteData, describe
from nucfl.errors import shareable
from nucfl.protocol import records
from nucfl.protocol.messages import (
    ENVELOPE,
    TRAIN,
    Description,
    Plan,
    Split,
    read_given,
    read_orders,
    read_plan,
)
from nucfl.protocol.questions import QUESTIONS, allows, pack_answers
from nucfl.protocol.records import from_record, records_of
from nucfl.runtime.devices import choose_device


class Site:
    """`device` None follows the server's config. `allow` None admits any `module:name`."""

    def __init__(
        self,
        name: str,
        read: Callable[[Reading], Dataset | Mapping[str, Dataset]],
        share: Share,
        device: str | None,
        allow: Collection[str] | None = (),
        log: Callable[[str], None] | None = None,
    ) -> None:
        self.name = name
        self._read = read
        self._share = share
        self._device = device
        self._allow = allow
        self._log = log
        self._data: tuple[Split, SiteData] | None = None
        self._rows: Rows | None = None

    def describe(self, message: Message) -> RecordDict:
        plan = self._admitted(message)
        self._choose_device(plan)
        data = self._divided(plan.split)
        parts = [part.fingerprint() for part in (data.train, data.holdout, data.test)]
        digest = hashlib.sha256("".join([plan.experiment, *parts]).encode()).hexdigest()
        description = Description(
            data_schema=describe(data), examples=len(data.train), share=self._share, digest=digest
        )
        self.record(f"sent the schema, scaling sums, a hash and row count ({description.examples})")
        return description.content()

    def work(self, message: Message, store: StateStore) -> RecordDict:
        """Answer the questions about the model that was sent; then train it, if that is asked."""
        plan, orders = self._admitted(message), read_orders(message)
        if self._rows is None or self._rows.plan != plan:
            self._rows = Rows(self._divided(plan.split), plan, self._choose_device(plan))
        bench = workbench(plan, self._rows.device)
        bench.network.load(from_record(records_of(message.content, ArrayRecord)[records.ARRAYS]))
        given = read_given(message)
        answers = answer_all(orders.questions, given, self._share, self._rows, bench.network)

        content, sent = RecordDict(), [QUESTIONS[question][1] for question in answers]
        if message.metadata.message_type == TRAIN:
            content = local_round(message, orders, self.name, self._rows, bench, store)
            if not allows(self._share, "test"):
                del records_of(content, MetricRecord)[records.METRICS]["loss"]
            sent.insert(0, "a model update, with its row count, steps and beta")
        if orders.questions:
            content[ENVELOPE] = ConfigRecord({"answers": pack_answers(answers)})
        if self._log:
            declined = [QUESTIONS[q][1] for q in orders.questions if not allows(self._share, q)]
            size = sum(record.count_bytes() for record in content.values())
            self.record(
                f"round {orders.round}: sent {'; '.join(sent) or 'nothing'} ({size} bytes)"
                + (
                    f". Declined under share = {self._share}: {'; '.join(declined)}"
                    * bool(declined)
                )
            )
        return content

    def record(self, line: str) -> None:
        if self._log:
            self._log(line)

    def _admitted(self, message: Message) -> Plan:
        plan = read_plan(message)
        for name in (plan.model, plan.strategy.name, plan.calibration.loss):
            if is_custom(name) and self._allow is not None and name not in self._allow:
                raise shareable(
                    f"The server asks for the code {name}, which this site's operator has not "
                    f"allowed. If you trust it, start nucfl client with --allow {name}."
                )
        return plan

    def _choose_device(self, plan: Plan) -> torch.device:
        return choose_device(self._device or plan.training.device)

    def _divided(self, split: Split) -> SiteData:
        if self._data is None or self._data[0] != split:
            self._data = split, divide(self._read(split.reading), self.name, split)
        return self._data[1]
