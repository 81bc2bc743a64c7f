"""The run behind `harness serve`: a standing proxy for agents that are started elsewhere."""

import json
import os
import signal
import threading
from collections.abc import Callable
from contextlib import suppress

from harness.runner.drivers.base_session import AgentResult
from harness.runner.execute import finish, start
from harness.runner.replay import Runner
from harness.runner.request import RunRequest
from harness.taps.dummy_keys import dummy_for, variables_to_fill
from harness.taps.inside.processes import RUN_VARIABLE
from harness.taps.inside.scope import Scope
from harness.taps.owner import LocalOwner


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
                variables = _agent_variables(session.owner)
                if not mode.writes_cassette:
                    variables |= {name: dummy_for(name) for name in variables_to_fill(mode.secret_variables)}
                del variables["HARNESS_SCRATCH"]  # It comes last, so that a script can wait for it.
                variables["HARNESS_SCRATCH"] = str(request.scratch)
                announce(variables, proxy.base_url("https://api.openai.com/v1"))
                ended.wait()
        runner.conclude(finish(session, result))


def _agent_variables(owner: LocalOwner) -> dict[str, str]:
    """Return the variables that send an agent's traffic to the run, and make it intercept its tools."""
    extended = {name: os.environ[name] for name in ("PYTHONPATH", "NODE_OPTIONS") if name in os.environ}
    variables = owner.child_environment(extended, Scope(owner))
    # Any number of processes may join, so none of them can tell that the run is idle.
    settings = json.loads(variables[RUN_VARIABLE]) | {"clock": False, "may_hang": False}
    return variables | {RUN_VARIABLE: json.dumps(settings)}
