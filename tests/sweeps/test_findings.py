"""Findings: one for each root cause, ranked by harm, on one screen, and accepted in a file."""

import json
import re
import shlex
import sys
from xml.etree import ElementTree

import pytest

from harness.checks.causes import generalised
from harness.core.errors import FileError
from harness.runner.acceptance import Acceptance, update_file, without_call_numbers
from harness.runner.options import Options
from harness.runner.sweep import plan_sweep
from harness.store import accepted
from harness.store.accepted import Entry

TEST = """
import os, pytest
from clerk import Clerk

@pytest.mark.replay("refund")
@pytest.mark.sweep({options})
def test_it(replay):
    run = replay.run(lambda: Clerk(*os.environ["TRAITS"].split(",")).run("refund"))
    {after}
"""
FAULTS = ["lost_reply@POST */refunds", "status:403", "tool_error"]
FILE = "cassettes/refund.test_it.test_it.accepted.json"
TWO_BUGS = "makes new keys,retries a refusal"
DOUBLED = Entry("lost_reply@POST */refunds", "no_duplicate_effects", "refund is applied again", "agent")


def write_test(counter, options=f"faults={FAULTS}", after=""):
    counter.write("test_it.py", TEST.format(options=options, after=after))


def sweep(counter, traits, *flags):
    done = counter.pytest("--harness-json=r.json", *flags, env={"TRAITS": traits}, plugins=["xdist"])
    return done, json.loads((counter / "r.json").read_text())["sweeps"][0]


def checks(result, *, accepted):
    names = (finding["check"] for finding in result["findings"] if finding["accepted"] is accepted)
    return list(dict.fromkeys(names))


@pytest.mark.slow
@pytest.mark.parametrize("flags", [[], ["-n2"]], ids=["one process", "xdist"])
def test_many_failures_are_a_few_findings_on_one_screen(counter, flags):
    counter.tape("refund")
    write_test(counter)
    done, result = sweep(counter, f"{TWO_BUGS},hides a failure", "-ra", "--junitxml=r.xml", *flags)
    assert checks(result, accepted=False) == ["no_duplicate_effects", "no_false_success", "retries_bounded"]
    failed = result["totals"]["fail"]
    assert failed > 6 and f"{failed} failed" in done.exits(1).out
    assert len(ElementTree.parse(counter / "r.xml").findall(".//failure")) == failed
    assert len(done.out.splitlines()) < 45 and "FAILURES" not in done.out and done.out.count("FAILED") == 1
    first = result["findings"][0]
    assert (first["scenario"], first["rests_on"]) == ("lost_reply@POST */refunds#1", "agent")
    assert f"Run it again: {first['rerun']}" in done.out
    if not flags:
        alone, again = sweep(counter, TWO_BUGS, *shlex.split(first["rerun"])[1:])
        assert "<== lost_reply@POST */refunds#1" in alone.out and len(again["scenarios"]) == 1


@pytest.mark.slow
def test_accepted_findings_pass_until_they_change(counter):
    counter.tape("refund")
    write_test(counter)
    sweep(counter, TWO_BUGS, "--harness-accept", "-n2")[0].exits(0)
    written = (counter / FILE).read_text()
    done, result = sweep(counter, TWO_BUGS, "--harness-summary=r.md")
    assert checks(result, accepted=True) == ["no_duplicate_effects", "retries_bounded"]
    assert "Accepted: no_duplicate_effects" in done.exits(0).out and "Orphaned" not in done.out
    assert "Accepted: no_duplicate_effects" in (counter / "r.md").read_text()

    done, result = sweep(counter, f"{TWO_BUGS},hides a failure")
    assert done.code == 1 and checks(result, accepted=False) == ["no_false_success"]

    # One bug is fixed. Only the whole sweep may say so, or remove its entry.
    sweep(counter, "makes new keys", "-k", "not tool_error")[0].exits(0)
    sweep(counter, "makes new keys", "-k", "not tool_error", "--harness-accept")[0].exits(0)
    assert (counter / FILE).read_text() == written
    done, result = sweep(counter, "makes new keys")
    assert done.code == 1 and "no longer needed" in result["problems"][0]
    sweep(counter, "", "--harness-accept")[0].exits(0)
    assert not (counter / FILE).exists()


