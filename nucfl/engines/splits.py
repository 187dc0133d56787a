"""A simulation's splits.csv, which has the rows of all its sites."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

from nucfl.client.update import ContextStore
from nucfl.cohort.splits import Line, list_limited, trace_rows, write_splits
from nucfl.config.policy import plan_settings
from nucfl.config.sections import Config
from nucfl.data.dataset import Dataset
from nucfl.data.simulation import SimulatedData
from nucfl.engines.simulated_sites import SimulatedSite, start_site
from nucfl.protocol.messages import Instruction, Plan
from nucfl.runs.checkpoint import ServerState


def list_splits(
    config: Config, data: SimulatedData, sites: list[SimulatedSite], state: ServerState
) -> str:
    """The sites may be on other machines, so each one's rows are divided again here."""
    settings = plan_settings(config, state.server_evaluates)
    settings["training"]["device"] = "cpu"
    plan = Plan(
        experiment=state.experiment,
        settings=settings,
        data_schema=state.data_schema,
        backbone_hash=state.data_schema.backbone if state.data_schema else None,
    )
    instruction = Instruction(plan.model_dump_json())
    lines = [line for site in sites for line in _trace_site(site, instruction)]
    if not config.data.sites:  # data.limit cut the one source before it had sites
        lines += list_limited("", next(iter(data.sites.values())).source_rows, lines)
        return write_splits(sorted(lines, key=lambda line: line.row), config)
    by_site: dict[str, list[Line]] = {name: [] for name in data.sites}
    for line in lines:
        by_site[line.site].append(line)
    for name, own in by_site.items():
        own += list_limited(name, data.sites[name].source_rows, own)
    return write_splits([line for own in by_site.values() for line in sorted(own)], config)


def _trace_site(site: SimulatedSite, instruction: Instruction) -> Iterator[Line]:
    """Centralised training pools several sites, so a place here also says whose the row is."""
    owners = site.data if isinstance(site.data, Mapping) else {site.name: site.data}
    names, marked = list(owners), dict[str, Dataset]()
    for number, (name, rows) in enumerate(owners.items()):
        assert rows.places is not None
        marked[name] = replace(rows, places=rows.places * len(names) + number)
    held = marked if isinstance(site.data, Mapping) else marked[site.name]
    node = start_site(replace(site, data=held), ContextStore)
    for line in trace_rows(node.read_rows(instruction)):
        place, number = divmod(line.row - 1, len(names))
        yield line._replace(site=names[number], row=place + 1)
