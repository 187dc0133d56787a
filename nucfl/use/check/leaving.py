"""What would leave a site under each policy, as the requests and its protections declare it."""

from nucfl.client.rows import name_splits
from nucfl.config.data import SHARES
from nucfl.config.policy import SitePolicy
from nucfl.config.sections import Config
from nucfl.data.splits import SiteData
from nucfl.privacy.statement import ERRORS
from nucfl.study.parts import preview_rules


def list_leaving(site: SiteData, config: Config, min_rows: int) -> list[str]:
    """A server chooses its own requests, so this lists all that a policy would answer."""
    sizes = {split: len(rows) for split, rows in name_splits(site, config).items()}
    lines, earlier = [], set[str]()
    for number, share in enumerate(SHARES):
        rules, items = preview_rules(config, SitePolicy(share, min_rows)), []
        for request in rules.requests.values():
            if (disclosure := rules.disclose(request)).withheld:
                continue
            if request.split is None:
                items.append(str(disclosure))
            elif cause := rules.disclose(request, sizes[request.split]).withheld:
                items.append(f"{disclosure.wording} (withheld with these settings: {cause})")
            else:
                items.append(f"{disclosure} ({sizes[request.split]:,} rows)")
        before = f", as under {SHARES[number - 1]}, and" if number else ""
        new = (f"  {item}" for item in items if item not in earlier)
        lines += [f"Under --share {share}, if asked{before}:", *new]
        earlier.update(items)
    return [*lines, f"Under any policy: {ERRORS}."]
