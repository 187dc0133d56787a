"""The plots' common style, and the files that are saved for the page and for a paper."""

import base64
import io
import warnings
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Self

import matplotlib.style
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patheffects import Normal
from matplotlib.text import Text

from nucfl.runtime.files import write_atomically

# Okabe and Ito's colours, which stay apart under colour blindness.
COLOURS = ("#D55E00", "#0072B2", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
BEFORE, AFTER, GREY = COLOURS[0], COLOURS[1], "#666666"
# This width is legible on a phone and in one column of a paper.
WIDTH = 4.4

_STYLE: dict[str, Any] = {
    "axes.axisbelow": True,
    "axes.grid": True,
    "axes.spines.right": False,
    "axes.spines.top": False,
    "axes.titlepad": 10,
    "axes.titlesize": 11,
    "grid.color": "#e6e6e6",
    "legend.fontsize": 9,
    "legend.frameon": False,
    "svg.fonttype": "none",  # the browser then has a glyph for a name in any script
    "svg.hashsalt": "nucfl",
    "text.parse_math": False,  # a name may hold dollar signs
}


def canvas(height: float = 3.2) -> tuple[Figure, Axes]:
    figure = Figure(figsize=(WIDTH, height), layout="constrained")
    return figure, figure.add_subplot()


class Gallery(ExitStack):
    """Draw inside this context. It leaves the user's own Matplotlib settings as they were."""

    def __init__(self, folder: Path) -> None:
        super().__init__()
        self._folder = folder

    def __enter__(self) -> Self:
        self.enter_context(matplotlib.style.context(["default", _STYLE]))
        self.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("ignore", "Glyph .* missing from|Matplotlib currently does not")
        return self

    def add(self, name: str, figure: Figure | None) -> str | None:
        """Save NAME.svg and NAME.pdf, and return an address that embeds the first in a page."""
        svg_path, pdf_path = (self._folder / f"{name}.{kind}" for kind in ("svg", "pdf"))
        if figure is None:  # an earlier report of this folder may have had the plot
            svg_path.unlink(missing_ok=True)
            pdf_path.unlink(missing_ok=True)
            return None
        svg, pdf = io.BytesIO(), io.BytesIO()
        figure.savefig(svg, format="svg", metadata={"Date": None})
        figure.set_layout_engine("none")  # laying out once is enough, and is half the work
        # Text becomes outlines, because journals refuse Type 3 fonts and other kinds are slow.
        for text in figure.findobj(Text):
            text.set_path_effects([Normal()])
        figure.savefig(pdf, format="pdf", metadata={"CreationDate": None})
        write_atomically(svg_path, svg.getvalue())
        write_atomically(pdf_path, pdf.getvalue())
        return "data:image/svg+xml;base64," + base64.b64encode(svg.getvalue()).decode()
