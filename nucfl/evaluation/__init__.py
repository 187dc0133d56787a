"""What is measured of a finished model, and the thresholds behind its guarantees."""
