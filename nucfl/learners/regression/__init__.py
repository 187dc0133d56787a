"""Logistic and multinomial regression, by Newton's method on the sites' summed derivatives.

`learner.py` has the steps, `sums.py` the sites' half and `newton.py` the mathematics. The terms are
chosen in `named.py` for model.name = "regression", and in `bending.py` for auto.
"""
