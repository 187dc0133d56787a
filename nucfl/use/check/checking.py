"""Reading a file as a site would, and reporting on it."""

from pathlib import Path

from tabulate import tabulate

from nucfl.config.sections import Config
from nucfl.data.private_schema import declared_schema
from nucfl.data.reading import read_dataset
from nucfl.data.splits import describe, split_site
from nucfl.use.check.backbone import CheckedBackbone
from nucfl.use.check.contents import describe_rows, tabulate_inputs


def check_file(path: Path, config: Config, min_rows: int) -> list[str]:
    """The lines of the report, or an InputError."""
    data = config.data
    backbone = CheckedBackbone(config) if config.model.backbone else None
    dataset = read_dataset(path, data.reading(), backbone, own=data)
    test = 0 if data.test_source else data.test
    site = split_site(dataset, path.stem, config.seed, data.holdout, test)

    # PyTorch and Flower take seconds to load, and bad data should be named before that.
    from nucfl.client.rows import check_training_rows
    from nucfl.data.schema.encoder import check_augment
    from nucfl.use.check.leaving import list_leaving

    check_training_rows(len(site.train), len(dataset), min_rows)
    if data.augment and not backbone:
        check_augment(dataset.x.shape[1:])
    private = bool(config.privacy.epsilon)
    schema = declared_schema(site.train, data) if private else describe(site, min_rows)
    roles = {"Label": data.label, "Image": data.image, "Text": data.text}
    roles |= {"Group": data.group, "Site": data.site_column}
    roles["Ignored"] = ", ".join(data.ignore)
    others = " ".join(f"{role}: {name}." for role, name in roles.items() if name)
    table = tabulate_inputs(dataset, schema, with_sums=not private)
    inputs = [
        tabulate(table, tablefmt="plain", disable_numparse=True),
        "",
        "The schema holds these inputs' names, the last column above, and the classes' names. Its",
        "sums are over the training rows, which depend on the seed and the site's name.",
    ]
    return [
        f"{path} is usable{', with the warnings above' if dataset.notes else ''}.",
        *describe_rows(dataset, site),
        *([others] if dataset.columns or data.image or data.text else []),
        "",
        *(backbone.explain() if backbone else inputs),
        "",
        *list_leaving(site, schema, config, min_rows),
    ]
