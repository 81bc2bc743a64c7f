import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic_core import from_json

from harness.dialects.cuts import cut_arguments, cut_text


@pytest.mark.parametrize(
    ("text", "cut"),
    [
        ("Refund is 1250 cents", "Refund is 12"),
        ("Of 1250, 3 are late", "Of 12"),
        ("It costs $12.00.", "It costs $1"),
        ("It costs 1,250,000", "It costs 1,25"),
        ("All done here\n\n\n\n\n\n\n\n\n", "All done"),
        ("No", "N"),
        ("7", None),
        (" \n ", None),
        ("", None),
    ],
)
def test_text(text, cut):
    assert cut_text(text) == cut


@pytest.mark.parametrize(
    ("arguments", "cut"),
    [
        ('{"order_id":"A3","cents":1250}', '{"order_id":"A3","cents":12'),
        ('{"order_id":"A3","key99" :true}', '{"order_id":"A'),
        ('{"cents":[-15]}', '{"cents":[-1'),
        ('{"note":"\\ud83d\\udcb6\\"x"}', '{"note":"\\ud83d\\udcb6\\"'),
        ('{"n":5}', "{"),
        ("{}", None),
        ("", None),
        ('{"cents":12', None),
    ],
)
def test_arguments(arguments, cut):
    assert cut_arguments(arguments) == cut


scalars = (
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text()
)
values = st.recursive(
    scalars, lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner), max_leaves=6
)


@settings(derandomize=True, database=None, deadline=None)
@given(st.dictionaries(st.text(), values, min_size=1, max_size=3), st.booleans())
def test_a_repair_parses_and_means_something_else(value, ensure_ascii):
    arguments = json.dumps(value, ensure_ascii=ensure_ascii)
    cut = cut_arguments(arguments)
    assert arguments.startswith(cut)
    assert from_json(cut, allow_partial="trailing-strings") != value
