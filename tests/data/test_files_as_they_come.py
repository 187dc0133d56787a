"""Declared classes, bounds and codes; many problems at once; and files from other programs."""

import bz2
import gzip
import io
import lzma
import struct
import tomllib
import uuid
import zipfile
import zlib

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from PIL import Image
from pyarrow import parquet
from sklearn.datasets import load_digits

from nucfl.config.data import Data, ReadOptions
from nucfl.data import read_site
from nucfl.data.dictionary.comparison import agree
from nucfl.data.schema.encoder import Encoder
from nucfl.data.schema.merging import merge_schemas
from nucfl.data.simulation import read_simulated_data
from nucfl.data.splits import describe, split_site
from nucfl.errors import InputError, NeedsSettingsError

ROWS = np.arange(120)
BASE = pd.DataFrame({"weight": 50.5 + ROWS / 4, "label": np.where(ROWS % 2, "ill", "well")})


@pytest.fixture
def read(tmp_path):
    def read(content, **options):
        if isinstance(content, pd.DataFrame):
            content = content.to_csv(index=False).encode()
        (tmp_path / "site.csv").write_bytes(content)
        own = ReadOptions(map=options.get("map", {}))  # a site takes no mapping from a server
        return read_site(tmp_path / "site.csv", ReadOptions(**options), own=own)

    return read


def pasted(error):
    return tomllib.loads(str(error.value)[str(error.value).index("[data]") :])["data"]


def test_one_message_lists_every_bad_column_and_its_lines_mend_them_all(read):
    frame = BASE.rename(columns={"label": "outcome"}).assign(
        nr=ROWS,
        subject_id=500 + ROWS // 3,
        admitted="2021-05-04",
        clinic_id=ROWS % 13,
        height="170 cm",
        pulse=np.where(ROWS == 7, "not taken", 60 + ROWS % 30),
        **{'Who "else"': [f"Nowak {n}" for n in ROWS], "spare": 1.5},
    )
    with pytest.raises(NeedsSettingsError, match="has 7 problems") as caught:
        read(frame, ignore=["spare"])
    assert caught.value.public.columns == (3, 5, 6, 7, 8, 9)
    assert pasted(caught) == {
        "label": "outcome",
        "ignore": ["spare", "nr", "admitted", 'Who "else"'],
        "map": {"height": {"values": {"170 cm": 170}}, "pulse": {"missing": ["not taken"]}},
        "categorical": ["clinic_id"],
    }
    assert [c.name for c in read(frame, **pasted(caught)).columns] == [
        "weight",
        "clinic_id",
        "height",
        "pulse",
    ]


def test_the_lines_to_paste_make_no_gap_of_a_measurement_and_no_patient_of_a_code(read):
    frame = BASE.assign(crp=np.where(ROWS < 9, "<LOD", ROWS % 70), drg_id=ROWS % 20)
    with pytest.raises(NeedsSettingsError) as caught:
        read(frame)
    assert pasted(caught) == {"map": {"crp": {"values": {"<LOD": 0}}}, "categorical": ["drg_id"]}


def test_every_sites_file_is_reported_at_once(tmp_path):
    BASE.assign(nr=ROWS).to_csv(tmp_path / "a.csv", index=False)
    BASE.assign(seen="2020-01-01").to_csv(tmp_path / "b.csv", index=False)
    with pytest.raises(InputError, match=r"(?s)a\.csv.*nr.*b\.csv.*seen"):
        read_simulated_data(Data(sites=[str(tmp_path / "a.csv"), str(tmp_path / "b.csv")]), 0)


@pytest.mark.parametrize(
    ("name", "values", "noticed"),
    [
        ("tel", 4_155_550_000 + 37 * ROWS, True),
        ("patient_nbr", 900 + 7 * ROWS, True),
        ("x7", 31_000_003 + 1013 * ROWS, True),
        ("platelets", 150_000 + 1000 * ROWS, False),
        ("price", 1_000_000 + 5000 * ROWS, False),
        ("tooth_number", ROWS % 32, False),
        ("EncounterNumber", 20_000 + 37 * ROWS, True),
        ("copy_number", 17 * ROWS, False),
    ],
)
def test_numbers_that_may_be_identifiers_stop(read, name, values, noticed):
    if noticed:
        with pytest.raises(NeedsSettingsError, match=f"{name}, that looks like an identifier"):
            read(BASE.assign(**{name: values}))
    assert read(BASE.assign(**{name: values}), confirm=[name] * noticed).x.shape == (120, 2)
    assert not read(BASE.assign(**{name: values}), numeric=[name]).notes


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("diagnosis", np.resize([44054006, 38341003, 195967001, 13645005, 709044], 120)),
        ("admission_type_id", ROWS % 7),
        ("payer_code", 10 * (ROWS % 3)),
    ],
)
def test_numbers_that_are_codes_stop_and_the_line_keeps_them(read, name, values):
    with pytest.raises(NeedsSettingsError, match="look like codes") as caught:
        read(BASE.assign(**{name: values}))
    [_, column] = read(BASE.assign(**{name: values}), **pasted(caught)).columns
    assert sorted(map(int, column.categories)) == sorted(set(values))
    assert read(BASE.assign(**{name: values}), confirm=["*"]).columns[1].kind == "number"


