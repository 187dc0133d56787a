"""The calibration of any model's saved outputs, with no training."""
