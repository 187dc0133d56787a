"""A mistyped code would fail only when its error came, so the source is searched for them."""

import re
from pathlib import Path

import pytest

import nucfl
from nucfl.errors import FAULTS, Fault
from nucfl.privacy.secagg.bonawitz.values import REASONS

SOURCE = "".join(path.read_text() for path in Path(nucfl.__file__).parent.rglob("*.py"))


@pytest.mark.parametrize(
    ("call", "known"), [("Fault|data_error|Stop", FAULTS), ("RefusedError", REASONS)]
)
def test_every_code_in_the_source_has_its_words(call, known):
    used = set(re.findall(rf'\b(?:{call})\(\s*"([a-z-]+)"', SOURCE))
    assert len(used) > 10 and used <= known.keys()


def test_no_other_text_can_leave_as_a_code():
    with pytest.raises(ValueError, match="no such code"):
        Fault("Ann Smith")