def test_the_line_for_many_diagnoses_keeps_them(read):
    frame = pd.concat([BASE] * 3, ignore_index=True).assign(weight=np.arange(360) / 7)
    with pytest.raises(NeedsSettingsError) as caught:
        read(frame.assign(diag_1=[f"V{10 + n % 60}" for n in range(360)]))
    assert pasted(caught) == {"categorical": ["diag_1"]}


@pytest.mark.parametrize("pair", [("714.3", "714.30"), ("042.1", "42.1"), ("008", "8")])
def test_codes_that_are_one_number_are_asked_about(read, tmp_path, pair):
    frame = BASE.assign(dx=np.resize(pair, 120))
    for settings in ({"categorical": ["dx"]}, {"label": "dx"}):
        with pytest.raises(InputError, match=f"'{pair[1]}' is the same number as '{pair[0]}'"):
            read(frame, **settings)
    np.savez(tmp_path / "a.npz", x=np.eye(2), y=pair)
    with pytest.raises(InputError, match="different codes"):
        read_site(tmp_path / "a.npz", ReadOptions())
    assert len(read(frame.assign(dx="D" + frame["dx"]), label="dx", ignore=["label"]).classes) == 2
    sites = {code: read(BASE.assign(dx=code), categorical=["dx"]) for code in pair}
    described = {name: describe(split_site(rows, name, 0, 0, 0)) for name, rows in sites.items()}
    with pytest.raises(InputError, match=f"{pair[0]} at {pair[0]}"):
        agree(described, ReadOptions())


def test_one_and_one_point_zero_are_still_one(read):
    rows = read(BASE.assign(dx=np.resize(["1", "1.0", "1.00", "2"], 120)), categorical=["dx"])
    assert rows.columns[1].categories == ["1", "2"]


def test_declared_classes_fix_the_list_and_its_order(read):
    rows = read(BASE, classes=["well", "unsure", "Ill"])
    assert merge_schemas({"a": rows.describe()}).classes == ["well", "unsure", "Ill"]
    assert rows.y[:2].tolist() == [0, 2]
    with pytest.raises(NeedsSettingsError, match=r"labels ill, which data\.classes"):
        read(BASE, classes=["well", "unsure"])


def test_declared_bounds_clip_and_reach_the_schema(read):
    rows = read(BASE.assign(Age=np.where(ROWS < 2, 9999, 40)), bounds={"AGE": [0, 120]})
    assert rows.x[:3, 1].tolist() == [120, 120, 40]
    assert "under 10 in age" in rows.notes[0]
    assert merge_schemas({"a": rows.describe()}).bounds == {"age": (0, 120)}
    with pytest.raises(InputError, match="Did you mean weight"):
        read(BASE, bounds={"wieght": [0, 1]})
    with pytest.raises(ValueError, match="low under high"):
        ReadOptions(bounds={"age": [5, 5]})


def test_codes_reach_the_model_first_and_as_they_are(read, tmp_path):
    def encoded(rows):
        schema = merge_schemas({"a": rows.describe()})
        return Encoder(schema)(rows.tensors(schema)[0]).numpy()

    inputs = encoded(read(BASE.assign(age=ROWS % 9, zip_id=ROWS % 40), codes=["zip_id"]))
    np.testing.assert_array_equal(inputs[:, 0], ROWS % 40)
    np.testing.assert_allclose(inputs[:, 1:].std(0), 1, atol=1e-5)
    tokens = np.random.default_rng(0).integers(0, 5000, (120, 12))
    np.savez(tmp_path / "a.npz", x=tokens, y=ROWS % 2)
    np.testing.assert_array_equal(
        encoded(read_site(tmp_path / "a.npz", ReadOptions(codes="*"))), tokens
    )
    with pytest.raises(InputError, match="not whole numbers"):
        read(BASE, codes=["weight"])


