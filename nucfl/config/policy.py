"""What a site's operator agreed to. No message from the server widens it."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import reduce
from typing import Any, Self, cast

from nucfl.config.data import OWN_KEYS, SHARES, ReadOptions, Share
from nucfl.config.sections import SITE_SOURCES, Config
from nucfl.config.settings import as_list, validate
from nucfl.config.values import Values, merge_config
from nucfl.errors import Fault, InputError

FEWEST_PEOPLE = 5  # behind anything that leaves a site, unless its operator says otherwise
# The server does not send these keys. They say where a simulation's data lies, change nothing
# about what leaves a site, or are each site's own to set.
SERVER_ONLY: dict[str, Any] = {
    "data": {"source", "sites", "test_source", "emnist_split", "clients", "partition", "alpha"}
    | {"share", "map", "site_map", "image_path"},
    "strategy": {"timeout"},
}
_SERVERS_FILE = "a file on the server"
# A site chooses these with --device and --allow, and a backbone's path differs between machines.
_OWN_OPTIONS = ("training.device", "model.backbone")
_HINTS = {"data.test": " A server that has its own test set asks for 0."}
_UPPER_BOUNDS = ("privacy.epsilon", "privacy.delta")


@dataclass(frozen=True)
class SitePolicy:
    share: Share = "statistics"
    min_rows: int = FEWEST_PEOPLE  # the floor, counted in people
    allow: Collection[str] = ()  # the `module:name` code that a server may ask for
    secure_aggregation: bool = False  # no sum leaves unmasked
    epsilon: float | None = None  # only private runs, which together cost no more than this
    pinned: Mapping[str, Any] = field(default_factory=dict)  # the values that a run must have
    simulated: bool = False  # the data and the code are the user's own
    own: ReadOptions = field(default_factory=ReadOptions)  # how its operator reads the file
    max_steps: int | None = None  # of training in a round, for a slow device

    def read_options(self, config: Config) -> ReadOptions:
        return config.read_options().with_own(self.own)

    def bind(
        self, own: Config, written: Collection[str], flags: Collection[str], site: str
    ) -> Self:
        """Also enforce the dotted keys that were `written` in the operator's file, or are `flags`.

        The file may be the whole study's, so its keys for the server are passed over. A flag that
        the site cannot enforce is an error.
        """
        sent = flatten(plan_settings(own, server_evaluates=bool(own.data.test_source)))
        kept = {f"data.{key}" for key in OWN_KEYS}
        free = {*kept, *_OWN_OPTIONS}
        pinned = {k: sent[k] for k in (*written, *flags) if k in sent and k not in free}
        if loose := sorted(set(flags) - pinned.keys() - kept - {"data.share"}):
            raise InputError(
                f"--set {loose[0]} would do nothing, because a site cannot hold the server to it. "
                "Remove it. A site chooses its device with --device, and backbones with --allow."
            )
        share = own.data.share
        if "data.share" in flags and isinstance(share, dict) and site not in share:
            raise InputError(f"--set data.share would do nothing, because this site is {site}.")
        share = share.get(site, self.share) if isinstance(share, dict) else share
        if "data.share" in flags and SHARES.index(share) > SHARES.index(self.share):
            raise InputError(f"data.share can only narrow what leaves. Add --share {share}.")
        is_share_set = "data.share" in (*written, *flags)
        return replace(
            self,
            share=min(self.share, share, key=SHARES.index) if is_share_set else self.share,
            secure_aggregation=self.secure_aggregation or own.privacy.secure_aggregation is True,
            # Without a cap, a server could spend the agreed epsilon again in run after run.
            epsilon=self.epsilon or own.privacy.epsilon,
            pinned=pinned,
        )

    def under(self, config: Config) -> Self:
        """The policy in force in one run. A study may raise the floor, and never lower it."""
        return replace(self, min_rows=max(self.min_rows, config.privacy.min_rows or 0))

    def check_pinned(self, asked: Mapping[str, Any]) -> None:
        """`asked` holds the server's resolved values, by dotted key."""
        for key, own in self.pinned.items():
            is_stricter = key in _UPPER_BOUNDS and own and 0 < (asked.get(key) or 0) < own
            if asked.get(key) != own and not is_stricter:
                raise InputError(
                    f"The server's {key} is {asked.get(key)!r}, but this site's operator gave "
                    f"{own!r} to nucfl client with --config or --set. Agree on one."
                    + _HINTS.get(key, ""),
                    public=Fault("setting-differs", key),
                )


def read_own_options(layers: Sequence[Values], site: str) -> ReadOptions:
    """How a real site's operator reads its file, by each of their files and flags in turn."""
    values = reduce(merge_config, layers, dict[str, Any]())
    options = validate(Config, values).read_options(only_set=True)
    lists = (as_list(layer.get("data", {}).get("confirm", [])) for layer in layers)
    if confirm := [str(name) for names in lists for name in cast(list[object], names)]:
        options = options.model_copy(update={"confirm": list(dict.fromkeys(confirm))})
    if (own := options.for_site(site)).site_map:
        return own
    return options.model_copy(update={"site_map": {}}) if options.site_map else options


def plan_settings(config: Config, server_evaluates: bool) -> dict[str, Any]:
    """Return the keys that the sites are sent. They keep no test rows if the server has its own."""
    values = config.model_dump(mode="json", exclude=SERVER_ONLY)
    if server_evaluates:
        values["data"]["test"] = 0.0
    if config.posthoc.source not in SITE_SOURCES:
        values["posthoc"]["source"] = _SERVERS_FILE
    if config.model.source:
        values["model"]["source"] = _SERVERS_FILE
    return values


def flatten(values: Mapping[str, Any]) -> dict[str, Any]:
    """Return the values by `section.key`."""
    keys: dict[str, Any] = {}
    for name, value in values.items():
        in_section = isinstance(value, Mapping)
        keys |= {f"{name}.{k}": v for k, v in value.items()} if in_section else {name: value}
    return keys
