"""Labels that are not one class a row: measurements, several findings, or two ways of writing."""

import json
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from nucfl.data.arrays import CONTINUOUS
from nucfl.data.checks import ParsedSource
from nucfl.data.checks.code_evidence import USUAL_CODES
from nucfl.data.checks.features import Features, are_several
from nucfl.data.checks.identifiers import identifier_stop, identifies_people, numbers_identify
from nucfl.data.dictionary.answers import is_no_answer, match_values
from nucfl.data.findings import Finding, Remedy, Stop
from nucfl.data.schema import naming
from nucfl.errors import listing

if TYPE_CHECKING:
    from nucfl.data.tables.table import Cells

# A scale of up to this many grades is taken as classes.
_MOST_GRADES = 10
_LIST = re.compile(r"[\[({](.*)[\])}]")


def check_continuous_outcome(source: ParsedSource) -> Iterator[Finding]:
    dataset, label = source.dataset, source.label
    if dataset.declared or source.options.classes or len(dataset.classes) <= _MOST_GRADES:
        return
    is_number = np.array([naming.is_number(name) for name in dataset.classes])
    if is_number.mean() < 0.9:
        return
    # Numbers come first among the classes, in their order.
    values = np.array([float(name) for name in dataset.classes[: is_number.sum()]])
    counts = np.bincount(dataset.y, minlength=len(is_number))[is_number]
    name, numbers = label.cells.name if label else "", np.repeat(values, counts)
    if not (values % 1).any() and numbers_identify(name, numbers):
        return
    has_fractions = bool((values % 1).any()) and len(values) > 2 * _MOST_GRADES
    if not (has_fractions or naming.names_amount(name) or _is_measurement(source, values, counts)):
        return
    # So many names must not leave the site, whoever confirms them.
    is_final = has_fractions or (label and identifies_people(label.counts))
    subject = None if is_final else source.options.label
    yield _continuous_stop(dataset.origin, label.cells if label else None, numbers, subject)


def many_labels_stop(source: ParsedSource, cells: "Cells", is_number: NDArray[np.bool_]) -> Stop:
    """For a column that has too many values to be read as classes at all."""
    numbers = cells.spellings.str.extract(r"(\d+\.?\d*)")[0].to_numpy(float, na_value=np.nan)
    if is_number.mean() < 0.9 or numbers_identify(cells.name, numbers[cells.index]):
        return identifier_stop(source, cells, "data.label")
    return _continuous_stop(source.dataset.origin, cells, numbers[cells.index])


def _continuous_stop(
    origin: str, cells: "Cells | None", numbers: NDArray[Any], subject: str | None = None
) -> Stop:
    """The cut is an example and no remedy, since every site must make the study's own."""
    where, advice = "as its labels", "Cut it into a few classes before saving it."
    if cells:
        cut, key = f"{np.nanmedian(numbers):.3g}", json.dumps(cells.heading, ensure_ascii=False)
        where = f"in {cells.heading}"
        advice = (
            "Set data.label to the classes, or cut this one in the same way at every site, "
            f'as in: map.{key}.values = {{ "(-inf, {cut}]" = "low", "({cut}, inf)" = "high" }}'
        )
    message = f"has measurements, not classes, {where}. {CONTINUOUS} {advice}"
    columns = (cells.position,) if cells else ()
    return Stop(message, "bad-labels", "data.label", columns, prefix=f"{origin} ", subject=subject)


def _is_measurement(source: ParsedSource, values: NDArray[Any], counts: NDArray[Any]) -> bool:
    """Classes are numbered arbitrarily, so nothing about them follows their numbers' order."""
    if 3 * len(values) > 2 * counts.sum() and np.ptp(values) > 10 * len(values):
        return True
    # A site may hold any part of a set of pictures, whose classes often come in a telling order.
    if source.dataset.x.ndim != 2 and (values[0] <= 1 or len(values) <= 2 * _MOST_GRADES):
        return False
    is_index = values[0] in (0, 1) and np.ptp(values) + 1 == len(values)
    if (follow := _inputs_follow(source, values)) is not None:
        return follow
    is_long = not is_index and len(values) > 2 * _MOST_GRADES
    return _has_one_hump(counts) or (is_long and _has_histogram(values, counts))


