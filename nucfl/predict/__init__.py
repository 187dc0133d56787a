"""Using a finished run's model."""

from nucfl.predict.model import Model

__all__ = ["Model"]
