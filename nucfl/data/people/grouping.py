"""The one place where a source's signs become its groups, or a question for its owner."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TypeVar

import numpy as np

from nucfl.config.data import NO_GROUP, ReadOptions
from nucfl.config.policy import FEWEST_PEOPLE
from nucfl.data.arrays import NamedArrays
from nucfl.data.checks import ParsedSource
from nucfl.data.dataset import UNLABELLED, Dataset, NewDataset
from nucfl.data.findings import Finding, Mend, Remedy, Stop, is_confirmed, malformed
from nucfl.data.images.folders import ImageFolder
from nucfl.data.people import columns, files
from nucfl.data.people.copies import RowHashes, count_copies, find_near_copies
from nucfl.data.people.likeness import find_ids
from nucfl.data.people.signs import BLANK, FEW_VALUES, Ids, Sign, as_groups, count, join
from nucfl.data.schema.naming import column_key
from nucfl.errors import InputError, suggestion

Rows = TypeVar("Rows", bound=Dataset)

COPIES = "copies"  # the name of that sign in data.confirm
_NO_PEOPLE = f'If the rows are independent, set data.group = "{NO_GROUP}".'
_PLAINLY_COPIED = 0.02  # of the rows. Fewer are slips, and no reason to stop a private run


def read_signs(source: ParsedSource, split: str) -> list[Sign]:
    rows, group, signs = source.dataset, source.options.named_group, list[Sign]()
    if source.table:
        signs += columns.table_signs(source)
        if source.risks:
            # Nothing can learn a patient by heart, so a doubt counts only for the floors.
            signs = [replace(s, strength="faint") if s.strength == "weak" else s for s in signs]
        elif not _is_settled(signs):
            signs[:0] = columns.alike_signs(source)
    elif source.arrays:
        signs += columns.array_signs(
            source.arrays, split, len(rows), source.options, source.own.named_group
        )
    return _add_other_signs(signs, rows, group, None if source.table else 1)


def _add_other_signs(
    signs: list[Sign], rows: Dataset, group: str | None, class_depth: int | None
) -> list[Sign]:
    if group and rows.groups is not None:  # the reader of arrays has found it
        signs = [Sign(group, f"a value of {group}", rows.groups, "named"), *signs]
    if rows.kind == "images" and len(rows):
        sure = [sign for sign in signs if sign.strength in ("named", "strong")]
        is_known = any(columns.names_person(column_key(sign.name)) for sign in sure)
        signs += files.file_signs(
            rows, None if _find_named(signs) else group, class_depth, is_known
        )
    return signs


def _find_named(signs: Sequence[Sign]) -> Sign | None:
    return next((sign for sign in signs if sign.strength == "named"), None)


def _find_strong(signs: Sequence[Sign]) -> list[Sign]:
    """One value for all rows is a placeholder, or one person's device."""
    return [sign for sign in signs if sign.strength == "strong" and sign.count > 1]


def _is_settled(signs: Sequence[Sign]) -> bool:
    """Whether the source names its people so plainly that weaker signs must be of other things."""
    named = _find_named(signs)
    return bool(named and columns.names_person(column_key(named.name))) or any(
        sign.repeats or columns.names_patient(column_key(sign.name)) for sign in _find_strong(signs)
    )


def _find_doubt(signs: Sequence[Sign], options: ReadOptions) -> Sign | None:
    weak = [] if _is_settled(signs) else [s for s in signs if s.strength == "weak" and s.repeats]
    return next((sign for sign in weak if not is_confirmed(sign.name, options)), None)


def _word_sign(sign: Sign) -> str:
    return f"rows that share {sign.words} ({sign.count:,} values in {len(sign.ids):,} rows)"


