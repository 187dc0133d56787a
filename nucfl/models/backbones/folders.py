"""Finding a backbone's files, by name or in a folder, and proving by a hash which they are."""

import hashlib
import json
import logging
import re
from collections.abc import Collection
from functools import lru_cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from nucfl.errors import Fault, InputError, missing_extra

KEY = "model.backbone"
WEIGHTS = ("model.safetensors", "model-*-of-*.safetensors")
_SETTINGS = ("config.json", "preprocessor_config.json", "1_Pooling/config.json")
_TEXT_SETTINGS = ("sentence_bert_config.json", "tokenizer_config.json", "special_tokens_map.json")
_WORDS = ("tokenizer.json", "added_tokens.json", "vocab.txt", "vocab.json", "merges.txt", "*.model")
# Nothing else is downloaded or hashed: no code, and no pickled weights.
_FILES = [*WEIGHTS, *_SETTINGS, *_TEXT_SETTINGS, *_WORDS]
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")

log = logging.getLogger("nucfl")


def bad_backbone(name: object, problem: str) -> InputError:
    return InputError(f"{KEY}: {name} {problem}", public=Fault("bad-model", KEY))


def require_extra(name: str, *packages: str) -> None:
    if not all(find_spec(package) for package in packages):
        need = f"{KEY}: {name} needs timm and transformers"
        raise missing_extra(need, "models", Fault("bad-model", KEY))


def find_folder(name: str, digest: str | None = None) -> Path:
    """Return the folder `name`, or else the hub's model of that name, downloaded if need be.

    A copy that was downloaded earlier is used without asking the hub, unless it lacks `digest`.
    """
    folder = Path(name).expanduser()
    if not folder.is_dir():
        if folder.exists() or not _HUB_NAME.fullmatch(name):
            raise bad_backbone(name, "is neither a folder nor a name such as owner/model.")
        folder = _download(name, digest)
    if not (folder / "config.json").is_file():
        raise bad_backbone(
            name, "has no config.json. Name the folder that holds the model's files."
        )
    if not matching(folder, WEIGHTS):
        raise bad_backbone(
            name,
            "has no model.safetensors. Weights in other formats can run code as they load, so "
            "nucfl does not read them. Convert them, or choose another model.",
        )
    return folder


def is_on_disk(name: str) -> bool:
    """Tell whether `find_folder` would need no network."""
    if Path(name).expanduser().is_dir():
        return True
    return bool(_HUB_NAME.fullmatch(name) and find_spec("huggingface_hub") and _downloaded(name))


def find_allowed(name: str, digest: str, allowed: Collection[str] | None) -> Path:
    """Find the files with this digest among those that an operator allowed. None allows any.

    An allowed folder serves under any name, since the server's path means nothing at a site.
    """
    folders = [entry for entry in allowed or () if Path(entry).expanduser().is_dir()]
    for entry in folders:
        if hash_folder(folder := Path(entry).expanduser()) == digest:
            return folder
    if allowed is not None and name not in allowed:
        others = f" The files in {', '.join(folders)} are not the server's." if folders else ""
        raise InputError(
            f"The server asks for the backbone {name}, which this site's operator has not "
            f"allowed.{others} If you trust it, start nucfl client with --allow and its Hugging "
            "Face name, or with --allow and a folder that holds a copy of its files.",
            public=Fault("code-not-allowed", name),
        )
    folder = find_folder(name, digest)
    if (own := hash_folder(folder)) != digest:
        raise InputError(
            f"{KEY}: this machine's {name} (hash {own[:12]}) is not the one that the run uses "
            f"({digest[:12]}). Copy the server's files to a folder, and give --allow FOLDER.",
            public=Fault("other-backbone", KEY),
        )
    return folder


def matching(folder: Path, patterns: Collection[str]) -> list[Path]:
    return sorted({path for pattern in patterns for path in folder.glob(pattern)})


def hash_folder(folder: Path) -> str:
    """Hash the weights, and the settings and vocabulary, which change the features as much."""
    files = {path: path.stat() for path in matching(folder, _FILES) if path.is_file()}
    return _hash_files(folder, *((path, s.st_size, s.st_ctime_ns) for path, s in files.items()))


@lru_cache(maxsize=8)
def _hash_files(folder: Path, *files: tuple[Path, int, int]) -> str:
    digest = hashlib.sha256()
    for path, _, _ in files:
        try:
            with path.open("rb") as file:
                content = hashlib.file_digest(file, "sha256").hexdigest()
        except OSError as error:
            raise bad_backbone(path, f"cannot be read: {error.strerror}.") from error
        digest.update(f"{content}  {path.relative_to(folder).as_posix()}\n".encode())
    return digest.hexdigest()


def read_settings(folder: Path, name: str) -> dict[str, Any]:
    """Read one of the folder's JSON files. A file that is absent reads as empty."""
    path = folder / name
    return dict(json.loads(path.read_bytes())) if path.exists() else {}


def _downloaded(name: str) -> Path | None:
    from huggingface_hub import errors, snapshot_download

    try:
        folder = Path(snapshot_download(name, allow_patterns=_FILES, local_files_only=True))
    except (errors.LocalEntryNotFoundError, errors.HFValidationError):
        return None
    return folder if matching(folder, WEIGHTS) else None


def _download(name: str, digest: str | None) -> Path:
    require_extra(name, "huggingface_hub")
    from huggingface_hub import errors, snapshot_download

    if (folder := _downloaded(name)) and digest in (None, hash_folder(folder)):
        return folder
    log.info(f"Downloading {name} from Hugging Face.")
    try:
        return Path(snapshot_download(name, allow_patterns=_FILES))
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise bad_backbone(
            name,
            "is not a folder here, nor a model that Hugging Face lets you download. Check the "
            "name; for a private or gated model, set HF_TOKEN.",
        ) from error
    except Exception as error:  # the hub's client passes on the errors of its HTTP library
        folder_name = name.rpartition("/")[2]
        raise bad_backbone(
            name,
            f"is not a folder here, and could not be downloaded ({type(error).__name__}). On a "
            f"machine with a network, run: hf download {name} --local-dir {folder_name}\n"
            f"Copy that folder here. Then set {KEY} to its path or, at a site, start "
            "nucfl client with --allow and its path.",
        ) from error
