"""The settings that cannot go with a time to an event, or with several findings."""

from typing import TYPE_CHECKING, Literal

from nucfl.errors import InputError

if TYPE_CHECKING:
    from nucfl.config.sections import Config, Decision

OutcomeKind = Literal["time", "findings"]
WORDS: dict[OutcomeKind, str] = {"time": "a time to an event", "findings": "several findings"}
_LOSSES = ("none", "dca", "mdca")
_METHODS = ("auto", "none", "logistic", "temperature")


def check_outcome(config: "Config") -> None:
    data, evaluation = config.data, config.evaluation
    if evaluation.horizon and not data.time:
        raise ValueError("evaluation.horizon is a time of follow-up, so it needs data.time")
    if not (kind := data.outcome_kind):
        return
    has_list = isinstance(data.label, list)
    if has_list and data.label_separator:
        raise ValueError("data.label_separator divides one column, so data.label cannot be a list")
    if data.time and (has_list or data.label_separator):
        raise ValueError("data.time is the time to one event, so data.label must be one column")
    refused = {
        "privacy.epsilon": config.privacy.epsilon and "its sums have no known sensitivity",
        'model.name = "given"': not config.trains and "a given model predicts one class a row",
        "evaluation.folds": evaluation.folds and "only a logistic regression is fitted by folds",
        "data.classes": data.classes and "each outcome is a yes or a no",
        "evaluation.positive": kind == "findings"
        and evaluation.positive
        and "every finding is reported",
        f"calibration.loss = {config.calibration.loss!r}": config.calibration.loss not in _LOSSES
        and f"it is defined on one class a row. Use {', '.join(_LOSSES)}",
        f"posthoc.method = {config.posthoc.method!r}": config.posthoc.method not in _METHODS
        and "each risk is calibrated by itself. Use logistic or temperature",
        'posthoc.source = "donated"': config.posthoc.source == "donated"
        and "a few donated rows cannot calibrate it",
    }
    for key, reason in (refused | list_refused_decisions(config.decision, kind)).items():
        if reason:
            raise ValueError(f"{key} cannot go with {WORDS[kind]}: {reason}")


def list_refused_decisions(decision: "Decision", kind: OutcomeKind) -> dict[str, str]:
    """Each key of [decision] that is set and cannot work, with the reason."""
    of_one_class = "it is a guarantee about one predicted class. Flag by decision.threshold"
    of_one_class += " or decision.sensitivity" * (kind == "findings")
    reasons = {"max_error": of_one_class, "coverage": of_one_class}
    if kind == "time":
        reasons["sensitivity"] = (
            "its bound needs every held-out outcome, and censoring hides some. Flag by "
            "decision.threshold"
        )
    return {f"decision.{key}": why for key, why in reasons.items() if getattr(decision, key)}


def check_algorithm(config: "Config", reads_classes: bool) -> None:
    if reads_classes and (kind := config.data.outcome_kind):
        raise InputError(
            f"{config.strategy.name} cannot go with {WORDS[kind]}: it works from one class a row. "
            "Use fedavg, fedprox, fednova, scaffold or feddyn."
        )
