import base64
import csv
import io
import re

import pytest

from nucfl.report import pages, write_report
from nucfl.report.csv_tables import link_tables
from nucfl.runtime.files import unescape_formula

HEAD = "<thead><tr><th>Site</th><th>Slope</th></tr></thead>"


def rows_of(content):
    assert content.startswith(b"\xef\xbb\xbf")
    return list(csv.reader(io.StringIO(content.decode("utf-8-sig"), newline="")))


def table(*cells, attributes=""):
    rows = "".join(f"<tr><th>{name}</th><td>{value}</td></tr>" for name, value in cells)
    return f"<table{attributes}>{HEAD}<tbody>{rows}</tbody></table>"


@pytest.fixture(autouse=True)
def without_plots(monkeypatch):
    monkeypatch.setattr(pages.Gallery, "add", lambda self, name, figure: figure and name)


def test_every_table_of_a_run_has_a_link_and_the_same_file(make_run, hostile_names):
    names = [*hostile_names, "=1+1", 'a "b", c', "東京", *(f"site-{n}" for n in range(30))]
    page = write_report(run := make_run(names)).read_text(encoding="utf-8")
    links = re.findall(r'download="(.*?)" href="data:text/csv;charset=utf-8;base64,(.*?)"', page)
    assert len(links) == page.count("<table") > 3
    saved = {path.name: path.read_bytes() for path in (run / "tables").iterdir()}
    assert saved == {name: base64.b64decode(content) for name, content in links}
    heading, *rows = rows_of(saved["sites.csv"])
    assert heading[:2] == ["Site", "ECE"] and {len(row) for row in rows} == {len(heading)}
    assert not any(row[0].startswith(("=", "+", "-", "@")) for row in rows)
    found = {unescape_formula(row[0]).removesuffix(" (worst)") for row in rows}
    assert found == {" ".join(name.split()) for name in names}


def test_a_new_report_removes_its_old_tables_and_keeps_the_users(make_run):
    page = write_report(run := make_run())
    page.write_text(page.read_text("utf-8").replace('"metrics.csv"', '"gone.csv"'), "utf-8")
    for name in ("gone.csv", "mine.csv"):
        (run / "tables" / name).write_text("old")
    write_report(run)
    assert not (run / "tables/gone.csv").exists() and (run / "tables/mine.csv").read_text() == "old"


def test_tables_are_named_by_their_place_and_a_continued_one_is_whole():
    named = table(("e", 5), attributes=' data-name="own"')
    page = (
        f'<section id="risk">{table(("a", 1))}<details>{table(("b", 2))}</details>'
        f"<details><h3>North ward</h3>{table(('c', 3))}<h3>North ward</h3>{table(('d', 4))}"
        f"</details>{named}</section>"
    )
    firsts = {name: [row[0] for row in rows_of(own)] for name, own in link_tables(page)[1].items()}
    assert firsts == {
        "risk.csv": ["Site", "a", "b"],
        "risk-north-ward.csv": ["Site", "c"],
        "risk-north-ward-2.csv": ["Site", "d"],
        "own.csv": ["Site", "e"],
    }


@pytest.mark.parametrize(
    ("cell", "text"),
    [
        ("0.81 <small>0.78 to 0.84</small>", "0.81 (0.78 to 0.84)"),
        ("-0.1 <small>-0.3 to 0.1</small>", "\u22120.1 (\u22120.3 to 0.1)"),
        ("-0.25", "-0.25"),
        ("-2.5%", "-2.5%"),
        ("-2+3+cmd|&#39; /C calc&#39;!A0", "'-2+3+cmd|' /C calc'!A0"),
        ("<bdi>@SUM(A1) &lt;td&gt;</bdi>", "'@SUM(A1) <td>"),
    ],
)
def test_a_cell_is_what_the_page_shows_and_no_formula(cell, text):
    assert rows_of(link_tables(table(("a", cell)))[1]["table.csv"])[1] == ["a", text]


def test_a_cell_that_spans_others_fills_them():
    page = (
        '<table><tr><th rowspan="2">a</th><td colspan="2">withheld</td></tr>'
        '<tr><td>1</td><td>2</td><td aria-hidden="true">bar</td></tr></table>'
    )
    rows = rows_of(link_tables(page)[1]["table.csv"])
    assert rows == [["a", "withheld", "withheld"], ["a", "1", "2"]]
