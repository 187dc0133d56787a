"""A model's decisions: what is asked for, the thresholds that give it, and how they are fitted."""

from nucfl.evaluation.thresholds.fitting import fit_thresholds
from nucfl.evaluation.thresholds.rule import Guarantees, Rule, Thresholds

__all__ = ["Guarantees", "Rule", "Thresholds", "fit_thresholds"]
