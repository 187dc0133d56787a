"""What a site's operator agreed to. No message from the server widens it."""

from collections.abc import Collection
from dataclasses import dataclass

from nucfl.config.data import Share


@dataclass(frozen=True)
class SitePolicy:
    share: Share = "statistics"
    min_rows: int = 0  # a sum over fewer rows is withheld
    allow: Collection[str] = ()  # the `module:name` code that a server may ask for
    secure_aggregation: bool = False  # no sum leaves unmasked
    epsilon: float | None = None  # only private runs, which together cost no more than this
