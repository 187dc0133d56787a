"""The two ways a command fails, and the words that messages share."""

import difflib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Literal

Code = Literal[
    "unusable",
    "unreadable",
    "malformed",
    "missing-column",
    "identifier",
    "bad-values",
    "bad-labels",
    "does-not-fit",
    "bad-setting",
    "setting-differs",
    "too-few-rows",
    "data-changed",
    "code-not-allowed",
    "bad-model",
    "other-backbone",
    "no-device",
    "update-nucfl",
    "needs-frozen",
    "needs-masks",
    "no-roster",
    "state-lost",
    "not-private",
    "undeclared",
    "budget-spent",
    "bad-request",
    "terms-changed",
    "needs-restart",
    "ledger",
    "diverged",
    "cannot-write",
    "failed",
]


@dataclass(frozen=True)
class Fault:
    """This is all that the server learns of a site's error. No field can hold text from a file."""

    code: Code
    key: str | None = None  # a config key as in data.label, or the code that the server named
    columns: tuple[int, ...] = ()  # positions in the site's table, from 1
    exception: str | None = None  # the name of an unexpected error's type


class InputError(ValueError):
    """Bad input (exit status 2). The message may quote data, so only `public` leaves a site."""

    def __init__(self, message: str, *, public: Fault | None = None) -> None:
        super().__init__(message)
        self.public = public or Fault("unusable")


class NeedsSettingsError(InputError):
    """A file cannot be read with these [data] keys, but other values of them may fix that."""


class RunError(RuntimeError):
    """The run failed (exit status 1)."""


class DivergedError(RunError):
    """The weights or the model's outputs overflowed."""


class QuorumLostError(RunError):
    """Too few sites gave a usable reply."""


def missing_extra(need: str, extra: str, public: Fault | None = None) -> InputError:
    """Return the error for optional packages that are not installed. `need` says what for."""
    return InputError(f"{need}. In nucfl's folder, run pip install '.[{extra}]'.", public=public)


def listing(names: Iterable[object], most: int = 12) -> str:
    """Join names by commas, and cut a long list short."""
    words = [str(name) for name in names]
    more = f" and {len(words) - most} more" if len(words) > most else ""
    return ", ".join(words[:most]) + more


def list_reasons(by_site: Mapping[str, str], most: int = 5) -> str:
    """Say why sites were left out, and name those that share a reason together."""
    sites: dict[str, list[str]] = {}
    for site, reason in by_site.items():
        sites.setdefault(reason.rstrip("."), []).append(site)
    sentences = [f"{listing(sorted(names))}: {reason}." for reason, names in sites.items()]
    rest = [site for names in list(sites.values())[most:] for site in names]
    return " ".join(sentences[:most] + ([f"Also {listing(rest)}."] if rest else []))


def suggestion(word: str, choices: Iterable[str], otherwise: str = "") -> str:
    """Offer the nearest choice in a sentence, or else say `otherwise` or list them all."""
    choices = list(choices)
    if nearest := difflib.get_close_matches(word, choices, n=1):
        return f"Did you mean {nearest[0]}?"
    return otherwise or f"The choices are: {listing(choices, most=30)}."
