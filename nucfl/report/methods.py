"""How a run made its model, step by step, in the terms that a paper's methods need.

The steps come from the stored config and summary, so an earlier release's run gets them too.
"""

from collections.abc import Iterator, Mapping
from typing import Any

from nucfl.calibration.posthoc import posthoc_method
from nucfl.config.sections import AUTO, BY_SITE, REGRESSION
from nucfl.errors import listing
from nucfl.runs.model import Card
from nucfl.runs.records import Summary
from nucfl.tasks import task_of

Values = Mapping[str, Any]  # as config.toml holds them


def describe_methods(summary: Summary, card: Card, config: Values) -> list[tuple[str, str]]:
    """Each step's name and sentences. A step that this run did not take is left out."""
    steps = {"Use of the rows": _state_splits(summary, card, config)}
    if card.given:
        steps["The model"] = _state_given(summary)
    else:
        steps |= {
            "Outcome": iter(task_of(summary).state_methods()),
            "Missing values": _state_missing(card),
            "Form of the inputs": _state_inputs(summary, card, config),
            "Regression": _state_regression(summary, config),
            "Network" if summary.regression else "Training": _state_training(summary, config),
            "Class imbalance": _state_imbalance(summary),
        }
    steps |= {
        "Recalibration": _state_recalibration(summary),
        "Thresholds": _state_thresholds(summary),
        "Software": _state_software(summary),
    }
    return [(name, text) for name, sentences in steps.items() if (text := " ".join(sentences))]


def _state_splits(summary: Summary, card: Card, config: Values) -> Iterator[str]:
    data, folds = config["data"], summary.validation and summary.validation.folds
    if source := name_partitioned(config):
        yield f"The sites are simulated, by dividing {source} ({data['partition']} partition)."
    test = 0 if summary.evaluated_on == "server" else data["test"]
    shares = {"held out": data["holdout"], "kept for testing": test}
    parts = [f"{100 * share:g}% were {use}" for use, share in shares.items() if share]
    if parts:
        rest = "" if card.given else ", and the rest were trained on"
        yield f"Of each site's rows, {' and '.join(parts)}, at random{rest}."
    elif not card.given:
        yield "Every row was trained on."
    if folds == BY_SITE:
        yield "For validation, the whole fit was repeated without each site in turn."
    elif folds:
        yield f"For validation, the fit was repeated without each of {folds} random folds."
    if card.data_schema.is_grouped or card.reading.named_group:
        yield "One person's rows stayed together."
    if summary.evaluated_on == "server":
        yield "The test set was a separate one, at the server."
    if summary.external:
        yield f"All the rows of {listing(summary.external)} were for testing alone."
    yield f"The seed was {config['seed']}."


def name_partitioned(config: Values) -> str | None:
    """The one source that a simulation cut into sites, unless its own rows named their sites."""
    data = config["data"]
    is_cut = "clients" in data and data.get("partition") != "natural" and not data.get("sites")
    return data.get("source") if is_cut else None


def _state_given(summary: Summary) -> Iterator[str]:
    yield "Nothing was trained."
    if summary.given and summary.given.source_hash:
        yield "Each site ran the finished model, with its own calibration, on its rows."
    elif summary.given:
        yield f"The risks were read from the column {summary.given.risk_column}."
    if summary.given and summary.given.risk_column:
        yield "A row without a risk was left out."


def _state_missing(card: Card) -> Iterator[str]:
    schema = card.data_schema
    if schema.is_image or schema.backbone:
        return
    yield "No row was left out for a missing input, and there was no multiple imputation."
    if lacked := [schema.input_names[place] for place in schema.features_with_missing]:
        yield (
            "A missing number counts as about its training mean, and an indicator marks it "
            f"({listing(lacked, most=12)})."
        )
    if any(column.kind == "category" for column in schema.columns):
        yield "A blank, or a category that no site named, counts as none of the named categories."
    if schema.missing_zeros:
        yield f"A 0 counts as missing in {listing(schema.missing_zeros, most=12)}."


def _state_inputs(summary: Summary, card: Card, config: Values) -> Iterator[str]:
    schema, model = card.data_schema, config["model"]
    if schema.backbone:
        use = "was fine-tuned" if model.get("finetune") else "was frozen, and gave the features"
        yield f"The pretrained backbone {model.get('backbone')} {use}."
    elif schema.is_image:
        yield "Each channel was standardised over all the sites' training images."
    elif summary.coefficients:
        splines = model.get("splines", [])
        but = f", but for a linear spline of {listing(splines, most=12)}" * bool(splines)
        yield f"Each number is a straight line{but}."
    elif summary.regression:
        yield "Each number is a line that may bend at its quantiles, with its far tails damped."
    else:
        yield "Each number was standardised over all the sites' training rows."
    if any(column.kind == "category" for column in schema.columns):
        but = ", but for each column's commonest" * bool(summary.coefficients)
        yield f"Each category has an indicator{but}."
    if schema.bounds:
        yield "Values were clipped to data.bounds."
    if config["data"].get("augment"):
        yield "Training images were shifted and mirrored at random."
    if schema.columns:
        yield "No input was selected or dropped by its link with the outcome."


