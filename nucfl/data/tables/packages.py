"""The files of Stata, SAS and SPSS. pyreadstat reads them, and their columns become a CSV's."""

import io
import re
import subprocess
import sys
import warnings
from collections.abc import Iterable, Mapping
from datetime import timedelta
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
from numpy.typing import NDArray

from nucfl.config.data import ReadOptions
from nucfl.data.findings import DataError, Finding, malformed
from nucfl.data.schema.schema import Schema
from nucfl.data.tables.table import MAX_CELLS, Cells, Table, check_size, decode_table_text
from nucfl.data.tables.value_labels import apply_labels

Floats = NDArray[np.float64]
Clock = tuple[str | None, float, str]  # the start, step and unit of a count of time


class Format(NamedTuple):
    name: str
    start: bytes  # a pattern for the file's first bytes
    reader: str  # in pyreadstat
    knows_encoding: bool = True


FORMATS = (
    Format("a Stata file", rb"<stata_dta><header><release>117", "read_dta", False),
    Format("a Stata file", rb"<stata_dta>", "read_dta"),
    Format("a Stata file", rb"[\x68-\x73][\x01\x02]\x01", "read_dta", False),
    Format("a SAS file", rb"\0{12}\xc2\xea\x81\x60", "read_sas7bdat"),
    Format("a SAS transport file", rb"HEADER RECORD\*{7}LIB", "read_xport", False),
    Format("an SPSS file", rb"\$FL[23]", "read_sav"),
    Format("an SPSS portable file", rb"(?s).{456,470}SPSSPORT", "read_por"),
)
_CATALOG = Format("a SAS catalog of labels", b"", "read_sas7bcat")
# pyreadstat raises these where a damaged field becomes a text, a date or a size.
_BAD_FIELD = (ValueError, OverflowError, LookupError, TypeError, OSError)
_MOST_ROWS_PER_BYTE = 1100  # more than zlib can pack
# Each byte is one character of it, so a text that is read this way can be decoded afterwards.
_BYTES = "ISO-8859-1"
_SAS_DATES = (
    "DATE|DAY|DOWNAME|(DDMMYY|MMDDYY|YYMMDD|MMYY|YYMM|YYQR?)[BCDNPS]?|JULDAY|JULIAN|MONNAME|MONTH|"
    "MONYY|YYMON|QTRR?|WEEKDAT[EX]|WEEKDAY|WEEK[UVW]|WORDDAT[EX]|YEAR|(IS|[BE])8601DA|NLDATE[A-Z]*|"
    "EURDF(DD|DE|DN|DWN|MN|MY|WDX|WKX)"
)
_SAS_MOMENTS = (
    "DATETIME|DATEAMPM|MDYAMPM|DT(DATE|MONYY|WKDATX|YEAR|YYQC)|(IS|[BE])8601D[NTXZ]|NLDATM[A-Z]*"
)
_SAS_TIMES = "TIME|TIMEAMPM|TOD|HHMM|HOUR|MMSS|(IS|[BE])8601(T[MXZ]|LZ)|NLTIM[A-Z]*"
# Only its display format says that a number is a time. A duration has no start.
_SAS_CLOCKS = {
    _SAS_DATES: ("1960", 1, "D"),
    _SAS_MOMENTS: ("1960", 1, "s"),
    _SAS_TIMES: (None, 1, "s"),
}
_SPSS_CLOCKS = {
    "[AEJS]?DATE|MOYR|QYR|WKYR|DATETIME|YMDHMS": ("1582-10-14", 1, "s"),
    "[DM]?TIME": (None, 1, "s"),
}
_STATA_CLOCKS = {
    "%-?t?d.*": ("1960", 1, "D"),
    "%-?t[cC].*": ("1960", 1, "ms"),
    "%-?tw.*": ("1960", 365.2425 / 52, "D"),
    "%-?tm.*": ("1960", 1, "M"),
    "%-?tq.*": ("1960", 3, "M"),
    "%-?th.*": ("1960", 6, "M"),
}
_CLOCKS: dict[str, Mapping[str, Clock]] = {
    **dict.fromkeys(("read_sas7bdat", "read_xport"), _SAS_CLOCKS),
    **dict.fromkeys(("read_sav", "read_por"), _SPSS_CLOCKS),
    "read_dta": _STATA_CLOCKS,
}


