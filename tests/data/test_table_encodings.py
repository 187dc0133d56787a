"""Text in another code page is never read as Windows-1252 in silence."""

import re

import numpy as np
import pytest

from nucfl.config.data import ReadOptions
from nucfl.data import read, read_site
from nucfl.errors import InputError

WESTERN = [
    "männlich weiblich Größe ÜBERGEWICHT Öl „groß“",
    "féminin à été Hôpital œdème ŒDÈME l\u2019hôpital «\xa0çà\xa0»",
    "Sí No niño ¿Fuma? 1ª Nº2 CORUÑA",
    "å ø Ålesund Tromsø Malmö Hämeenlinna ää Ærø",
    "Þór það því á æði þú",
    "não é São Conceição sì è città",
    "don\u2019t patient\u2019s dose\u2013response “yes” well\u2014and value† Drug® €5",
    "µg/L °C kg/m² 10³/µl ±2 ½ 3\xd74 mm³",
    "Škoda Miloš Žižek",
    "Ä",
]
OTHERS = [
    *(("cp1251", text) for text in ("мужской женский", "да нет", "М Ж", "м ж", "Д Н", "так ні")),  # noqa: RUF001
    *(
        ("mac_roman", text)
        for text in ("männlich weiblich", "Köln Bonn", "Zürich Bern", "Straße x")
    ),
    *(("mac_roman", text) for text in ("féminin masculin", "épilepsie x", "décédé x", "Sí No")),
    *(("mac_roman", text) for text in ("niño adulto", "Tromsø Oslo", "Umeå Lund", "não sim")),
    ("cp1250", "mężczyzna kobieta"),
    ("cp850", "männlich weiblich"),
]


def save(tmp_path, text, encoding):
    words = text.split(" ")
    rows = (f"{n % 7};{words[n % len(words)]};{n // 50}\n" for n in range(100))
    (path := tmp_path / f"{encoding}.csv").write_text("".join(["n;word;label\n", *rows]), encoding)
    return path


@pytest.mark.slow
@pytest.mark.parametrize("text", WESTERN)
def test_western_text_passes_word_by_word(tmp_path, text):
    for part in (text, *(f"{word} x" for word in text.split(" "))):
        found = read_site(save(tmp_path, part, "cp1252"), ReadOptions())
        assert found.columns == read_site(save(tmp_path, part, "utf-8"), ReadOptions()).columns


@pytest.mark.parametrize(("encoding", "text"), OTHERS)
def test_another_code_page_stops_with_its_name(tmp_path, encoding, text):
    path = save(tmp_path, text, encoding)
    with pytest.raises(InputError, match=rf'(?s)data\.encoding.*encoding = "{encoding}"'):
        read_site(path, ReadOptions())
    expected = read_site(save(tmp_path, text, "utf-8"), ReadOptions())
    assert read_site(path, ReadOptions(encoding=encoding)).columns == expected.columns
    with pytest.raises(InputError, match=re.escape(f'encoding = "{encoding}"')):
        read(path, ReadOptions(), expected.describe())


def test_garbled_text_that_is_unused_or_was_trained_on_stops_nothing(tmp_path):
    path = save(tmp_path, "männlich weiblich", "mac_roman")
    assert len(read_site(path, ReadOptions(ignore=["word"])).columns) == 1
    earlier = read_site(path, ReadOptions(confirm=["*"]))
    assert earlier.columns[1].categories == ["mšnnlich", "weiblich"]
    np.testing.assert_array_equal(read(path, ReadOptions(), earlier.describe()).x, earlier.x)
