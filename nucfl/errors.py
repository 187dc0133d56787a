"""The two ways a command fails, and the words that messages share."""

import difflib
from collections.abc import Iterable, Mapping


class InputError(ValueError):
    """Bad input (exit status 2).

    The message may quote data. `public` is the wording that may leave a site, and never does.
    """

    def __init__(self, message: str, *, public: str | None = None) -> None:
        super().__init__(message)
        self.public = public


class RunError(RuntimeError):
    """The run failed (exit status 1)."""


def shareable(message: str) -> InputError:
    """An input error that quotes no data, so a site may pass it to the server as it is."""
    return InputError(message, public=message)


def listing(names: Iterable[object], most: int = 12) -> str:
    """Names joined by commas, cut short if there are many."""
    words = [str(name) for name in names]
    more = f" and {len(words) - most} more" if len(words) > most else ""
    return ", ".join(words[:most]) + more


def reasons(by_site: Mapping[str, str], most: int = 5) -> str:
    """Sites and why they were left out, with those that share a reason named together."""
    sites: dict[str, list[str]] = {}
    for site, reason in by_site.items():
        sites.setdefault(reason.rstrip("."), []).append(site)
    sentences = [f"{listing(sorted(names))}: {reason}." for reason, names in sites.items()]
    rest = [site for names in list(sites.values())[most:] for site in names]
    return " ".join(sentences[:most] + ([f"Also {listing(rest)}."] if rest else []))


def suggestion(word: str, choices: Iterable[str]) -> str:
    """A sentence that offers the nearest choice, or lists them."""
    choices = list(choices)
    if nearest := difflib.get_close_matches(word, choices, n=1):
        return f"Did you mean {nearest[0]}?"
    return f"The choices are: {listing(choices, most=30)}."
