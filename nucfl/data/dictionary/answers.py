"""Which of the study's values a file's words stand for, where that is plain."""

import re
from collections.abc import Collection, Sequence

from nucfl.data.schema.naming import normalize_value

_NO = ("0", "no", "n", "false", "f", "neg", "negative", "absent", "nein", "non", "nee")
_YES = ("1", "yes", "y", "true", "t", "pos", "positive", "present", "ja", "oui", "si", "s\xed")
_TRUTH = dict.fromkeys(_NO, False) | dict.fromkeys(_YES, True)
_NO_ANSWER = re.compile(
    r"refused?|declined?|unk\w*|n[./ ]?[akr]\.?|d[./]?k\.?|pending|error|cancell?ed|tbd|void|"
    r"(not|un)[ _-]?(done|measured|recorded|available|applicable|known|tested|assessed|stated|"
    r"reported|performed|collected|specified|taken|asked|given|obtained)|"
    r"no (data|answer|result|sample|value)|"
    r"do(n't| not) know|k\.? ?a\.?|ha?emoly[sz]ed|missing.*|#\w+[/0]*[!?]?|x+|[-?.*_/ ]+"
)


def is_no_answer(text: str) -> bool:
    """Whether calling this missing loses nothing, as it would for "trace" or "NO"."""
    return _NO_ANSWER.fullmatch(normalize_value(text)) is not None


def read_truth(text: str) -> bool | None:
    """None unless it is a usual way to write yes or no."""
    return _TRUTH.get(normalize_value(text))


def match_values(own: Collection[str], wanted: Sequence[str]) -> dict[str, str]:
    """The wanted value for each of a file's that is not one, or nothing unless all have one.

    So 1 and 2 are never taken for yes and something else.
    """
    forms = {normalize_value(value): value for value in wanted}
    others = {v: form for v in own if (form := normalize_value(v)) not in forms}
    truths = {_TRUTH.get(form): value for form, value in forms.items()}
    if len(forms) == 2 and {True, False} == truths.keys() and _TRUTH.keys() >= {*others.values()}:
        return {value: truths[_TRUTH[form]] for value, form in others.items()}
    found = {}
    for value, form in others.items():
        spelt = [f for f in forms if (f.startswith(form) or form.startswith(f)) and f and form]
        if len(spelt) != 1 or not (spelt[0] + form).isalpha():
            return {}
        found[value] = forms[spelt[0]]
    # "b" and "bad" may both be "bad", but "normal" and "none" are not both "no".
    return found if len({*found.values()}) == len({*others.values()}) else {}
