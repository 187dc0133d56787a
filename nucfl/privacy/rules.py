"""The settings that each protection cannot go with. It imports nothing heavy."""

import logging
from collections.abc import Mapping
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from nucfl.calibration.losses import LOSSES, PER_ROW_LOSSES
from nucfl.calibration.penalties import PENALTIES
from nucfl.config.plugins import look_up
from nucfl.config.policy import FEWEST_PEOPLE
from nucfl.config.sections import AUTO, BY_SITE, SITE_SOURCES, Config, Decision
from nucfl.config.values import merge_config
from nucfl.errors import Fault, InputError, missing_extra
from nucfl.privacy.secagg.mode import WITHOUT_MASKS, masks_everything
from nucfl.strategies.algorithm import Algorithm
from nucfl.strategies.algorithms import CENTRALISED

if TYPE_CHECKING:
    from nucfl.models.network import Network

log = logging.getLogger("nucfl")

_VALID_LOSSES = "none, global-dca, focal, flsd, label-smoothing, brier or mbls"
_VALID_STRATEGIES = "fedavg, fedprox, fednova, scaffold or feddyn"


def check_privacy(config: Config, algorithm: Algorithm, chose_loss: bool = True) -> None:
    """The server's check of a config, which every site repeats.

    `chose_loss` says that the config names calibration.loss.
    """
    privacy = config.privacy
    if config.evaluation.external and (masks_everything(config) or privacy.epsilon):
        raise InputError(
            "evaluation.external needs one site's own exact metrics, which [privacy] rules out. "
            "Remove it, and let that site run nucfl predict and nucfl audit by itself.",
            public=Fault("past-limit", "evaluation.external"),
        )
    if config.evaluation.folds == BY_SITE and masks_everything(config):
        raise InputError(
            'evaluation.folds = "sites" shows each site\'s own sums to the server, which '
            "privacy.secure_aggregation = true rules out. Use a number of folds, such as 5.",
            public=Fault("past-limit", "evaluation.folds"),
        )
    if privacy.secure_aggregation:
        _check_maskable(config, algorithm)
    if privacy.epsilon:
        check_private(config, algorithm)
        if not chose_loss:
            log.warning(
                'Training with plain cross-entropy (calibration.loss = "none"), because the usual '
                "default, dca, is not private."
            )


def with_real_defaults(values: Mapping[str, Any]) -> dict[str, Any]:
    """A new study's values, for real sites. A simulation gives the same weights without masks."""
    return merge_config({"privacy": {"secure_aggregation": "updates"}}, values)


def simulated_floor(config: Config) -> int:
    """Sites' own files get a real site's floor. A partition of one source keeps exact results."""
    return config.privacy.min_rows or (FEWEST_PEOPLE if config.data.has_own_files else 1)


def budgeted_keys(config: Config) -> tuple[str, ...]:
    """The keys, or sections, by which a run has shared its budget out. A resume must keep them."""
    guarantees = (f"decision.{key}" for key in Decision.model_fields if key != "threshold")
    return ("rounds", "posthoc.", "evaluation.", *guarantees) if config.privacy.epsilon else ()


def declares_schema(config: Config) -> bool:
    """Whether the sites' schemas are declared in advance, and so say nothing of their rows."""
    return bool(config.privacy.epsilon)


def _check_maskable(config: Config, algorithm: Algorithm) -> None:
    name, hidden = config.strategy.name, "which privacy.secure_aggregation hides"
    fault = Fault("past-limit", "strategy.name")
    if name in CENTRALISED:
        text = f"{name} pools the rows of every site, {hidden}. Choose fedavg. {WITHOUT_MASKS}"
        raise InputError(text, public=fault)
    if not algorithm.additive:
        raise InputError(
            f"{name} needs each site's own update, {hidden}. Choose a method that only adds "
            "updates, such as fedavg, fedprox, scaffold, feddyn or fednova. An algorithm of your "
            f"own that does so can declare additive = True. {WITHOUT_MASKS}",
            public=fault,
        )
    is_donated = config.posthoc.source == "donated" and config.posthoc.method != "none"
    if is_donated and masks_everything(config):
        raise InputError(
            f'posthoc.source = "donated" needs single rows from each site, {hidden}. '
            'Use "federated", or a holdout file on the server.',
            public=Fault("past-limit", "posthoc.source"),
        )


def refusal(key: str, choice: Any, reason: str, instead: str) -> InputError:
    return InputError(
        f"{key} = {choice!r} cannot go with privacy.epsilon: {reason}. {instead}.",
        public=Fault("not-private", key),
    )


def check_private(config: Config, algorithm: Algorithm) -> None:
    """Refuse whatever would make the run's epsilon untrue. Every site checks this again."""
    if not (find_spec("opacus") and find_spec("opendp")):
        fault = Fault("bad-model", "privacy.epsilon")
        raise missing_extra("privacy.epsilon needs Opacus and OpenDP", "privacy", fault)
    _check_loss(config.calibration.loss)
    if reason := _why_algorithm_unsupported(algorithm):
        raise refusal("strategy.name", config.strategy.name, reason, f"Use {_VALID_STRATEGIES}")
    if config.data.named_group and config.data.limit:
        reason = "whose rows it keeps would depend on the other people of data.group"
        raise refusal("data.limit", config.data.limit, reason, "Remove it")
    if folds := config.evaluation.folds:
        raise refusal("evaluation.folds", folds, "a regression has no noised form", "Remove it")
    if config.training.mixed_precision:
        reason = "its rounding can take a row's gradient past the clipping norm"
        raise refusal("training.mixed_precision", True, reason, "Remove it")
    if config.training.keep != "last":
        reason = "choosing a round reads the holdout's exact loss"
        raise refusal("training.keep", config.training.keep, reason, 'Use "last"')
    method, source = config.posthoc.method, config.posthoc.source
    if method != "none" and source == "donated":
        raise refusal("posthoc.source", source, "it sends single rows", 'Use "federated"')
    if method not in (AUTO, "none", "temperature") and source in SITE_SOURCES:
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


def _why_algorithm_unsupported(algorithm: Algorithm) -> str | None:
    """An algorithm's other hooks see only weights and gradients that are already noised."""
    if algorithm.needs_two_gradients:
        return "it takes more than one gradient of each batch"
    if algorithm.needs_class_counts:
        return "it trains with the site's exact class counts"
    if algorithm.queries:
        return f"it needs {algorithm.queries[0].wording}, which cannot be noised"
    return None


def check_private_model(name: str, network: "Network", shape: tuple[int, ...]) -> None:
    from nucfl.privacy.dp.clipping import has_fused_recurrence, why_dp_unsupported

    network.start_training(batch_rows=2)
    if reason := why_dp_unsupported(network.module, shape):
        instead = "Use linear, mlp, cnn, a frozen backbone, or a model with GroupNorm or LayerNorm"
        if has_fused_recurrence(network.module):
            instead = "Use DPLSTM, DPGRU or DPRNN from opacus.layers, which take the same arguments"
        raise refusal("model.name", name, reason, instead)