def check_groups(source: ParsedSource) -> Iterator[Finding]:
    """The readers pass over a data.group that is not there, because a test set needs none."""
    options, rows, named = source.options, source.dataset, _find_named(source.signs)
    prefix = f"{rows.origin} "
    if not options.group:
        if sign := _find_doubt(source.signs, options):
            yield Stop(
                f"has {_word_sign(sign)}. If those are one patient's, a split would part them, and "
                f'every metric would look too good: set data.group = "{sign.name}".'
                f"{columns.word_other_roles(sign.name, options)} {_NO_PEOPLE}",
                key="data.group",
                columns=sign.columns,
                remedies=[Remedy("group", sign.name)],
                prefix=prefix,
                subject=sign.name,
            )
    elif not (group := options.named_group):
        return
    elif named and options.is_private and (blank := np.count_nonzero(named.ids == BLANK)):
        problem = f"has {blank:,} rows that {group} does not name, and a private run must know"
        advice = "whose each row is. Fill them in, or remove those rows."
        yield Stop(f"{problem} {advice}", "bad-values", "data.group", prefix=prefix)
    elif named and not (source.table or source.arrays) and group == files.FOLDER:
        for path in np.asarray(rows.x)[named.ids == BLANK][:1]:
            problem = "lies in no subfolder of its class, so data.group cannot tell whose it is."
            yield malformed(path, problem, "data.group").stop
    elif not named and source.table:
        yield source.table.lacks_column(group, "data.group").stop
    elif not named and source.arrays:
        hint = suggestion(group, source.arrays.loaders)
        problem = f"has no array {group}, which data.group names. {hint}"
        yield Stop(problem, "missing-column", "data.group", prefix=prefix)
    elif not named:
        yield malformed(
            rows.origin,
            f'has no images that data.group = "{group}" can place. For image folders it is '
            f'"{files.FOLDER}" (the one under each class), "{files.FILE_NAME}" (a start such as '
            f'patient17), "{files.DICOM_PATIENT}" (in DICOM files) or "{NO_GROUP}".',
            "data.group",
        ).stop


def group_rows(source: ParsedSource, rows: Dataset, is_test: bool) -> Dataset:
    """`rows` are the source's, finished. A test set is not split, so nothing in it stops a run."""
    options, signs = source.options, source.signs
    is_listed_twice = bool(options.image) and count(np.asarray(source.dataset.x)) < len(rows)
    rows, added = _join_signs(rows, signs, options, is_listed_twice)
    if is_test:
        return rows
    if added and options.is_private:
        rows = _keep_private_unit(rows, _find_named(signs), added[0], options)
    elif added:
        assert rows.groups is not None
        shared = " or ".join(sign.words for sign in added)
        if 2 * (most := np.unique_counts(rows.groups).counts.max()) > len(rows):
            raise Stop(
                f"has rows that share {shared}, which makes one patient of {most:,} of its "
                f"{len(rows):,} rows. Name the true patient in data.group. {_NO_PEOPLE}",
                key="data.group",
                prefix=f"{rows.origin} ",
            ).error()
        rows = rows.with_findings(
            Mend(
                f"Rows that share {shared} stay on one side of every split "
                f"({len(rows):,} rows in {count(rows.groups):,} groups). {_NO_PEOPLE}"
            )
        )
    return replace(rows, patients=_find_patients(rows, signs))


def _keep_private_unit(
    rows: Dataset, named: Sign | None, sign: Sign, options: ReadOptions
) -> Dataset:
    """The unit that epsilon protects is agreed beforehand, and cannot follow from the rows.

    The server learns of a stop for free, so a few slips do not bring one.
    """
    assert rows.groups is not None
    if (named.count if named else len(rows)) - count(rows.groups) < FEWEST_PEOPLE:
        ids, words = (named.ids, (named.words,)) if named else (None, ())
        return replace(rows, groups=ids, ids=ids, grouped_by=words)
    unit = f"value of {options.group}" if options.group else "row"
    name = (options.image or options.text) if sign.name == COPIES else sign.name
    advice = f'Set data.group = "{name}".' if name else "Remove the copies, or set data.group."
    other = f'If not, add "{sign.name}" to data.confirm.' if options.group else _NO_PEOPLE
    raise Stop(
        f"has {_word_sign(sign)}, which seem to be one person's. A private run would protect each "
        f"{unit}, and so not that person. {advice} {other}",
        key="data.group",
        prefix=f"{rows.origin} ",
    ).error()


