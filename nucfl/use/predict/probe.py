"""Made-up inputs, on which an ONNX file is traced, and then held to the model's own answers."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from nucfl.errors import RunError
from nucfl.models.backbones.recipe import ImageInput
from nucfl.runtime.files import under_utf8_name
from nucfl.use.predict.graph import Screening
from nucfl.use.predict.guard import UNSEEN, Guard
from nucfl.use.predict.heads import Heads
from nucfl.use.predict.model import Model

Probe = Mapping[str, NDArray[Any]]  # some rows of each of the file's inputs, by name

_ROWS, _TABLE_ROWS = 9, 32
_TOLERANCE = 1e-3
_LEEWAY = (-1e-3, 1e-3)  # in log-odds


def make_probe(model: Model) -> Probe:
    """Most rows are ordinary. The last few are of the kinds that the model cannot judge."""
    rng, backbone = np.random.default_rng(0), model.backbone
    if not backbone:
        return {"input": _make_rows(model.guard, rng)}
    if isinstance(takes := backbone.recipe.input, ImageInput):
        pixels = rng.uniform(0, 255, (_ROWS, *takes.framing.shape)).astype(np.float32)
        pixels[-1] = 128
        return {"input": pixels}
    # Where a text counts whole, the graph must be traced on one that takes several windows.
    length = takes.max_tokens + 2 if takes.added else min(takes.max_tokens - 1, 16)
    ids = rng.integers(backbone.model.get_input_embeddings().num_embeddings, size=(_ROWS, length))
    lengths = np.append(rng.integers(2, length + 1, _ROWS - 2), [length, 2])
    return {
        "input_ids": ids,
        "attention_mask": (np.arange(length) < lengths[:, None]) * np.int64(1),
    }


def _make_rows(guard: Guard, rng: np.random.Generator) -> NDArray[np.float32]:
    schema = guard.schema
    mean, deviation = np.array([(m.mean, m.deviation) for m in schema.moments]).T
    low, high = guard.low.numpy(), guard.high.numpy()
    if schema.is_image:
        mean, deviation, low, high = mean.mean(), deviation.mean(), low.max(), high.min()
    shape = _ROWS if schema.is_image else _TABLE_ROWS, *schema.shape
    x = np.asarray(rng.normal(mean, deviation, shape).clip(low, high), np.float32)
    x[-2] = np.where(np.isfinite(high), high + deviation, UNSEEN)
    for place, column in enumerate(schema.columns):
        if column.categories:
            x[:-2, place] = rng.choice(column.codes, len(x) - 2)
    for name in schema.codes:
        place = schema.input_names.index(name)
        # An embedding takes only whole numbers up to its last code, which is at least the mean.
        codes = x if schema.is_image else x[:, place]
        codes[:] = rng.integers(int(schema.moments[place].mean) + 1, size=codes.shape)
    if schema.is_image:
        x[-1] = x[-1].flat[0]
        return x
    x[(rng.random(x.shape) < 0.1) & ~guard.required.numpy()] = np.nan
    x[-3, guard.required.numpy().argmax()] = x[-1] = np.nan
    return x


def verify(path: Path, model: Model, probe: Probe) -> None:
    """Raise RunError unless onnxruntime gives the model's probabilities and decisions."""
    found = _run(path, model, probe)
    with torch.no_grad():
        screened = Screening(model)(*map(torch.from_numpy, probe.values()))
    raw, faults, unusable = (part.numpy() for part in screened)
    logits = model.logits(raw)
    own = model.heads.on_arrays(logits, unusable)[0] | {"faults": faults}
    numbers = [name for name, values in found.items() if values.dtype.kind == "f"]
    errors = np.abs(np.hstack([found.pop(name) - own[name] for name in numbers])).max(1)
    # One row may fall on the other side of a step in a binning calibrator.
    if not np.sort(errors)[-2] <= _TOLERANCE:
        raise RunError(
            f"The exported {model.card.model} differs from the model by up to {errors.max():.2g} "
            "in probability, so nothing was written. Does its forward pass draw random numbers?"
        )
    # A threshold may lie between the two probabilities of a row, and then either is right.
    near = [Heads(model.card, rounding=own).on_arrays(logits, unusable)[0] for own in _LEEWAY]
    for name, values in found.items():
        is_same = np.any([values == each.get(name, faults) for each in (own, *near)], 0)
        # As above, the row at a calibrator's step may differ.
        if not is_same[errors <= _TOLERANCE].all():
            raise RunError(
                f"The exported {model.card.model} gives another `{name}` than nucfl predict does, "
                "so nothing was written. Try other releases of onnxscript and onnxruntime."
            )


def _run(path: Path, model: Model, probe: Probe) -> dict[str, NDArray[Any]]:
    import onnxruntime

    batches = [{name: x[rows] for name, x in probe.items()} for rows in (slice(1), slice(1, None))]
    if (mask := batches[0].get("attention_mask")) is not None:  # a text needs no padding
        batches[0] = {name: x[:, : int(mask.sum())] for name, x in batches[0].items()}
    try:
        with under_utf8_name(Path(path)) as name:
            session = onnxruntime.InferenceSession(name, providers=["CPUExecutionProvider"])
        by_output = zip(*(session.run(None, batch) for batch in batches), strict=True)
    except Exception as error:  # onnxruntime's errors have no common base
        raise RunError(
            f"onnxruntime cannot run the exported {model.card.model} on batches of any size, so "
            f"nothing was written: {error}"
        ) from error
    names = (output.name for output in session.get_outputs())
    return dict(zip(names, map(np.concatenate, by_output), strict=True))
