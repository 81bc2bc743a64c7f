"""harness replay --fault and harness sweep."""

import json
import shlex
import signal

import psutil
import pytest

from harness.cli.frontend import Invocation
from tests.support.cli import finish, wait_until
from tests.sweeps.shop import verdicts


@pytest.fixture
def counter(counter):
    counter.tape("refund", as_a_child=True)
    return counter


@pytest.mark.parametrize(
    ("traits", "flags", "code", "words"),
    [
        ([], ["--fault", "status:403@model"], 0, "failed cleanly, and every check passes"),
        ([], ["--fault", "tool_error@tool+"], 1, "--record=branches"),
        (["pretends"], ["--fault", "tool_error@tool+"], 1, "no_false_success: "),
        ([], ["--fault", "tool_error@tool+", "--then", "carry_on"], 1, "did not apply POST"),
        (
            [],
            ["--fault", "timeout@get_order"],
            2,
            "The cassette holds: model (#1-2), refund (#1), POST */refunds (#1).",
        ),
    ],
)
def test_exit_codes_under_a_fault(counter, traits, flags, code, words):
    assert words in counter.replay("refund", counter.clerk("refund", *traits), *flags).exits(code).err


@pytest.mark.slow
def test_the_json_and_the_command_that_shows_a_failure_again(counter):
    done, rows = counter.sweep("refund", counter.clerk("refund", "hides a failure"), "--fault=tool_error")
    assert [{name: row[name] for name in ("id", "verdict", "failed_checks", "evidence")} for row in rows] == [
        {"id": "clean", "verdict": "pass", "failed_checks": [], "evidence": "recorded"},
        {"id": "tool_error@POST */refunds#1", "verdict": "pass", "failed_checks": [], "evidence": "recorded"},
        {
            "id": "tool_error@POST */refunds#1+",
            "verdict": "fail",
            "failed_checks": ["no_false_success"],
            "evidence": "stand-in",
        },
    ]
    totals = json.loads(done.exits(1).out)["totals"]
    assert (totals["scenarios"], totals["pass"], totals["fail"], totals["recovered"]) == (3, 2, 1, 1)
    assert "2 of 2 fault scenarios, 1 failed" in done.err
    assert "no_false_success: " in counter.run(*shlex.split(rows[2]["rerun"])).exits(1).err


def test_the_command_that_runs_a_scenario_again_holds_no_key(monkeypatch):
    monkeypatch.setenv("SHOP_API_KEY", key := "k7Qw9zLm2Xc4Vb6Nn8Rt")
    invocation = Invocation(
        "refund", ["agent", "--with", key, "tiger-lily-77"], {"redact": ("tiger-lily-77",)}
    )
    again = invocation.scenario_command("timeout@model#1")
    assert "--then=retry -- agent --with " in again and key not in again and "tiger" not in again


def test_a_sweep_goes_no_further_than_a_clean_run_that_misses(counter):
    done, rows = counter.sweep("refund", counter.clerk("look first"))
    assert verdicts(rows) == {"clean": "fail"} and "Miss at step 0" in done.exits(3).err
    assert "1. miss: Miss at step 0: " in done.err and "step N" not in done.err


@pytest.mark.slow
def test_all_missing_branches_are_recorded_in_one_command(counter):
    command, flags = (
        counter.clerk("refund"),
        ["--fault=tool_error", "--outcome=judge:outcome", "--require-conclusive"],
    )
    counter.write("judge.py", "def outcome(text): return 'failed' if 'wrong' in text else 'completed'")
    done, _ = counter.sweep("refund", command, *flags, "--record=branches", "--max-spend=1")
    assert done.exits(0).err.index("Recording up to 1 branch, at an estimated") < done.err.index(
        "billed $0.002"
    )
    _, rows = counter.sweep("refund", command, *flags)
    assert {row["evidence"] for row in rows} == {"recorded"} and len(counter.server.seen) == 1
    counter.harness("verify", "cassettes/refund.jsonl").exits(0)


def restore_sigint():
    """Tests that run as a background job inherit an ignored SIGINT."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)


def test_an_interrupted_sweep_leaves_no_process(counter):
    counter.write(
        "slow.py",
        """
        import os, pathlib, subprocess, clerk
        try:
            print(clerk.Clerk().run("refund"))
        except clerk.Failed:
            helper = subprocess.Popen(["sleep", "100"])
            pathlib.Path(f"{helper.pid}.pid").touch()
            pathlib.Path(f"{os.getpid()}.pid").touch()
            helper.wait()
        """,
    )
    sweep = counter.start(
        "harness",
        "sweep",
        "refund",
        "--fault=status:403",
        "-j2",
        "--",
        counter.python,
        "slow.py",
        preexec_fn=restore_sigint,
    )
    wait_until(lambda: len(list(counter.root.glob("*.pid"))) == 4)
    started = [psutil.Process(int(path.stem)) for path in counter.root.glob("*.pid")]
    sweep.send_signal(signal.SIGINT)
    finish(sweep).exits(130)
    wait_until(lambda: not any(process.is_running() and process.status() != "zombie" for process in started))
