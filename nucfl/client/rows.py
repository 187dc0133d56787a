"""A site's rows, divided by purpose and held as tensors."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import get_args

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from nucfl.config.policy import SitePolicy
from nucfl.config.sections import Config
from nucfl.core import Reads, Split
from nucfl.data.dataset import Dataset
from nucfl.data.dictionary.absent import held_columns
from nucfl.data.dictionary.sites import check_categories
from nucfl.data.findings import Finding
from nucfl.data.people.copies import fingerprint_rows
from nucfl.data.schema.encoder import LazyTensor
from nucfl.data.schema.features import Moments
from nucfl.data.schema.floors import (
    FEWEST_HOLDERS,
    cap_extremes,
    common_values,
    find_rare_classes,
    hide_rare_values,
)
from nucfl.data.schema.merging import align_moments
from nucfl.data.schema.schema import Schema
from nucfl.data.splits import (
    SiteData,
    assign_folds,
    describe,
    people_of,
    pool,
    split_holdout,
    split_site,
    split_untrained,
)
from nucfl.errors import Fault, InputError
from nucfl.protocol.messages import Plan
from nucfl.runtime.seeds import derive_seed

FEWEST_TRAINING_PEOPLE = 10


def divide(data: Dataset | Mapping[str, Dataset], name: str, config: Config) -> SiteData:
    """Several sites' data is pooled after each is divided, so that it trains on the same rows."""
    if not isinstance(data, Mapping):
        if config.evaluation.is_external(name):
            return SiteData(train=data.take([]), holdout=data.take([]), test=data)
        if not config.trains:
            holdout = config.data.holdout if config.data.test else 1
            return split_untrained(data, name, config.seed, holdout)
        return split_site(data, name, config.seed, config.data.holdout, config.data.test)
    sites = [divide(dataset, own_name, config) for own_name, dataset in data.items()]
    return SiteData(
        train=pool([site.train for site in sites]),
        holdout=pool([site.holdout for site in sites]),
        test=pool([site.test for site in sites]),
    )


