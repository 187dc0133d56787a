"""The forest plot of a regression's odds ratios."""

import math
from collections.abc import Sequence

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator

from nucfl.evaluation.intervals import Z
from nucfl.report.drawing import COLOURS, GREY, canvas
from nucfl.report.regression.table import Line, shorten, word_shortening
from nucfl.tasks.wording import label, quote

_MOST_TERMS = 60
# One term of a rare level must not squeeze the others into a line.
_WIDEST = math.log(100)
# The ticks above 1, for ever narrower axes. Their reciprocals lie below it.
_TICKS = ((10, 100), (3, 10, 30), (2, 5), (1.5, 2, 3), (1.25, 1.5), (1.1, 1.2), (1.02, 1.05))
_LEAST_REACH = 0.025


def draw_forest(lines: Sequence[Line], ratio: str, against: str) -> tuple[Figure | None, str]:
    """The figure and its caption. It is drawn in log-odds, where no ratio overflows."""
    shown = shorten(lines, _MOST_TERMS)
    if not shown:
        return None, ""
    outcomes = list(dict.fromkeys(line.outcome for line in lines))
    figure, axes = canvas(height=1.0 + 0.21 * len(shown))
    fitted = [line.coefficient for line in shown if line.coefficient]
    ends = [own.estimate + side * Z * (own.se or 0) for own in fitted for side in (-1, 1)]
    low, high = np.clip([min(*ends, -_LEAST_REACH), max(*ends, _LEAST_REACH)], -_WIDEST, _WIDEST)
    names = []
    for place, line in enumerate(shown):
        colour = COLOURS[(1 + outcomes.index(line.outcome)) % len(COLOURS)]
        is_one = len(outcomes) == 1
        names.append(
            label(line.term) if is_one else f"{label(line.outcome, 12)}: {label(line.term, 22)}"
        )
        if (own := line.coefficient) is None:
            axes.plot(0, place, "o", color=colour, markerfacecolor="white", markersize=4)
            continue
        if own.se is not None:
            reach = np.clip(own.estimate + Z * own.se * np.array([-1, 1]), 2 * low, 2 * high)
            axes.plot(reach, [place, place], color=colour, linewidth=1.2)
        marker = "<" if own.estimate < low else ">" if own.estimate > high else "s"
        axes.plot(np.clip(own.estimate, low, high), place, marker, color=colour, markersize=4)

    axes.axvline(0, linestyle="--", color=GREY, linewidth=1, zorder=0)
    above = next((t for t in _TICKS if (high - low) / math.log(t[0]) >= 3), _TICKS[-1])
    ticks = [1, *above, *(1 / tick for tick in above)]
    axes.set_xticks(np.log(ticks), [f"{tick:.{3 if tick > 1 else 2}g}" for tick in ticks])
    axes.xaxis.set_minor_locator(NullLocator())
    axes.set_yticks(range(len(shown)), names, fontsize=8)
    margin = 0.04 * (high - low)
    axes.set(xlim=(low - margin, high + margin), ylim=(len(shown) - 0.4, -0.6))
    axes.set_xlabel(f"{ratio} (log scale)")

    has_errors = any(own.se is not None for own in fitted)
    sentences = [
        f"Squares are {ratio.lower()}s{against and f' against {quote(against)}'}.",
        "Strokes are 95% intervals." if has_errors else "They are penalised, so have no intervals.",
        "A hollow dot is a reference level." * (len(fitted) < len(shown)),
        "A triangle lies beyond the axis." * any(abs(own.estimate) > _WIDEST for own in fitted),
        word_shortening(shown, lines),
    ]
    return figure, " ".join(filter(None, sentences))