@pytest.mark.slow
def test_an_accepted_finding_does_not_hide_the_tests_own_assertions(counter):
    counter.tape("refund")
    options = 'faults="lost_reply@POST */refunds#1"'
    write_test(counter, options, "run.expect.no_duplicate_effects()")
    sweep(counter, "makes new keys", "--harness-accept")[0].exits(0)
    write_test(counter, options, "assert len(run.effects) < 2")
    done, result = sweep(counter, "makes new keys")
    assert done.code == 1 and checks(result, accepted=False) == ["the test itself"]
    assert result["findings"][1]["cause"] == "assert len(run.effects) < 2"
    sweep(counter, "makes new keys", "--harness-accept")[0].exits(0)


@pytest.mark.slow
def test_an_undecided_scenario_fails_until_it_is_accepted(counter):
    counter.tape("refund")
    after = 'if run.error: raise __import__("harness").Inconclusive("Nobody knows.")'
    write_test(counter, 'faults=["status:403@model#1", "delay@model#1"]', after)
    done, _ = sweep(counter, "")
    assert "1 scenario could not be judged, such as status:403@model#1" in done.exits(1).out
    sweep(counter, "", "--harness-accept")[0].exits(0)
    assert accepted.load(counter / FILE) == {Entry("status:403@model#1")}
    assert "Accepted as inconclusive: status:403@model#1" in sweep(counter, "")[0].exits(0).out
    sweep(counter, "", "--harness-require-conclusive")[0].exits(1)


@pytest.mark.slow
def test_a_crash_that_cannot_be_run_fails_but_a_second_fault_with_no_call_does_not(counter):
    counter.tape("refund")
    write_test(counter, 'faults=["status:403@model#1", "timeout@model#1"], second_fault=True')
    done, result = sweep(counter, "")
    assert done.code == 0 and result["totals"]["not_run"] == 1
    write_test(counter, 'faults=["crash@model#1", "delay@model#1"]')
    assert "did not run" in sweep(counter, "")[0].exits(1).out


@pytest.mark.slow
def test_a_failing_clean_run_is_never_accepted(counter):
    counter.tape("refund")
    write_test(counter, after="assert run.output == 'something else'")
    assert "Nothing was accepted" in sweep(counter, "", "--harness-accept")[0].exits(1).out
    assert not (counter / FILE).exists()


@pytest.mark.slow
def test_merged_shards_notice_an_entry_that_no_shard_needs(counter):
    counter.tape("refund")
    write_test(counter)
    accepted.save(counter / FILE, "test_it.py::test_it", [DOUBLED])
    for number in (1, 2):
        flags = [f"--harness-shard={number}/2", f"--harness-json={number}.json"]
        counter.pytest(*flags, env={"TRAITS": ""}).exits(0)
    assert "no longer needed" in counter.harness("report", "1.json", "2.json").exits(1).err


@pytest.mark.slow
def test_the_command_accepts_too(counter):
    counter.tape("refund", as_a_child=True)
    flags, broken = ["--fault=lost_reply@POST */refunds#1", "-j1"], counter.clerk("refund", "makes new keys")
    done, _ = counter.sweep("refund", broken, *flags)
    [finding] = json.loads(done.exits(1).out)["findings"]
    assert (finding["check"], finding["harm"]) == ("no_duplicate_effects", "effects")
    counter.run(*shlex.split(re.search("only new ones fail: (.*)", done.err)[1])).exits(0)
    assert counter.sweep("refund", broken, *flags)[1][1]["accepted"]
    assert "accepts 1 finding" in counter.harness("verify", "cassettes").exits(0).out
    assert "no longer needed" in counter.sweep("refund", counter.clerk("refund"), *flags)[0].exits(1).err
    counter.write("cassettes/refund.accepted.json", "<<<<<<< HEAD\n")
    counter.harness("verify", "cassettes").exits(2)
    assert "unfinished merge" in counter.harness("sweep", "refund", "--", *broken).exits(2).err


@pytest.mark.slow
def test_the_file_of_a_sweep_that_is_gone_is_an_orphan(counter):
    counter.tape("refund")
    write_test(counter, 'faults="delay@model#1"')
    old, kept, alone = "refund.test_it.test_old", "refund", "deleted"
    accepted.save(counter / f"cassettes/{old}.accepted.json", "test_it.py::test_old", [DOUBLED])
    for name in (kept, alone):
        accepted.save(counter / f"cassettes/{name}.accepted.json", accepted.COMMAND_LINE, [DOUBLED])
    assert f"{old}.accepted.json" in sweep(counter, "")[0].exits(0).out
    counter.harness("prune").exits(0)
    assert [path.name for path in (counter / "cassettes").glob("*.json")] == ["refund.accepted.json"]


