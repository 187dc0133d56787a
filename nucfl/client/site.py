"""A site: its data, kept warm between messages, and its half of each request."""

import json
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from functools import cache, partial
from typing import get_args

from flwr.app import Context, Message
from flwr.clientapp import ClientApp

from nucfl.calibration.blocks import total_people
from nucfl.calibration.query import BlurredPredictions, Predictions, Query
from nucfl.client.gate import Gate, Job, Keep, Rules, SiteRequest
from nucfl.client.local_round import train_round
from nucfl.client.model import LocalModel, ModelCache
from nucfl.client.predictions import SplitPredictions, predict_split, read_outcomes
from nucfl.client.rows import SiteRows, check_people, divide, keep_floors
from nucfl.client.update import StateStore
from nucfl.config.data import ReadOptions
from nucfl.core import Answer, Request, Split, published_floor
from nucfl.data.dataset import Dataset
from nucfl.data.dictionary.names import for_model
from nucfl.data.dictionary.sites import check_mapped
from nucfl.data.findings import Mend, raise_stops, unconfirmed
from nucfl.data.reading import CheckOnly, Preparer
from nucfl.data.splits import SiteData, people_of
from nucfl.domain.estimate import add_own_gaps, add_own_ranges
from nucfl.domain.record import Domain
from nucfl.domain.tails import Observed
from nucfl.drift.reference import describe_site
from nucfl.errors import Fault, InputError
from nucfl.models.backbones.chosen import ChosenBackbone, allow_backbone
from nucfl.protocol import requests
from nucfl.protocol.messages import ASK, DESCRIBE, TRAIN, Assignment, Instruction, Plan
from nucfl.runs.model import Card, SiteModel
from nucfl.runtime.devices import choose_device
from nucfl.tasks import task_of
from nucfl.tasks.identity import as_source, identify
from nucfl.tasks.inputs import table_of

_MOST_REGRESSIONS = 100
_FEWEST_IN_DETAIL = 100  # test rows, among many simulated sites of a given model

Read = Callable[[ReadOptions, Preparer | None], Dataset | Mapping[str, Dataset]]


def client_app(
    handle: Callable[[Message, Context], Message], app: ClientApp | None = None
) -> ClientApp:
    """A ClientApp that gives each of nucfl's messages to `handle`."""
    app = app or ClientApp()
    for message_type in (DESCRIBE, ASK, TRAIN):
        category, _, action = message_type.partition(".")
        getattr(app, category)(action or "default")(handle)
    return app