def _has_one_hump(counts: NDArray[Any]) -> bool:
    """Whether the counts rise to a broad peak and fall again, as those of classes hardly ever do.

    A count's root has a standard error of a half.
    """
    roots, peak = np.sqrt(counts), counts.argmax()
    sides = roots[: peak + 1], roots[peak:][::-1]
    is_steady = all((np.maximum.accumulate(side) - side).max() < 1.5 for side in sides)
    is_broad = (4 * counts > counts[peak]).sum() >= _MOST_GRADES / 2
    return bool(is_steady and is_broad and roots[peak] - max(roots[0], roots[-1]) > 3)


def _has_histogram(values: NDArray[Any], counts: NDArray[Any]) -> bool:
    """Whether neighbouring numbers are about as common, and thin out toward the highest."""
    logs = np.log(counts) - np.log(counts).mean()
    likeness = logs[1:] @ logs[:-1] / max(logs @ logs, 1e-9)
    top = counts[values > values[-1] - np.ptp(values) / 5].sum() / counts.sum()
    return bool(likeness > max(0.4, 3 / np.sqrt(len(values))) and top < 0.06)


def _inputs_follow(source: ParsedSource, values: NDArray[Any]) -> bool | None:
    """Whether a trend is most of how the classes' inputs differ. None if they do not show it."""
    if not (features := Features.of(source)):
        return None
    rows = features.sample(5000)
    rows = rows[source.dataset.y[rows] < len(values)]
    present, y = np.unique_inverse(source.dataset.y[rows])
    x = features.x[rows][:, [feature.kind == "number" for feature in features.inputs]]
    x = np.ma.masked_invalid(x.astype(np.float64))
    x = ((x - x.mean(0)) / x.std(0)).filled(0)
    x, sizes = x[:, x.any(0)], np.bincount(y)
    # Where two or three classes hold most rows, any difference between them looks like a trend.
    is_spread = len(y) ** 2 > _MOST_GRADES / 2 * (sizes @ sizes)
    if not x.size or len(present) <= _MOST_GRADES * (1 if is_spread else 2):
        return None
    sums = np.add.reduceat(x[np.argsort(y)], np.cumsum(sizes) - sizes)
    line = np.cumsum(sizes) - sizes / 2 - len(y) / 2  # the mid-ranks, since a cost is skewed
    # By chance alone these are chi-squared, with 1 and with the classes less 1 degrees of freedom.
    linear = np.square(line @ sums) / (np.square(line) @ sizes)
    between = (np.square(sums) / sizes[:, None]).sum(0) - (len(present) - 1)
    trend, spread = (linear - 1).mean(), between.mean()
    if linear.max() > 30 and 2 * trend > spread:
        return True
    return False if spread > max(4 * trend, len(present) / 4) and len(linear) > 10 else None


def check_several_findings(source: ParsedSource) -> Iterator[Finding]:
    dataset, label, options = source.dataset, source.label, source.options
    if dataset.declared or options.classes:
        return
    names = dataset.classes
    if label and source.table and source.table.delimiter != ";" and not options.label_map:
        names = list(label.cells.spellings)  # as a class, 1,2 has become a number
    if options.decimal != "," and (example := find_combination(names)):
        where = f" in {label.cells.heading}" if label else ""
        yield Stop(
            f"has labels such as {example[:60]!r}{where}, which list several findings. "
            "To predict each of them, set data.label_separator. Or else give each row one class, "
            "or say in data.label_map which it is.",
            "bad-labels",
            "data.label_map",
            (label.cells.position,) if label else (),
            prefix=f"{dataset.origin} ",
            subject=options.label,
        )


def find_combination(names: Sequence[str]) -> str | None:
    """A label whose parts are all found in other labels, as those of "carcinoma, NOS" are not."""
    parts = {name: own for name in names if (own := _split(name))}
    sets = set(parts.values())
    uses = Counter(part for own in sets for part in own)
    # Two things that every label states, such as "left, mild", are one class.
    sizes = {len(own) for own in sets if len(own) > 1}
    for name, own in parts.items():
        alone = sum(frozenset([part]) in sets for part in own)
        if len(own) > 1 and all(uses[part] > 1 for part in own) and (alone > 1 or len(sizes) > 1):
            return name
    return None


def _split(name: str) -> frozenset[str]:
    if listed := _LIST.fullmatch(name):
        parts = re.findall(r"'[^']*'|\"[^\"]*\"", listed[1]) or re.split(r"[|;,\s]", listed[1])
    elif re.fullmatch(r"[0-9]+( [0-9]+)+", name):
        parts = name.split()
    else:
        parts = re.split(r"\|" if "|" in name else ";" if ";" in name else ",", name)
    return frozenset(filter(None, (naming.normalize_value(part.strip("'\" ")) for part in parts)))


