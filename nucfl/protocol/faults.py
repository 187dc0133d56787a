"""An error leaves a site as a code with typed fields. The server puts it into words."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass

from flwr.app import Error
from pydantic import BaseModel, ValidationError

from nucfl import __version__
from nucfl.errors import (
    Code,
    DivergedError,
    Fault,
    QuorumLostError,
    RunError,
    list_reasons,
    listing,
)

log = logging.getLogger("nucfl")

# Error numbers of ours, clear of Flower's.
SITE_FAILED, BAD_INPUT, NO_REPLY = 100, 101, 103
UNNAMED_VERSION = "0.1.0"  # the only release that does not say which it is

_WORDING: dict[Code, str] = {
    "unusable": "its data or settings are unusable",
    "unreadable": "it cannot read its data",
    "malformed": "its file is malformed",
    "missing-column": "its table lacks a column that the settings name",
    "identifier": "a column looks like an identifier or free text",
    "bad-values": "its data holds values that cannot be used",
    "bad-labels": "its labels cannot be used",
    "does-not-fit": "its data does not fit the agreed schema",
    "bad-setting": "a setting does not suit its data",
    "setting-differs": "a setting differs from the one that its operator gave to nucfl client",
    "too-few-rows": "the plan leaves it too few rows to train on; lower data.holdout or data.test",
    "data-changed": "its data has changed since it joined the run",
    "code-not-allowed": "its operator has not allowed the code or backbone, with --allow",
    "bad-model": "it cannot load or run the model, loss or algorithm",
    "other-backbone": "the hash of its backbone's files differs from the server's",
    "no-device": "it lacks the device that it was asked to use",
    "update-nucfl": "it does not know what the server sent",
    "needs-frozen": "it lacks the model's frozen tensors",
    "needs-masks": "it sends nothing unmasked, so set privacy.secure_aggregation = true",
    "no-roster": "it cannot mask until it is started with --secure-aggregation and --roster",
    "state-lost": "its algorithm state is gone",
    "not-private": "it takes part only with differential privacy, and this is not private",
    "undeclared": "a private run must declare in advance what it would learn from the rows",
    "budget-spent": "its privacy budget is spent, or too small for this",
    "bad-request": "the request's parameters do not suit the model",
    "terms-changed": "this private run began there with other settings or other rows",
    "needs-restart": "under --epsilon it reads or splits its rows anew only after a restart",
    "ledger": "it cannot use its privacy ledger",
    "diverged": "the model gives NaN or infinity there, so training diverged",
    "cannot-write": "it cannot write to its --out folder",
    "failed": "it failed",
}


class _Report(BaseModel):
    fault: Fault
    detail: str | None = None
    release: str = UNNAMED_VERSION


@dataclass(frozen=True)
class Failure:
    """Why a site's reply cannot be used."""

    text: str
    code: Code | None = None


class ReplyError(ValueError):
    def __init__(self, text: str, code: Code | None = None) -> None:
        super().__init__(text)
        self.code = code


def failure_of(error: ValueError) -> Failure:
    return Failure(str(error), error.code if isinstance(error, ReplyError) else None)


def encode_fault(number: int, fault: Fault, detail: str | None = None) -> Error:
    """`detail` is the whole message, which only a simulated site may send."""
    release = __version__ if fault.code == "update-nucfl" else UNNAMED_VERSION
    report = _Report(fault=fault, detail=detail, release=release)
    return Error(number, report.model_dump_json(exclude_defaults=True))


def read_error(error: Error) -> ReplyError:
    try:
        report = _Report.model_validate_json(error.reason or "")
    except ValidationError:  # from the link, another ClientApp or another version of nucfl
        return ReplyError(error.reason or f"it failed with Flower's code {error.code}")
    return ReplyError(report.detail or _word(report), report.fault.code)


def _word(report: _Report) -> str:
    fault = report.fault
    text = _WORDING[fault.code]
    if fault.code == "code-not-allowed":
        return f"{text} {fault.key}"
    columns = f"column {listing(fault.columns)}" if fault.columns else None
    if fields := [field for field in (fault.key, columns, fault.exception) if field]:
        text += f" ({'; '.join(fields)})"
    if fault.code == "update-nucfl":
        versions = f"It runs nucfl {report.release}, and the server nucfl {__version__}"
        return f"{text}. {versions}; install the same version on both"
    return f"{text}; the site's own output says more"


def word_refusal(word: str) -> str:
    """Why a site withheld one answer."""
    return next(
        (text for code, text in _WORDING.items() if code == word), "it gave no known reason"
    )


def explain_failures(failures: Mapping[str, Failure]) -> str:
    return list_reasons({site: failure.text for site, failure in failures.items()})


def check_quorum(
    step: str, what: str, valid: int, needed: int, failures: Mapping[str, Failure]
) -> None:
    """Raise if `step` cannot go on, and warn if it goes on without some sites."""
    if valid < needed:
        text = f"{step} got {valid} valid {what} and needs {needed}. {explain_failures(failures)}"
        raise quorum_error(text, failures)
    if failures:
        log.warning("%s went on without: %s", step, explain_failures(failures))


def quorum_error(text: str, failures: Mapping[str, Failure]) -> RunError:
    """Its type tells the caller what to advise."""
    codes = {failure.code for failure in failures.values()}
    if codes and codes <= {"failed", "bad-model", "budget-spent"}:  # trying again would not help
        return RunError(text)
    return DivergedError(text) if "diverged" in codes else QuorumLostError(text)
