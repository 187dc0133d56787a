"""Finding a backbone's files, by name or in a folder, and proving by a hash which they are."""

import hashlib
import json
import logging
import re
from collections.abc import Collection
from contextlib import suppress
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
# A processor that was saved whole keeps its image settings here, beside others.
_PROCESSOR = "processor_config.json"
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")

log = logging.getLogger("nucfl")


def bad_backbone(name: object, problem: str) -> InputError:
    return InputError(f"{KEY}: {name} {problem}", public=Fault("bad-model", KEY))


def require_extra(name: str, *packages: str) -> None:
    if not all(find_spec(package) for package in packages):
        need = f"{KEY}: {name} needs timm and transformers"
        raise missing_extra(need, "models", Fault("bad-model", KEY))


def find_folder(name: str, digest: str | None = None, as_released: bool = False) -> Path:
    """Return the folder `name`, or else the hub's model of that name, downloaded if need be.

    A copy that was downloaded earlier is used without asking the hub, unless it lacks `digest` or
    some of the files. A run that an earlier release began keeps the files that it had.
    """
    folder = Path(name).expanduser()
    if not folder.is_dir():
        if folder.exists() or not _HUB_NAME.fullmatch(name):
            raise bad_backbone(name, "is neither a folder nor a name such as owner/model.")
        folder = _download(name, digest, as_released)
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
    return bool(_HUB_NAME.fullmatch(name) and find_spec("huggingface_hub") and _cached(name)[1])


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
    names = {*_FILES, image_settings(folder) or "config.json"}
    files = {path: path.stat() for path in matching(folder, names) if path.is_file()}
    stamps = ((path, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for path, s in files.items())
    return _hash_files(folder, *stamps)


def image_settings(folder: Path) -> str | None:
    """The name of the file that says how to prepare images, if the model takes any."""
    if (folder / "preprocessor_config.json").exists():
        return "preprocessor_config.json"
    path = folder / _PROCESSOR
    return _PROCESSOR if path.is_file() and b'"image_processor"' in path.read_bytes() else None


@lru_cache(maxsize=8)
def _hash_files(folder: Path, *files: tuple[Path, int, int, int]) -> str:
    digest = hashlib.sha256()
    for path, *_ in files:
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


def _cached(name: str) -> tuple[Path | None, bool]:
    """The copy in the hub's cache, and whether it is known to hold every file that is read.

    Other libraries fetch only the files that they need. A download of the model as a whole also
    keeps the list of its files, to which the hub's client then holds the copy.
    """
    from huggingface_hub import errors, get_cached_repo_tree, snapshot_download

    patterns, is_whole = [*_FILES, _PROCESSOR], False
    try:
        folder = Path(snapshot_download(name, allow_patterns=patterns, local_files_only=True))
        with suppress(errors.CachedRepoTreeNotFoundError):
            is_whole = bool(get_cached_repo_tree(name))
    except errors.IncompleteSnapshotError as error:
        folder = Path(error.snapshot_path)
    except (errors.LocalEntryNotFoundError, errors.HFValidationError):
        return None, False
    return (folder, is_whole) if matching(folder, WEIGHTS) else (None, False)


def _download(name: str, digest: str | None, as_released: bool) -> Path:
    require_extra(name, "huggingface_hub")
    from huggingface_hub import errors, get_cached_repo_tree, snapshot_download

    folder, is_whole = _cached(name)
    if folder and (hash_folder(folder) == digest if digest else is_whole or as_released):
        return folder
    log.info(f"Downloading {name} from Hugging Face.")
    try:
        folder = Path(snapshot_download(name, allow_patterns=[*_FILES, _PROCESSOR]))
        # With no network the client returns whatever is cached, and then there is no such list.
        get_cached_repo_tree(name)
        return folder
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise bad_backbone(
            name,
            "is not a folder here, nor a model that Hugging Face lets you download. Check the "
            "name; for a private or gated model, set HF_TOKEN.",
        ) from error
    except Exception as error:  # the hub's client passes on the errors of its HTTP library
        held = "is only partly in Hugging Face's cache" if folder else "is not a folder here"
        folder_name = name.rpartition("/")[2]
        raise bad_backbone(
            name,
            f"{held}, and could not be downloaded ({type(error).__name__}). On a "
            f"machine with a network, run: hf download {name} --local-dir {folder_name}\n"
            f"Copy that folder here. Then set {KEY} to its path or, at a site, start "
            "nucfl client with --allow and its path.",
        ) from error
