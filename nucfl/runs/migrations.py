"""Bringing what an earlier release stored to today's shape, so that other code sees no other.

Each function changes the parsed content of one kind of file, before that is validated. It must
leave a damaged file for the validation to report.
"""

from contextlib import suppress
from pathlib import Path
from typing import Any

from nucfl.config.data import EVERY_INPUT, NO_GROUP, VOI_TABLE
from nucfl.config.values import merge_config
from nucfl.errors import InputError
from nucfl.runs.folder import RunFolder

Content = dict[str, Any]

_SPLITS_OF_FORMAT_1 = {"fit": "calibration", "reserved": "conformal"}
_BEFORE_PRIVACY = {
    "headline": "This run was made by a nucfl without secure aggregation or differential privacy.",
    "secure_aggregation": False,
    "sent": [{"what": "its model updates, and sums over its rows", "protection": "none"}],
    "not_covered": ["The server saw each site's own update and sums, exactly."],
}


def migrate_summary(content: Content) -> None:
    """summary.json gained keys within format 1. The defaults are right for all but these."""
    if content.get("kept_round") is None:
        content["kept_round"] = content.get("rounds")
    if content.get("privacy") is None:
        content["privacy"] = _BEFORE_PRIVACY
    is_binary = isinstance(classes := content.get("classes"), list) and len(classes) == 2
    if is_binary and isinstance(raw := content.get("raw"), dict) and "privacy_noise" in raw:
        content.setdefault("risk_of", content["classes"][1])


def migrate_model_1(path: Path, content: Content) -> None:
    """A model of format 1 left the number of rows behind its prediction sets to the summary."""
    if content.get("set_threshold") is None:
        return
    # A model still predicts without its summary. Only `nucfl monitor` needs the number, and it
    # asks for the summary.
    with suppress(InputError):
        if decision := RunFolder(path.parent).summary().decision:
            content["rows"] = decision.rows


def migrate_model_2(content: Content) -> None:
    """Up to format 2, a model was trained on DICOM that was scaled as its VOI table declares."""
    schema = content["data_schema"]
    if schema["kind"] == "images" or schema.get("backbone"):
        content["reading"].setdefault("confirm", []).append(VOI_TABLE)
    # It also accepted the rows of any site, whether or not its guarantee covered them.
    missing = content.get("scope", {}).get("decision", {}).get("missing")
    content["needs_site"] = bool(missing) and content.get("accept_threshold") is not None


def migrate_site_summary(content: Content) -> None:
    """Format 1, in site.json and inside sites.json, had other names for two splits and a flag."""
    if content["format"] != 1:
        return
    content["format"] = 2
    content["lacks_guarantee"] = content.pop("lacks_promise", False)
    if isinstance(rows := content.get("rows"), dict):
        content["rows"] = {_SPLITS_OF_FORMAT_1.get(name, name): n for name, n in rows.items()}


def migrate_history_1(content: Content) -> None:
    """A monitor's history of format 1 had a key for each person counted, and knew no other file."""
    content["sizes"], content["files"] = [look["rows"] for look in content["looks"]], []


def migrate_config(values: Content) -> Content:
    """config.toml holds every key, so one that it lacks is from before that key existed."""
    values.setdefault("posthoc", {}).setdefault("shrink", False)
    values.setdefault("training", {}).setdefault("keep", "last")
    # An unset data.group or per_class is never written, so data.confirm dates the file for all.
    if "confirm" not in (data := values.setdefault("data", {})):
        data["confirm"] = [EVERY_INPUT]
        data.setdefault("group", NO_GROUP)
        values.setdefault("decision", {}).setdefault("per_class", False)
    return values


def migrate_sweep_config(keys: Content) -> Content:
    """A sweep holds each run's config by dotted key. No release grouped unasked."""
    if "data.confirm" not in keys and keys.get("data.group") is None:
        keys["data.group"] = NO_GROUP
    return keys


def with_earlier_defaults(values: Content) -> Content:
    """A sweep that an earlier release began keeps that release's defaults, or its runs would differ
    in more than the sweep says."""
    model, training = values.get("model", {}), values.get("training", {})
    is_frozen = model.get("backbone") and not model.get("finetune")
    rates = {} if is_frozen and "optimizer" not in training else {"epochs": 5, "lr": 0.01}
    earlier = {
        "model": {"name": "linear" if model.get("backbone") else "mlp"},
        "training": {"keep": "last", **rates},
        "posthoc": {"method": "temperature"},
        "decision": {"per_class": False},
        "data": {"confirm": [EVERY_INPUT], "group": NO_GROUP},
    }
    return merge_config(earlier, values)


def migrate_checkpoint_1(content: Content) -> None:
    content["penalty"] = {"integral": content.pop("integral"), "factor": content.pop("pressure")}
    if decision := content["fixed"].pop("[decision], under global-dca,", None):
        content["fixed"]["decision"] = decision


def migrate_checkpoint_2(content: Content) -> None:
    """Format 2 had one learner, whose state lay among the server's own."""
    if content["fixed"].get("privacy.epsilon") and content["fixed"].get("data.group"):
        raise InputError(
            "This private run began under an earlier nucfl, which protected each row, and this one "
            "protects each person of data.group. One epsilon cannot cover both. Its folder and the "
            "sites' state are unchanged, so finish it with the earlier version, or start a new run."
        )
    # config.toml now fixes an unset data.group as "none", and the sites' digests fix their splits.
    if content["fixed"].get("data.group") is None:
        content["fixed"].pop("data.group", None)
    tokens = {name: site.pop("state", None) for name, site in content["sites"].items()}
    sgd = {"tokens": {name: token for name, token in tokens.items() if token}}
    sgd |= {key: content.pop(key, None) for key in ("penalty", "best")}
    content["learners"] = {"sgd": sgd}
    renamed = {"histograms of the reserved holdout": "histograms of the conformal holdout"}
    content["statistics"] = [renamed.get(each, each) for each in content.get("statistics", [])]
    # Without differential privacy, the scaling sums came with the sites' descriptions.
    if not content["fixed"].get("privacy.epsilon"):
        content["is_scaled"] = True
        content["statistics"] = ["the sums that scale each input", *content["statistics"]]


def migrate_checkpoint_arrays(arrays: Content) -> Content:
    """Up to format 2, that learner's arrays had prefixes of their own."""
    fields = {"state": "algorithm", "previous": "previous_update", "best": "best_model"}
    renamed = {}
    for name, array in arrays.items():
        prefix, _, rest = name.partition("/")
        renamed[f"learners/sgd/{fields[prefix]}/{rest}" if prefix in fields else name] = array
    return renamed
