"""The protections of a site's rows. Outside the config, only this package reads `privacy.*`.

approval/     the operator's approval of a study, and the requests that it implies
floors.py     what the site's policy allows, and its fewest people
limits.py     the settings that no real site takes; site_limits.py checks the rest as it trains
differences/  keeping each study apart from the site's earlier ones
dp/           differential privacy: clipping, noise and the ledger, and the server's half
secagg/       secure aggregation: the site's masks, and the server's aggregator
choice.py     which of these a config and a site's policy turn on
rules.py      the settings that each cannot go with
statement.py  what left the sites, in words
"""