class Site:
    """With no `device`, it follows the server's config. `keep` is given its own model."""

    def __init__(
        self,
        name: str,
        read: Read,
        gate: Gate,
        store_for: Callable[[Context], StateStore],
        device: str | None = None,
        models: ModelCache | None = None,
        keep: Keep | None = None,
    ) -> None:
        self.name, self.gate, self._keep, self._store_for = name, gate, keep, store_for
        self._read, self._device, self._models = read, device, models or ModelCache()
        self._data: tuple[object, SiteData] | None = None  # with the settings that decided it
        self._admitted: tuple[Rules, Plan, SiteRows] | None = None

    def handle(self, message: Message, context: Context) -> Message:
        """Whatever happens, the reply comes from the gate."""
        try:
            instruction, assignment = Instruction.read(message), partial(Assignment.read, message)
            rules, job, asked = self._admit(message, instruction, assignment, context)
            return self.gate.send(rules, job, asked, partial(self._answer, rules))
        except Exception as error:  # noqa: BLE001 - a model may raise anything
            return self.gate.send_error(error, message)

    def take_turn(
        self, message: Message, instruction: Instruction, assignment: Assignment, context: Context
    ) -> dict[str, Answer]:
        """Answer a message that several simulated sites share. Its arrays are the model's own."""
        rules, job, asked = self._admit(message, instruction, lambda: assignment, context)
        return rules.protect(job, asked, partial(self._answer, rules))[0]

    def _admit(
        self,
        message: Message,
        instruction: Instruction,
        assignment: Callable[[], Assignment],
        context: Context,
    ) -> tuple[Rules, Job, list[Request]]:
        plan = instruction.plan
        rules = self.gate.admit(plan.config)
        for protection in rules.protections:
            protection.approve(plan, partial(self._load_data, rules, plan))
        # Training goes last, since the other requests are about the model as it was sent.
        asked = instruction.parse_requests(rules.requests)
        asked.sort(key=lambda request: isinstance(request, requests.LocalTraining))
        for request in asked:
            _check_parameters(request, plan)
        is_joining = all(isinstance(request, requests.Describe) for request in asked)
        rows = cache(partial(self._load_rows, rules, instruction, is_joining))
        model = cache(lambda: self._load_model(rules, rows(), message))
        return rules, Job(message, instruction, context, rows, model, assignment), asked

    def read_rows(self, instruction: Instruction) -> SiteRows:
        """Its rows as a run with that plan divides them."""
        return self._load_rows(self.gate.admit(instruction.plan.config), instruction, True)

    def _answer(self, rules: Rules, request: Request, job: Job) -> Answer:
        match request:
            case Query():
                return _answer_query(request, job)
            case SiteRequest():
                return request.answer(job)
            case requests.LocalTraining():
                if job.memo.keys() & get_args(Split) and job.model().network.buffer_names:
                    job.model().load(job.message)  # a buffer may have changed in evaluation
                return train_round(job, self._store_for(job.context))
            case requests.InputMoments():
                return Answer(request.encode(len(job.rows().data.train), job.rows().moments()))
            case requests.Describe():
                return self._describe(job.rows())
            case requests.Delivery():
                with self._keep.receiving() if self._keep else nullcontext():
                    return self._receive(request, job, rules)
        raise TypeError(f"{request.name} has no site's half")

    def _describe(self, rows: SiteRows) -> Answer:
        description = requests.Description(
            data_schema=rows.schema(with_moments=False),
            # An external site trains on none, and so does every site of a given model.
            examples=len(rows.data.train) or len(rows.data.holdout) + len(rows.data.test),
            share=self.gate.policy.share,
            digest=rows.digest,
        )
        details = {requests.SUBGROUPS: json.dumps(rows.subgroup_levels())}
        return Answer(text=description.model_dump_json(), details=details)

    def _receive(self, request: requests.Delivery, job: Job, rules: Rules) -> Answer:
        """Fit the site's own model. With nowhere to keep it, answer with it."""
        rows, config, card = job.rows(), rules.config, _read_card(request, job.instruction.plan)
        reading = rules.policy.read_options(config)
        # The federation's card is the published one, which has the study's data.map and no site's.
        published = for_model(reading.model_copy(update={"site": None}))
        federation = card.model_copy(update={"reading": published})
        card = as_source(card).model_copy(update={"reading": for_model(reading, rows.lacking)})
        card.learnt_domain = _widen_domain(card, rows, is_published=self._keep is None)
        disjoint = (split for split in get_args(Split) if split != "selection")
        task, splits = job.model().task, {split: _predict(job, split) for split in disjoint}
        # A simulation may have thousands of sites, and nobody reads each one's intervals.
        in_detail = bool(self._keep or config.evaluation.positive)
        is_external = config.evaluation.is_external(self.name)
        if card.given and not is_external:
            in_detail |= bool(rows.plan.sites) or rows.sizes["test"] >= _FEWEST_IN_DETAIL
            own, summary = task.fit_own_to_given(
                self.name, card, splits, in_detail, with_given=bool(self._keep)
            )
        elif is_external:
            own, summary = task.fit_to_unseen_rows(self.name, card, splits["test"], in_detail)
        else:
            # Where a simulation has many sites, only the larger fit one.
            is_large = _MOST_REGRESSIONS * rows.sizes["train"] >= rows.plan.agreed.rows
            with_regression = bool(self._keep or rows.is_among_few) or (in_detail and is_large)
            own, summary = task.fit_own_model(
                self.name,
                card,
                splits,
                in_detail,
                with_regression=with_regression,
                folds=config.evaluation.folds,
            )
        if self._keep and (table := table_of(splits["test" if is_external else "train"])):
            summary.importance = task.weigh_own_inputs(own, table)
        # A simulated site's is published, so it takes the consent that a profile does.
        if self._keep or not (reading.is_private or rules.policy.share == "none"):
            parts = rows.data.train, rows.data.holdout, rows.data.test
            own.input_reference = describe_site(parts, rows.plan.agreed, not self._keep)
        summary.notes += [each.message for each in rows.unnamed if isinstance(each, Mend)]
        summary.privacy = rules.state_privacy(rows)
        for protection in rules.protections:
            protection.annotate(summary, rows)
        weights = job.model().network.state_dict() if self._keep else {}
        own = identify(own, weights)
        summary.identity, summary.outcome = own.identity, own.data_schema.outcome
        if self._keep is None:
            changes = SiteModel.of(federation, own, summary)
            return Answer(details={requests.OWN_MODEL: changes.model_dump_json()})
        rules.describe_rows(summary, rows)
        self._keep(weights, own, summary, rows)
        return Answer()

    def _load_rows(self, rules: Rules, instruction: Instruction, is_joining: bool) -> SiteRows:
        plan, last = instruction.plan, self._admitted
        if last and last[0] is rules and (last[1] is plan or last[1] == plan):
            rows = last[2]
        else:
            self._admitted = None
            device = choose_device(self._device or plan.config.training.device)
            data = held = self._load_data(rules, plan)
            if not rules.policy.simulated:
                plan = keep_floors(
                    SiteRows(self.name, data, plan, device, rules.policy), instruction.digest
                )
            for protection in rules.protections:
                data = protection.divide(data, plan)
            rows = SiteRows(self.name, data, plan, device, rules.policy)
            rows.held = held
            # A server chooses the categories, so a real site's refusal could find a rare one.
            if rules.policy.simulated:
                own = rules.policy.read_options(plan.config)
                raise_stops(unconfirmed(rows.unnamed, own), rows.data.train.origin, own)
            for protection in rules.protections:
                protection.admit(rows)
            self._admitted = rules, instruction.plan, rows
        if not is_joining and instruction.digest != rows.digest:
            raise InputError(
                "This site's data has changed since it joined the run or, in a private run, the "
                "ledger in its $NUCFL_HOME is not the one that it joined with. So it takes no "
                "further part. Restore what has changed, and start the site again.",
                public=Fault("data-changed"),
            )
        return rows

    def _load_data(self, rules: Rules, plan: Plan) -> SiteData:
        config = plan.config
        check_mapped(plan.mapped.get(self.name, []), rules.policy.own)
        reading = config.read_options(), plan.backbone_hash, config.model.finetune
        splitting = config.seed, config.data.holdout, config.data.test, config.evaluation.external
        settings = reading, splitting, rules.policy.min_rows, rules.splits_rows
        if self._data is None or self._data[0] != settings:
            self._data = settings, self._divide(rules, self._allow_backbone(plan))
        return self._data[1]

    def _divide(self, rules: Rules, backbone: ChosenBackbone | None) -> SiteData:
        config, policy = rules.config, rules.policy
        options = policy.read_options(config)
        if rules.splits_rows:  # a refusal by the public split could be aimed at one person
            unsplit = config.data.model_copy(update={"holdout": 0, "test": 0})
            config = config.model_copy(update={"data": unsplit})
            return divide(self._read(options, backbone), self.name, config)
        data = divide(self._read(options, backbone), self.name, config)
        if not policy.simulated:
            parts = data.train, data.holdout, data.test
            held = len(set(people_of(*parts).tolist()))
            if sum(map(len, parts)) == options.limit:  # the limit is the server's choice too
                unlimited = self._read(
                    options.model_copy(update={"limit": None}), CheckOnly() if backbone else None
                )
                assert isinstance(unlimited, Dataset)
                held = unlimited.count_people()
            check_people(data, held, policy.min_rows)
        return data

    def _load_model(self, rules: Rules, rows: SiteRows, message: Message) -> LocalModel:
        def check(model: LocalModel) -> None:
            for protection in rules.protections:
                protection.check_model(model.network, rows)

        device = self._device or rows.plan.config.training.device
        model = self._models.get(rows.plan, device, self._allow_backbone(rows.plan), check)
        rows.device = model.network.device
        model.load(message)
        return model

    def _allow_backbone(self, plan: Plan) -> ChosenBackbone | None:
        allowed = None if self.gate.policy.simulated else self.gate.policy.allow
        return allow_backbone(plan.config, plan.backbone_hash, allowed, self._device)


