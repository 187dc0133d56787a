"""The commands of a real federation: provision, identity, roster, server, client and approve."""

import math
import os
import signal
from functools import partial
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Exit, Option

from nucfl.cli.arguments import ConfigArgument, ResumeOption, SetOption, TrackOption, set_option
from nucfl.errors import InputError, NoSourceError, listing, suggestion
from nucfl.runtime.home import home_folder
from nucfl.runtime.terminal import show, word_command

SiteKitArgument = Annotated[Path, Argument(help="This site's kit.")]
ServerKitArgument = Annotated[Path, Argument(help="The server's kit.")]


def provision(
    out: Annotated[Path, Option(help="The folder of kits.")] = Path("kits"),
    server: Annotated[
        str | None, Option(metavar="HOST:PORT", help="Where the sites reach the server.")
    ] = None,
    sites: Annotated[
        str, Option(metavar="A,B,C", help="Sites to add. Those already there are kept.")
    ] = "",
    revoke: Annotated[
        str, Option(metavar="A,B", help="Sites whose keys the server is to refuse.")
    ] = "",
) -> None:
    """Make kits for the server and sites, or add or revoke a site."""
    from nucfl.deploy import provision as kits

    changes = kits.provision(out, server, _names(sites), _names(revoke))
    show(f"Server's kit: {out / kits.SERVER}")
    for name in changes.added:
        show(f"New kit for {name}: {out / name}")
    if changes.kept:
        show(f"Kept: {listing(changes.kept)}. To remove a site, use --revoke.")
    if changes.revoked:
        show(f"Revoked: {listing(changes.revoked)}.")
    if changes.moved:
        show("The server's address changed: each site needs it in its kit.json.")
    if changes.revoked or changes.moved or (changes.kept and changes.added):
        show("This takes effect when the server next starts with its updated kit.")
    show(f"Hand each kit to its owner alone, and keep {out / kits.AUTHORITY_KEY} to yourself.")


def _names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",") if name.strip()]


def server(
    kit: ServerKitArgument,
    config: ConfigArgument = None,
    assignments: SetOption = None,
    out: Annotated[Path | None, Option(help="The run folder. [default: runs/N]")] = None,
    resume: ResumeOption = False,
    listen: Annotated[
        str | None,
        Option(metavar="HOST:PORT", help="Listen here, not on the kit's port everywhere."),
    ] = None,
    track: TrackOption = None,
) -> None:
    """Coordinate a run with the sites of a kit."""
    from nucfl.cli.running import run_and_show
    from nucfl.deploy.kits import read_server_kit
    from nucfl.engines.launch import Engine

    server_kit = read_server_kit(kit)
    address = server_kit.address.listening(listen)

    def make_engine() -> Engine:
        from nucfl.deploy.link import serve

        return partial(serve, server_kit, address)

    again = ["server", str(kit), *(["--listen", listen] if listen else [])]
    run_and_show(
        config, assignments or [], out, resume, make_engine, again, track or [], real_sites=True
    )


