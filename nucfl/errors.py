"""The two ways a command fails, and the words that messages share."""

import difflib
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

# The codes that may leave a site, each with the words that the server shows for it.
FAULTS = {
    "unusable": "its data or settings are unusable",
    "unreadable": "it cannot read its data",
    "malformed": "its file is malformed",
    "missing-column": "its table lacks a column that the settings name",
    "identifier": "a column looks like an identifier or free text",
    "bad-values": "its data holds values that cannot be used",
    "bad-labels": "its labels cannot be used",
    "rare-class": "it has a class that too few people hold at any one site; merge or remove it",
    "rare-values": "most of a column holds categories that too few people hold at any one site",
    "needs-all-sites": "it has a class of so few people that its update must be masked in a sum "
    "over many sites; keep privacy.secure_aggregation on, strategy.fraction at 1 and any "
    "strategy.min_clients at 6 or more",
    "does-not-fit": "its data does not fit the agreed schema",
    "bad-setting": "a setting does not suit its data",
    "setting-differs": "a setting differs from the one that its operator gave to nucfl client",
    "unapproved": "its operator has not approved the study yet",
    "declined": "its operator declined the study",
    "not-implied": "the study that it approved does not imply this request, or not so often",
    "past-limit": "a setting is past a limit that no approval lifts",
    "too-few-rows": "the plan leaves it too few rows to train on; lower data.holdout or data.test",
    "trained-on": "its rows are ones that the given model was trained on",
    "data-changed": "its data has changed since it joined the run, or its privacy ledger has",
    "code-not-allowed": "its operator has not allowed the code or backbone, with --allow",
    "bad-model": "it cannot load or run the model, loss or algorithm",
    "other-backbone": "the hash of its backbone's files differs from the server's",
    "no-device": "it lacks the device that it was asked to use",
    "update-nucfl": "it does not know what the server sent",
    "needs-frozen": "it lacks the model's frozen tensors",
    "needs-masks": "it refused to send unmasked what its study masks",
    "masks-all": "it sends nothing unmasked, so set privacy.secure_aggregation = true",
    "no-roster": "it cannot mask until it is started with --secure-aggregation and --roster",
    "state-lost": "its algorithm state is gone",
    "not-private": "it takes part only with differential privacy, and this is not private",
    "undeclared": "a private run must declare in advance what it would learn from the rows",
    "budget-spent": "its privacy budget is spent, or too small for this",
    "bad-request": "the request's parameters do not suit the model",
    "terms-changed": "this private run began there with other settings or other rows",
    "other-reading": "under --epsilon it reads or splits its rows anew only if its operator agrees",
    "ledger": "it cannot use its privacy ledger",
    "record-lost": "it cannot read the record of its earlier studies",
    "diverged": "the model gives NaN or infinity there, so training diverged",
    "cannot-write": "it cannot write to its --out folder",
    "disk-full": "its disk is full",
    "out-of-memory": "it has run out of memory",
    "failed": "it failed",
}
# Control characters, line separators, the marks that reorder a line, and the surrogates that stand
# for a file name's bytes where those are not UTF-8.
_UNSHOWABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_names_with_breaks: set[str] = set()


@dataclass(frozen=True)
class Fault:
    """This is all that the server learns of a site's error. No field can hold text from a file."""

    code: str  # one of FAULTS
    key: str | None = None  # a config key as in data.label, or the code that the server named
    columns: tuple[int, ...] = ()  # positions in the site's table, from 1
    exception: str | None = None  # the name of an unexpected error's type

    def __post_init__(self) -> None:
        if self.code not in FAULTS:
            raise ValueError("there is no such code")


class InputError(ValueError):
    """Bad input (exit status 2). The message may quote data, so only `public` leaves a site.

    >>> import nucfl
    >>> try:
    ...     nucfl.run({"round": 5})
    ... except nucfl.InputError as error:
    ...     print("rounds" in str(error))
    True
    """

    def __init__(self, message: str, *, public: Fault | None = None) -> None:
        super().__init__(message)
        self.public = public or Fault("unusable")


class NeedsSettingsError(InputError):
    """A file cannot be read with these [data] keys, but other values of them may fix that."""


class NoSourceError(InputError):
    """There is no finished model where model.source says."""


class SitesError(InputError):
    """The server cannot take some sites' data. Each may be told its own entry in `by_site`."""

    def __init__(self, message: str, by_site: Mapping[str, str]) -> None:
        super().__init__(message)
        self.by_site = by_site


class UnapprovedError(InputError):
    """A site's operator has yet to approve the study, or has declined it."""


class RunError(RuntimeError):
    """The run failed (exit status 1). Its finished rounds can be resumed.

    >>> import nucfl
    >>> try:
    ...     nucfl.run({"training.lr": 1e6})
    ... except nucfl.RunError as error:
    ...     print("diverged" in str(error))
    True
    """


class DivergedError(RunError):
    """The weights or the model's outputs overflowed."""


class QuorumLostError(RunError):
    """Too few sites gave a usable reply."""


def missing_extra(need: str, extra: str, public: Fault | None = None) -> InputError:
    """Return the error for optional packages that are not installed. `need` says what for."""
    return InputError(f"{need}. In nucfl's folder, run pip install '.[{extra}]'.", public=public)


def visible(text: object) -> str:
    """Spell out, as Python would, each character that could act on a terminal or end a line."""
    return _UNSHOWABLE.sub(lambda found: ascii(found[0])[1:-1].replace("udc", "x"), str(text))


def keep_on_one_line(name: str) -> None:
    """Say that this is the user's text, so that a line break in it is never one of a message's."""
    if "\n" in name.strip():
        _names_with_breaks.add(name.strip())


def visible_lines(text: str) -> str:
    """As `visible`, but a message keeps its own lines."""
    for name in sorted(_names_with_breaks, key=len, reverse=True):
        text = text.replace(name, visible(name))
    return "\n".join(map(visible, text.split("\n")))


def listing(names: Iterable[object], most: int = 12) -> str:
    """Join names by commas, and cut a long list short."""
    words = [visible(name) for name in names]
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
        return f"Did you mean {visible(nearest[0])}?"
    return otherwise or f"The choices are: {listing(choices, most=30)}."
