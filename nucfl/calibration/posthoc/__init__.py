"""Each post-hoc method has one module, imported on first use so that a config loads fast."""

from pkgutil import resolve_name

from nucfl.calibration.posthoc.method import PosthocMethod
from nucfl.config.sections import SITE_SOURCES, Posthoc
from nucfl.errors import InputError, suggestion

POSTHOC_METHODS = {
    "none": "method:NoCalibration",
    "temperature": "temperature:Temperature",
    "fedcal": "fedcal:FedCal",
    "fedcal-temperature": "fedcal:FedCalThenTemperature",
    "vector": "affine:VectorScaling",
    "matrix": "affine:MatrixScaling",
    "histogram": "binning:HistogramBinning",
    "isotonic": "binning:Isotonic",
    "bbq": "binning:BBQ",
}


def posthoc_method(name: str) -> PosthocMethod:
    if name not in POSTHOC_METHODS:
        hint = suggestion(name, POSTHOC_METHODS)
        raise InputError(f"posthoc.method: there is no {name!r}. {hint}")
    method: PosthocMethod = resolve_name(f"{__name__}.{POSTHOC_METHODS[name]}")()
    return method


def check_posthoc(posthoc: Posthoc) -> None:
    if posthoc == Posthoc():  # the default is known to be right, and need not be imported yet
        return
    sources = posthoc_method(posthoc.method).sources
    if (posthoc.source if posthoc.source in SITE_SOURCES else "file") not in sources:
        words = (repr(s) if s in SITE_SOURCES else "a holdout file of pooled rows" for s in sources)
        raise InputError(
            f"posthoc.method = {posthoc.method!r} takes {' or '.join(words)} as posthoc.source."
        )
