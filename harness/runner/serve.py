"""A run whose agents are started by someone else."""

import signal
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from harness.runner.driving.result import Result
from harness.runner.lifecycle import begin, finish
from harness.runner.replay import Replay
from harness.taps.dummy_keys import dummy_for, wanted


def serve_until_interrupted(
    replay: Replay, port: int, announce: Callable[[dict[str, str], str], None]
) -> None:
    """`announce` gets the variables that an agent needs, and an example of a base URL."""
    host = replace(replay._host, task="serve")
    # A shell starts a background job with SIGINT ignored, but it is how a recording is ended.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with begin(replay.cassette, replay._options, host, "serve", replay.scratch, functions=False) as session:
        session.owner.listen_port = port
        ended = threading.Event()
        session.on_cut_short = ended.set
        result = Result()
        with suppress(KeyboardInterrupt):
            try:
                proxy = session.owner.proxy()
            except Exception as error:
                result = Result(error=error)
            else:
                dummies = [] if session.plan.recording else wanted(session.plan.secret_variables)
                variables = {
                    **proxy.variables(session.plan.recording),
                    **{one: dummy_for(one) for one in dummies},
                }
                announce(
                    {**variables, "HARNESS_SCRATCH": str(session.scratch)},
                    proxy.base_url("https://api.openai.com/v1"),
                )
                ended.wait()
        finish(session, result, host)
