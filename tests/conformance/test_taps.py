import pytest

from tests.conformance import table
from tests.conformance.features import Trial, features_of
from tests.conformance.taps import TAPS


def case(tap):
    """Starting a command for each feature is slow, so the quick tier does that only with urllib."""
    is_quick = tap.id.endswith("in-process") or tap.id == "urllib-child"
    return pytest.param(tap, id=tap.id, marks=() if is_quick else pytest.mark.slow)


@pytest.mark.parametrize("tap", [case(tap) for tap in TAPS])
def test_the_tap_conforms(tap, tmp_path, monkeypatch):
    trial = Trial(tap, tmp_path, monkeypatch)
    for feature in features_of(tap):
        feature(trial)


def test_the_support_table_is_the_suites():
    assert table.documented() == table.table(), "Write it again: python -m tests.conformance.table"
