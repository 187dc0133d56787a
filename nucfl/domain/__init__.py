"""A model's applicability domain: the values, gaps and categories that its training rows had.

`tails` is what a site sends, `estimate` makes a `Domain` of the sum, and `moments` makes a rougher
one from the schema alone. use/predict/referrals.py holds new rows to it.
"""
