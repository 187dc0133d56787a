"""Bringing what an earlier release stored to today's shape, so that other code sees no other."""

from typing import Any

Content = dict[str, Any]


def migrate_config(values: Content) -> Content:
    """config.toml holds every key, so one that it lacks is from before that key existed."""
    values.setdefault("posthoc", {}).setdefault("shrink", False)
    return values


def migrate_checkpoint_1(content: Content) -> None:
    content["penalty"] = {"integral": content.pop("integral"), "factor": content.pop("pressure")}
    if decision := content["fixed"].pop("[decision], under global-dca,", None):
        content["fixed"]["decision"] = decision


def migrate_checkpoint_2(content: Content) -> None:
    """Format 2 had one learner, whose state lay among the server's own."""
    tokens = {name: site.pop("state", None) for name, site in content["sites"].items()}
    sgd = {"tokens": {name: token for name, token in tokens.items() if token}}
    content["learners"] = {
        "sgd": sgd | {key: content.pop(key, None) for key in ("penalty", "best")}
    }
    # Without differential privacy, the scaling sums came with the sites' descriptions.
    if not content["fixed"].get("privacy.epsilon"):
        content["is_scaled"] = True
        content["statistics"] = ["the sums that scale each input", *content.get("statistics", [])]


def migrate_checkpoint_arrays(arrays: Content) -> Content:
    """Up to format 2, that learner's arrays had prefixes of their own."""
    fields = {"state": "algorithm", "previous": "previous_update", "best": "best_model"}
    split = (name.partition("/") for name in arrays)
    names = (
        f"learners/sgd/{fields[p]}/{rest}" if p in fields else f"{p}/{rest}" for p, _, rest in split
    )
    return dict(zip(names, arrays.values(), strict=True))