@pytest.mark.parametrize("module", [gzip, bz2, lzma])
def test_packed_tables(read, module):
    packed = module.compress(BASE.to_csv(index=False).encode())
    assert read(packed).fingerprint() == read(BASE).fingerprint()
    with pytest.raises(InputError, match="cut short"):
        read(packed[:-9])


def test_bzip2_is_read_at_any_level(read):
    packed = bz2.compress(BASE.to_csv(index=False).encode(), 1)
    assert read(packed).fingerprint() == read(BASE).fingerprint()


@pytest.mark.parametrize(
    ("content", "kind"),
    [
        (b"% label, by hand\n\n@RELATION r\n@ATTRIBUTE label {a,b}\n@DATA\na\n", "an ARFF file"),
        (BASE.to_json(orient="records").encode(), "a JSON file"),
        (BASE.to_json(orient="records", lines=True).encode(), "a JSON file"),
        (b"\x28\xb5\x2f\xfd\x00", "packed with zstd"),
    ],
    ids=["arff", "json", "json lines", "zstd"],
)
def test_other_formats_are_named(read, content, kind):
    with pytest.raises(InputError, match=f"is {kind}"):
        read(content)


def edited_workbook(edit):
    BASE.to_excel(source := io.BytesIO(), index=False)
    with zipfile.ZipFile(source) as old, zipfile.ZipFile(target := io.BytesIO(), "w", 8) as new:
        for name in old.namelist():
            new.writestr(name, edit(old.read(name).decode()))
    return target.getvalue()


def test_workbooks_with_far_empty_cells_a_huge_cell_or_formulas_of_zero(read):
    far = "".join(f'<row r="{n}"><c r="XFD{n}" s="0"/></row>' for n in range(10**6, 10**6 + 999))
    padded = edited_workbook(lambda xml: xml.replace("</sheetData>", f"{far}</sheetData>"))
    assert read(padded).fingerprint() == read(BASE).fingerprint()
    with pytest.raises(InputError, match="cell of over a megabyte"):
        read(edited_workbook(lambda xml: xml.replace(">ill<", f">{'i' * 3_000_000}<", 1)))
    zeros = edited_workbook(lambda xml: xml.replace("<v>50.5</v>", "<f>1+1</f><v>0</v>"))
    with pytest.raises(InputError, match="no saved result in cell A2"):
        read(zeros)
    worked_out = edited_workbook(lambda xml: xml.replace("<v>50.5</v>", "<f>1+1</f><v>2</v>"))
    assert read(worked_out).x[0, 0] == 2


def test_parquet_durations_are_refused_and_uuids_are_read(read):
    def with_column(values):
        table = pa.Table.from_pandas(BASE).append_column("extra", values)
        parquet.write_table(table, buffer := io.BytesIO())
        return buffer.getvalue()

    for unit in ("ns", "us", "s"):
        with pytest.raises(InputError, match=r"column extra.*duration"):
            read(with_column(pa.array(1000 * ROWS, pa.duration(unit))))
    if hasattr(pa, "uuid"):
        ids = pa.array(
            [uuid.UUID(int=2**127 + 200 * (n // 2)).bytes for n in range(120)], pa.uuid()
        )
        ignored = read(with_column(ids), ignore=["extra"], group="none")
        assert ignored.fingerprint() == read(BASE).fingerprint()
        assert len(set(read(with_column(ids), group="extra").groups)) == 60


RAMP = np.linspace(0, 1, 6 * 40).reshape(6, 40)


@pytest.mark.parametrize(("black", "white"), [(0, 4095), (0, 1023), (31744, 35839)])
def test_scans_that_use_little_of_16_bits_stop_with_a_remedy_that_works(tmp_path, black, white):
    (tmp_path / "a").mkdir()
    levels = np.rint(black + RAMP * (white - black)).astype(np.uint16)
    Image.fromarray(levels).save(tmp_path / "a" / "1.png")
    with pytest.raises(InputError, match="nearly flat") as refusal:
        read_site(tmp_path, ReadOptions())
    lines = str(refusal.value).partition("[data]")[2]
    rows = read_site(tmp_path, ReadOptions(**tomllib.loads(lines)))
    np.testing.assert_allclose(rows.x[0], 255 * RAMP, atol=0.7)
    assert not rows.notes


@pytest.mark.parametrize("depth", [np.uint8, np.uint16])
@pytest.mark.parametrize(("orientation", "turns"), [(1, 0), (3, 2), (6, 1), (8, 3)])
def test_a_turned_tiff_is_upright(tmp_path, depth, orientation, turns):
    (tmp_path / "a").mkdir()
    stored = np.rot90(np.rint(RAMP * np.iinfo(depth).max).astype(depth), turns)
    Image.fromarray(stored).save(tmp_path / "a" / "1.tif", tiffinfo={274: orientation})
    np.testing.assert_allclose(read_site(tmp_path, ReadOptions()).x[0], 255 * RAMP, atol=0.6)


def test_12_bits_in_a_16_bit_colour_png_stop(tmp_path):
    def chunk(body):
        return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))

    row = zlib.compress(struct.pack(">x6H", 0, 900, 4095, 4095, 20, 0))
    parts = (b"IHDR" + struct.pack(">IIBBxxx", 2, 1, 16, 2), b"IDAT" + row, b"IEND")
    (tmp_path / "a").mkdir()
    (tmp_path / "a" / "1.png").write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(map(chunk, parts)))
    with pytest.raises(InputError, match=r"nearly flat.*with 8 bits"):
        read_site(tmp_path, ReadOptions())


