"""How a picture of any size becomes a row of one size."""

from typing import Literal, Self

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from pydantic import Field

from nucfl.data.schema.features import Checked

Resampling = Literal["nearest", "lanczos", "bilinear", "bicubic", "box", "hamming"]


class Framing(Checked):
    """Resize to `resized`, then cut `size` from the centre. Both are (width, height)."""

    size: tuple[int, int]
    # One number is the length of the shorter side, and keeps the picture's proportions.
    resized: tuple[int, int] | int
    resampling: Resampling = "bicubic"
    # The share of the resized picture that the cut keeps, which holds at any other size too.
    kept: float = Field(default=1, gt=0)

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.size[1], self.size[0], 3

    def at_side(self, side: int) -> Self:
        if self.size == (side, side):
            return self
        outer = int(side / self.kept)
        resized = outer if isinstance(self.resized, int) else (outer, outer)
        return self.model_copy(update={"size": (side, side), "resized": resized})

    def apply(self, picture: Image.Image) -> NDArray[np.uint8]:
        """The picture as RGB, with channels last."""
        resized = self.resized
        if isinstance(resized, int):
            width, height = (resized * side // min(picture.size) for side in picture.size)
            resized = width, height
        picture = picture.resize(resized, Image.Resampling[self.resampling.upper()])
        left, top = (round((o - i) / 2) for o, i in zip(resized, self.size, strict=True))
        cut = picture.crop((left, top, left + self.size[0], top + self.size[1]))
        return np.asarray(cut.convert("RGB"))
