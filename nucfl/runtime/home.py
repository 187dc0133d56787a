"""The folder for what must outlast a kit: identity keys, approvals, and records about the data."""

import os
from pathlib import Path

from platformdirs import user_state_path

from nucfl.errors import InputError
from nucfl.runtime.files import writing
from nucfl.runtime.system import make_private_folder


def home_folder() -> Path:
    """Several sites may share it. It is not made here, so that a check can read and not write."""
    return Path(os.environ.get("NUCFL_HOME") or user_state_path("nucfl")).expanduser().absolute()


def make_home() -> Path:
    home = home_folder()
    if os.environ.get("NUCFL_HOME_IS_MOUNT") and not home.is_mount():
        raise InputError(
            f"Mount a lasting folder at {home}. It holds this site's keys, approvals and privacy "
            "ledger, which must outlive the container."
        )
    with writing(home, "Set NUCFL_HOME to a lasting folder that this user can write to."):
        make_private_folder(home)
        (home / ".writable").touch()
    return home