def client(
    kit: SiteKitArgument,
    data: Annotated[Path, Option(help="This site's file or folder.")],
    approve: Annotated[
        str | None,
        Option(
            metavar="STUDY.toml|any",
            help='Approve that study beforehand. "any" is for devices that the coordinator owns.',
        ),
    ] = None,
    device: Annotated[str, Option(help="auto, cpu, mps, cuda or cuda:N.")] = "auto",
    max_steps: Annotated[
        int | None,
        Option(metavar="N", min=1, help="Take at most so many steps a round, on a slow device."),
    ] = None,
    share: Annotated[
        str, Option(help="What may leave beside model updates: none, statistics or samples.")
    ] = "statistics",
    min_rows: Annotated[
        int, Option(metavar="N", min=0, help="Send nothing about fewer people than this.")
    ] = 5,
    secure_aggregation: Annotated[
        bool, Option("--secure-aggregation", help="Send no sum unmasked. Needs --roster.")
    ] = False,
    roster: Annotated[
        str | None, Option(metavar="FINGERPRINT", help="The one that nucfl roster printed.")
    ] = None,
    min_cohort: Annotated[
        int | None, Option(metavar="N", help="Join no masked sum of fewer sites. [default: 3]")
    ] = None,
    epsilon: Annotated[
        float | None,
        Option(metavar="E", help="Join only private runs, which together cost at most this."),
    ] = None,
    allow: Annotated[
        list[str] | None,
        Option(
            metavar="NAME",
            help="What the server may ask for: installed code as MODULE:NAME, or a backbone by "
            "its Hugging Face name or its folder.",
        ),
    ] = None,
    state: Annotated[
        Path | None, Option(help="Folder for state and sent.log. [default: KIT/state]")
    ] = None,
    out: Annotated[
        Path | None,
        Option(help="Folder for this site's own model and report. [default: STATE/model]"),
    ] = None,
    config: Annotated[
        Path | None, Option(help="The run's TOML file: join only a run that has its values.")
    ] = None,
    assignments: Annotated[
        list[str] | None, set_option("One such key, as in data.label=NAME.")
    ] = None,
    give_up_after: Annotated[
        float | None,
        Option(metavar="SECONDS", min=0, help="Exit once the server is away for so long."),
    ] = None,
) -> None:
    """Take part as a site, with its own data and its own policy."""
    from nucfl.config.data import SHARES
    from nucfl.config.policy import SitePolicy, flatten, read_own_options
    from nucfl.config.sections import Config
    from nucfl.config.settings import validate
    from nucfl.config.values import merge_config, parse_assignments, read_toml
    from nucfl.deploy.identities import make_masker
    from nucfl.deploy.kits import read_site_kit

    if share not in SHARES:
        raise InputError(f"--share: there is no {share!r}. {suggestion(share, SHARES)}")
    if epsilon is not None and not 0 < epsilon < math.inf:
        raise InputError(f"--epsilon takes a number above 0, but got {epsilon:g}.")
    for name in allow or []:
        is_hub_name = name.count("/") == 1 and name[0].isalnum() and name[-1] != "/"
        if not (":" in name or is_hub_name or Path(name).expanduser().is_dir()):
            raise InputError(
                f"--allow takes MODULE:NAME, or a backbone's OWNER/MODEL or folder, and {name!r} "
                "is none of these."
            )
    site_kit = read_site_kit(kit)
    state = state or kit / "state"
    policy = SitePolicy(
        share, min_rows, allow or [], secure_aggregation, epsilon, max_steps=max_steps
    )
    layers = []
    approved: Any = approve
    if approve not in (None, "any"):
        from nucfl.study.config import load_real_config, planned_config, study_terms

        try:
            study = load_real_config(approve, assignments or [])
        except NoSourceError as error:
            raise InputError(
                f"{error} A site needs no copy of it: leave out --approve, and approve the study "
                "when it is shown with the model's hash."
            ) from error
        approved = study_terms(planned_config(study))
        layers.append(read_toml(Path(approve)))
        # Another study may be approved later, but these limits are the operator's own words.
        limits = {"data.share"} & flatten(layers[0]).keys()
        policy = policy.bind(study, limits, (), site_kit.name)
    if config or assignments:
        written, flags = read_toml(config) if config else {}, parse_assignments(assignments or [])
        own = validate(Config, merge_config(written, flags))
        policy = policy.bind(own, flatten(written), flatten(flags), site_kit.name)
        layers += [written, flags]
    options = read_own_options(layers, site_kit.name) if layers else None
    masker = make_masker(kit, state, policy.secure_aggregation, roster, min_cohort)

    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        from nucfl.deploy.join import join

        kept = join(
            site_kit,
            data,
            state,
            out or state / "model",
            options=options,
            policy=policy,
            device=device,
            patience=give_up_after,
            masker=masker,
            approved=approved,
            approve_command=_word_approve_command(kit),
        )
    except KeyboardInterrupt:
        show("Stopped. The same command rejoins the run with this site's state.", err=True)
        raise Exit(1) from None
    finally:
        signal.signal(signal.SIGTERM, before)
    show(f"The run has finished. {kept}".rstrip())


def _word_approve_command(kit: Path) -> str:
    home = {"NUCFL_HOME": home_folder()} if os.getenv("NUCFL_HOME") else {}
    return word_command(["nucfl", "approve", kit.absolute()], home)


def approve(kit: SiteKitArgument) -> None:
    """Show the study that is waiting at this site, and approve it."""
    from nucfl.deploy.kits import read_site_kit
    from nucfl.privacy.approval.record import approve_waiting

    site_kit = read_site_kit(kit)
    show(approve_waiting(site_kit.home, site_kit.name))


def identity(
    kit: SiteKitArgument,
    made_here: Annotated[
        bool,
        Option(
            "--made-here",
            help="Confirm that you made the identity.key in the kit, and move it out of the kit.",
        ),
    ] = False,
) -> None:
    """Show this site's own key for secure aggregation, or make it.

    It prints the public half.
    """
    from nucfl.deploy.identities import make_identity

    line, story = make_identity(kit, made_here)
    show(line)
    show(story, err=True)  # standard output holds the line alone, for scripts


def roster(
    kit: ServerKitArgument,
    entries: Annotated[
        list[str] | None,
        Argument(metavar="[SITE=KEY]...", help="The sites' lines from nucfl identity."),
    ] = None,
    min_cohort: Annotated[
        int | None, Option(metavar="N", help="The fewest sites in any sum. [default: 3]")
    ] = None,
) -> None:
    """List the sites' keys for secure aggregation.

    It prints the fingerprint that they pin.
    """
    from nucfl.deploy.identities import make_roster

    made = make_roster(kit, entries or [], min_cohort)
    show(made.fingerprint)
    show(
        f"That is the fingerprint of a roster of {len(made.keys)} sites ({listing(made.keys)}), "
        f"with at least {made.min_cohort} in any sum. Each site checks with the others that they "
        "all got it, then gives it to nucfl client --secure-aggregation --roster.",
        err=True,
    )
