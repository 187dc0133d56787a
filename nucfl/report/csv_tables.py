"""Every table of a finished page as CSV, so that a template needs no code to offer one.

A table is named by its `data-name`, or else by the id of its section and any subheading above it.
One that only continues the table before it, under the same headings, shares that table's file.
"""

import base64
import csv
import hashlib
import io
import re
from dataclasses import dataclass, field
from html import unescape

from nucfl.runtime.files import escape_formula

Rows = list[list[str]]

# Every value on a page is escaped, so these can only match a template's own tags.
_LANDMARK = re.compile(r"<section\b[^>]*>|</details>|<h3\b.*?</h3>|<table\b.*?</table>", re.DOTALL)
_ROW = re.compile(r"<tr\b.*?</tr>", re.DOTALL)
_CELL = re.compile(r"(<t[hd]\b[^>]*>)(.*?)</t[hd]>", re.DOTALL)
_PERCENTAGE = re.compile(r"[+-][0-9.,]+%")
_SIGNED_FIGURES = re.compile(r"[+-][0-9.,]+%? ([0-9.,%()+± -]|to|of|points)+")


@dataclass
class _Table:
    name: str
    heading_rows: Rows
    rows: Rows
    ends: list[int] = field(default_factory=list)  # where each of its parts ends in the page


def file_name(name: str) -> str:
    """Make a name safe for a file. Distinct names stay distinct even where case is ignored."""
    safe = re.sub(r"[^a-z0-9.=]+", "-", name.lower())[:80].strip(".-")
    if safe == name:
        return safe
    return f"{safe}_{hashlib.sha256(name.encode(errors='replace')).hexdigest()[:6]}"


def encode_csv(rows: Rows) -> bytes:
    """Excel takes a file for UTF-8 only if it starts with a byte order mark."""
    csv.writer(text := io.StringIO()).writerows(rows)
    return text.getvalue().encode("utf-8-sig", errors="backslashreplace")


def link_tables(page: str) -> tuple[str, dict[str, bytes]]:
    """Return the page with a link under each table, and the files that those save, by name."""
    files, parts, start = dict[str, bytes](), [], 0
    for table in _find_tables(page):
        names = (f"{table.name}{f'-{n}' * (n > 1)}.csv" for n in range(1, len(files) + 2))
        name = next(name for name in names if name not in files)
        # A heading may span a column that only decorates the page.
        width = max(map(len, table.rows), default=None)
        rows = [[*map(_escape, row[:width])] for row in table.heading_rows + table.rows]
        files[name] = encode_csv(rows)
        address = f"data:text/csv;charset=utf-8;base64,{base64.b64encode(files[name]).decode()}"
        for end in table.ends:
            link = f'<a class="save" download="{name}" href="{address}">Save as CSV</a>'
            parts += [page[start:end], "\n", link]
            start = end
    return "".join([*parts, page[start:]]), files


def _find_tables(page: str) -> list[_Table]:
    tables, section, subheading, last = list[_Table](), "table", "", None
    for match in _LANDMARK.finditer(page):
        if (found := match[0]).startswith("<section"):
            section, subheading, last = _attribute(found, "id") or "table", "", None
        elif found.startswith("<h3"):
            subheading, last = "-" + "-".join(_read_text(found).lower().split()), None
        elif found == "</details>":
            subheading, last = "", None
        else:
            name = file_name(_attribute(found, "data-name") or section + subheading)
            head, _, body = found.rpartition("</thead>")
            heading_rows = _read_rows(head)
            if not (
                last and heading_rows and (last.name, last.heading_rows) == (name, heading_rows)
            ):
                tables.append(last := _Table(name, heading_rows, []))
            last.rows += _read_rows(body)
            last.ends.append(match.end())
    return tables


def _read_rows(markup: str) -> Rows:
    """A cell that spans several is repeated in each, so that "withheld" never becomes a blank."""
    rows, above = [], dict[tuple[int, int], str]()
    for number, row in enumerate(_ROW.findall(markup)):
        cells, place = {c: text for (r, c), text in above.items() if r == number}, 0
        for tag, content in _CELL.findall(row):
            columns = 0 if _attribute(tag, "aria-hidden") else int(_attribute(tag, "colspan") or 1)
            for _ in range(columns):
                while place in cells:
                    place += 1
                cells[place] = _read_text(content)
                for below in range(1, int(_attribute(tag, "rowspan") or 1)):
                    above[number + below, place] = cells[place]
        rows.append([cells[place] for place in sorted(cells)])
    return rows


def _attribute(markup: str, name: str) -> str:
    found = re.match(rf'<[^>]*?\s{name}="([^"]*)"', markup)
    return unescape(found[1]) if found else ""


def _read_text(markup: str) -> str:
    """What a page sets in small type, such as an interval, goes in brackets."""
    markup = re.sub(r"<small\b[^>]*>(.*?)</small>", _bracket, markup, flags=re.DOTALL)
    return " ".join(unescape(re.sub(r"<[^>]*>", "", re.sub(r"<br\b", " <br", markup))).split())


def _bracket(small: re.Match[str]) -> str:
    text = small[1].strip()
    return f" {text}" if text.startswith("(") or not text else f" ({text})"


def _escape(cell: str) -> str:
    """A spreadsheet would take "-0.1 (-0.3 to 0.1)" for a formula, but not with a true minus."""
    if _SIGNED_FIGURES.fullmatch(cell):
        return cell.removeprefix("+").replace("-", "\N{MINUS SIGN}")
    return cell if _PERCENTAGE.fullmatch(cell) else escape_formula(cell)
