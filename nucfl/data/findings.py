"""What can be found wrong with data, and how it is told.

A finding's type is its ending: `Mend`, `Stop` or `Note`. All three have the same fields, so a check
changes its ending by changing the type. Messages stay at the site, and only a `Fault` may leave.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import tomli_w

from nucfl.config.data import EVERY_INPUT, ReadOptions
from nucfl.config.given import TRAINING_ROWS
from nucfl.data.schema.naming import column_key, is_listed
from nucfl.errors import Fault, InputError, NeedsSettingsError

_ENTRY_DEPTH = {"map": 2, "site_map": 3}


class Remedy(NamedTuple):
    """A key of [data], or the path to one inside a table, and its value.

    A list or a table is added to what the config has there.
    """

    key: str | tuple[str, ...]
    value: Any


class Correction(NamedTuple):
    """As a remedy's value, it replaces one name in the config's list."""

    wrong: str
    right: str


@dataclass(frozen=True)
class Finding:
    message: str
    code: str = "unusable"
    key: str | None = None  # the setting whose other values may settle it
    columns: tuple[int, ...] = ()  # positions in the table, from 1
    remedies: Sequence[Remedy] = ()  # alternatives, the likeliest first
    # The start of the sentence, which names the file. A list of one file's findings leaves it out.
    prefix: str = ""
    # Whether it causes the source's other findings, which are then not worth listing.
    is_root_cause: bool = False
    # The name that settles it in data.confirm. A rule that guards privacy has none.
    subject: str | None = None
    # If every file of the study has this, the study is at fault, and this replaces `remedies`.
    study_remedy: Remedy | None = None

    def __str__(self) -> str:
        return self.prefix + self.message

    def about(self, origin: str) -> str:
        """The whole sentence, which begins with `origin` unless it names its own file."""
        return (self.prefix or f"{origin}: ") + self.message


class Mend(Finding):
    """One reading is plainly right, and it was taken."""


class Note(Finding):
    """The result is still right. The message names columns and counts, but quotes no cell."""


class Stop(Finding):
    """The result would be wrong, and only a person knows which reading is right."""

    def error(self) -> "DataError":
        fault = Fault(self.code, self.key, self.columns)
        error = (_SettingsError if self.key else DataError)(str(self), public=fault)
        error.stop = self
        return error


class DataError(InputError):
    """A `Stop` that is raised, because reading cannot go on past it."""

    stop: Stop
    causes: Sequence[Stop] = ()  # the stops that it lists, if `raise_stops` made it
    origin: str  # and the source that they are about


class _SettingsError(DataError, NeedsSettingsError):
    pass


class UnusableImageError(ValueError):
    """One file cannot serve as an image. The message follows the file's name in a list."""


def data_error(
    code: str, message: str, key: str | None = None, *, origin: object = None
) -> DataError:
    """With `origin`, the message is a predicate such as "has no rows.", and follows that name."""
    return Stop(message, code, key, prefix=f"{origin} " if origin else "").error()


def trained_on_error(evidence: str) -> DataError:
    return data_error(
        "trained-on",
        f"{evidence} A model does too well on the rows that it was trained on, so this would be no "
        "validation. Give the sites other rows. If these are other people, or that is what you "
        f'want, say so under [data]: confirm = ["{TRAINING_ROWS}"]',
        "data.confirm",
    )


def malformed(origin: object, problem: str, key: str | None = None) -> DataError:
    return data_error("malformed", problem, key, origin=origin)


def does_not_fit(origin: object, problem: str) -> DataError:
    """The data is sound, but the agreed schema cannot hold it."""
    return data_error("does-not-fit", problem, origin=origin)


def too_large(origin: object, limit: str, key: str | None = None) -> DataError:
    problem = f"is past the limit of {limit}. Use a part of it."
    return data_error("unusable", problem, key, origin=origin)


@contextmanager
def collecting(findings: list[Finding]) -> Iterator[None]:
    """A stop ends the block and joins `findings`, so that one error can list every bad column."""
    try:
        yield
    except DataError as error:
        findings.append(error.stop)


def is_confirmed(name: str, options: ReadOptions) -> bool:
    return EVERY_INPUT in options.confirm or is_listed(column_key(name), options.confirm)


def unconfirmed(findings: Iterable[Finding], options: ReadOptions) -> list[Finding]:
    return [f for f in findings if f.subject is None or not is_confirmed(f.subject, options)]


def raise_stops(
    findings: Iterable[Finding], origin: str, options: ReadOptions | None = None
) -> None:
    """Raise one error that lists the stops, with the config lines that would settle them."""
    if not (stops := _choose_stops(findings)):
        return
    # Settings can settle the source only if they can settle every stop.
    first = next((stop for stop in stops if stop.key is None), stops[0])
    columns = tuple(sorted({column for stop in stops for column in stop.columns}))
    message = list_stops(stops, origin, options or ReadOptions())
    error = Stop(message, first.code, first.key, columns).error()
    error.causes, error.origin = stops, origin
    raise error


def list_stops(
    findings: Iterable[Finding], origin: str, options: ReadOptions, most: int | None = None
) -> str:
    stops = _choose_stops(findings)
    return "\n".join([*_word_problems(stops, origin, most), *word_remedies(stops, options)])


