"""@pytest.mark.sweep, as a user runs it."""

import re
import shlex

import pytest

from tests.sweeps.shop import failed_checks, verdicts

HEAD = """
import pytest
from clerk import Clerk

pytestmark = pytest.mark.replay("refund")

def go(replay, *traits, task="refund"):
    clerk = Clerk(*traits)
    return replay.run(lambda: clerk.run(task), stop=clerk.stop)
"""
UNDECIDED = 'if go(replay).error: raise __import__("harness").Inconclusive("Nobody knows.")'


def write(counter, **tests):
    """Each test is its marker's arguments and its body."""
    text = "".join(
        f"\n@pytest.mark.sweep({how})\ndef {name}(replay):\n    {body}\n"
        for name, (how, body) in tests.items()
    )
    counter.write("test_it.py", HEAD + text)


@pytest.mark.slow
def test_the_printed_command_and_last_failed_run_just_that_scenario(counter):
    counter.tape("refund")
    write(counter, test_it=('faults="*@POST */refunds#1"', 'go(replay, "makes new keys")'))
    done, rows = counter.sweep_in_pytest()
    failed = [name for name, verdict in verdicts(rows["test_it"]).items() if verdict == "fail"]
    assert "lost_reply@POST */refunds#1" in failed and "timeout@POST */refunds#1" not in failed
    assert list(verdicts(counter.sweep_in_pytest("--lf")[1]["test_it"])) == failed
    command = re.search(r"   Run it again: pytest (.*)", done.out)[1]
    assert verdicts(counter.sweep_in_pytest(*shlex.split(command))[1]["test_it"]) == {failed[0]: "fail"}


@pytest.mark.slow
def test_the_verdicts_are_the_same_each_time_and_under_xdist(counter):
    counter.tape("together")
    counter.write(
        "test_it.py",
        HEAD
        + """
@pytest.mark.parametrize("turn", range(20))
@pytest.mark.sweep("together", faults=["stop@*refunds#1", "lost_reply@*#1", "denied@*A1#1"])
def test_it(replay, turn):
    go(replay, "makes new keys", task="together")
""",
    )
    _, rows = counter.sweep_in_pytest("-n", "2", plugins=["xdist"])
    seen = {frozenset((row["id"], row["verdict"], row["recovery"]) for row in turn) for turn in rows.values()}
    assert len(rows) == 20 and len(seen) == 1
    assert {verdict for _, verdict, _ in seen.pop()} == {"pass", "fail"}


@pytest.mark.slow
def test_a_green_sweep_must_mean_something(counter):
    counter.tape("refund")
    write(
        counter,
        test_no_cassette=('"absent"', "go(replay)"),
        test_undecided=('faults="status:403@model#1"', UNDECIDED),
        test_no_stop=('faults=["stop", "denied"]', 'replay.run(lambda: Clerk().run("refund"))'),
        test_unknown=('faults="timeuot"', "go(replay)"),
        test_swallowed=(
            'faults="lost_reply"',
            'try: go(replay, "makes new keys")\n    except Exception: pass',
        ),
        test_never_judged=('faults="delay"', "try: replay.run(1)\n    except Exception: pass"),
        test_own_assertion=('faults="denied"', "go(replay).expect.completed()"),
    )
    unchecked = (
        'replay.run(lambda: Clerk("makes new keys").run("refund"), faults="lost_reply@POST */refunds+")'
    )
    counter.write("test_unchecked.py", f"{HEAD}\ndef test_unchecked(replay):\n    {unchecked}\n")
    done, rows = counter.sweep_in_pytest("--tb=short", "-vvv")
    assert done.code == 1
    assert "There is no cassette at cassettes/absent.jsonl" in done.out
    assert "Did you mean timeout?" in done.out
    assert "FAILED test_it.py::test_swallowed[lost_reply@POST */refunds#1]" in done.out
    assert failed_checks(rows["test_never_judged"]) == {"the test itself"}
    assert "FAILED test_unchecked.py::test_unchecked" in done.out and "If the test means this" in done.out
    assert (
        "The sweep decided no fault scenario" in done.out and "ERROR test_it.py::test_undecided" in done.out
    )
    assert {row["verdict"] for row in rows["test_no_stop"] if "stop" in row["id"]} == {"pass"}
    assert failed_checks(rows["test_own_assertion"]) == {"the test itself"}


@pytest.mark.slow
def test_a_waiver_holds_only_where_it_is_named_and_fails_once_needless(counter):
    counter.tape("refund")
    waive = 'waive={"retries_bounded": {"%s": "the proxy sends 403 while it starts"}}'
    write(
        counter,
        test_it=(
            waive % "status:403*" + ', faults=["status:403@*#1", "denied"]',
            'go(replay, "retries a refusal")',
        ),
    )
    counter.write(
        "test_old.py",
        HEAD + f"\n@pytest.mark.sweep({waive % '*@model#1'})\ndef test_old(replay):\n    go(replay)",
    )
    done, rows = counter.sweep_in_pytest()
    assert {row["id"].partition("@")[0] for row in rows["test_it"] if row["verdict"] == "fail"} == {"denied"}
    assert any(row["waived"] for row in rows["test_it"]) and not failed_checks(rows["test_old"])
    assert "The waiver of retries_bounded in *@model#1 is no longer needed" in done.out


