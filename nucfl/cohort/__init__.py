"""The table of the cohort ("Table 1"), the flow of patients, and where each row went.

`layout` lists the table's cells, and `tally` counts one site's rows into them. `hiding` chooses the
cells to withhold, `requests` are what a site is asked, and `server` asks them in turn.
"""
