"""Which columns of a table hold a model's outputs, and the class that each heading names."""

import re
from collections.abc import Sequence
from itertools import takewhile

from nucfl.data.schema.naming import match_classes, matches
from nucfl.data.tables.table import Cells
from nucfl.data.tables.values import ColumnReader
from nucfl.runtime.files import unescape_formula

_FAMILIES = {
    "logits": "logits?|log_probs?",
    "probabilities": "probabilit(?:y|ies)|probas?|probs?|y_proba?|p(?!$)",
    "scores": "scores?|y_score|outputs?",
}
# The class follows the family's word: logit_3, prob: cat, p(cat), p3. Its own name may start or end
# with such marks, as in p_-1 or p_ill (severe), so the second reading takes off as few as it can.
_LOOSE = r"(?:[ _.:(\[-]+|(?=\d)|$)(.*?)[)\]]?"
_LITERAL = r"(?:\((.*)\)|\[(.*)\]|[ _.:-](.*)|(\d.*)|())"


def find_outputs(
    reader: ColumnReader, columns: list[Cells], kind: str | None, labels: Sequence[str]
) -> dict[Cells, str]:
    """`labels` are the true ones, and the model's own, and choose between two readings."""
    if own := _find_predicts_outputs(reader, columns):
        return own
    for family in sorted(_FAMILIES, key=lambda family: family != kind):
        loose, literal = (_read(columns, _FAMILIES[family], rest) for rest in (_LOOSE, _LITERAL))
        if loose:
            literal = loose | literal
            return max(loose, literal, key=lambda found: _rate(list(found.values()), labels))
    numeric = [cells for cells in columns if reader.is_number(cells)[cells.index].mean() > 0.5]
    return {cells: unescape_formula(cells.heading) for cells in numeric if not _is_count(cells)}


def _find_predicts_outputs(reader: ColumnReader, columns: list[Cells]) -> dict[Cells, str]:
    """`nucfl predict` copies its input's columns first, and a p_value among them is no class."""
    names = [cells.name for cells in reader.table.columns]
    if names[0] not in ("row", "file") or not {"label", "confidence", "reason"} <= set(names):
        return {}
    after = reader.table.columns[names.index("confidence") + 1 :]
    own = takewhile(lambda cells: cells in columns and cells.heading.startswith("p_"), after)
    return {cells: unescape_formula(cells.heading[2:]) for cells in own}


def _read(columns: list[Cells], words: str, rest: str) -> dict[Cells, str]:
    pattern = re.compile(f"(?:{words}){rest}", re.IGNORECASE)
    found = {cells: pattern.fullmatch(cells.heading) for cells in columns}
    return {c: unescape_formula("".join(m.groups(""))) for c, m in found.items() if m}


def _rate(classes: list[str], labels: Sequence[str]) -> tuple[int, int]:
    """A reading is better if it keeps more classes apart, and then if it knows more labels."""
    return len(set(classes)), int((match_classes(labels, classes) >= 0).sum())


def _is_count(cells: Cells) -> bool:
    """Whole numbers past 1 are an identifier or a count; a model's outputs have fractions."""
    whole, binary = (matches(cells.spellings, rf"{n}([.,]0*)?").all() for n in (r"\d*", "[01]"))
    return bool(whole and not binary)
