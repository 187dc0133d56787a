"""Outputs and labels in an .npz file."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from nucfl.calibration.metrics import Labels
from nucfl.data.arrays import NamedArrays
from nucfl.data.schema.naming import column_key, match_classes, tidy
from nucfl.data.tables.values import check_level_count
from nucfl.errors import InputError, listing, suggestion
from nucfl.use.audit.outputs import TRUTH_NAMES, Outputs, RiskOptions, Saved

_SPLITS = {"test": ("test",), "val": ("val", "valid", "validation", "calib", "calibration")}
_LOGITS = ("logits", "logit", "log_probs")
_PROBABILITIES = ("probs", "probabilities", "prob", "proba", "y_prob", "y_proba", "softmax")
_EITHER = ("predictions", "preds", "outputs", "scores", "y_score", "y_pred")


def read_array_outputs(
    arrays: NamedArrays, kind: str | None, label: str | None, options: RiskOptions
) -> Saved:
    path, keys = arrays.path, list(arrays.loaders)
    splits: dict[str, dict[str, str]] = {}
    for key in keys:
        split, name = _split_key(key)
        splits.setdefault(split, {})[name] = key
    first, second = (
        (_PROBABILITIES, _LOGITS) if kind == "probabilities" else (_LOGITS, _PROBABILITIES)
    )
    wanted = (*first, *second, *_EITHER), (_split_key(label)[1],) if label else TRUTH_NAMES
    pairs = {}
    for split, names in splits.items():
        scores, labels = (next((names[n] for n in each if n in names), None) for each in wanted)
        if scores and labels:
            pairs[split] = scores, labels
        elif split and (scores or labels):
            missing = "labels" if scores else "logits"
            raise InputError(f"{path} has {scores or labels}, but no {split}_{missing} beside it.")
    if not pairs:
        raise InputError(
            f"{path} holds {listing(keys) or 'nothing'}. It needs an array named logits or probs, "
            f"and one named {label or 'labels (or give --label)'}. "
            "Both may start with val_ or test_."
        )
    measured = pairs.get("test") or pairs.get("") or pairs["val"]
    calibration = pairs["val"] if pairs.get("val", measured) != measured else None
    used = [pair for pair in (calibration, measured) if pair]
    scores_keys, label_keys = (" and ".join(names) for names in zip(*used, strict=True))
    assumption = f"The outputs are in {scores_keys}, and the true labels in {label_keys}."
    rows, fit = _outputs(arrays, *measured), calibration and _outputs(arrays, *calibration)
    if fit and fit.scores.shape[1] != rows.scores.shape[1]:
        raise InputError(f"{path}: {scores_keys} differ in their number of classes.")
    columns = {name: _read_column(arrays, name, len(rows.labels)) for name in options.columns}
    for name in options.subgroups:
        check_level_count(len(set(columns[name])), f"{path}, array {name}")
    return Saved(rows, fit, [assumption], columns)


def _read_column(arrays: NamedArrays, name: str, rows: int) -> NDArray[np.str_]:
    if not arrays.find(name):
        raise InputError(f"{arrays.path} has no array {name}. {suggestion(name, arrays.loaders)}")
    if (values := arrays.load(name)).shape not in ((rows,), (rows, 1)):
        raise InputError(
            f"{arrays.path}: {name} has shape {values.shape}. It needs one value for each of the "
            f"{rows:,} rows that are measured."
        )
    texts, index = np.unique_inverse(values.ravel().astype(str))
    return np.array([tidy(text) for text in texts])[index]


def _split_key(key: str) -> tuple[str, str]:
    """val_logits and logits_val are both the logits of the split val."""
    words = column_key(key).split("_")
    for split, markers in _SPLITS.items():
        if words[0] in markers or words[-1] in markers:
            return split, "_".join(word for word in words if word not in markers)
    return "", "_".join(words)


def _outputs(arrays: NamedArrays, key: str, label_key: str) -> Outputs:
    path, scores = arrays.path, arrays.load(key)
    if scores.dtype.kind != "f" or scores.ndim not in (1, 2) or not scores.size:
        raise InputError(
            f"{path}: {key} should hold floating-point logits or probabilities, rows x classes, "
            f"but is {scores.dtype} of shape {scores.shape}."
        )
    scores = scores.astype(np.float64).reshape(len(scores), -1)

    def place(row: int) -> str:
        return f"{path}, {key}[{row}]"

    # A logit of minus infinity is the log of a probability of 0.
    if not (usable := np.isfinite(scores.max(1))).all():
        raise InputError(f"{place(int(usable.argmin()))} holds NaN or infinity. Remove that row.")
    names = np.arange(max(2, scores.shape[1]))
    if arrays.find("classes") and (listed := arrays.load("classes")).shape == names.shape:
        names = listed
    classes = [tidy(name) for name in names.astype(str)]
    return Outputs(scores, _labels(arrays, label_key, scores), key, place, classes)


def _labels(arrays: NamedArrays, key: str, scores: NDArray[Any]) -> Labels:
    path, labels, classes = arrays.path, arrays.load(key), max(2, scores.shape[1])
    marks = labels.shape == (len(scores), classes) and np.isin(labels, (0, 1)).all()
    if marks and (labels.sum(1) == 1).all():  # one-hot
        return np.asarray(labels.argmax(1), dtype=np.int64)
    if labels.shape not in ((len(scores),), (len(scores), 1)):
        raise InputError(
            f"{path} has outputs of shape {scores.shape}, but {key} has shape {labels.shape}. "
            "It needs one row of outputs for each label."
        )
    labels = places = labels.reshape(-1)
    if labels.dtype.kind in "US":
        names = arrays.load("classes").astype(str) if arrays.find("classes") else None
        if names is None or names.shape != (classes,):
            raise InputError(
                f"{path}: {key} holds text, so the file needs an array `classes` that names the "
                f"{classes} columns in order."
            )
        texts, index = np.unique_inverse(labels.astype(str))
        places = match_classes(texts.tolist(), names.tolist())[index]
    if not (known := np.isin(places, np.arange(classes))).all():
        row = int(known.argmin())
        raise InputError(
            f"{path}, {key}[{row}]: {labels[row]} is no class. A label is a column's place, from "
            f"0 to {classes - 1}, or a name in `classes`."
        )
    return np.asarray(places, dtype=np.int64)
