"""What image files show of whose they are: their folders, their names and DICOM's patient."""

import re
import warnings
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import zip_longest
from pathlib import Path, PurePath

import numpy as np

from nucfl.data.dataset import Dataset
from nucfl.data.images import dicom, pictures
from nucfl.data.people.signs import BLANK, FEW_VALUES, Ids, Sign, Strength, count, read_ids
from nucfl.data.schema.naming import DATE, column_key, hash_ids

# The values of data.group that name no column.
FOLDER, FILE_NAME, DICOM_PATIENT = "folder", "filename", "PatientID"
_STUDY = "StudyInstanceUID"
_PERSON = re.compile(
    r"(?<![a-z])(patient|pat|pt|subject|subj|sub|participant|person|case|p)[-_ ]?\d+", re.I
)
# A file's name may start with a word for a person, or with a mere number, as 00000017_003.png does.
_STARTS: tuple[tuple[re.Pattern[str], Strength], ...] = (
    (_PERSON, "strong"),
    (re.compile(r"\D*\d+(?=[-_ ])"), "weak"),
)
_SHARD = re.compile(r"(images?|imgs?|batch|part|shard|chunk|fold|folder|dir|set)[-_ ]?\d+", re.I)


def file_signs(
    rows: Dataset, group: str | None, class_depth: int | None, is_known: bool = False
) -> Iterator[Sign]:
    """`rows.x` holds paths. `class_depth` counts the class folders above a patient's, and is None
    for a manifest. If a column `is_known` to name the patients, folders of any name do not."""
    paths, index = np.unique_inverse(np.asarray(rows.x))
    named = column_key(group or "")

    def sign(name: str, words: str, ids: Ids, strength: Strength | None) -> Iterator[Sign]:
        if named == column_key(name) and (ids != BLANK).any():
            yield Sign(name, words, ids[index], "named")
        elif strength and count(ids[ids != BLANK]) > 1:
            yield Sign(name, words, ids[index], strength)

    patients, studies = np.array([_read_header(Path(path)) for path in paths], object).T
    for found in sign(DICOM_PATIENT, "DICOM's PatientID", _read(patients), "strong"):
        is_known |= found.repeats
        yield found
    if not is_known:  # a study is one patient's, and often outlasts the removal of their id
        yield from sign(_STUDY, "a DICOM study", _read(studies), "strong")

    parts = [PurePath(path).parts for path in paths]
    if class_depth is not None:
        above = len(PurePath(rows.origin).parts) + class_depth
        parts = [own[above:] or own[-1:] for own in parts]
    levels = list(zip_longest(*(own[:-1] for own in parts), fillvalue=""))
    folders, strength = _choose_folders(levels, rows, index, is_known)
    if named == FOLDER and class_depth is not None:
        folders = levels[0] if levels else ()
    if folders:
        ids = np.where(np.array(folders) == "", BLANK, hash_ids(folders))
        yield from sign(FOLDER, "a folder", ids, strength)

    for pattern, strength in _STARTS:
        starts = [start[0] if (start := pattern.match(own[-1])) else "" for own in parts]
        if 2 * sum(map(bool, starts)) > len(starts):
            ids = _read(starts)
            fewest = 3 if strength == "strong" else FEW_VALUES
            is_sign = fewest < count(ids) < len(ids) and not is_known
            is_sign &= not _is_same(np.unique_inverse(ids)[1][index], rows.y)
            yield from sign(
                FILE_NAME, "the start of their file's name", ids, strength if is_sign else None
            )
            return


def _choose_folders(
    levels: Sequence[Sequence[str]], rows: Dataset, index: Ids, is_known: bool
) -> tuple[Sequence[str], Strength | None]:
    """The outermost level of folders that looks most like patients', and how much it does."""
    best: tuple[tuple[bool, ...], Sequence[str], Strength | None] = ((), (), None)
    for folders in levels:
        names = set(folders) - {""}
        if len(names) < 2 or 2 * folders.count("") > len(folders):
            continue
        places = np.unique_inverse(np.array(folders))[1][index]
        if any(_is_same(places, other) for other in (rows.y, rows.site_ids) if other is not None):
            continue
        is_many, is_worded = len(names) > FEW_VALUES, all(map(_PERSON.search, names))
        is_numbered = all(re.search(r"\d", n) and not re.fullmatch(DATE, n) for n in names)
        strength: Strength | None = None
        if len(names) > 3 and is_worded:
            strength = "strong"
        elif is_known or all(map(_SHARD.fullmatch, names)):
            strength = "faint" if is_many and not is_known else None
        elif len(names) > 3:
            strength = "strong" if is_many and is_numbered else "weak"
        rank = (strength == "strong", strength == "weak", is_many)
        best = max(best, (rank, folders, strength), key=lambda each: each[0])
    return best[1:]


def _is_same(first: Ids, second: Ids) -> bool:
    """Whether two ways to divide the rows agree, as a manifest's folders and its classes may."""
    return count(first) == count(second) == count(first * (second.max() + 2) + second + 1)


def _read(texts: Sequence[str]) -> Ids:
    distinct, index = np.unique_inverse(np.array(texts, str))
    return read_ids(distinct.tolist())[index]


def _read_header(path: Path) -> tuple[str, str]:
    """Decoding lists the files that cannot be read, and asks for pydicom, so neither stops this."""
    if path.suffix.lower() in pictures.SUFFIXES:
        return "", ""
    # pydicom warns of header values that break the standard, and quotes them.
    with suppress(Exception), warnings.catch_warnings(action="ignore"):
        if dicom.is_dicom_file(path):
            import pydicom

            tags = [DICOM_PATIENT, _STUDY]
            header = pydicom.dcmread(path, stop_before_pixels=True, force=True, specific_tags=tags)
            return str(header.get(DICOM_PATIENT) or ""), str(header.get(_STUDY) or "")
    return "", ""
