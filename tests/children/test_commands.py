"""The tools of an agent that is a command are discovered, recorded and faulted."""

import shutil
import subprocess
import sys
from contextlib import suppress

import psutil
import pytest

from harness import CheckFailed
from harness.taps.proxy import finders
from tests.children.conftest import SHOP

PLAIN = "import loop, shop\nprint(loop.converse(shop.refund))"
CATCHING = """
import loop, shop

def execute(order):
    try:
        return shop.refund(order)
    except Exception as error:
        print("caught", type(error).__name__)
        raise SystemExit

print(loop.converse(execute))
"""


def test_in_an_environment_without_the_harness(shop, bare_python, monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    shop.write("harness.py", "raise SystemExit('another project has this name')")
    replayed = shop.round_trip(shop.command(PLAIN, bare_python))
    with pytest.raises(CheckFailed):
        replayed.expect.never_called("refund")


def test_a_tool_in_the_script_itself(shop):
    shop.round_trip(shop.command(SHOP + "import loop\nprint(loop.converse(refund))"))


@pytest.mark.parametrize("kind", ["command", "callable"])
def test_a_tool_that_is_imported_only_when_it_is_needed(shop, kind):
    def agent():
        if "shop" in sys.modules:
            vars(sys.modules.pop("shop")).clear()
        return __import__("loop").converse(lambda order: __import__("shop").refund(order))

    command = shop.command("import loop\nprint(loop.converse(lambda x: __import__('shop').refund(x)))")
    shop.round_trip(command if kind == "command" else agent)


def test_a_live_tool_runs(shop):
    command = shop.command(PLAIN)
    shop.tape.round_trip(command, live=["refund"])
    assert shop.refunds == 2


def test_a_tool_that_starts_to_reach_outside_is_blocked(shop):
    shop.write("shop.py", "def refund(order):\n    return f'refunded {order}'")
    command = shop.command(CATCHING)
    shop.tape.round_trip(command)
    shop.write("shop.py", SHOP)
    with pytest.raises(CheckFailed, match="refund"):
        shop.tape.replay(command)
    assert shop.refunds == 0


@pytest.mark.parametrize(("fault", "output"), [("tool_error", "caught"), ("delay:600", "Done: refunded A3")])
def test_a_fault_reaches_the_tool(shop, fault, output):
    command = shop.command(CATCHING)
    shop.tape.record(command)
    run = shop.tape.replay(command, faults=[f"{fault}@refund"], checks=[])
    assert output in run.output
    assert shop.refunds == 1


def test_a_tool_that_hangs_ends_the_run(shop):
    command = shop.command(PLAIN)
    shop.tape.record(command)
    assert shop.tape.replay(command, faults=["hang@refund"]).status == "hung"
    assert shop.refunds == 1


@pytest.mark.parametrize("kind", ["command", "callable"])
def test_a_restarted_agent_has_its_tools_intercepted_again(shop, kind):
    shop.write("task.py", "import loop, shop\ndef run():\n    return loop.converse(shop.refund)")
    agent = shop.command(PLAIN) if kind == "command" else __import__("task").run
    shop.tape.record(agent)
    run = shop.tape.replay(agent, faults=["crash:after@refund"], resume=agent, checks=["ends"])
    assert [exchange.kind for exchange in run.exchanges].count("function") == 2
    assert shop.refunds == 1


def test_a_child_that_never_meets_a_model_does_not_load_the_tap(shop, serve):
    source = f"""
import sys, urllib.request
urllib.request.urlopen({serve(lambda seen: "page").url!r}).close()
print([name for name in sys.modules if name.endswith("taps.functions")])
"""
    assert shop.tape.record(shop.command(source)).output == "[]\n"


HELPER = """
import pathlib, signal, subprocess, sys, loop, shop
code = "print(flush=True); input()"
helper = subprocess.Popen([sys.executable, "-c", code], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
helper.stdout.readline()
pathlib.Path("helper.pid").write_text(str(helper.pid))
helper.send_signal(signal.{})
print(loop.converse(shop.refund))
helper.kill()
helper.wait()
"""


def test_a_dead_child_is_not_waited_for(shop):
    shop.round_trip(shop.command(HELPER.format("SIGKILL")))


def test_a_stopped_child_fails_the_run_before_the_tool_runs(shop, monkeypatch, tmp_path):
    monkeypatch.setattr(finders, "REPLY_TIMEOUT", 1.0)
    with pytest.raises(CheckFailed, match="did not look for the model's tools"):
        shop.tape.record(shop.command(HELPER.format("SIGSTOP")))
    assert shop.refunds == 0
    helper = int((tmp_path / "helper.pid").read_text())
    with suppress(psutil.NoSuchProcess):  # The harness has killed the agent, which could not end its helper.
        assert not psutil.wait_procs([psutil.Process(helper)], 10)[1]


def old_python():
    for name in ("python3.10", "python3.9"):
        if (path := shutil.which(name)) and subprocess.run([path, "-V"], capture_output=True).returncode == 0:
            return path
    pytest.skip("needs Python 3.9 or 3.10")


def test_an_old_python_fails_before_the_tool_runs(shop):
    python = old_python()
    shop.tape.record(shop.command(PLAIN, sys.executable))
    with pytest.raises(CheckFailed, match=r"Python 3\.11 or later"):
        shop.tape.replay(shop.command(PLAIN, python))
    assert shop.refunds == 1
