"""One case for each kind of input that has broken a reader."""

import pytest

from harness.core.plain import plain
from harness.taps.functions.classes import Unstorable
from harness.taps.functions.decoding import decode


@pytest.mark.parametrize(
    "value",
    [
        {"$type": "Issue", "fields": [{"name": "State"}]},
        {"$type": "Feed", "entries": [1, [2]]},
        {"$type": "Feed", "entries": None},
    ],
)
def test_a_type_tag_that_is_not_ours_is_data(value):
    assert plain(value) == value


def test_a_fraction_with_an_exponent_is_not_worked_out():
    with pytest.raises(Unstorable, match="does not fit its type"):
        decode({"$type": "fraction", "value": "1e999999999"})