def read_package(
    content: bytes, path: Path, form: Format, options: ReadOptions, schema: Schema | None
) -> Table:
    """With `schema`, a labelled column is read as that model knows it: by label or by code."""
    # A portable file has a character table of its own, and pyreadstat takes no encoding for it.
    as_bytes = form.reader != "read_por" and bool(options.encoding or not form.knows_encoding)
    arguments = {"encoding": _BYTES} if as_bytes else {}
    frame, meta = _load(content, path, form, arguments)
    sets, set_names = meta.value_labels, meta.variable_to_label
    if _CLOCKS[form.reader] is _SAS_CLOCKS and set_names and (catalog := _find_catalog(path)):
        _, found = _call(_CATALOG, catalog.read_bytes(), catalog, **arguments)
        sets = {_bare(name): labels for name, labels in found.value_labels.items()}
        set_names = {name: _bare(label) for name, label in set_names.items()}
    types = meta.readstat_variable_types
    words = {name: frame[name].dropna().unique() for name in frame if types[name] == "string"}
    named = [text for labels in sets.values() for pair in labels.items() for text in pair]
    texts = chain(frame.columns, named, *words.values()) if as_bytes else ()
    decoded, encoding = _decode(texts, path, options.encoding)
    coded, columns, findings = [], [], list[Finding]()
    for position, (name, values) in enumerate(frame.items(), start=1):
        if name in words:
            values = values.map(lambda text: decoded.get(text, text)).astype("str")
        elif clock := _find_clock(form, meta.original_variable_types[name]):
            values = _write_times(values.to_numpy(np.float64), *clock)
        else:
            values = _as_written(values.to_numpy(np.float64), types[name] == "float")
        coded.append(cells := Cells.of(decoded.get(name, name), position, values))
        if own := sets.get(set_names.get(name)):
            labels = {decoded.get(code, code): decoded.get(t, t) for code, t in own.items()}
            cells = apply_labels(cells, labels, options, schema, findings)
        columns.append(cells)
    lines = np.arange(1, len(frame) + 1)
    return Table(str(path), columns, lines, encoding=encoding, findings=findings, coded=coded)


def _load(content: bytes, path: Path, form: Format, arguments: dict[str, Any]) -> tuple[Any, Any]:
    """The rows and their description. Missing values of every kind come as NaN."""
    # These two do not count their rows, so only their endings show that they are whole.
    if form.reader == "read_xport" and len(content) % 80:
        raise _damaged(path, form)
    if form.reader == "read_por" and not content.rstrip(b"\x1a\r\n ").endswith(b"Z"):
        raise _damaged(path, form)
    if form.reader == "read_xport" and content.count(b"HEADER RECORD*******MEMB") > 1:
        raise malformed(path, "holds several data sets. Export the one to read by itself.")
    _, meta = _call(form, content, path, metadataonly=True, **arguments)
    rows, width = meta.number_rows or 0, meta.number_columns
    if not width or None in meta.column_names or rows > _MOST_ROWS_PER_BYTE * len(content):
        raise _damaged(path, form)
    check_size(str(path), rows, width)
    most = 0 if rows else MAX_CELLS // width + 1
    frame, meta = _call(
        form, content, path, row_limit=most, disable_datetime_conversion=True, **arguments
    )
    check_size(str(path), *frame.shape)
    if len(frame) < rows:
        raise _damaged(path, form)
    return frame, meta


def _call(form: Format, content: bytes, path: Path, **arguments: Any) -> tuple[Any, Any]:
    import pyreadstat

    if arguments.get("metadataonly", form is _CATALOG) and _crashes(form, content):
        raise _damaged(path, form)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("error", "column .* is duplicated")
            frame, meta = getattr(pyreadstat, form.reader)(io.BytesIO(content), **arguments)
    except UserWarning as error:
        raise malformed(path, "has two columns of one name. Rename or remove one.") from error
    except (pyreadstat.ReadstatError, pyreadstat.PyreadstatError, *_BAD_FIELD) as error:
        if isinstance(error, UnicodeError) or re.search("encoding|character set", str(error)):
            problem = f"is {form.name} whose text is damaged, or not in the encoding that it names."
            advice = "Name the true one in data.encoding."
            raise malformed(path, f"{problem} {advice}", "data.encoding") from error
        raise _damaged(path, form) from error
    return frame, meta


