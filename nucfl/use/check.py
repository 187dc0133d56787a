"""Whether a site's file is usable, and what would leave the site, with no network.

An operator runs this before agreeing to anything, so it writes nothing and runs none of the study's
own code.
"""

import logging
import math
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np
from tabulate import tabulate

from nucfl.client.rows import count_floored_people, divide, name_splits, word_splits
from nucfl.config.data import SHARES, ReadOptions
from nucfl.config.plugins import is_custom
from nucfl.config.policy import SitePolicy
from nucfl.config.sections import Config
from nucfl.data.cache import without_cache
from nucfl.data.dataset import Dataset
from nucfl.data.dictionary.names import mapping_of, name_file, units_of
from nucfl.data.reading import CheckOnly, read
from nucfl.data.schema.features import Moments
from nucfl.data.schema.schema import Schema
from nucfl.data.splits import SiteData, describe
from nucfl.data.storage import chunks
from nucfl.errors import InputError
from nucfl.models.backbones.folders import is_on_disk
from nucfl.privacy.dp.accounting import protects_people
from nucfl.privacy.dp.scaling import declared_schema
from nucfl.privacy.limits import check_limits
from nucfl.privacy.rules import check_privacy, declares_schema
from nucfl.privacy.statement import ERRORS
from nucfl.strategies.algorithms import choose_algorithm
from nucfl.study.config import planned_config
from nucfl.study.parts import preview_rules
from nucfl.tasks import task_of
from nucfl.use.proposals import describe_dictionary, find_site, read_for_study

_MOST_FEATURES = 20
_TRIED_ROWS = 8

log = logging.getLogger("nucfl")


@without_cache()
def check_file(path: Path, config: Config, min_rows: int, name: str | None = None) -> list[str]:
    """The lines of the report, or an InputError. `config` has the defaults of real sites.

    `name` is that of the site whose file it is.
    """
    data, options = config.data, config.read_options()
    options = options.for_site(name or find_site(path, config))
    min_rows = SitePolicy(min_rows=min_rows).under(config).min_rows
    backbone = _CheckedBackbone(config) if config.model.backbone else None
    dataset = read_for_study(
        path, config, options, lambda own: read(path, own, backbone=backbone, at_site=True)
    )
    for note in dataset.notes:
        log.warning(f"{path}: {note}")
    name = options.site or name_file(path)
    site = divide(dataset, name, planned_config(config))

    # PyTorch and Flower take seconds to load, and bad data should be named before that.
    from nucfl.client.rows import check_people
    from nucfl.data.schema.encoder import check_augment

    check_people(site, dataset.count_people(), min_rows)
    if data.augment and not backbone:
        check_augment(dataset.x.shape[1:])
    private = declares_schema(config)
    schema = (
        declared_schema(site.train, options, len(site.train))
        if private
        else describe(site, min_rows)
    )
    roles = {"Label": ", ".join(data.labels), "Time": data.time}
    roles |= {"Image": data.image, "Text": data.text}
    roles |= {"Group": data.named_group, "Site": data.site_column}
    roles["Ignored"] = ", ".join(data.ignore)
    roles["Mapped"] = ", ".join(mapping_of(options))
    others = " ".join(f"{role}: {name}." for role, name in roles.items() if name)
    table = _tabulate_inputs(
        dataset, schema, units_of(options), with_sums=config.trains and not private
    )
    inputs = [
        tabulate(table, tablefmt="plain", disable_numparse=True),
        "",
        "The schema holds these inputs' names, the last column above, and the classes' names. Its",
        "sums are over the training rows, which depend on the seed and the site's name.",
    ]
    if not config.trains:
        inputs[-2:] = [
            "The schema holds these columns' names and categories, and the classes' names."
        ]
    return [
        f"{path} is usable{', with the warnings above' if dataset.notes else ''}.",
        *_describe_rows(dataset, site, config),
        *([others] if dataset.columns or data.image or data.text else []),
        *describe_dictionary(dataset, config, options),
        "",
        *(backbone.explain() if backbone else inputs),
        "",
        *list_leaving(site, config, min_rows),
    ]


def _describe_rows(dataset: Dataset, site: SiteData, config: Config) -> list[str]:
    groups = "" if dataset.groups is None else f" in {len(np.unique(dataset.groups)):,} groups"
    lines = [
        f"{len(dataset):,} rows{groups}: {'about ' * protects_people(config)}"
        f"{word_splits(site, config)}.",
        task_of(dataset).count_labels(dataset),
    ]
    if dataset.grouped_by:
        lines.append(f"A group's rows share {' or '.join(dataset.grouped_by)}.")
    if not dataset.columns and not dataset.backbone:
        lines.append(f"Each row has the shape {dataset.x.shape[1:]}.")
    return lines


