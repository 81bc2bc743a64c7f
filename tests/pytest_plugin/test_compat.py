"""A pytest that lacks a private name which the plugin needs is refused, with the next step."""

from types import SimpleNamespace

import pytest

from harness.pytest_plugin import compat


def test_a_monkeypatch_whose_changes_cannot_be_read_is_refused():
    holder = SimpleNamespace(value=1)
    with pytest.MonkeyPatch.context() as patches:
        patches.setattr(holder, "value", 2)
        assert compat.monkeypatched(patches) == [(holder, "value")]
        changes = vars(patches).pop("_setattr")
        with pytest.raises(pytest.UsageError, match=r"MonkeyPatch._setattr.*Upgrade replay-harness"):
            compat.monkeypatched(patches)
        patches._setattr = changes
