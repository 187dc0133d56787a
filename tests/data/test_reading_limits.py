"""A file that is too large gets one line that says so, and is never held in memory to find out."""

import gzip
import subprocess
import sys
import tracemalloc
import zipfile

import numpy as np
import pandas as pd
import pytest

from nucfl.config.data import ReadOptions
from nucfl.data import read_site
from nucfl.data.tables import formats, table, workbooks
from nucfl.errors import InputError

MIB = 2**20


def peak_of_refusal(path, message):
    tracemalloc.start()
    try:
        with pytest.raises(InputError, match=message):
            read_site(path, ReadOptions())
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("separator", ",; ")
@pytest.mark.parametrize("limit", ["MAX_FILE_BYTES", "MAX_CELLS"])
def test_a_packed_table_is_measured_before_it_is_held(tmp_path, monkeypatch, separator, limit):
    content = ("a,label\n" + "1,0\n" * 2 * MIB).replace(",", separator).encode()
    (path := tmp_path / "site.csv.gz").write_bytes(gzip.compress(content, 1))
    monkeypatch.setattr(formats, "_BLOCK", 2**16)
    for module in (formats, table):
        monkeypatch.setattr(module, limit, 3 * MIB)
    assert peak_of_refusal(path, "site.csv.gz is past the limit") < 2 * MIB


def workbook(path, texts, uses):
    """A column of `uses` cells that all show the first of the shared `texts`."""
    pd.DataFrame({"label": ["a"]}).to_excel(small := path.with_name("small.xlsx"), index=False)
    space = 'xmlns="http://schemas.openxmlformats.org/spreadsheetml/2006/main"'
    rows = (f'<row r="{n}"><c r="A{n}" t="s"><v>0</v></c></row>' for n in range(1, uses + 1))
    strings = "".join(f"<si><t>{text}</t></si>" for text in texts)
    parts = {
        "xl/sharedStrings.xml": f"<sst {space}>{strings}</sst>",
        "xl/worksheets/sheet1.xml": f"<worksheet {space}><sheetData>{''.join(rows)}</sheetData>"
        "</worksheet>",
    }
    with zipfile.ZipFile(small) as old, zipfile.ZipFile(path, "w", 8, compresslevel=1) as new:
        for name, content in ({name: old.read(name) for name in old.namelist()} | parts).items():
            new.writestr(name, content)
    return path


def test_a_workbooks_shared_text_counts_in_each_cell_that_shows_it(tmp_path, monkeypatch):
    monkeypatch.setattr(workbooks, "MAX_FILE_BYTES", MIB)
    with pytest.raises(InputError, match="past the limit"):
        read_site(workbook(tmp_path / "site.xlsx", ["x" * 30_000], 100), ReadOptions())


UNDER_A_CAP = """
import pathlib, resource, sys
from nucfl.config.data import ReadOptions
from nucfl.data import read_site
from nucfl.errors import InputError
small, *large = map(pathlib.Path, sys.argv[1:])
read_site(small, ReadOptions())
held = int(pathlib.Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (held + 40 * 2**20,) * 2)
for path in large:
    try:
        read_site(path, ReadOptions())
    except InputError as error:
        print(error)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces a cap on address space")
def test_a_sound_file_that_does_not_fit_in_memory_is_told_so(tmp_path):
    (small := tmp_path / "small.csv").write_text("a,label\n1.5,0\n2.5,1\n")
    (csv := tmp_path / "a.csv.gz").write_bytes(gzip.compress(b"a,label\n" + b"1,0\n" * 2**24, 1))
    np.savez_compressed(npz := tmp_path / "b.npz", x=np.zeros((64, MIB), np.uint8), y=np.zeros(64))
    shared = workbook(tmp_path / "c.xlsx", ["x" * 30_000] * 2000, 2)
    copied = workbook(tmp_path / "d.xlsx", ["x" * 30_000], 5000)
    large = [csv, npz, shared, copied]
    command = [sys.executable, "-c", UNDER_A_CAP, small, *large]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert (done.returncode, done.stderr) == (0, "")
    told = [line.partition(" needs more memory")[0] for line in done.stdout.splitlines()]
    assert told == [str(path) for path in large]
