"""Each post-hoc method has one module, imported on first use so that a config loads fast."""

from pkgutil import resolve_name

from nucfl.calibration.posthoc.method import PosthocMethod
from nucfl.config.sections import AUTO, SITE_SOURCES, Config, Posthoc
from nucfl.errors import InputError, suggestion

POSTHOC_METHODS = {
    "none": "method:NoCalibration",
    "temperature": "temperature:Temperature",
    "logistic": "logistic:Logistic",
    "fedcal": "fedcal:FedCal",
    "fedcal-temperature": "fedcal:FedCalThenTemperature",
    "vector": "affine:VectorScaling",
    "matrix": "affine:MatrixScaling",
    "histogram": "binning:HistogramBinning",
    "isotonic": "binning:Isotonic",
    "bbq": "binning:BBQ",
}


def posthoc_method(
    name: str, positive: int | None = None, is_calibrated: bool = False
) -> PosthocMethod:
    if name not in POSTHOC_METHODS:
        hint = suggestion(name, [AUTO, *POSTHOC_METHODS])
        raise InputError(f"posthoc.method: there is no {name!r}. {hint}")
    kind: type[PosthocMethod] = resolve_name(f"{__name__}.{POSTHOC_METHODS[name]}")
    return kind(positive, is_calibrated)


def choose_method(posthoc: Posthoc, is_risk: bool) -> str:
    """A temperature alone pulls every risk toward 50%, so a risk also gets an intercept."""
    if posthoc.method != AUTO:
        return posthoc.method
    return "logistic" if is_risk else "temperature"


def possible_methods(config: Config) -> set[str]:
    """What posthoc.method may come to, before it is known whether there are two classes."""
    is_named = config.evaluation.positive is not None
    return {choose_method(config.posthoc, is_risk) for is_risk in (True, is_named)}


def check_posthoc(posthoc: Posthoc) -> None:
    if posthoc.method == AUTO:  # its choices take any source, and need not be imported yet
        return
    sources = posthoc_method(posthoc.method).sources
    if (posthoc.source if posthoc.source in SITE_SOURCES else "file") not in sources:
        words = (repr(s) if s in SITE_SOURCES else "a holdout file of pooled rows" for s in sources)
        raise InputError(
            f"posthoc.method = {posthoc.method!r} takes {' or '.join(words)} as posthoc.source."
        )
