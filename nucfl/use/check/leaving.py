"""What would leave a site under each policy, as its own gate and its known queries say."""

from dataclasses import replace

from nucfl.client.gate import Gate
from nucfl.client.model import known_queries
from nucfl.client.reply import Reply
from nucfl.config.data import SHARES
from nucfl.config.policy import SitePolicy
from nucfl.config.sections import Config
from nucfl.data.schema.schema import Schema
from nucfl.data.splits import SiteData, split_holdout
from nucfl.protocol.messages import Description
from nucfl.protocol.records import ARRAYS, EFFECTIVE_STEPS, EXAMPLES, KEEPS_STATE
from nucfl.protocol.scaling_sums import hide_moments

# What training hands to the gate, less the numbers.
_UPDATE = Reply(
    update={ARRAYS: {}},
    metrics=dict.fromkeys((EXAMPLES, EFFECTIVE_STEPS, KEEPS_STATE, "beta", "loss"), 0),
)
_MASKED = (
    "once, masked: the scaling sums",
    "each round, masked: a model update{}, beta and whether it keeps state",
    "with each masked sum: public keys, signatures and shares, or why the site leaves it",
)


def list_leaving(site: SiteData, schema: Schema, config: Config, min_rows: int) -> list[str]:
    """A server chooses its own queries, so this lists all that a policy would answer."""
    fit, reserved = site.holdout, site.holdout.take([])
    if config.decision.wanted:
        fit, reserved = split_holdout(site.holdout, config.seed)
    parts = {"train": site.train, "calibration": fit, "conformal": reserved, "test": site.test}
    private = bool(config.privacy.epsilon)
    update = replace(
        _UPDATE,
        metrics={k: 0 for k in _UPDATE.metrics if k != "loss" or not private},
    )
    if masked := config.privacy.secure_aggregation:
        schema = hide_moments(schema)
    protections = [word for word, is_on in (("noised", private), ("masked", masked)) if is_on]
    lines, earlier = [], set[str]()
    for number, share in enumerate(SHARES):
        gate = Gate(SitePolicy(share, min_rows))
        description = Description(
            data_schema=schema,
            examples=schema.rows,
            share=share,
            digest="",
            subgroups={} if share == "none" else {name: [] for name in site.test.side_columns},
        )
        items = [f"once: {gate.preview(Reply(description=description), private)}"]
        if masked:
            items += [line.format(", noised" if private else "") for line in _MASKED]
        else:
            items.append(f"each round: {gate.preview(update, private)}")
        for query in known_queries().values():
            if query.allowed_by(share) and query.suits(config):
                rows = len(parts[query.split])
                cause = gate.why_withheld(query, rows, config)
                sent = ", ".join([f"{rows:,} rows", *protections])
                now = f"withheld with these settings: {cause}" if cause else sent
                items.append(f"if asked: {query.wording} ({now})")
        before = f", as under {SHARES[number - 1]}, and" if number else ""
        lines += [f"Under --share {share}{before}:", *(f"  {i}" for i in items if i not in earlier)]
        earlier.update(items)
    return [*lines, "An error leaves as a code, a setting's name and column positions."]
