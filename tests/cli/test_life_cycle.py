"""Whatever ends a recording, the cassette is whole and what was paid for is kept."""

import os
import signal
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from tests.support.cli import agent, finish, prompts, wait_until
from tests.support.provider import say


def test_recording_again_leaves_only_the_new_answers(cli, project, model):
    cli("record", "demo", "--", *agent("one", "two")).exits(0)
    model.respond = lambda seen: say(seen, "changed")
    cli("record", "demo", "--", *agent("one")).exits(0)
    assert cli("replay", "demo", "--", *agent("one")).exits(0).out == "changed\n"
    text = (project / "cassettes/demo.jsonl").read_text()
    assert "ONE" not in text and "TWO" not in text
    assert project.cassettes() == ["demo.jsonl"]


@pytest.mark.parametrize("mode", ["all", "missing"])
def test_an_agent_that_fails_leaves_the_cassette_as_it_was(cli, project, mode):
    cli("record", "demo", "--", *agent("one")).exits(0)
    before = (project / "cassettes/demo.jsonl").read_bytes()
    failed = cli("record", "demo", f"--record={mode}", "--", *agent("six", "fail")).exits(1)
    assert "cassettes/demo.jsonl is as it was" in failed.err
    assert (project / "cassettes/demo.jsonl").read_bytes() == before
    assert "ok, 1 exchange (a draft)" in cli("verify", "cassettes/demo.jsonl.draft").exits(0).out


def lives(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE


@pytest.mark.slow
def test_25_calls_survive_sigkill_and_are_not_paid_for_again(cli, project, model):
    words = [f"word{number}" for number in range(27)]
    command = ["harness", "record", "demo", "--", "sh", "-c", '"$@"; touch woke', "sh"]
    command += agent(*words[:25], "wait")
    recording = project.start(*command, key=True, env={"TMPDIR": str(project.root)}, start_new_session=True)
    try:
        # The agent has printed each answer, so each was on disk before the agent got it.
        answers = [recording.stdout.readline() for _ in range(25)]
    finally:
        children = psutil.Process(recording.pid).children(recursive=True)
        recording.kill()
    assert finish(recording).code == -signal.SIGKILL
    # The agent would sleep for 100 s, and then exit as if all were well.
    wait_until(lambda: not any(map(lives, children)))
    assert not (project / "woke").exists()
    assert answers[-1] == "WORD24\n"
    assert "25 exchanges" in cli("show", "cassettes/demo.jsonl.draft").exits(0).out
    assert "was killed" in cli("show", project.journals()[0]).exits(0).out
    assert "--record=missing" in cli("replay", "demo", "--", *agent(*words)).exits(2).err

    resumed = cli("record", "demo", "--record=missing", "--", *agent(*words)).exits(0)
    assert prompts(model) == words
    assert "would-be spend $0.054, billed $0.004" in resumed.err
    assert project.cassettes() == ["demo.jsonl"]


def test_sigterm_ends_the_agent_and_keeps_the_draft(project):
    recording = project.start("harness", "record", "demo", "--", *agent("one", "wait"), key=True)
    assert recording.stdout.readline() == "ONE\n"
    children = psutil.Process(recording.pid).children()
    recording.terminate()
    assert "keeps 1 finished exchange" in finish(recording).exits(130).err
    wait_until(lambda: not any(child.is_running() for child in children))
    assert project.cassettes() == ["demo.jsonl.draft"]


@pytest.mark.slow
def test_a_disk_that_fills_up_stops_the_spending_and_loses_nothing(cli, project, model):
    cli("record", "demo", "--", *agent("one")).exits(0)
    before = (project / "cassettes/demo.jsonl").read_bytes()
    # No file may grow past 1 MB, and each answer takes 300 KB.
    model.respond = lambda seen: say(seen, "long " * 60_000)
    words = list("abcdefgh")
    limited = (
        "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (10**6, 10**6)); import harness.__main__"
    )
    full = project.run(sys.executable, "-c", limited, "record", "demo", "--", *agent(*words), key=True).exits(
        2
    )
    assert full.err.count("Cannot write") == 1
    assert "cassettes/demo.jsonl is as it was" in full.err
    assert (project / "cassettes/demo.jsonl").read_bytes() == before
    assert 1 < len(model.seen) <= 5

    cli("record", "demo", "--record=missing", "--", *agent(*words)).exits(0)
    assert prompts(model) == ["one", *words]


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="there is no /dev/full")
@pytest.mark.parametrize("line", ["show demo", "replay demo -- python agent.py one two three"])
def test_output_that_cannot_be_written_is_an_error(project, demo, line):
    done = project.run("sh", "-c", f"harness {line} >/dev/full").exits(2)
    assert done.err.splitlines()[-1].startswith(f"harness: Cannot write the output: {os.strerror(28)}")


def test_a_reader_that_leaves_does_not_change_the_verdict(project, demo):
    replay = project.start("harness", "replay", "demo", "--", *agent("one", "two"))
    replay.stdout.close()
    with replay.stderr:
        assert "Left over" in replay.stderr.read()
    assert replay.wait() == 3