def check_people(data: SiteData, held: int, min_rows: int = 0) -> None:
    """The scaling sums and the updates of a handful of people would give their rows away.

    `held` counts the people in the site's file. A site with no training rows only tests.
    """
    people, purpose = data.train.count_people(), "train on"
    if not len(data.train):
        people, purpose = data.naming_rows.count_people(), "test on"
    if people < (needed := max(min_rows, min(FEWEST_TRAINING_PEOPLE, held // 2))):
        unit = "rows" if data.train.people is None else "people"
        raise InputError(
            f"The plan leaves {people} of this site's {held} {unit} to {purpose}, and the site "
            f"takes part with no fewer than {needed}. Lower data.holdout or data.test, or raise "
            "data.limit.",
            public=Fault("too-few-rows"),
        )


def name_splits(data: SiteData, config: Config) -> dict[Split, Dataset]:
    selection, reserved = split_holdout(data.holdout, config.seed)
    calibration, conformal = data.holdout, data.holdout.take([])
    if config.decision.wanted:
        # A guarantee takes independent rows, and one patient's are not.
        calibration, conformal = selection, reserved.take(reserved.one_per_group(config.seed))
    # Under folds, each training row is tested by the fit that left it out.
    test = data.train if config.evaluation.folds and len(data.train) else data.test
    parts = data.train, calibration, conformal, test, selection
    return dict(zip(get_args(Split), parts, strict=True))


def count_floored_people(splits: Mapping[Split, Dataset]) -> dict[Split, int]:
    """The people by whom each split must keep the floor.

    A sum over the selection half, taken from one over the whole holdout, leaves the other half.
    So the smaller half counts.
    """
    people = {split: rows.count_people() for split, rows in splits.items()}
    others = people["conformal"] or people["calibration"] - people["selection"]
    return people | {"selection": min(people["selection"], others)}


def count_everyone(data: SiteData) -> int:
    return len(np.unique(people_of(data.train, data.holdout, data.test)))


def count_round_people(rows: int, people: int, config: Config, most_steps: int | None) -> int:
    """Those whom a round of training reads. Under --max-steps it is about so many, or more."""
    read = (most_steps or rows) * config.training.batch_size
    return people if read >= rows else people * read // rows


class SiteRows:
    """A site's rows under one plan."""

    def __init__(
        self, name: str, data: SiteData, plan: Plan, device: torch.device, policy: SitePolicy
    ) -> None:
        self.name = name
        self.data, self.plan, self.device, self._policy = data, plan, device, policy
        self.held = data  # before any protection left people out
        self.is_guarded = False  # whether a protection may have left people out
        self.splits = name_splits(data, plan.config)
        # What the server may be told. A protection may replace them as it admits the rows.
        self.sizes = {split: len(rows) for split, rows in self.splits.items()}
        self.people = count_floored_people(self.splits)
        self._all = data.train, data.holdout, data.test
        self._tensors: dict[Split, tuple[Tensor | LazyTensor, Tensor]] = {}
        self._exact: dict[Split, tuple[Tensor | LazyTensor, Tensor]] = {}
        # A run from before there were floors goes on as it began.
        has_floors = plan.data_schema is None or plan.data_schema.min_rows > 0
        self.floor = policy.min_rows if has_floors else 1
        # This follows the site's own floor, since the schema's is the server's to choose.
        self.hides_rare_values = self.floor > 1 and plan.data_schema is not None
        self.is_among_few = plan.has_few_sites and bool(plan.sites or not policy.simulated)
        # Hiding a rare value costs little. Hiding a class could cost all the cases of many sites.
        hides_values = self.is_among_few or plan.has_small_sums
        self._fewest = min(self.floor, FEWEST_HOLDERS) if hides_values else 1
        if plan.data_schema and plan.data_schema.min_rows > 1:
            for rows in self._all:
                rows.refuse_rare_labels(plan.data_schema)

    def count_people(self, rows: Reads) -> int:
        """The people by whom a sum over these rows must keep the floor."""
        return count_everyone(self.data) if rows == "all" else self.people[rows]

    @property
    def most_steps(self) -> int | None:
        return self._policy.max_steps

    @property
    def people_in_round(self) -> int:
        rows, people = self.sizes["train"], self.people["train"]
        return count_round_people(rows, people, self.plan.config, self.most_steps)

    @cached_property
    def unnamed(self) -> list[Finding]:
        """About the values that are none of the agreed categories."""
        schema = self.plan.data_schema
        return list(check_categories(self._all, schema)) if schema else []

    @property
    def lacking(self) -> list[str]:
        """The columns that its file lacks, beyond those that the model lets any file lack."""
        train, agreed = self.data.train, self.plan.agreed
        known = {*held_columns((c.name for c in train.columns), train.absent), *agreed.absent}
        return [column.name for column in agreed.columns if column.name not in known]

    @cached_property
    def folds(self) -> NDArray[np.str_] | None:
        """The name of each training row's fold: a number from 1, or else the site's own name."""
        config, train = self.plan.config, self.data.train
        if not ((folds := config.evaluation.folds) and len(train)):
            return None
        if isinstance(folds, str):
            return np.full(len(train), self.name)
        return (1 + assign_folds(train, self.name, config.seed, folds)).astype(str)

    @cached_property
    def fingerprints(self) -> list[str]:
        return [rows.fingerprint() for rows in self._all]

    @cached_property
    def digest(self) -> str:
        """The server's checkpoint holds it, to notice that the data has changed."""
        text = "".join([self.plan.experiment, *self.fingerprints])
        return hashlib.sha256(text.encode()).hexdigest()

    def subgroup_levels(self) -> dict[str, list[str]]:
        """Of each subgroup column: the levels that enough people in the test rows have."""
        test, least = self.splits["test"], self._policy.min_rows
        people, columns = people_of(test), test.side_columns
        return {name: common_values(own, people, least).tolist() for name, own in columns.items()}

    @cached_property
    def _secret(self) -> str:
        return fingerprint_rows([self.data.train], "order")

    @cached_property
    def secret(self) -> str:
        """It follows from all the rows, since an external site has none to train on."""
        return fingerprint_rows(self._all, "secret")

    def training_seed(self, round_number: int) -> int:
        """With a floor it depends on the rows, so that a server cannot tell who is in which batch.

        One that could would solve the rounds' updates for each row's part in them. It depends on
        the batches' size too, or two studies' first batches could differ by one row.
        """
        config = self.plan.config
        hidden = (self._secret, config.training.batch_size) if self.floor > 1 else ()
        return derive_seed(config.seed, "train", round_number, self.name, *hidden)

    def schema(self, with_moments: bool = True) -> Schema:
        """The site's own."""
        policy, data, agreed = self._policy, self.data, self.plan.data_schema
        if with_moments and agreed and agreed.missing_zeros:
            x = np.array(data.train.x)
            x[(x == 0) & [c.name in agreed.missing_zeros for c in data.train.columns]] = np.nan
            data = replace(data, train=replace(data.train, x=x))
        return describe(data, policy.min_rows, policy.simulated, with_moments, self.is_among_few)

    def moments(self) -> list[Moments]:
        """In the order of the agreed schema."""
        return align_moments(self.plan.agreed, self.schema(), len(self.plan.agreed.moments))

    @cached_property
    def blanked(self) -> Tensor | None:
        """The training rows that give only their label, which keeps the mix of classes right."""
        if not (self.hides_rare_values and self.is_among_few):
            return None
        labels = self.data.train.y
        rare = find_rare_classes(labels, people_of(self.data.train), self.floor)
        return torch.from_numpy(np.isin(labels, rare)).to(self.device) if len(rare) else None

    @property
    def fewest_cases(self) -> int:
        """With fewer cases of a finding, the site's update would be about those few."""
        return self.floor if self.hides_rare_values and self.is_among_few else 1

    def outcomes(self, split: Split) -> NDArray[np.float64] | None:
        return self.splits[split].match_outcomes(self.plan.agreed)

    def _hide_rare_values(self, x: NDArray[np.float32]) -> Tensor:
        """Rows whose inputs will not train do not count as holders of a value."""
        kept = np.ones(len(x), bool) if self.blanked is None else ~self.blanked.cpu().numpy()
        people = people_of(self.data.train)[kept]
        capped = cap_extremes(x[kept], self.plan.agreed, people, self.floor)
        x[kept] = hide_rare_values(capped, self.plan.agreed, people, self.floor, self._fewest)
        return torch.from_numpy(x)

    def pooled_tensors(self, hidden: Sequence[int] = ()) -> tuple[Tensor | LazyTensor, Tensor]:
        """The training rows for a sum over all sites, in which what is rare here may be common.

        In the `hidden` columns, a few blank categories count as the commonest.
        """
        raw, labels = self.exact_tensors("train")
        if hidden:
            x, people = np.asarray(raw).copy(), people_of(self.data.train)
            x[:, hidden] = hide_rare_values(x, self.plan.agreed, people, self.floor, 1)[:, hidden]
            raw = torch.from_numpy(x)
        return raw, labels

    def exact_tensors(self, split: Split) -> tuple[Tensor | LazyTensor, Tensor]:
        """Raw rows and labels on the CPU, with nothing hidden."""
        if split not in self._exact:
            self._exact[split] = self.splits[split].tensors(self.plan.agreed)
        return self._exact[split]

    def tensors(self, split: Split) -> tuple[Tensor | LazyTensor, Tensor]:
        """Raw rows and labels. Those that train are on the device."""
        if split not in self._tensors:
            rows, schema = self.splits[split], self.plan.agreed
            # Only a table's exact rows are read again, and a copy of images would be large.
            raw, labels = self.exact_tensors(split) if schema.columns else rows.tensors(schema)
            if split == "train" and self.hides_rare_values and schema.columns:
                raw = self._hide_rare_values(np.asarray(raw).copy())
            self._tensors[split] = raw, labels
        raw, labels = self._tensors[split]
        if split == "train":
            raw, labels = raw.to(self.device), labels.to(self.device)
        if not self._policy.simulated:  # many simulated sites would fill one GPU
            self._tensors[split] = raw, labels
        return raw, labels


def keep_floors(rows: SiteRows, joined_with: str) -> Plan:
    """The plan, with floors unless this site joined its run before there were any.

    Only then can the server know the digest of the rows, which a site with a floor never sends.
    """
    plan, schema = rows.plan, rows.plan.data_schema
    if not schema or schema.min_rows or joined_with == rows.digest:
        return plan
    return plan.model_copy(update={"data_schema": schema.model_copy(update={"min_rows": 1})})


def word_splits(site: SiteData, config: Config) -> str:
    train, holdout, test = (f"{len(split):,}" for split in (site.train, site.holdout, site.test))
    if not config.trains:
        return f"{holdout} to recalibrate on and {test} to test on"
    if config.evaluation.folds:
        return f"{train} to train on, each also tested by a fit without it, and {holdout} held out"
    return f"{train} to train on, {holdout} held out and {test} to test on"