def _join_signs(
    rows: Rows, signs: Sequence[Sign], options: ReadOptions, is_listed_twice: bool = False
) -> tuple[Rows, list[Sign]]:
    """The rows with their groups, and the signs that joined rows without being asked to."""
    if options.group == NO_GROUP:
        return rows, []
    named = _find_named(signs)
    strong = [s for s in _find_strong(signs) if not (named and is_confirmed(s.name, options))]
    if any(sign.repeats for sign in strong):  # a number for each row must not hide the patient's
        strong.sort(key=lambda sign: not columns.names_patient(column_key(sign.name)))
        strong = [s for s in strong if s.repeats or columns.names_patient(column_key(s.name))]
    hashes, first = RowHashes(rows), named or next(iter(strong), None)
    owners = np.where(first.ids == BLANK, hashes.singles(), first.ids) if first else None
    added = [first] if first and not named and first.repeats else []

    def add(sign: Sign) -> None:
        nonlocal owners
        before = hashes.singles() if owners is None else owners
        if count(joined := join(before, sign.ids)) < count(before):
            owners = joined
            added.append(sign)

    for sign in strong:
        if sign is not first:
            add(sign)
    if not is_confirmed(COPIES, options) and not (named and options.is_private):
        apart = np.arange(len(rows)) if owners is None else owners
        copies = hashes.ids if is_listed_twice else hashes.copies(apart)
        least = _PLAINLY_COPIED * len(rows) * options.is_private
        if copies is not None and count_copies(copies) >= least:
            words = "an image" if rows.kind == "images" else "all their inputs"
            add(Sign(COPIES, "a text" if options.text else words, copies, "strong"))
        if first is None and (copies := find_near_copies(rows, apart)) is not None:
            add(Sign(COPIES, "nearly all their inputs", copies, "strong"))
    if owners is None or (options.is_private and not (named or added)):
        return rows, []
    known_by = tuple(dict.fromkeys(s.words for s in filter(None, (named, *added))))
    groups, ids = as_groups(owners) if known_by else None, first.ids if first else None
    return replace(rows, groups=groups, ids=ids, grouped_by=known_by), added


def _find_patients(rows: Dataset, signs: Sequence[Sign]) -> Ids | None:
    """Whose each row is, if the source shows that and the groups do not keep their rows together.

    The floors count people, and a server must not undo them by naming no group, or another one.
    """
    apart = np.arange(len(rows)) if rows.groups is None else rows.groups
    # An array is no input, so even a few values under such a name are people.
    fewest = 0 if rows.kind == "array" and rows.x.dtype != object else FEW_VALUES
    signs = [sign for sign in signs if sign.strength != "strong" or sign.count > fewest]
    people = [s for s in signs if s.strength in ("own", "strong") and s.repeats]
    if not people and not _is_settled(signs):
        others = (s for s in signs if s.strength in ("weak", "faint") and s.repeats)
        people = [s for s in others if FEW_VALUES < s.count < count(apart)][:1]
    if not people:
        return None
    patients = np.where(people[0].ids == BLANK, np.arange(len(rows)), people[0].ids)
    for sign in people[1:]:
        patients = join(patients, sign.ids)
    is_parted = rows.groups is None or count(join(apart, patients)) < count(apart)
    return patients if is_parted else None


def group_new_rows(rows: NewDataset, options: ReadOptions, source: object = None) -> NewDataset:
    """For `adapt` and `monitor`, whose guarantees and alarms take each person once."""
    if options.group == NO_GROUP or not len(rows):
        return rows
    signs, group = list[Sign](), options.named_group
    if isinstance(source, NamedArrays):
        # A writer is a site in training, but here a few writers' rows would count as many people's.
        split = "test" if source.has("test") else "train"
        signs += columns.array_signs(source, split, len(rows), options, also="writer")
    roles = {column_key(name) for name in (*options.outcome_columns, options.site_column) if name}
    for cells in rows.unused:
        if group and cells.name == column_key(group):
            signs.append(columns.column_sign(cells, "named"))
        elif cells.name not in roles and (strength := columns.rate(cells)):
            signs.append(columns.column_sign(cells, strength))
    depth = int((rows.y != UNLABELLED).any()) if isinstance(source, ImageFolder) else None
    signs = _add_other_signs(signs, rows, group, depth)
    if rows.kind == "table" and not _is_settled(signs):
        unread = [cells for cells in rows.unused if cells.name not in roles]
        if found := find_ids(unread, np.asarray(rows.x)):
            signs.insert(0, columns.column_sign(found, "weak"))
    if not _find_named(signs) and (sign := _find_doubt(signs, options)):
        raise InputError(
            f"{rows.origin} has {_word_sign(sign)}. If those are one patient's, they must count "
            f"once: add --set data.group={sign.name}. If not, add --set data.group={NO_GROUP}."
        )
    is_listed_twice = rows.kind == "images" and count(np.asarray(rows.x)) < len(rows)
    rows, added = _join_signs(rows, signs, options, is_listed_twice)
    rows = replace(rows, has_named_groups=bool(_find_named(signs)))
    if not added:
        return rows
    shared = " or ".join(sign.words for sign in added)
    advice = f"If they are independent, add --set data.group={NO_GROUP}."
    return rows.with_findings(Mend(f"Rows that share {shared} count as one patient's. {advice}"))
