"""Using a finished run's model."""

from nucfl.use.predict.model import Model

__all__ = ["Model"]
