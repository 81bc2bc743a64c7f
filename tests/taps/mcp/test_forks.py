import harness
from tests.taps.mcp.parts import mail, only


@only("http-legacy")
def test_a_fork_asks_the_real_server_for_reads_and_replays_its_effects(office, mailed):
    with harness.Replay(mailed.path) as replay:
        recorded = replay.run(office.agent(mail))
        before, at = (
            len(office.ran()),
            next(exchange.index for exchange in recorded.exchanges if "look_up" in exchange.target),
        )
        assert replay.fork(office.agent(mail), at=at, to="f").output == recorded.output
    assert [line.split()[0] for line in office.ran()[before:] if line != "started"] == ["look_up"]
