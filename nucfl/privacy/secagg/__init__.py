"""Secure aggregation in a run: site.py masks the answers, and aggregator.py adds them.

mode.py says which answers those are.
bonawitz/ is the protocol itself, which knows nothing of messages or of what the numbers mean.
"""
