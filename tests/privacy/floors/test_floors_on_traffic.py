"""What real sites send under their default floor, read from the replies themselves."""

import numpy as np
import pytest

from nucfl.calibration.query import Query
from nucfl.config.policy import SitePolicy
from nucfl.config.sections import Config
from nucfl.protocol.records import UPDATE_NORM
from nucfl.protocol.requests import BETA, LOSS, LocalTraining
from nucfl.study.parts import preview_rules
from nucfl.tasks import known_queries

EVERYTHING = {
    "evaluation": {"positive": "b", "subgroups": ["sex", "origin"]},
    "decision": {"coverage": 0.8, "sensitivity": 0.6, "max_error": 0.35},
    "posthoc.method": "histogram",
}


def list_cells(request, sums):
    """The people in each cell, with its outcomes taken together."""
    for name, array in sums.items():
        match request, name.rpartition("/")[2]:
            case _, "top" | "by_class" | "risk":
                yield name, array[0]
            case _, "cells":
                yield name, array[:2].sum(0)
            case "scores", "counts" | "straddling":
                yield name, array[:, 0].sum(0)
            case "outputs", "counts" | "low":
                yield name, array
            case _, "predicted" | "changed":
                yield name, array
            case _, "accepted" if name == "accepted":
                yield name, np.array([array, sums["raw/top"][0].sum() - array])
            case _, "rows" if not name.startswith("classes/"):
                yield name, array


def start(real_sites, paths, **policy):
    sites = real_sites(paths)
    for name in sites.paths:
        sites.start(name, **{"min_rows": 5, **policy})
    return sites


def find_small(sites):
    cells = [
        (request, name, counts)
        for site in sites.paths
        for request, sums in sites.answers(site)
        for name, counts in list_cells(request, sums)
    ]
    assert len(cells) > 30
    return {(request, name) for request, name, n in cells if ((n > 0) & (n < 5)).any()}


@pytest.mark.slow
@pytest.mark.parametrize(
    "classes, changes", [(2, {}), (2, EVERYTHING), (3, EVERYTHING), (3, {"data.test": 0.02})]
)
def test_no_reply_has_a_cell_of_one_to_four(run, real_sites, clinics, classes, changes):
    sites = start(real_sites, paths := clinics([400, 260, 70, 30], classes))
    run({"data.sites": paths, **changes}, engine=sites)
    assert find_small(sites) == set()


def test_a_site_that_lowers_its_floor_sends_such_cells_and_they_are_not_published(
    run, real_sites, clinics
):
    sites = start(real_sites, paths := clinics([400, 260, 70, 30]), min_rows=1)
    bins = run({"data.sites": paths, **EVERYTHING}, engine=sites).summary["raw"]["bins"]
    assert {request for request, _ in find_small(sites)} >= {"assessment", "risks", "scores"}
    assert min(filter(None, bins["count"])) >= 10


def test_a_subgroup_of_one_stays_at_its_site_and_so_does_its_complement(run, real_sites, clinics):
    sites = start(real_sites, paths := clinics([400, 150]))
    run({"data.sites": paths, "evaluation.subgroups": ["origin"]}, engine=sites)
    [sent] = [sums for request, sums in sites.answers("s01") if request == "subgroup-risks"]
    levels = [array[:2].sum() for name, array in sent.items() if name.endswith("cells")]
    assert sum(level > 0 for level in levels) == 1 and sent["rows"] - sum(levels) >= 10


def test_the_floor_counts_people_and_the_log_says_it(run, real_sites, clinics):
    sites = start(real_sites, paths := clinics([300, 24], visits=20))
    data = {"sites": paths, "group": "patient", "ignore": ["origin"], "test": 0.08, "holdout": 0.1}
    run({"data": data}, engine=sites)
    tested = sites.sites["s01"]._admitted[-1].data.test
    assert len(tested) >= 5 > len(set(tested.groups))
    assert "assessment" not in dict(sites.answers("s01"))
    assert "test rows (--min-rows 5)" in str(sites.logs["s01"])
    assert "of the test rows, in cells of at least 5 people" in str(sites.logs["s00"])


def test_a_query_that_declares_no_floored_form_is_withheld():
    class Novel(Query):
        name = wording = "novel"

    floored, exact = (preview_rules(Config(), SitePolicy(min_rows=least)) for least in (5, 1))
    assert "no form" in floored.disclose(Novel, 100).withheld
    assert not exact.disclose(Novel, 100).withheld
    assert all(query.floored for query in known_queries())


def test_the_statement_names_the_floor_only_where_there_is_one(run):
    floored, exact = (run({"privacy.min_rows": least}).summary["privacy"] for least in (7, 1))
    assert "in cells of at least 7 people" in str(floored["sent"])
    assert "at least" not in str(exact["sent"])


def test_a_small_site_sends_its_masked_update_without_its_own_figures():
    config = Config.model_validate({"privacy": {"secure_aggregation": "updates"}})
    small, large = (preview_rules(config, SitePolicy()).disclose(LocalTraining, n) for n in (3, 10))
    assert not small.withheld and "masked" in small.protections
    assert large.details.keys() - small.details.keys() == {BETA, LOSS, UPDATE_NORM}
    assert preview_rules(Config(), SitePolicy()).disclose(LocalTraining, 3).withheld


def test_a_masked_run_with_a_site_of_seven_people_gives_the_simulations_weights(run, clinics):
    changes = {"data.sites": clinics([200, 150, 13])}
    masked = run({**changes, "privacy.secure_aggregation": "updates"})
    assert masked.vector == pytest.approx(run(changes).vector, abs=1e-6)
    assert masked.history[-1]["clients"]["s02"] == {"examples": None, "beta": None}
