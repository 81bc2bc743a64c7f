"""A stored request is renamed as a whole, so that it still matches afterwards."""

from dataclasses import replace

from harness.core.cassette import Cassette
from harness.engine.renames import with_names
from tests.engine.matching.bench import Bench, answered, call, mcp


def on_port(tool, port):
    url = f"http://127.0.0.1:{port}"
    return mcp(tool, server=f"{url}/mcp", **{"$server": {"headers": [f"x-callback: {url}/done"]}})


def test_a_branch_that_was_recorded_while_the_mcp_server_had_another_port_replays():
    branching = Bench(on_port("look", 1111))
    assert branching.take(on_port("look", 2222)) == 0
    stored = branching.matcher.exchange_as_recorded(answered(on_port("cancel", 2222)))
    replay = Bench(on_port("look", 1111), stored)
    assert [replay.take(on_port(tool, 3333)) for tool in ("look", "cancel")] == [0, 1]


def test_a_renamed_function_keeps_which_arguments_were_defaults():
    request = replace(call("pay", cents=5, currency="EUR"), defaults=("currency",))
    [renamed] = with_names(Cassette(None, (answered(request),)), {"shop:pay": "shop:pay_out"}).trunk
    assert (renamed.request.name, renamed.request.defaults) == ("shop:pay_out", ("currency",))
