"""Reading a site's files, checking them, agreeing on one schema, and splitting the rows."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from nucfl.data.reading import read, read_site

__all__ = ["read", "read_site"]


def __getattr__(name: str) -> Any:
    # The readers are imported late, because most modules need only the schema from this package.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from nucfl.data import reading

    return getattr(reading, name)
