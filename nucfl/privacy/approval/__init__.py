"""A real site works only on a study that its operator has approved, and only as far as it implies.

record.py     the studies and peers' keys that were approved, and the study that is waiting
site.py       the protection that waits, and the words in which it shows a study
allowance.py  the requests that a study implies, and the stored replies to them
"""
