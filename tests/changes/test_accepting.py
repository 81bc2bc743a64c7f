"""Relaxed matching with an update stores changed requests, and remembers which replies are outdated."""

import subprocess
import sys
import uuid

import httpx
import pytest

import harness
from tests.support.provider import say

ACCEPT = {"match": "relaxed", "update": True}
HARMLESS = {
    "field": ("EXTRA = {}", 'EXTRA = {"store": False, "stream": False, "n": 1}'),
    "header": ("HEADERS = {}", 'HEADERS = {"x-shop-feature": "on"}'),
    "empty field in a message": ('"content": PROMPT', '"content": PROMPT, "name": None'),
}
READ_BY_THE_MODEL = {
    "prompt": ("helpfull", "helpful"),
    "model": ('"scripted"', '"other"'),
    "tools": ('"name": name,', '"name": name, "description": "Use it.",'),
    "temperature": ("EXTRA = {}", 'EXTRA = {"temperature": 2}'),
}


@pytest.mark.parametrize("edit", HARMLESS.values(), ids=HARMLESS)
def test_a_harmless_change_is_accepted_for_good(project, edit):
    project.run(record="all")
    project.edit(*edit)
    with pytest.raises(harness.Mismatch, match="no key is needed") as caught:
        project.run()
    assert "missing" not in str(caught.value)
    project.run(**ACCEPT)
    assert project.run().evidence == "recorded"
    assert (len(project.server.seen), project.effects) == (3, ["refund 1025"])


@pytest.mark.parametrize("edit", READ_BY_THE_MODEL.values(), ids=READ_BY_THE_MODEL)
def test_what_the_model_reads_stays_stale_until_it_is_recorded(project, edit):
    project.run(record="all")
    project.edit(*edit)
    with pytest.raises(harness.Mismatch, match='record="missing"') as caught:
        project.run()
    assert "volatile" not in str(caught.value)
    project.run(**ACCEPT)
    project.edit(*HARMLESS["header"])
    project.run(**ACCEPT)
    assert project.run().evidence == "stale"
    assert len(project.server.seen) == 3

    project.run(record="missing")
    assert project.run().evidence == "recorded"
    assert (len(project.server.seen), project.effects) == (6, ["refund 1025"])


def test_a_changed_effect_is_not_accepted(project):
    project.run(record="all")
    before = project.tape.path.read_bytes()
    project.edit("    try:\n", '    arguments |= {"cents": 102500} if name == "refund" else {}\n    try:\n')
    with pytest.raises(
        harness.Mismatch, match=r"never accepts that.\s+at \$.cents: \[-1025-\]\{\+102500\+\}"
    ):
        project.run(**ACCEPT)
    assert project.tape.path.read_bytes() == before


def test_volatile_values_still_pair_up_after_an_accepted_change(tape, serve, capsys):
    server = serve(lambda seen: "noted" if seen.path == "/notes" else say(seen, "Hi"))

    def agent(extra, headers):
        ticket = str(uuid.uuid4())
        body = {"model": "scripted", "messages": [{"role": "user", "content": ticket}], **extra}
        httpx.post(f"{server.url}/v1/chat/completions", json=body, headers=headers, verify=False)
        httpx.post(f"{server.url}/notes", json={"ticket": ticket}, headers=headers, verify=False)

    def changed():
        agent({"store": False}, {"x-shop-feature": "on"})

    tape.record(lambda: agent({}, {}), volatile="uuid")
    tape.replay(changed, volatile="uuid", **ACCEPT)
    assert "Accepted a new header on an effect, so check it: POST" in capsys.readouterr().err
    assert tape.replay(changed, volatile="uuid").evidence == "recorded"
    assert len(server.seen) == 2


@pytest.mark.slow
def test_the_command_line_accepts_and_verifies(project):
    def run(*words):
        agent = [sys.executable, "-B", "-c", f"import clerk; print(clerk.ask({project.server.url!r}))"]
        command = [sys.executable, "-m", "harness", *words, "--reads=get_order", "--", *agent]
        return subprocess.run(command, cwd=project.folder, capture_output=True, text=True).stderr

    run("record", "refund")
    project.edit(*HARMLESS["field"])
    assert "Updated 3 requests" in run("replay", "refund", "--match=relaxed", "--update")
    (project.folder / "stock").write_text("intact")
    assert "[-damaged-]{+intact+}" in run("replay", "refund", "--verify-reads")
    assert (len(project.server.seen), project.effects) == (3, ["refund 1025"])
