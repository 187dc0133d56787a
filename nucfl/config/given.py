"""What model.name = "given" changes in a config: its splits, and the keys that it rules out."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from nucfl.config.sections import Config

GIVEN = "given"
# In data.confirm: the sites' rows are not those that the given model was trained on.
TRAINING_ROWS = "training_rows"
_CHOICE = f'model.name = "{GIVEN}"'


def split_shares(data: Mapping[str, Any], needs_holdout: bool) -> dict[str, Any]:
    """Nothing trains, so every row that is not held out is a test row."""
    holdout, test = data.get("holdout"), data.get("test")
    if not all(share is None or type(share) in (int, float) for share in (holdout, test)):
        return {}  # validation names the key
    if holdout is None:
        holdout = round(1 - test, 9) if test and 0 < test <= 1 else 0.5 * needs_holdout
    # A server that has its own test set asks for no test rows.
    is_kept = test is not None and (test == 0 < holdout or not 0 <= test <= 1 - holdout + 1e-9)
    return {"holdout": holdout, "test": test if is_kept else round(1 - holdout, 9)}


def check_given(config: "Config") -> None:
    """Raise ValueError for a study that cannot work."""
    model, data = config.model, config.data
    if model.name != GIVEN:
        for key in ("risk_column", "source", "source_hash", "architecture"):
            if getattr(model, key):
                raise ValueError(f"model.{key} is for {_CHOICE}")
        return
    if not (model.risk_column or model.source):
        raise ValueError(
            f"{_CHOICE} needs model.risk_column, a risk that the sites' files hold, or "
            "model.source, a finished model"
        )
    if model.risk_column and model.source and model.architecture != GIVEN:
        raise ValueError("model.risk_column and model.source are both set; keep one")
    if model.risk_column and (data.image or data.text or model.backbone):
        raise ValueError(
            "model.risk_column is the only input, so remove data.image, data.text and "
            "model.backbone"
        )
    if config.privacy.epsilon:
        raise ValueError(
            f"{_CHOICE} cannot go with privacy.epsilon: observed against expected, the slope and "
            "the AUROC have no noised form. Remove it. privacy.secure_aggregation = true hides "
            "each site's own sums"
        )
    if config.evaluation.folds:
        raise ValueError(
            f"evaluation.folds fits a model again for each fold, and {_CHOICE} fits none. Remove "
            "it. With data.holdout = 0, every row is a test row"
        )
    if data.augment or config.strategy.name != type(config.strategy)().name:
        key = "data.augment" if data.augment else "strategy.name"
        raise ValueError(f"{key} is for training, and {_CHOICE} trains nothing. Remove it")
