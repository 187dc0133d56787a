"""A unit in a file's heading, held against the study's."""

import re
from collections.abc import Iterator, Mapping

from nucfl.config.data import ReadOptions
from nucfl.data.dictionary.names import mapping_of, units_of
from nucfl.data.findings import Finding, Remedy, Stop
from nucfl.data.schema.naming import column_key

# Each unit's quantity, and the factor and offset that turn it into that quantity's first unit.
_SCALES: dict[str, dict[str, float]] = {
    "mass": {"kg": 1, "g": 1e-3, "lb": 0.45359237, "lbs": 0.45359237, "pounds": 0.45359237},
    "length": {"m": 1, "cm": 0.01, "mm": 1e-3, "in": 0.0254, "inch": 0.0254, "inches": 0.0254},
    "time": {"days": 1, "hours": 1 / 24, "weeks": 7, "months": 30.4375, "years": 365.25},
    "pressure": {"mmhg": 1, "kpa": 7.50062},
    "temperature": {"c": 1, "celsius": 1, "f": 5 / 9, "fahrenheit": 5 / 9},
}
_PREFIXES = {"": 1.0, "m": 1e-3, "u": 1e-6, "n": 1e-9, "p": 1e-12}
_VOLUMES = {"l": 1, "dl": 0.1, "ml": 1e-3}
_SCALES |= {
    f"{amount} a litre": {
        f"{prefix}{amount}{volume}": size / litres
        for prefix, size in _PREFIXES.items()
        for volume, litres in _VOLUMES.items()
    }
    for amount in ("g", "mol")
}
_SCALES["mol a litre"] |= {"mmol": 1e-3, "umol": 1e-6}
_UNITS = {unit: (kind, size) for kind, units in _SCALES.items() for unit, size in units.items()}
_GRAMS_A_MOLE = {
    "gluc|glu$|sugar": 180.16,
    "chol|hdl|ldl": 386.65,
    "trig": 885.7,
    "crea": 113.12,
    "bili": 584.66,
    "bun$": 28.014,
    "urea$": 60.06,
    "uric|urate": 168.11,
    "calcium": 40.078,
    "lactate": 90.08,
    "ha?emoglobin|hg?b$": 16114.5,
}


def check_units(origin: str, renamed: Mapping[str, str], options: ReadOptions) -> Iterator[Finding]:
    """`renamed` has the file's name for each column that its mapping renames."""
    units, entries = units_of(options), mapping_of(options)
    for name, heading in renamed.items():
        own = _read_unit(heading)
        wanted = _spell(units[name]) if name in units else _read_unit(name)
        is_given = entries[name].factor is not None or entries[name].offset is not None
        if is_given or own is None or wanted not in _UNITS or _UNITS[own] == _UNITS[wanted]:
            continue
        keys = _find_conversion(name, own, wanted)
        if keys == {} or (keys is None and " a litre" not in _UNITS[own][0]):
            continue  # the heading's last word is no unit of this quantity
        yield Stop(
            f"has {name} as {heading}, which is not in the study's {units.get(name, wanted)}. Give "
            "its entry in data.map the `factor` that converts it.",
            "bad-values",
            "data.map",
            remedies=[Remedy(("map", name), keys)] if keys else [],
            prefix=f"{origin} ",
            subject=name,
        )


def _spell(unit: str) -> str:
    text = column_key(unit).replace("\u03bc", "u").replace("mcg", "ug")
    return re.sub(r"[\W_]|^deg(rees)?|per", "", text)


def _read_unit(heading: str) -> str | None:
    words = re.findall(r"[^\W_]+", heading)
    endings = (_spell("".join(words[start:])) for start in range(1, len(words)))
    return next((unit for unit in endings if unit in _UNITS), None)


def _find_conversion(name: str, own: str, wanted: str) -> dict[str, float] | None:
    (kind, size), (wanted_kind, wanted_size) = _UNITS[own], _UNITS[wanted]
    factor, offset = size / wanted_size, 0.0
    if {kind, wanted_kind} == {"g a litre", "mol a litre"}:
        masses = (m for words, m in _GRAMS_A_MOLE.items() if _has_word(name, words))
        if (mass := next(masses, None)) is None:
            return None
        factor *= mass if kind == "mol a litre" else 1 / mass
    elif kind != wanted_kind:
        return None
    elif kind == "temperature":
        offset = 32 if factor > 1 else -32 * factor
    keys = {"factor": float(f"{factor:.6g}"), "offset": float(f"{offset:.6g}")}
    return {} if keys["factor"] == 1 else {key: value for key, value in keys.items() if value}


def _has_word(name: str, starts: str) -> bool:
    return any(re.match(starts, word) for word in re.findall(r"[^\W_]+", name))
