"""A site: its data, kept warm between messages, and its work for each kind of message."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cache, partial

from flwr.app import Message

from nucfl.client.column_check import ColumnCheck
from nucfl.client.delivery import Keep, receive_model
from nucfl.client.gate import Gate
from nucfl.client.local_round import train_round
from nucfl.client.masking import answer_step
from nucfl.client.model import LocalModel, ModelCache, choose_methods
from nucfl.client.reply import Answer, Reply
from nucfl.client.rows import PartPredictions, SiteRows, check_training_rows, divide
from nucfl.client.state import StateStore
from nucfl.config.data import ReadOptions
from nucfl.config.sections import Config
from nucfl.data.dataset import Dataset
from nucfl.data.reading import CheckOnly, Preparer
from nucfl.data.splits import SiteData
from nucfl.errors import Fault, InputError
from nucfl.models.backbones.chosen import ChosenBackbone, allow_backbone
from nucfl.privacy.masking.site import Masker
from nucfl.protocol.masking import Requests
from nucfl.protocol.messages import (
    ASK,
    DELIVER,
    DESCRIBE,
    MASK,
    TRAIN,
    Instruction,
    Plan,
)
from nucfl.runtime.devices import choose_device


class Site:
    """With no `device`, it follows the server's config. `keep` is given its own model."""

    def __init__(
        self,
        name: str,
        read: Callable[[ReadOptions, Preparer | None], Dataset | Mapping[str, Dataset]],
        gate: Gate,
        device: str | None = None,
        models: ModelCache | None = None,
        keep: Keep | None = None,
    ) -> None:
        self.name, self.gate, self._keep = name, gate, keep
        self._read, self._device, self._models = read, device, models or ModelCache()
        self._rows: SiteRows | None = None
        self._columns = ColumnCheck(name, gate.terms.min_rows)

    def handle(self, message: Message, store: StateStore, masker: Masker | None = None) -> Message:
        """Whatever happens, the reply comes from the gate."""
        work = {DESCRIBE: self._describe, ASK: self._ask, TRAIN: self._train, DELIVER: self._take}
        try:
            if message.metadata.message_type == MASK:
                step = Requests.read(message)
                return self.gate.send(answer_step(step, masker), message, step.round)
            instruction = Instruction.read(message)
            self.gate.admit(instruction.plan.config)
            do = partial(work[message.metadata.message_type], message, instruction, store)
            return self.gate.release(do, message, instruction, masker)
        except Exception as error:  # noqa: BLE001 - a model may raise anything
            return self.gate.send_error(error, message)

    def _describe(self, message: Message, instruction: Instruction, store: StateStore) -> Reply:
        choose_methods(instruction.plan)
        return Reply(description=self._prepare_rows(instruction).protection.describe())

    def _ask(self, message: Message, instruction: Instruction, store: StateStore) -> Reply:
        return Reply(answers=self._answer(instruction, *self._load(message, instruction)))

    def _train(self, message: Message, instruction: Instruction, store: StateStore) -> Reply:
        rows, model = self._load(message, instruction)
        answers = self._answer(instruction, rows, model)  # about the model as it was sent
        if answers and model.network.buffer_names:
            model.load(message)  # a model that updates a buffer as it evaluates must forget that
        reply = train_round(message, instruction.round, self.name, rows, model, store)
        return replace(reply, answers=answers)

    def _take(self, message: Message, instruction: Instruction, store: StateStore) -> Reply:
        rows, model = self._load(message, instruction)
        notes = self._columns.warnings
        with rows.protection.local_work():
            own = receive_model(message, self.name, rows, model.network, self._keep, notes)
            return Reply(own_model=own)
        return Reply()  # a private site has logged its failure, and replies as if it had none

    def _answer(self, instruction: Instruction, rows: SiteRows, model: LocalModel) -> list[Answer]:
        predict = cache(lambda part: PartPredictions(rows, part, model.network))
        answers = []
        for query in instruction.parse_queries(model.queries):
            # The model is not even run for a query that the terms rule out.
            predictions = predict(query.split)
            if cause := self.gate.why_withheld(query, len(predictions.labels), rows.plan.config):
                answers.append(Answer(query, withheld=cause))
            else:
                answers.append(rows.protection.answer(query, predictions, model.network))
        return answers

    def _load(self, message: Message, instruction: Instruction) -> tuple[SiteRows, LocalModel]:
        rows = self._prepare_rows(instruction)
        if instruction.digest != rows.protection.digest:
            raise InputError(
                "This site's data has changed since it joined the run, so it takes no further "
                "part. Restore the data, and start the site again.",
                public=Fault("data-changed"),
            )
        self._columns.check(rows)
        backbone = self._allow_backbone(rows.plan)
        model = self._models.get(rows.plan, rows.device, backbone, rows.protection.check_model)
        model.load(message)
        rows.encoder = model.encoder  # one for all the sites of a process
        return rows, model

    def _prepare_rows(self, instruction: Instruction) -> SiteRows:
        plan, last = instruction.plan, self._rows
        if last is not None and (last.plan is plan or last.plan == plan):
            return last
        config = plan.config
        device = choose_device(self._device or config.training.device)
        if last and _decides_rows(last.plan) == _decides_rows(plan):
            data = last.data
        else:
            data = self._divide(config, self._allow_backbone(plan))
        protection = self.gate.protect(plan, data)
        self._rows = SiteRows(data, plan, device, protection, not self.gate.simulated)
        return self._rows

    def _allow_backbone(self, plan: Plan) -> ChosenBackbone | None:
        allowed = None if self.gate.simulated else self.gate.terms.allow
        return allow_backbone(plan.config, plan.backbone_hash, allowed, self._device)

    def _divide(self, config: Config, backbone: ChosenBackbone | None) -> SiteData:
        reading = config.read_options()
        data = divide(self._read(reading, backbone), self.name, config)
        if not (self.gate.simulated or config.evaluation.is_external(self.name)):
            held = len(data.train) + len(data.holdout) + len(data.test)
            if held == reading.limit:  # the limit is the server's choice too
                unlimited = reading.model_copy(update={"limit": None})
                held = len(self._read(unlimited, CheckOnly() if backbone else None))
            check_training_rows(len(data.train), held, self.gate.terms.min_rows)
        return data


def _decides_rows(plan: Plan) -> object:
    config = plan.config
    columns, external = config.evaluation.subgroups, config.evaluation.external
    return config.seed, config.data, columns, external, plan.backbone_hash, config.model.finetune
