"""From the cells of a manifest to the files that they name."""

import math
import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path

from nucfl.data.findings import Mend, Remedy, Stop
from nucfl.data.images.pictures import IMAGE_SUFFIXES, readable_name
from nucfl.errors import listing

AS_WRITTEN = "{}"
_KEY = "data.image_path"
_SAMPLE = 20
_DEPTH = 3  # of the folders above a manifest, and below it, in which its files are looked for
_MOST_FOLDERS = 200
_SPLIT = re.compile(r"(?<![a-z])(train(ing)?|test(ing)?|val(id|idation)?)(?![a-z])")


def find_manifest(origin: str) -> Path | None:
    """The file that a table came from, unless it was in memory."""
    return Path(origin) if Path(origin).is_file() else None


def find_files(
    cells: Sequence[str], manifest: Path | None, pattern: str | None
) -> tuple[list[str], list[Mend]]:
    """The path of each cell. If most lead to no file, the error says which pattern would.

    Paths start from the manifest's folder, or with no manifest from the working folder.
    """
    finder, asked = _Finder(cells, manifest), pattern or AS_WRITTEN
    if not cells:
        return [], []
    plain = [asked, AS_WRITTEN]
    if manifest and (split := _SPLIT.search(manifest.stem.lower())):
        # The ids of test.csv may also be those of other images in train/.
        plain.insert(0, _SPLIT.sub(split[0], asked))
    if manifest and any("/" in cell or "\\" in cell for cell in finder.sample):
        plain += ["../" * steps + asked for steps in range(1, _DEPTH + 1)]
    if not (chosen := next(filter(finder.fits, plain), None)):
        finder.refuse_if_lost(asked)
        chosen = asked
    written = [finder.place(chosen, cell) for cell in cells]
    paths = [finder.find(path) or path for path in written]
    row = next((row for row, path in enumerate(paths) if path != written[row]), None)
    if row is None and (chosen == asked or not manifest):
        return list(map(str, paths)), []
    ending = "" if row is None or paths[row].suffix == written[row].suffix else paths[row].suffix
    mend = f'The paths were matched to the files with the pattern "{chosen}{ending}".'
    return list(map(str, paths)), [Mend(mend)]


def names_images(cells: Sequence[str], manifest: Path | None) -> bool:
    """Whether a column is likely to be a manifest's, by its suffixes or by the files nearby."""
    finder = _Finder(cells, manifest)
    suffixes = [Path(cell).suffix.lower() in IMAGE_SUFFIXES for cell in finder.sample]
    return 2 * sum(suffixes) > len(suffixes) or bool(manifest and any(finder.search(Path())))


class _Finder:
    def __init__(self, cells: Sequence[str], manifest: Path | None) -> None:
        self._origin, self._folder = manifest, manifest.parent if manifest else Path()
        self.sample = list(cells[:: math.ceil(len(cells) / _SAMPLE) or 1])
        self._listed: dict[Path, dict[str, list[Path]]] = {}

    def place(self, pattern: str, cell: str) -> Path:
        # A manifest that was written on Windows has backslashes.
        return self._folder / pattern.replace(AS_WRITTEN, cell).replace("\\", "/")

    def find(self, path: Path) -> Path | None:
        """The file, or the only one that the path can mean."""
        if os.path.isfile(path):  # noqa: PTH113 - Path.is_file raises for a name that is too long
            return path
        files = [other for other in self._match(path) if other.is_file()]
        return files[0] if len(files) == 1 else None

    def fits(self, pattern: str) -> bool:
        found = [self.find(self.place(pattern, cell)) for cell in self.sample]
        return 2 * sum(map(bool, found)) > len(found)

    def search(self, start: Path) -> Iterator[str]:
        """The patterns that fit, with a folder under `start` and perhaps a suffix."""
        for folder in islice(self._nearby(start), _MOST_FOLDERS):
            pattern = (folder / AS_WRITTEN).as_posix()
            paths = [self.place(pattern, cell) for cell in self.sample]
            added = {m.suffix for p in paths for m in self._match(p) if m.suffix != p.suffix}
            fitting = list(filter(self.fits, (pattern + suffix for suffix in sorted(added))))
            yield from fitting or filter(self.fits, [pattern])

    def refuse_if_lost(self, asked: str) -> None:
        """A few files that are missing are left to be listed with the damaged ones."""
        paths = [self.place(asked, cell) for cell in self.sample]
        starts = (Path(), Path("..")) if self._origin else ()
        patterns: list[str] = next(
            filter(None, (list(islice(self.search(s), 5)) for s in starts)), []
        )
        if not patterns and any(map(self.find, paths)):
            return
        lost = next(path for path in paths if not self.find(path))
        problem = f"names files that are not there: {lost} does not exist."
        advice = f'Say where they are with {_KEY}, as in "images/{{}}.png".'
        if patterns:
            choices = listing(f'"{pattern}"' for pattern in patterns)
            advice = f"They are found with {_KEY} = {'one of ' * (len(patterns) > 1)}{choices}."
        advice += " At a real site, give that to nucfl client."
        remedies = [Remedy("image_path", pattern) for pattern in patterns]
        prefix = f"{self._origin or 'The input'} "
        raise Stop(f"{problem} {advice}", "unreadable", _KEY, (), remedies, prefix).error()

    def _nearby(self, start: Path) -> Iterator[Path]:
        """This folder and those below it, relative to the manifest's, the nearest first."""
        level, name = [start], self._folder.resolve().name
        for _ in range(_DEPTH + 1):
            yield from level
            level = [
                folder / entry.name
                for folder in level[:_MOST_FOLDERS]
                for entry in _list(self._folder / folder)
                if entry.is_dir()
                and entry.name[0] != "."
                and folder / entry.name != Path("..", name)
            ]

    def _match(self, path: Path) -> list[Path]:
        """What has this name with an image's suffix added, or with its accents encoded anew."""
        folder = path.parent
        if folder not in self._listed:
            by_name = self._listed[folder] = defaultdict[str, list[Path]](list)
            is_there = os.path.isdir(folder) or folder == folder.parent  # noqa: PTH112
            for real in [folder] if is_there else self._match(folder):
                for entry in _list(real):
                    stem, suffix = os.path.splitext(name := _spell(entry.name))  # noqa: PTH122
                    for key in [name, stem] if suffix.lower() in IMAGE_SUFFIXES else [name]:
                        by_name[key].append(real / entry.name)
        return self._listed[folder].get(_spell(path.name), [])


def _list(folder: Path) -> list[os.DirEntry[str]]:
    """A folder that cannot be listed holds nothing that could be read."""
    with suppress(OSError), os.scandir(folder) as entries:
        return sorted(entries, key=lambda entry: entry.name)
    return []


def _spell(name: str) -> str:
    return unicodedata.normalize("NFC", readable_name(name))
