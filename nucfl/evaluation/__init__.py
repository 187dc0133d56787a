"""The metrics of a finished model, its risks, and the thresholds behind its guarantees."""