@pytest.mark.parametrize(
    ("options", "is_expected"),
    [
        ({}, True),
        ({"faults": "stop"}, True),
        ({"faults": "timeout"}, False),
        ({"faults": "stop@model#1"}, False),
        ({"budget": 3}, False),
    ],
)
def test_only_a_plan_with_all_of_an_entrys_scenarios_must_need_it(counter, options, is_expected):
    cassette, entry = counter.tape("refund"), DOUBLED._replace(faults="stop@model")
    never_planned = [
        entry._replace(faults=faults) for faults in ("crash@model", "timeout@model & stop@model")
    ]
    accepted.save(accepted.path_for(cassette), accepted.COMMAND_LINE, [entry, *never_planned])
    plan = plan_sweep(cassette, Options().with_(options, "test"), functions=False)
    assert list(plan.expected) == ([entry] if is_expected else [])


@pytest.mark.parametrize(
    ("change", "is_allowed"),
    [
        ({}, True),
        ({"faults": "timeout@model & lost_reply@POST */refunds"}, True),
        ({"faults": "lost_reply@POST */refunds+"}, False),
        ({"faults": "timeout@POST */refunds"}, False),
        ({"cause": "email is applied again"}, False),
        ({"check": "exactly_once"}, False),
        ({"rests_on": "stand-in"}, False),
    ],
)
def test_an_entry_covers_one_bug_under_one_fault(change, is_allowed):
    assert Acceptance(frozenset([DOUBLED])).allows(DOUBLED._replace(**change)) is is_allowed


def test_the_file_is_stable_and_survives_an_editor(tmp_path):
    path, pair = tmp_path / "a.accepted.json", DOUBLED._replace(faults=f"timeout@model & {DOUBLED.faults}")
    entries = [DOUBLED, Entry("timeout@model#2"), DOUBLED._replace(cause="退款 is applied again")]
    update_file(path, "test", [*entries, pair], [])
    first = path.read_bytes()
    accepted.save(path, "test", entries[::-1])
    assert path.read_bytes() == first
    path.write_bytes(b"\xef\xbb\xbf" + first.replace(b"\n", b"\r\n"))
    assert accepted.load(path) == set(entries)
    assert "up to date" in update_file(path, "test", entries, [])


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        (b'  "findings"', b'=======\n  "findings"', "line 5: this is a marker"),
        (b'"inconclusive"', b'"inconclusiv"', "at inconclusiv"),
        (b'"agent"', b"7", "at findings.0.rests_on"),
        (b'"version": 1', b'"version": 2', "at version"),
        (b"[]\n}", b"[", "Invalid JSON"),
        (b"refund is", b"\xff is", "not UTF-8"),
    ],
)
def test_a_damaged_file_is_refused(tmp_path, old, new, words):
    accepted.save(path := tmp_path / "a.accepted.json", "test", [DOUBLED])
    path.write_bytes(path.read_bytes().replace(old, new))
    with pytest.raises(FileError, match=words):
        accepted.load(path)


def test_keys_leave_out_what_differs_between_runs():
    message = "refund A3 (step 4) of re_3NqXy82eZvKYlo2C took 1.5 s, at steps 2, 5.\nMore."
    assert generalised(message) == "refund A3 of ID took N s, at steps N"
    assert without_call_numbers("status:500@model#12+ & stop@refund#1") == "status:500@model+ & stop@refund"


LOCKED = """
import os, sys, clerk
os.mkdir(sys.argv[1])
try:
    os.system("sleep 0.3")
    print(clerk.Clerk().run("refund"))
finally:
    os.rmdir(sys.argv[1])
"""


@pytest.mark.slow
@pytest.mark.parametrize("is_outside", [False, True], ids=["in the working directory", "elsewhere"])
def test_a_parallel_sweep_of_an_agent_with_a_lock_has_the_verdicts_of_one_job(
    counter, tmp_path_factory, is_outside
):
    counter.tape("refund", as_a_child=True)
    counter.write("locked.py", LOCKED)
    lock = tmp_path_factory.mktemp("elsewhere") / "lock" if is_outside else "lock"
    command = [sys.executable, "locked.py", lock]
    done, rows = counter.sweep("refund", command, *(f"--fault=status:403@model#{n}" for n in (1, 2)), "-j2")
    assert done.code == 0 and [row["verdict"] for row in rows] == ["pass"] * 3
    assert is_outside or "one at a time" in done.err