def _tabulate_inputs(
    dataset: Dataset, sent: Schema, units: Mapping[str, str], with_sums: bool
) -> list[list[str]]:
    """A row for each column, feature or channel, under a row of headings."""
    rows = [["Input", "Read as", "Missing", "In the schema"]]
    for place, (name, moments) in enumerate(zip(sent.input_names, sent.moments, strict=True)):
        if not dataset.columns and place == _MOST_FEATURES:
            rows.append([f"{len(sent.moments) - place:,} more", "", "", "likewise"])
            break
        kind: str = dataset.columns[place].kind if dataset.columns else "number"
        if name in sent.codes:
            kind = "code"
        elif name in sent.bounds:
            kind += " from {:g} to {:g}".format(*sent.bounds[name])
        kind += f", in {units[name]}" if name in units else ""
        parts = () if sent.is_image else chunks(dataset.x)
        missing = sum(np.isnan(x[:, place]).sum() for x in parts)
        categories = sent.columns[place].categories if sent.columns else []
        sums = _describe_sums(moments) if with_sums else "only what is declared"
        told = "; ".join([sums, *map(repr, categories)])
        rows.append([f"channel {name}" if sent.is_image else name, kind, f"{missing:,}", told])
    return rows


def _describe_sums(moments: Moments) -> str:
    if not moments.count:
        return f"count {moments.withheld:,}"
    deviation = math.sqrt(moments.squares / moments.count)
    return f"count {moments.count:,}; mean {moments.mean:.4g}; deviation {deviation:.4g}"


class _CheckedBackbone:
    """A backbone is never downloaded for a check. One that is here is tried on a few rows."""

    def __init__(self, config: Config) -> None:
        self._config, self._name = config, str(config.model.backbone)
        self._prepared: Dataset | None = None

    def prepare(self, dataset: Dataset, options: ReadOptions) -> Dataset:
        CheckOnly().prepare(dataset, options)
        if is_on_disk(self._name):
            from nucfl.models.backbones.chosen import choose_backbone

            backbone = choose_backbone(self._config)
            assert backbone
            tried = dataset.take(np.arange(min(len(dataset), _TRIED_ROWS)))
            self._prepared = backbone.prepare(tried, options)
        unknown = np.zeros((len(dataset), 1), np.float32)
        return replace(dataset, x=unknown, kind="array", codes=["0"], backbone="0" * 64)

    def explain(self) -> list[str]:
        rows = self._prepared
        if rows is None:
            found = f"{self._name} is not on this machine, so it was not tried on these rows."
        else:
            found = f"{self._name} has the hash {rows.backbone}, and takes these rows."
        if self._config.model.finetune:
            return [found, "The schema holds that hash, the rows' shape, and the classes' names."]
        width = f"its {rows.x.shape[1]:,}" if rows else "its"
        return [
            found,
            "The schema holds the backbone's hash, the classes' names, and the count, mean and",
            f"deviation of each of {width} features over the training rows.",
        ]


def list_leaving(site: SiteData, config: Config, min_rows: int) -> list[str]:
    """What the study implies, under each policy of a real site."""
    config, lines = _without_own_code(config)
    try:
        algorithm = choose_algorithm(config.strategy)
        check_privacy(config, algorithm, chose_loss=True)
        check_limits(config, algorithm)
    except InputError as error:  # the file may still be meant for a simulation
        return [f"Nothing would leave a real site, which refuses this study: {error}"]
    config = planned_config(config)
    splits = name_splits(site, config)
    people, earlier = count_floored_people(splits), set[str]()
    for number, share in enumerate(SHARES):
        rules, items = preview_rules(config, SitePolicy(share, min_rows)), []
        for request in rules.requests.values():
            if (disclosure := rules.disclose(request)).withheld:
                continue
            if request.split is None or protects_people(config):  # its sizes are not known yet
                items.append(str(disclosure))
            elif request.split == "all":
                items.append(f"{disclosure} (all rows)")
            elif cause := rules.disclose(request, people[request.split]).withheld:
                items.append(f"{disclosure.wording} (withheld with these settings: {cause})")
            else:
                items.append(f"{disclosure} ({len(splits[request.split]):,} rows)")
        before = f", as under {SHARES[number - 1]}, and" if number else ""
        new = (f"  {item}" for item in items if item not in earlier)
        lines += [f"Under --share {share}{before}:", *(list(new) or ["  nothing more"])]
        earlier.update(items)
    return [*lines, f"Under any policy: {ERRORS}."]


def _without_own_code(config: Config) -> tuple[Config, list[str]]:
    """The study with built-in methods in place of its own, and a line for each of those."""
    values, lines = config.model_dump(exclude_unset=True), []
    for section, key, usual in (("strategy", "name", "fedavg"), ("calibration", "loss", "none")):
        if is_custom(name := values.get(section, {}).get(key, "")):
            values[section] = {key: usual}
            lines.append(f"{name} was not run, so anything that it asks for is not listed.")
    return Config.model_validate(values) if lines else config, lines