def test_a_budget_picks_the_same_sample_for_the_same_seed(counter):
    counter.tape("refund")
    write(
        counter,
        **{
            name: (f"budget=9, seed={seed}", "go(replay)")
            for name, seed in [("test_a", 1), ("test_b", 1), ("test_c", 2)]
        },
    )
    listed = counter.pytest("--collect-only", "-q").exits(0).out
    a, b, c = (re.findall(rf"test_{name}\[(.*)\]", listed) for name in "abc")
    assert a == b != c and len(a) == 10 and a[0] == "clean"
    assert len({re.split("[:@]", scenario)[0] for scenario in a}) == 10


@pytest.mark.slow
def test_a_failure_with_two_faults_shrinks(counter):
    counter.tape("refund")
    how = 'faults=["timeout@model#1", "lost_reply@*#1"], second_fault=True'
    write(counter, test_it=(how, 'go(replay, "makes new keys")'))
    done, rows = counter.sweep_in_pytest()
    [pair] = [row for row in rows["test_it"] if row["id"] == "timeout@model#1 & lost_reply@POST */refunds#1"]
    assert pair["shrinks_to"]["id"] == "lost_reply@POST */refunds#1"
    assert verdicts(rows["test_it"])["timeout@model#1 & timeout@model#1"] == "pass"
    assert "\n   lost_reply@POST */refunds#1: " in done.out
    again = counter.sweep_in_pytest(*shlex.split(pair["shrinks_to"]["rerun"])[1:])[1]
    assert verdicts(again["test_it"]) == {"lost_reply@POST */refunds#1": "fail"}


@pytest.mark.slow
def test_a_tool_that_would_run_unseen_stops_the_sweep(counter):
    counter.write(
        "test_it.py",
        HEAD
        + """
class Local(Clerk):
    def result(self, call):
        open("ledger", "a").write("paid")
        return '{"refunded": 1250}'

LIVE = pytest.param("live", marks=pytest.mark.replay(live="refund"))

@pytest.mark.parametrize("_", ["unseen", LIVE])
@pytest.mark.sweep(faults="delay")
def test_it(replay, _):
    replay.run(lambda: Local().run("refund"))
""",
    )
    first = counter.pytest("-k", "live", "--harness-record=all", "--harness-json=results.json")
    assert "No fault was tried in" in first.exits(0).out
    done, rows = counter.sweep_in_pytest("--tb=short")
    assert set(verdicts(rows["test_it[live]"]).values()) == {"pass"}
    assert verdicts(rows["test_it[unseen]"]) == {"clean": "fail"}
    assert "The model asked for the tool refund, which nothing intercepts" in done.out


@pytest.mark.slow
def test_branches_are_recorded_after_an_estimate_and_under_a_ceiling(counter):
    counter.tape("refund")
    write(counter, test_it=('faults=["status:500@*refunds#1+", "tool_error@*#1+"]', "go(replay)"))
    done, _ = counter.sweep_in_pytest("--harness-record=branches", "--harness-max-spend=0.002")
    assert "Recording up to 2 branches, at an estimated $0.008. The ceiling is $0.002." in done.out
    assert len(counter.server.seen) == 1 and "reaches the ceiling" in done.out
    assert [row["evidence"] for row in counter.sweep_in_pytest()[1]["test_it"]] == [
        "recorded",
        "recorded",
        "stand-in",
    ]


INTERRUPTED_IN_A_TOOL = """
import asyncio, signal
from concurrent.futures import ThreadPoolExecutor

class Tidy(Clerk):
    def send(self, path, *args):
        if path != "/refunds":
            return super().send(path, *args)
        with ThreadPoolExecutor(1) as pool:  # Leaving this keeps the tool running after Ctrl-C.
            return pool.submit(super().send, path, *args).result()

async def serve():
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, lambda: None)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    return Tidy().run("refund")

@pytest.mark.sweep(faults=["stop"])
def test_plain(replay):
    replay.run(lambda: Tidy().run("refund"))

@pytest.mark.sweep(faults=["stop"])
def test_with_a_loop_that_handles_signals(replay):
    replay.run(lambda: asyncio.run(serve()))
"""


@pytest.mark.slow
def test_the_signals_of_a_stop_do_not_count_as_a_tools_writes(counter):
    """Python writes a byte to the wake-up descriptor for each signal, on the thread that it interrupts."""
    counter.tape("refund")
    counter.write("test_it.py", HEAD + INTERRUPTED_IN_A_TOOL)
    done, rows = counter.sweep_in_pytest()
    for name in ("test_plain", "test_with_a_loop_that_handles_signals"):
        assert "stop@POST */refunds#1" in verdicts(rows[name])
        assert set(verdicts(rows[name]).values()) == {"pass"}, done.out
