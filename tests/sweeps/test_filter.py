"""Which scenarios the option `faults` keeps."""

import pytest

from harness import UsageError
from harness.core.fault import scenario_id
from harness.runner.options import Options
from harness.runner.sweep import plan_sweep

LOST = ["lost_reply@POST */refunds#1", "lost_reply@POST */refunds#1+"]


@pytest.fixture
def kept(counter):
    path = counter.tape("look first")

    def kept(*faults):
        sweep = plan_sweep(path, Options().with_({"faults": faults}, "The test"), functions=True)
        return [name for name in map(scenario_id, sweep.scenarios[1:]) if ":" not in name]

    return kept


def test_a_target_means_what_it_does_in_a_run(kept, counter):
    for target in ("tool", "POST *", f"POST {counter.server.url}/refunds", "POST /refunds"):
        assert kept(f"lost_reply@{target}") == LOST
    assert kept("lost_reply@tool#2") == LOST[:1]
    assert kept("lost_reply@tool#2+") == LOST[1:]
    assert kept("lost_reply@refund") == LOST  # The tool runs, so its faults are those of its calls.
    assert kept("disconnect@tool#1") == ["disconnect@GET */orders/A3#1"]


def test_an_entry_that_picks_nothing_is_refused_though_another_picks_some(kept):
    for idle in ("lost_reply@POST */refnds", "lost_reply@tool#3", "lost_reply@tool#x", "status:418"):
        with pytest.raises(UsageError, match="picks no scenario") as caught:
            kept("refusal", idle)
        assert f"with {idle}." in str(caught.value)
    assert kept("lost_reply@tool", "cut_stream") == LOST
    with pytest.raises(UsageError, match="picks no scenario with cut_stream"):
        kept("cut_stream")
