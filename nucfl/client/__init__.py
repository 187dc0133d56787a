"""The site's side. What is public here adds nucfl to a ClientApp of your own."""

from nucfl.client.embedded import Correction, Penalty, answer

__all__ = ["Correction", "Penalty", "answer"]
