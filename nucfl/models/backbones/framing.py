"""Bringing a picture to the size that a backbone takes."""

from typing import Literal, Self

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from pydantic import Field

from nucfl.data.schema.features import StrictModel

Resampling = Literal["nearest", "lanczos", "bilinear", "bicubic", "box", "hamming"]
# A square from the centre of a picture with longer proportions than these is under half of it.
LONGEST = 2


class Framing(StrictModel):
    """Resize to `resized`, then cut `size` from the centre. Both are (width, height)."""

    size: tuple[int, int]
    # One number is the length of the shorter side, and keeps the picture's proportions.
    resized: tuple[int, int] | int
    resampling: Resampling = "bicubic"
    # The share of the resized picture that the cut keeps, which holds at any other size too.
    kept: float = Field(default=1, gt=0)
    # A picture whose sides are in a greater ratio is stretched to `size` whole.
    longest: float | None = None
    # With a colour, the picture keeps its proportions inside `resized`, and this fills the rest.
    border: tuple[int, int, int] | None = None

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.size[1], self.size[0], 3

    def at_side(self, side: int | None) -> Self:
        if not side or self.size == (side, side):
            return self
        outer = int(side / self.kept)
        resized = outer if isinstance(self.resized, int) else (outer, outer)
        return self.model_copy(update={"size": (side, side), "resized": resized})

    def apply(self, picture: Image.Image) -> NDArray[np.uint8]:
        """The picture as RGB, with channels last."""
        resized = self._fit(*picture.size)
        picture = picture.resize(resized, Image.Resampling[self.resampling.upper()]).convert("RGB")
        if self.border:
            inner, resized = resized, (max(resized[0], self.size[0]), max(resized[1], self.size[1]))
            framed = Image.new("RGB", resized, self.border)
            framed.paste(picture, ((resized[0] - inner[0]) // 2, (resized[1] - inner[1]) // 2))
            picture = framed
        left, top = (round((o - i) / 2) for o, i in zip(resized, self.size, strict=True))
        return np.asarray(picture.crop((left, top, left + self.size[0], top + self.size[1])))

    def _fit(self, width: int, height: int) -> tuple[int, int]:
        resized, shorter = self.resized, min(width, height)
        if isinstance(resized, int):
            if self.longest and max(width, height) > self.longest * shorter:
                return self.size
            return resized * width // shorter, resized * height // shorter
        if not self.border:
            return resized
        ratio = max(width / resized[0], height / resized[1])
        return max(1, round(width / ratio)), max(1, round(height / ratio))
