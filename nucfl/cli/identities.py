"""`nucfl identity` and `nucfl roster`. Each prints its result alone on standard output."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from nucfl.errors import listing


def identity(
    kit: Annotated[Path, typer.Argument(help="This site's kit.", show_default=False)],
) -> None:
    """Make this site's own key for secure aggregation.

    It prints the public half.
    """
    from nucfl.deploy.identities import IDENTITY_KEY, make_identity

    print(make_identity(kit))
    print(
        f"Send that line to the coordinator. Keep {kit / IDENTITY_KEY} to yourself.",
        file=sys.stderr,
    )


def roster(
    kit: Annotated[Path, typer.Argument(help="The server's kit.", show_default=False)],
    entries: Annotated[
        list[str] | None,
        typer.Argument(metavar="[SITE=KEY]...", help="The sites' lines from nucfl identity."),
    ] = None,
    min_cohort: Annotated[
        int | None, typer.Option(metavar="N", help="The fewest sites in any sum. [default: 3]")
    ] = None,
) -> None:
    """List the sites' keys for secure aggregation.

    It prints the fingerprint that they pin.
    """
    from nucfl.deploy.identities import make_roster

    made = make_roster(kit, entries or [], min_cohort)
    print(made.fingerprint)
    print(
        f"That is the fingerprint of a roster of {len(made.keys)} sites ({listing(made.keys)}), "
        f"with at least {made.min_cohort} in any sum. Each site checks with the others that they "
        "all got it, then gives it to nucfl client --secure-aggregation --roster.",
        file=sys.stderr,
    )
