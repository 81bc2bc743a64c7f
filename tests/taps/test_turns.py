"""What the clock is told about calls that wait for their turn."""

from types import SimpleNamespace

import pytest

from harness.taps.turns import poll_with_turns


@pytest.mark.parametrize(("seconds", "answer"), [(0, (False, None)), (2.0, (True, 2.0))])
def test_a_turn_that_appears_while_the_proxy_is_asked_limits_the_skip(seconds, answer):
    turns = []

    def poll_proxy():
        turns.append(seconds)
        return True, None

    port = SimpleNamespace(next_turn=lambda: min(turns, default=None))
    assert poll_with_turns(port, poll_proxy) == answer
