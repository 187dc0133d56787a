"""An error leaves a site as a code with typed fields. The server puts it into words."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass

from flwr.app import Error
from pydantic import BaseModel, ValidationError

from nucfl import __version__, errors

log = logging.getLogger("nucfl")

# Error numbers of ours, clear of Flower's.
SITE_FAILED, BAD_INPUT, AWAITS_APPROVAL, NO_REPLY = 100, 101, 102, 103
# With these a site refuses the study, and its data is not at fault. It goes on waiting for another.
STUDY_REFUSALS = (
    *("setting-differs", "code-not-allowed", "past-limit", "not-private", "budget-spent"),
    *("masks-all", "other-backbone", "update-nucfl"),
)
# The server's own codes: a site has lost its part of a masked sum, and too many have to open it.
SHARES_LOST, SUM_LOST = "shares-lost", "sum-lost"
UNNAMED_VERSION = "0.1.0"  # the only release that does not say which it is


class _Report(BaseModel):
    fault: errors.Fault
    detail: str | None = None
    release: str = UNNAMED_VERSION


@dataclass(frozen=True)
class Failure:
    """Why a site's reply cannot be used."""

    text: str
    code: str | None = None


class ReplyError(ValueError):
    def __init__(self, text: str, code: str | None = None) -> None:
        super().__init__(text)
        self.code = code


def failure_of(error: ValueError) -> Failure:
    return Failure(str(error), error.code if isinstance(error, ReplyError) else None)


def encode_fault(number: int, fault: errors.Fault, detail: str | None = None) -> Error:
    """`detail` is the whole message, which only a simulated site may send."""
    release = __version__ if fault.code == "update-nucfl" else UNNAMED_VERSION
    report = _Report(fault=fault, detail=detail, release=release)
    return Error(number, report.model_dump_json(exclude_defaults=True))


def read_error(error: Error) -> ReplyError:
    try:
        report = _Report.model_validate_json(error.reason or "")
    except ValidationError:  # from the link, another ClientApp or another version of nucfl
        return ReplyError(
            errors.visible(error.reason or "") or f"it failed with Flower's code {error.code}"
        )
    return ReplyError(report.detail or errors.visible(_word(report)), report.fault.code)


def _word(report: _Report) -> str:
    fault = report.fault
    text = errors.FAULTS[fault.code]
    if fault.code == "code-not-allowed":
        return f"{text} {fault.key}"
    columns = f"column {errors.listing(fault.columns)}" if fault.columns else None
    if fields := [field for field in (fault.key, columns, fault.exception) if field]:
        text += f" ({'; '.join(fields)})"
    if fault.code == "update-nucfl":
        versions = f"It runs nucfl {report.release}, and the server nucfl {__version__}"
        return f"{text}. {versions}; install the same version on both"
    if fault.code in ("unapproved", "declined", "disk-full"):
        return text
    return f"{text}; the site's own output says more"


def word_refusal(word: str) -> str:
    """Why a site withheld one answer."""
    return errors.FAULTS.get(word, "it gave no known reason")


def explain_failures(failures: Mapping[str, Failure]) -> str:
    return errors.list_reasons({site: failure.text for site, failure in failures.items()})


def check_quorum(
    step: str,
    what: str,
    valid: int,
    needed: int,
    failures: Mapping[str, Failure],
    known: Mapping[str, str] | None = None,
) -> None:
    """Raise if `step` cannot go on. Warn of the sites that it lacks, unless that is `known`."""
    if valid < needed:
        text = f"{step} got {valid} valid {what} and needs {needed}. {explain_failures(failures)}"
        raise quorum_error(text, failures)
    if news := {site: own for site, own in failures.items() if (known or {}).get(site) != own.text}:
        log.warning("%s went on without: %s", step, explain_failures(news))


def quorum_error(text: str, failures: Mapping[str, Failure]) -> errors.RunError:
    """Its type tells the caller what to advise."""
    codes = {failure.code for failure in failures.values()}
    if SUM_LOST in codes or (
        codes and codes <= {"failed", "out-of-memory", "bad-model", "budget-spent"}
    ):
        # Trying again would not help.
        return errors.RunError(text)
    return errors.DivergedError(text) if "diverged" in codes else errors.QuorumLostError(text)
