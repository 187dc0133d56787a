"""What reading a table found in the columns that are used, and whether its text is garbled."""

import re
from collections.abc import Iterator, Sequence, Set
from typing import TYPE_CHECKING

from nucfl.config.data import ReadOptions
from nucfl.data.checks import ParsedSource
from nucfl.data.dataset import NewDataset
from nucfl.data.findings import Finding, Remedy, Stop, raise_stops, unconfirmed
from nucfl.data.schema.naming import column_key, normalize_value
from nucfl.data.schema.schema import Schema

if TYPE_CHECKING:
    from nucfl.data.tables.table import Cells, Table

_ACCENTED = "\xc0-\xd6\xd8-\xf6\xf8-\xff"
_LOWER, _CONSONANT = "[a-z\xdf-\xf6\xf8-\xff]", "[b-df-hj-np-tv-xzB-DF-HJ-NP-TV-XZ]"
_LETTER = f"[A-Za-z{_ACCENTED}]"
_WORD = re.compile(r"[^\0-@\[-`{-\x7f\xa0]+")
# Another alphabet comes out as words of accented letters alone. The West has only a few of those.
_OTHER_ALPHABET = re.compile(f"[{_ACCENTED}\xd7\xf7\xa8\xb8\xb3\xbf]+")
_WESTERN_WORD = re.compile("(?i)[àáåäèéêóöøô\xd7÷³¿]|çà|þ[áæéíóú]|áð|æð|öð|ää")
# Another Latin code page comes out as symbols, capitals and stray consonants inside words.
_OTHER_LATIN = re.compile(
    f"{_LETTER}[\u20ac\u201a\u0192\u201e\u2020\u2021\u02c6\u2030\u2039\u203a\u02dc\u201d"
    f"\xa1-\xa5\xa7\xaf\xb9\xb3\xbe\xbf]+{_LETTER}|{_LETTER}[\u0192\u02c6\u02dc\xa1\xbe\xbf](?!C|F)|"
    f"{_LOWER}([\u0160\u017d\u0178\xa7]|\u0152(?!u))|{_CONSONANT}[\u0160\u0161\u0152\u017d\u0178]"
    f"({_CONSONANT}|$)|^[\u017d\u0178\u0192\u2020\u20ac\u02c6\xbe\xaf]{_CONSONANT}{_LOWER}|"
    # Mac Roman's í, ì, ñ and ó are quotation marks and dashes, so only common endings show them.
    "^[Ss][\u2019\u201c]$|[aeiu]\u2013[ao]s?$|i\u2014n$|[a-z]{2}[gr]\u2019a$"
)


def check_table(source: ParsedSource) -> Iterator[Finding]:
    if table := source.table:
        named = filter(None, (source.options.time, source.options.risk_column))
        yield from table.findings_in([*source.inputs, *filter(None, map(table.find, named))])
        ignored = set(source.ignored)
        read = [cells for cells in table.columns if cells not in ignored]
        found = [*_check_encoding(table, read, source.options)]
        yield from found or _check_partly_utf8(table, source.options)


def check_new_table(
    table: "Table", rows: NewDataset, options: ReadOptions, schema: Schema
) -> NewDataset:
    """The same for a model's new rows. Text that it learnt as garbled must stay garbled."""
    unused = {cells.position for cells in rows.unused}
    read = [cells for cells in table.columns if cells.position not in unused]
    known = {name for column in schema.columns for name in (column.name, *column.categories)}
    found = [*table.findings_in(read), *_check_encoding(table, read, options, known)]
    raise_stops(found := unconfirmed(found, options), table.origin, options)
    return rows.with_findings(*found)


def _check_encoding(
    table: "Table", read: Sequence["Cells"], options: ReadOptions, known: Set[str] = frozenset()
) -> Iterator[Stop]:
    """Nearly any bytes are Windows-1252 text, but those of another encoding are no Western words.

    It stops if most words with letters beyond ASCII are such, so a stray one stops nothing.
    """
    if table.encoding != "cp1252" or options.encoding:
        return
    texts = {cells: _texts_beyond_ascii(cells, known) for cells in table.columns}
    words = {w for own in texts.values() for t in own for w in _WORD.findall(t) if not w.isascii()}
    words = {word for word in words if not _holds_utf8(word)}  # those have a stop of their own
    foreign = {w for w in words if _OTHER_ALPHABET.fullmatch(w) and not _WESTERN_WORD.fullmatch(w)}
    odd = foreign | set(filter(_OTHER_LATIN.search, words))
    sound = [word for word in words - odd if word[1:] and re.search(f"[{_ACCENTED}]", word)]
    cells = next((cells for cells in read if texts[cells]), None)
    if len(odd) <= len(sound) or cells is None:
        return
    others = ["cp1251"] if 2 * len(foreign) > len(odd) else ["mac_roman", "cp1250", "cp850"]
    likeliest = max(others, key=lambda other: sum(_is_word(_recode(w, other)) for w in odd))
    example = max(sorted(odd), key=len)[:40]
    yield Stop(
        f"does not look like Windows-1252 text, in which it has {example!r}. In {likeliest} that "
        f"is {_recode(example, likeliest)!r}. Name its encoding in data.encoding, or save it as "
        "UTF-8.",
        "malformed",
        "data.encoding",
        remedies=[Remedy("encoding", likeliest)],
        prefix=f"{table.origin} ",
        is_root_cause=True,
        subject=cells.heading,
    )


def _check_partly_utf8(table: "Table", options: ReadOptions) -> Iterator[Stop]:
    """Rows of UTF-8 that were appended to a Windows-1252 file would give their own categories."""
    if table.encoding != "cp1252" or options.encoding:
        return
    texts = (text for cells in table.columns for text in _texts_beyond_ascii(cells, set()))
    if any(map(_holds_utf8, texts)):
        problem = "is only partly UTF-8 text. Save it as UTF-8, or set data.encoding."
        prefix = f"{table.origin} "
        yield Stop(problem, "malformed", "data.encoding", prefix=prefix, is_root_cause=True)


def _holds_utf8(text: str) -> bool:
    # A letter before a closing quotation mark can be valid UTF-8 by chance, in French and German.
    text = re.sub("\xa0[\xbb:;!?]|(?<=[\xdf\xc9])[^\0-\x7f]", " ", text)
    return not text.encode("cp1252", "ignore").decode(errors="ignore").isascii()


def _texts_beyond_ascii(cells: "Cells", known: Set[str]) -> list[str]:
    beyond = ~cells.matches("[\0-\x7f]*")
    texts = [cells.heading, *(cells.texts[beyond].tolist() if beyond.any() else ())]
    texts = [text for text in texts if not text.isascii()]
    return [t for t in texts if not known or known.isdisjoint((normalize_value(t), column_key(t)))]


def _recode(word: str, encoding: str) -> str:
    return word.encode("cp1252").decode(encoding, "replace")


def _is_word(text: str) -> bool:
    return text.isalpha() and (text[1:].islower() or text.isupper())
