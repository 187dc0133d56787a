"""Taking part as a site: the work of `nucfl client`."""

import logging
from collections.abc import Callable
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Literal

from nucfl.config.data import OWN_KEYS, ReadOptions
from nucfl.config.plugins import is_custom
from nucfl.config.policy import SitePolicy
from nucfl.data.dataset import Dataset
from nucfl.data.reading import CheckOnly, Preparer, read_site
from nucfl.deploy.kits import SiteKit
from nucfl.errors import NeedsSettingsError, RunError, visible
from nucfl.privacy.approval.record import CONFIRM, ApprovalRecord, Approvals, Terms
from nucfl.privacy.secagg.bonawitz.site import Masker
from nucfl.runtime.files import take_lock, writing
from nucfl.runtime.home import make_home
from nucfl.runtime.system import make_private_folder

log = logging.getLogger("nucfl")


def join(
    kit: SiteKit,
    data: Path,
    state: Path,
    out: Path,
    *,
    options: ReadOptions | None = None,
    policy: SitePolicy,
    device: str | None = None,
    patience: float | None = None,
    masker: Masker,
    approved: Terms | Literal["any"] | None = None,
    approve_command: str = "nucfl approve",
) -> str:
    """Check the data, and answer the server until its run has finished. Say where the model is."""
    policy = replace(policy, own=options or ReadOptions())
    if isinstance(approved, dict):
        approved = approved | {CONFIRM: policy.own.confirm}
    expects_backbone = any(not is_custom(name) for name in policy.allow)
    read = _open_data(data, options, expects_backbone)

    # PyTorch and Flower take seconds to load, and bad data should be named before that.
    from nucfl.client.site import Site, client_app
    from nucfl.client.update import DiskStore
    from nucfl.deploy.node import Node
    from nucfl.privacy.choice import SitePrivacy
    from nucfl.privacy.dp.ledger import Ledger
    from nucfl.privacy.dp.ledger_file import SENT_LOG
    from nucfl.runtime.devices import choose_device
    from nucfl.study.parts import make_gate
    from nucfl.use.adapt import keeping_model

    if device:
        choose_device(device)

    make_home()

    def write(line: str) -> None:
        with writing(state / SENT_LOG), (state / SENT_LOG).open("a", encoding="utf-8") as file:
            file.write(f"{datetime.now(UTC):%Y-%m-%d %H:%M:%S}Z {visible(line)}\n")

    def record(line: str) -> None:
        write(line)
        log.info("%s", visible(line))

    with writing(state, "Name another folder with --state."):
        make_private_folder(state)
        (state / SENT_LOG).touch(0o600)
        lock = take_lock(state / "lock", f"Another nucfl client is already running with {state}.")
    with lock, keeping_model(out, data) as keep:
        record(f"started as {kit.name} for {kit.server}, with share = {policy.share}")
        if masker.pinned:
            record(f"masks with roster {masker.pinned}, in sums of at least {masker.min_cohort}")
        if policy.max_steps:
            record(f"takes at most {policy.max_steps} steps in a round")
        if policy.pinned:
            record(f"holds the server to its own {', '.join(policy.pinned)}")
        ledger, store = Ledger(kit.name, data, state), DiskStore(state)
        privacy = SitePrivacy(policy, ledger, lambda _: masker, state=state)
        privacy.approvals = Approvals(ApprovalRecord(kit.home), record, approved, approve_command)
        gate = make_gate(privacy, write)
        if policy.epsilon or ledger.awaits_migration:
            record(ledger.word_spent(options or ReadOptions(), policy.epsilon))
        site = Site(kit.name, read, gate, lambda _: store, device, keep=keep)
        left_out = Node(kit, client_app(site.handle), patience).run()
        # A site that has written its model has it, even if its word of that came too late.
        if left_out and not (keep.kept or keep.failure):
            raise RunError(f"The run has finished without this site. The server says:\n{left_out}")
    return keep.kept


def _has_only_own_keys(options: ReadOptions) -> bool:
    """A file with a site's mapping alone does not claim to say how the study reads the rest."""
    keys = options.model_fields_set - {"site"}
    return any(getattr(options, key) for key in OWN_KEYS) and keys <= set(OWN_KEYS)


def _open_data(
    path: Path, options: ReadOptions | None, expects_backbone: bool
) -> Callable[[ReadOptions, Preparer | None], Dataset]:
    """Read the data now, so that a bad file is named before the site connects.

    Without `options`, an error that other settings could fix waits for the server's settings.
    """
    tried = options or ReadOptions.model_validate({})
    ready: list[Dataset] = []
    try:
        ready.append(read_site(path, tried, CheckOnly() if expects_backbone else None, tried))
        log.info("%s holds %s rows.", path, f"{len(ready[0]):,}")
    except NeedsSettingsError:
        if options is not None and not _has_only_own_keys(options):
            raise
        log.info(
            "%s needs the server's settings, and is checked in full when they arrive. "
            "To check it now, give --config or --set.",
            path,
        )

    def read(asked: ReadOptions, backbone: Preparer | None) -> Dataset:
        asked = asked.with_own(tried)
        is_same = dict(asked) == dict(tried)
        if ready and is_same and not (backbone or expects_backbone):
            return ready.pop()
        ready.clear()
        return read_site(path, asked, backbone, tried)

    return read