def test_a_16_bit_tiff_whose_zero_is_white(tmp_path):
    (tmp_path / "a").mkdir()
    stored = Image.fromarray(np.rint(RAMP * 65535).astype(np.uint16))
    stored.save(tmp_path / "a" / "1.tif", tiffinfo={262: 0})
    np.testing.assert_allclose(read_site(tmp_path, ReadOptions()).x[0], 255 - 255 * RAMP, atol=0.6)


def test_sensors_on_unlike_scales_stop_and_pictures_do_not(tmp_path):
    def read_rows(x, **keys):
        np.savez(tmp_path / "a.npz", x=x, y=np.arange(len(x)) % 2)
        return read_site(tmp_path / "a.npz", ReadOptions(**keys))

    noise = np.random.default_rng(0).normal(size=(50, 3, 20))
    sensors = noise * [[0.2], [15], [1]] + [[36.8], [80], [97]]
    for x in (sensors, sensors.swapaxes(1, 2)):
        with pytest.raises(InputError, match=r"x\.reshape\(len\(x\), -1\)"):
            read_rows(x)
    assert not read_rows(sensors, confirm=["pixels"]).notes
    assert not read_rows(noise).notes
    assert not read_rows(sensors.reshape(50, -1)).notes
    assert not read_rows(load_digits().images / 16 - 0.3).notes


@pytest.mark.parametrize("axis", [1, 3])
def test_sensors_with_an_axis_for_one_channel_stop_too(tmp_path, axis):
    x = np.random.default_rng(0).normal(size=(30, 4, 20)) * np.array([[1], [1], [500], [1]])
    np.savez(tmp_path / "a.npz", x=np.expand_dims(x, axis), y=np.arange(30) % 2)
    with pytest.raises(InputError, match="very different scales"):
        read_site(tmp_path / "a.npz", ReadOptions())


@pytest.mark.parametrize(("top", "stops"), [(4096, True), (60_000, False), (1, False)])
def test_white_lettering_does_not_hide_a_narrow_scan(tmp_path, top, stops):
    for name in "ab":
        levels = np.random.default_rng(0).integers(0, top, (20, 20), np.uint16)
        levels[0, :5] = 65535
        (tmp_path / name).mkdir()
        Image.fromarray(levels).save(tmp_path / name / "scan.png")
    if stops:
        with pytest.raises(InputError, match=r"\[0, 4095\]"):
            read_site(tmp_path, ReadOptions())
    else:
        assert not any("flat" in note for note in read_site(tmp_path, ReadOptions()).notes)


@pytest.mark.parametrize(
    ("writer", "values", "names"),
    [
        ("to_parquet", np.float32([0.1, 0.7, np.nan]), ["0.1", "0.7"]),
        ("to_excel", pd.to_datetime(["2020-01-31"]), ["2020-01-31 00:00:00"]),
    ],
)
def test_typed_categories_keep_the_names_that_stored_models_know(read, writer, values, names):
    frame = BASE.assign(batch=np.resize(values, 120))
    getattr(frame, writer)(content := io.BytesIO(), index=False)
    assert read(content.getvalue(), categorical=["batch"]).columns[1].categories == names


def test_an_unused_array_of_objects_is_left_unread(tmp_path):
    np.savez(tmp_path / "a.npz", x=np.eye(2), y=[0, 1], remark=np.array(["p", "p"], object))
    assert len(read_site(tmp_path / "a.npz", ReadOptions())) == 2