def _state_regression(summary: Summary, config: Values) -> Iterator[str]:
    if not (fit := summary.regression):
        return
    kind = "Logistic" if len(summary.classes) == 2 else "Multinomial"
    model = f"{kind} regression with {fit.terms:,} terms, counting the intercept,"
    if fit.family == "separate":
        model = f"For each finding, a {model[0].lower()}{model[1:]}"
    elif fit.family == "cox":
        model = f"Cox regression with {fit.terms - 1:,} terms, sites as strata and Breslow's ties,"
    yield (
        f"{model} on {fit.rows:,} "
        f"rows. It took {fit.steps} step{'s' * (fit.steps != 1)} of Newton's method on the sites' "
        "sums, and has no term for a site."
    )
    if fit.penalty == AUTO:
        yield "Ridge penalties were chosen as those under which the training rows are likeliest."
    elif fit.penalty:
        yield f"It has a ridge penalty of {fit.penalty:g}."
    elif config["model"]["name"] == REGRESSION:
        but = ", but on a term that has no interval" * any(not c.se for c in summary.coefficients)
        yield f"It has no penalty{but}."
    if fit.is_clustered and summary.coefficients:
        yield "Its errors are cluster-robust, by person."


def _state_training(summary: Summary, config: Values) -> Iterator[str]:
    if not summary.rounds:
        return
    training, calibration = config["training"], config["calibration"]
    name = "An MLP that adds to the regression" if summary.regression else "The model"
    if not summary.regression:
        name += f" ({summary.model or config['model']['name']})"
    optimizer = {"sgd": "SGD", "adamw": "AdamW"}[training.get("optimizer", "sgd")]
    weight = f", weighted by {calibration['weight']}" * bool(summary.mean_beta)
    yield (
        f"{name} was trained under {config['strategy']['name']} for {summary.rounds:,} "
        f"round{'s' * (summary.rounds != 1)} of {training['epochs']} local "
        f"epoch{'s' * (training['epochs'] != 1)}: {optimizer}, learning rate {training['lr']} "
        f"({training.get('schedule', 'constant')}), batches of {training['batch_size']}, weight "
        f"decay {training['weight_decay']:g}, calibration loss {calibration['loss']}{weight}."
    )
    if summary.privacy and summary.privacy.epsilon:
        yield f"Its steps were clipped and noised, for an epsilon of {summary.privacy.epsilon:g}."
    if summary.network_share == 0 or not summary.kept_round:
        yield "Held-out rows did not favour it, so it is not in the model."
    elif summary.network_share is not None:
        yield (
            f"By their log loss, held-out rows kept round {summary.kept_round}, at "
            f"{summary.network_share:.0%} of its output."
        )
    elif summary.kept_round == summary.rounds:
        yield "The last round was kept."
    else:
        yield f"By their log loss, held-out rows kept round {summary.kept_round}."
    yield "The run searched over no other setting."


def _state_imbalance(summary: Summary) -> Iterator[str]:
    but = ", beyond what that algorithm and loss do" * bool(summary.kept_round)
    yield f"No class was resampled or given a weight{but}."


def _state_recalibration(summary: Summary) -> Iterator[str]:
    if not (posthoc := summary.posthoc):
        yield "None for the sites together."
    else:
        title = posthoc_method(posthoc.method).title
        yield f"{title[0].upper()}{title[1:]} was fitted on {posthoc.rows:,} held-out rows."
        if summary.temperature == 1 and not posthoc.intercept:
            yield "They gave no clear reason for a change."
    yield "Each site then corrects the model for itself, if its own rows favour that."


def _state_thresholds(summary: Summary) -> Iterator[str]:
    if not (rule := summary.decision):
        return
    if rule.threshold:
        yield f"The risk of {100 * rule.threshold:g}% that flags a row was set in the study."
    elif rule.risk_threshold is not None:
        yield (
            "The risk that flags a row is the highest whose one-sided 95% Clopper-Pearson bound "
            "keeps the sensitivity."
        )
    if rule.accept_threshold is not None:
        yield "The confidence that accepts a row was chosen by Learn then Test, at 95%."
    if rule.has_sets:
        yield f"Prediction sets are split-conformal{', for each class' * rule.per_class}."
    if rule.guarantee_kinds and rule.rows:
        yield f"The guarantees rest on {rule.rows:,} held-out {rule.unit} that fitted nothing else."


def _state_software(summary: Summary) -> Iterator[str]:
    if summary.software:
        yield ", ".join(f"{name} {version}" for name, version in summary.software.items()) + "."
