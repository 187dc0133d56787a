"""The [privacy] section. docs/security.md says what each protection is for."""

from typing import Self

from pydantic import Field, model_validator

from nucfl.config.settings import Settings


class Privacy(Settings):
    secure_aggregation: bool = False
    epsilon: float | None = Field(default=None, ge=0.05, le=1000)
    delta: float | None = Field(default=None, ge=1e-12, le=1e-2)
    clip: float = Field(default=1.0, ge=1e-3, le=1e3)

    @model_validator(mode="after")
    def _needs_epsilon(self) -> Self:
        if self.epsilon is None and (self.delta is not None or self.clip != 1):
            raise ValueError("privacy.delta and privacy.clip do nothing without privacy.epsilon")
        return self
