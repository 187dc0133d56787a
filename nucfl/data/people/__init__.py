"""Whose each row is, so that no model is tested on the people that it was trained on.

`columns` and `files` read the signs in a source, `copies` finds equal rows and `likeness` similar
ones, and `grouping` joins them all into groups. `overlap` compares a simulation's sites and its
test set.
"""