def _crashes(form: Format, content: bytes) -> bool:
    """Some damaged descriptions of columns crash pyreadstat, so another process tries them first.

    An ordinary error there ends it with status 1, and is met again by the real call.
    """
    only = "" if form is _CATALOG else ", metadataonly=True"
    call = (
        f"pyreadstat.{form.reader}(io.BytesIO(sys.stdin.buffer.read()), output_format='dict'{only})"
    )
    command = [sys.executable, "-P", "-c", f"import io, sys, pyreadstat; {call}"]
    status = subprocess.run(command, input=content, capture_output=True, check=False).returncode
    if status == -9:  # the system's way to end a process when memory runs out
        raise MemoryError
    return status not in (0, 1)


def _damaged(path: Path, form: Format) -> DataError:
    advice = "Fetch it again, or save it as CSV."
    return malformed(path, f"is {form.name}, but is damaged or cut short. {advice}")


def _find_catalog(path: Path) -> Path | None:
    """SAS keeps labels in a file of their own: one of the same name, or the folder's `formats`."""
    beside = {file.name.lower(): file for file in path.parent.iterdir() if file.is_file()}
    stem = path.name.lower().partition(".")[0]
    return beside.get(f"{stem}.sas7bcat") or beside.get("formats.sas7bcat")


def _decode(
    texts: Iterable[object], path: Path, encoding: str | None
) -> tuple[dict[Any, str], str | None]:
    """What each text that was read as bytes says, and their encoding, found as a CSV's is."""
    coded = sorted({text for text in texts if isinstance(text, str) and not text.isascii()})
    if not coded:
        return {}, None
    # pyreadstat leaves Stata's long strings out of any conversion, so they are text already.
    coded = [text for text in coded if max(text) <= "\xff"]
    found = decode_table_text("\0".join(coded).encode(_BYTES), path, encoding)
    return dict(zip(coded, str(found).split("\0"), strict=False)), found.encoding


def _bare(display: str) -> str:
    """A format's name without its width, so DATE for date9."""
    return display.rstrip("0123456789.").upper()


def _find_clock(form: Format, display: str | None) -> Clock | None:
    name = display or ""
    name = name if form.reader == "read_dta" else _bare(name)
    clocks = _CLOCKS[form.reader].items()
    return next((clock for pattern, clock in clocks if re.fullmatch(pattern, name)), None)


def _write_times(numbers: Floats, start: str | None, step: float, unit: str) -> pd.Series:
    """As text, they are refused as inputs like a CSV's, and are legible in predictions.

    pyreadstat would leave many formats as numbers, and fail on one wild date in an unused column.
    """
    is_known = np.abs(numbers) < 2**53
    steps = np.where(is_known, numbers * step, 0).astype(f"timedelta64[{unit}]")
    if start is None:
        texts = [str(timedelta(seconds=n)) for n in steps.astype(int).clip(-1e13, 1e13).tolist()]
    else:
        moments = np.datetime64(start, unit) + steps  # type: ignore[call-overload]
        is_daily = (moments == moments.astype("datetime64[D]")).all()
        texts = np.datetime_as_string(moments, "D" if is_daily else "s").tolist()
    return pd.Series(np.where(is_known, texts, ""), dtype="str")


def _as_written(numbers: Floats, is_single: bool) -> pd.Series:
    """As a CSV would have them: 17 and not 17.0, and float32's 0.1 and not 0.10000000149."""
    if is_single:
        numbers = np.array(pa.array(numbers, pa.float32()).cast(pa.string()).cast(pa.float64()))
    is_missing = np.isnan(numbers)
    filled = np.where(is_missing, 0, numbers)
    if (np.abs(filled) < 2**53).all() and not (filled % 1).any():
        return pd.Series(pd.arrays.IntegerArray(filled.astype(np.int64), is_missing))
    return pd.Series(numbers)
