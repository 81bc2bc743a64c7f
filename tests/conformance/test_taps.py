import pytest

from tests.conformance import table
from tests.conformance.features import Trial, features_of
from tests.conformance.taps import TAPS


@pytest.mark.parametrize("tap", TAPS, ids=lambda tap: tap.id)
def test_the_tap_conforms(tap, tmp_path, monkeypatch):
    trial = Trial(tap, tmp_path, monkeypatch)
    for feature in features_of(tap):
        feature(trial)


def test_the_support_table_is_the_suites():
    assert table.documented() == table.table(), "Write it again: python -m tests.conformance.table"
