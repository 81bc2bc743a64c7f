"""A refresh repeats no effect of an MCP server, and runs no new one unless it is allowed to."""

import pytest

import harness
from tests.taps.mcp.parts import mail, only, say


@pytest.mark.slow
@only("stdio-legacy", "http-auto")
def test_a_refresh_serves_old_effects_and_refuses_new_ones(office, mailed):
    async def longer(client):
        await say(client, "look_up", name="bob")
        return [await mail(client), await say(client, "send", to="bob@example.com")]

    before = len(office.ran())

    def ran():
        return [line.split()[:2] for line in office.ran()[before:] if line != "started"]

    with pytest.raises(harness.Mismatch, match="effect, and was not run"):
        mailed.replay(office.agent(longer), record="missing")
    assert ran() == [["look_up", "bob"]]
    mailed.replay(office.agent(longer), record="missing", allow_effects=True)
    mailed.replay(office.agent(longer))
    assert ran() == [["look_up", "bob"], ["send", "bob@example.com"]]
