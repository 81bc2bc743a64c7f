"""The standing proxy, for agents that are started elsewhere."""

import shlex
import signal
from contextlib import contextmanager

from tests.support.cli import KEY, agent, finish


@contextmanager
def serving(project, *words):
    server = project.start("harness", "serve", *words)
    try:
        variables = {}
        while "HARNESS_SCRATCH" not in variables:
            line = server.stdout.readline()
            assert line.startswith("export "), finish(server).err
            name, _, value = shlex.split(line)[1].partition("=")
            variables[name] = value
        yield server, variables
    finally:
        server.kill()


def test_it_records_and_replays_until_it_is_stopped(project, model):
    with serving(project, "demo", "--record") as (server, variables):
        assert project.run(*agent("one", "two"), env=variables, key=True).exits(0).out == "ONE\nTWO\n"
        server.send_signal(signal.SIGINT)
        assert "recorded cassettes/demo.jsonl" in finish(server).exits(0).err
    assert project.holds(KEY) == []
    model.close()

    for words, out, code in [("two one", "TWO ONE", 0), ("one six", "ONE swallowed", 3)]:
        with serving(project, "demo") as (server, variables):
            assert project.run(*agent(*words.split()), env=variables).exits(0).out.split() == out.split()
            server.terminate()
            assert "billed $0.00 " in finish(server).exits(code).err


def test_a_port_that_is_taken_is_refused(project, model):
    done = project.harness("serve", "demo", "--record", "--port", model.port).exits(2)
    assert f"cannot listen on 127.0.0.1:{model.port}" in done.err
    assert project.cassettes() == []