def _check_parameters(request: Request, plan: Plan) -> None:
    if request.split is None and not isinstance(request, requests.Delivery):
        return
    task, classes, inputs = (
        task_of(plan.agreed),
        len(plan.agreed.classes),
        plan.agreed.encoded_shape[0],
    )
    try:
        if isinstance(request, Query):
            task.check_query(request)
        request.check_parameters(classes, inputs)
        if isinstance(request, requests.Delivery):
            for card in task.split_card(_read_card(request, plan)):
                card.calibrator.check(classes)
                card.check(classes)
    except ValueError as error:
        raise InputError(
            f"The server asks for {request.wording} with parameters that do not suit the model: "
            f"{error}.",
            public=Fault("bad-request"),
        ) from error


def _read_card(request: requests.Delivery, plan: Plan) -> Card:
    sent = {key: value for key, value in request.card.items() if key not in request.NOT_SENT}
    planned = {"model": plan.model, "data_schema": plan.agreed.for_model(), "given": plan.given}
    return Card.model_validate(sent | planned | {"reading": plan.config.read_options()})


def _widen_domain(card: Card, rows: SiteRows, is_published: bool) -> Domain | None:
    """A site's own model does not refer what is usual there, however rare in the federation."""
    train, floor = rows.data.train, published_floor(rows.floor) if is_published else 1
    observed = Observed.of(train if len(train) else rows.data.test, card.data_schema)
    own = add_own_gaps(domain := card.domain, observed, floor)
    own = add_own_ranges(own, observed, floor) if len(train) else own
    return card.learnt_domain if own == domain else own


def _predict(job: Job, split: Split) -> Predictions:
    predictions: SplitPredictions = job.memo.setdefault(split, predict_split(job, split))
    predictions.floor = job.floor
    return predictions


def _answer_query(query: Query, job: Job) -> Answer:
    if query.reads == "outcomes":
        return Answer(query.compute(read_outcomes(job, query.split)))
    whole = _predict(job, query.split)
    rows = job.model().task.view(whole, query.output, query.reads)
    # The gate has counted the split's people, but not those whose outcome is known.
    if rows is not whole and total_people(rows) < job.floor:
        return Answer(withheld=f"that outcome is known for fewer than {job.floor} of its people")
    blurred = BlurredPredictions(rows, partial(job.blur, rows)) if job.blur else rows
    return Answer(query.compute(blurred))