def _word_problems(stops: Sequence[Stop], origin: str, most: int | None = None) -> list[str]:
    # The stops of several columns may share one message.
    told = list(dict.fromkeys(stop.message for stop in stops))
    if len(told) == 1:
        lines = [stops[0].about(origin)]
    else:
        lines = [f"{origin} has {len(told)} problems:", *(f"- {text}" for text in told[:most])]
        lines += [f"- {len(told) - most} more."] if most and len(told) > most else []
    return lines


def merge_errors(errors: Mapping[str | None, InputError], files: int, options: ReadOptions) -> str:
    """The problems of each site's file, and one block of settings for them all."""
    problems, stops = [], []
    for site, error in errors.items():
        if not (isinstance(error, DataError) and error.causes):
            problems.append(str(error))
            continue
        problems.append("\n".join(_word_problems(error.causes, error.origin)))
        locate = options.for_site(site).locate
        for stop in error.causes:
            located = [Remedy(locate(_as_path(key)), value) for key, value in stop.remedies]
            stops.append(replace(stop, remedies=located))
    return "\n".join([*dict.fromkeys(problems), *word_remedies(blame_study(stops, files), options)])


def blame_study(stops: Sequence[Stop], files: int) -> list[Stop]:
    """`stops` are those of all the study's files, and `files` is their number."""
    shared = [stop.study_remedy for stop in stops]
    return [
        replace(stop, remedies=[own]) if own and shared.count(own) == files else stop
        for stop, own in zip(stops, shared, strict=True)
    ]


def _as_path(key: str | tuple[str, ...]) -> tuple[str, ...]:
    return (key,) if isinstance(key, str) else key


def _choose_stops(findings: Iterable[Finding]) -> list[Stop]:
    stops = [finding for finding in findings if isinstance(finding, Stop)]
    stops = [stop for stop in stops if stop.is_root_cause] or stops
    # A column's later stops mostly follow from its first, so only that one is told.
    first_of: dict[object, Stop] = {}
    for stop in sorted(stops, key=lambda stop: stop.columns):
        first_of.setdefault(stop.columns or stop.message, stop)
    return list(first_of.values())


def word_remedies(stops: Sequence[Stop], options: ReadOptions) -> list[str]:
    """The lines to paste. They never confirm a column, since that must be a person's own choice."""
    lines = []
    if settings := choose_remedies(stops, options):
        lines += ["If these settings say what you mean, put them in the config:", "", "[data]"]
        lines += [as_line(key, v) for key, v in settings.items()]
    if subjects := [stop.subject for stop in stops if stop.subject]:
        names = as_toml(list(dict.fromkeys([*options.confirm, *subjects])))
        # As a comment, it does nothing if it is pasted with the rest.
        if settings:
            return [*lines, f"# Or, if they are right as they are: confirm = {names}"]
        lines.append(f"If they are right as they are, say so under [data]: confirm = {names}")
    return lines


def choose_remedies(stops: Iterable[Stop], options: ReadOptions) -> dict[tuple[str, ...], Any]:
    """Each stop's first remedy whose key is free. A list is given whole, to replace the old one."""
    settings: dict[tuple[str, ...], Any] = {}
    given = options.model_dump(by_alias=True, exclude_defaults=True)
    for stop in stops:
        for key, value in stop.remedies:
            path = options.locate(_as_path(key))
            if isinstance(value, Mapping) and len(path) == _ENTRY_DEPTH.get(path[0]):
                # TOML cannot add a key to an inline table, so each of an entry's gets its own line.
                for name, own in value.items():
                    settings[*path, name] = _add(settings, given, (*path, name), own)
                break
            rivals = {("image",), ("text",)} if key in ("image", "text") else {path}
            if isinstance(value, list | Mapping | Correction) or not rivals & settings.keys():
                settings[path] = _add(settings, given, path, value)
                break
    return settings


def _add(settings: Mapping[Any, Any], given: Any, path: tuple[str, ...], value: Any) -> Any:
    held = settings.get(path, _look_up(given, path))
    if isinstance(value, Correction):
        wrong = column_key(value.wrong)
        return list(dict.fromkeys(value.right if column_key(n) == wrong else n for n in held))
    if isinstance(value, list):
        return list(dict.fromkeys([*(held or []), *value]))
    return {**(held or {}), **value} if isinstance(value, Mapping) else value


def _look_up(values: Any, path: Sequence[str]) -> Any:
    return _look_up(values.get(path[0]), path[1:]) if path and values else values


def as_line(path: Sequence[str], value: Any) -> str:
    return f"{as_key(path)} = {as_toml(value)}"


def as_key(path: Sequence[str]) -> str:
    return ".".join(tomli_w.dumps({name: 0}).rpartition(" = ")[0] for name in path)


def as_toml(value: Any) -> str:
    """A list or a table stays on one line, where tomli-w would give each item its own."""
    if isinstance(value, list):
        return f"[{', '.join(map(as_toml, value))}]"
    if isinstance(value, Mapping):
        return f"{{ {', '.join(f'{as_key([k])} = {as_toml(v)}' for k, v in value.items())} }}"
    return tomli_w.dumps({"": value}).partition(" = ")[2].strip()