def check_numbers_among_words(source: ParsedSource) -> Iterator[Finding]:
    if not source.table or not (label := source.label) or source.options.classes:
        return
    cells, label_map = label.cells, source.options.label_map
    mapped = [naming.normalize_value(key) for key in label_map]
    unmapped = ~np.isin([naming.normalize_value(name) for name in label.written], mapped)
    numbers = unmapped & np.array(
        [naming.is_number(n) for n in naming.map_labels(label.written, label_map)]
    )
    words = unmapped & ~numbers
    if numbers.any() and words.any() and not naming.is_alphabet(list(label.counts)):
        rarer = min(words, numbers, key=lambda mask: mask[cells.index].sum())
        problem = "stands among labels that are partly numbers and partly words. Mend it, or"
        advice = "say in data.label_map which class it is."
        yield source.table.bad_cell(cells, rarer, f"{problem} {advice}", "data.label_map").stop


def check_stray_labels(source: ParsedSource) -> Iterator[Finding]:
    """A label that is another's short form, or says that the outcome is unknown, is no class."""
    dataset, options = source.dataset, source.options
    if dataset.declared or options.classes or not 2 < len(dataset.classes) <= _MOST_GRADES:
        return
    counts = dict(zip(dataset.classes, np.bincount(dataset.y).tolist(), strict=False))
    # Shorter words, such as NK and X, are as often the names of classes.
    unknown = [name for name in counts if len(name) > 2 and is_no_answer(name)]
    # A site may hold any part of a set of pictures, and so only the digits 0, 1 and 9.
    unknown += (
        _find_label_codes(counts) if source.table or np.prod(dataset.x.shape[1:]) < 50 else []
    )
    unknown = [name for name in unknown if name not in options.label_map.values()]
    renamed = _find_synonyms([name for name in counts if name not in unknown])
    rows = np.isin(dataset.classes, stray := [*renamed, *unknown])[dataset.y]
    # A real site's floors deal with a few people's label, and no refusal may turn on it.
    if not stray or (source.floor > 1 and not are_several(source, rows)):
        return
    pairs = listing(f"{name} and {full}" for name, full in renamed.items())
    problems = [f"labels that seem to mean the same: {pairs}"] if renamed else []
    problems += [f"labels that seem to mean no outcome: {listing(unknown)}"] if unknown else []
    advice = "Remove rows whose outcome is unknown, or say" if unknown else "Say"
    yield Stop(
        f"has {', and '.join(problems)}. Each would be a class of its own. {advice} in "
        "data.label_map which class each is. If all are classes, list them in data.classes.",
        "bad-labels",
        "data.label_map",
        (source.label.cells.position,) if source.label else (),
        [Remedy("label_map", renamed)] if renamed else [],
        f"{dataset.origin} ",
        subject=options.label,
    )


def _find_label_codes(counts: dict[str, int]) -> list[str]:
    """Usual codes beside a scale that counts from 0 or 1. -1 may be its first step, unless rare."""
    numbers = {float(name): name for name in counts if naming.is_number(name)}
    scale = [n for n in numbers if 0 <= n <= 6]
    codes = [n for n in numbers if n not in scale]
    if len(scale) < 2 or scale[0] > 1 or set(np.diff(scale)) != {1}:
        return []
    share = sum(counts[numbers[n]] for n in codes) / sum(counts.values())
    is_apart = all(n in USUAL_CODES and not scale[-1] < n <= scale[-1] + 2 for n in codes)
    is_signed = -1 in codes and (-2 in codes or share > 0.15)
    return [numbers[n] for n in codes] if is_apart and share < 0.5 and not is_signed else []


def _find_synonyms(names: list[str]) -> dict[str, str]:
    """The longer name for each of y beside yes, true beside yes, or M beside malignant."""
    words = sorted((name for name in names if name.isalpha()), key=len)
    truths = match_values(words, ("0", "1")) if len(words) == len(names) else {}
    longest = {truth: name for name, truth in truths.items()}
    found = {name: longest[truth] for name, truth in truths.items()}
    for initial in (name for name in words if len(name) == 1 and not truths):
        found |= match_values([initial], [name for name in words if len(name) > 3])
    return {name: full for name, full in found.items() if name.lower() != full.lower()}
