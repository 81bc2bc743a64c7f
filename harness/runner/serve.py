"""The run behind `harness serve`: a standing proxy for agents that are started elsewhere."""

import signal
import threading
from collections.abc import Callable
from contextlib import suppress

from harness.runner.drivers.base_session import AgentResult
from harness.runner.execute import finish, start
from harness.runner.replay import Runner
from harness.runner.request import RunRequest
from harness.taps.dummy_keys import dummy_for, variables_to_fill


def serve_until_interrupted(
    runner: Runner, port: int, announce: Callable[[dict[str, str], str], None]
) -> None:
    """Serve one run. `announce` receives the variables that an agent needs, and an example base URL."""
    # A shell starts a background job with SIGINT ignored, but that signal is how a recording is ended.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    request = RunRequest(
        agent=(),
        task="serve",
        cassette=runner.cassette,
        options=runner.options,
        purpose=runner.purpose,
        frontend=runner.frontend,
        scratch=runner.scratch,
        shows_output=False,
    )
    with start(request) as session:
        mode = session.spec.mode
        session.owner.listen_port = port
        ended = threading.Event()
        session.on_cut_short = ended.set
        result = AgentResult()
        with suppress(KeyboardInterrupt):
            try:
                proxy = session.owner.proxy()
            except Exception as error:
                result = AgentResult(error=error)
            else:
                variables = dict(proxy.variables(mode.writes_cassette))
                if not mode.writes_cassette:
                    variables |= {name: dummy_for(name) for name in variables_to_fill(mode.secret_variables)}
                variables["HARNESS_SCRATCH"] = str(request.scratch)
                announce(variables, proxy.base_url("https://api.openai.com/v1"))
                ended.wait()
        runner.conclude(finish(session, result))
