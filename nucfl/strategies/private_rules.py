"""Which choices a private run allows. The server checks them, and every site checks them again."""

from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from nucfl.calibration.losses import LOSSES, PER_ROW_LOSSES
from nucfl.calibration.penalties import PENALTIES
from nucfl.config.plugins import look_up
from nucfl.config.sections import SITE_SOURCES, Config
from nucfl.errors import Fault, InputError, missing_extra
from nucfl.strategies.algorithm import Algorithm

if TYPE_CHECKING:
    from nucfl.models.network import Network

_VALID_LOSSES = "none, global-dca, focal, flsd, label-smoothing, brier or mbls"
_VALID_STRATEGIES = "fedavg, fedprox, fednova, scaffold or feddyn"


def refusal(key: str, choice: Any, reason: str, instead: str) -> InputError:
    return InputError(
        f"{key} = {choice!r} cannot go with privacy.epsilon: {reason}. {instead}.",
        public=Fault("not-private", key),
    )


def check_private(config: Config, algorithm: Algorithm) -> None:
    """Refuse whatever would make the run's epsilon untrue, or would never get its sums."""
    if not (find_spec("opacus") and find_spec("opendp")):
        fault = Fault("bad-model", "privacy.epsilon")
        raise missing_extra("privacy.epsilon needs Opacus and OpenDP", "privacy", fault)
    _check_loss(config.calibration.loss)
    if reason := _algorithm_obstacle(algorithm):
        raise refusal("strategy.name", config.strategy.name, reason, f"Use {_VALID_STRATEGIES}")
    if config.training.mixed_precision:
        reason = "its rounding can take a row's gradient past the clipping norm"
        raise refusal("training.mixed_precision", True, reason, "Remove it")
    if config.training.keep != "last":
        reason = "choosing a round reads the holdout's exact loss"
        raise refusal("training.keep", config.training.keep, reason, 'Use "last"')
    method, source = config.posthoc.method, config.posthoc.source
    if method != "none" and source == "donated":
        raise refusal("posthoc.source", source, "it sends single rows", 'Use "federated"')
    if method not in ("none", "temperature") and source in SITE_SOURCES:
        instead = 'Use "temperature", or name a holdout file on the server in posthoc.source'
        raise refusal("posthoc.method", method, "it has no noised form", instead)


def _check_loss(name: str) -> None:
    loss = look_up("calibration.loss", name, LOSSES | PENALTIES)
    if loss in PER_ROW_LOSSES or getattr(loss, "per_row", False):
        return
    reason = "it couples the rows of a batch, so clipping each row's gradient bounds nothing"
    if name not in LOSSES | PENALTIES:
        reason = "it is not marked `per_row = True`, as a mean of terms that each read one row"
    raise refusal("calibration.loss", name, reason, f"Use {_VALID_LOSSES}")


def _algorithm_obstacle(algorithm: Algorithm) -> str | None:
    """An algorithm's other hooks see only weights and gradients that are already noised."""
    kind = type(algorithm)
    if kind.gradient is not Algorithm.gradient:
        return "it takes more than one gradient of each batch"
    if kind.logit_shift is not Algorithm.logit_shift:
        return "it trains with the site's exact class counts"
    if algorithm.queries:
        return f"it needs {algorithm.queries[0].wording}, which cannot be noised"
    return None


def check_private_model(name: str, network: "Network", shape: tuple[int, ...]) -> None:
    from nucfl.privacy.gradient import obstacle

    network.start_training(batch_rows=2)
    if reason := obstacle(network.module, shape):
        instead = "Use linear, mlp, cnn, a frozen backbone, or a model with GroupNorm or LayerNorm"
        raise refusal("model.name", name, reason, instead)
