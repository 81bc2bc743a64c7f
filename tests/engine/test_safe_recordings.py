"""What a recording leaves on disk: while it runs, when it fails, and when it is set up wrongly."""

import subprocess
from itertools import count

import httpx
import pytest

import harness
from harness.store.project import settings
from tests.support.provider import say
from tests.support.server import Answer

SECRET = "n4Tq8Wz1Hc6Ym3Rd"


@pytest.fixture
def client():
    with httpx.Client(verify=False) as client:
        yield client


def holders(folder):
    return [path.name for path in folder.rglob("*.jsonl*") if SECRET.encode() in path.read_bytes()]


def ask(client, model):
    body = {"model": "gpt-4o-mini", "messages": [{"role": "user", "content": "Hello"}]}
    return client.post(f"{model.url}/v1/chat/completions", json=body).is_success


def test_a_secret_has_left_every_file_before_it_is_sent(tape, serve, client, tmp_path):
    seen_on_disk = []

    def respond(seen):
        seen_on_disk.append(holders(tmp_path))
        return {"result": SECRET}

    site = serve(respond)

    def agent(gives_up):
        token = client.get(site.url).json()["result"]
        if gives_up:
            raise TimeoutError
        client.get(site.url, headers={"authorization": f"Bearer {token}"})
        client.get(site.url)

    with pytest.raises(TimeoutError):
        tape.record(lambda: agent(True))
    tape.record(lambda: agent(False))
    assert [len(names) for names in seen_on_disk] == [0, 2, 0, 0]
    assert holders(tmp_path) == []
    tape.replay(lambda: agent(False))


def test_a_request_loses_a_secret_that_its_own_reply_reveals(tape, serve, client, tmp_path):
    site = serve(lambda seen: {"api_key": SECRET})

    def agent():
        client.post(site.url, json={"note": SECRET})
        return holders(tmp_path)

    assert tape.record(agent).output == []


def test_a_replay_keeps_a_secret_of_today_out_of_its_journal(tape, serve, client, tmp_path, monkeypatch):
    site = serve(lambda seen: {"result": SECRET})
    tape.record(lambda: client.get(site.url).status_code)
    before = holders(tmp_path)
    monkeypatch.setenv("SHOP_TOKEN", SECRET)
    tape.replay(lambda: client.get(site.url).status_code)
    assert sorted(holders(tmp_path)) == sorted(before)


@pytest.mark.parametrize("own_rules", [None, "*.log"])
def test_git_ignores_drafts(tape, serve, client, tmp_path, own_rules):
    def untracked():
        command = ["git", "ls-files", "--others", "--exclude-standard"]
        return subprocess.run(
            command, cwd=tmp_path, capture_output=True, text=True, check=True
        ).stdout.split()

    site, own = serve(lambda seen: "ok"), [".gitignore"] if own_rules else []
    subprocess.run(["git", "init", "-q", tmp_path], check=True)
    if own_rules:
        (tmp_path / ".gitignore").write_text(own_rules)
    for _ in range(2):
        with pytest.raises(ZeroDivisionError):
            tape.record(lambda: client.get(site.url).status_code / 0)
    assert len(list(tmp_path.glob("*.draft*"))) == 2
    assert untracked() == own
    tape.record(lambda: client.get(site.url).status_code)
    assert untracked() == [*own, "c.jsonl"]
    assert (tmp_path / ".gitignore").exists() == bool(own_rules)


@pytest.mark.parametrize("failing", ["model", "site"])
@pytest.mark.parametrize("status", [401, 429, 503])
def test_a_spoiled_recording_leaves_the_cassette_and_keeps_what_was_paid(
    tape, serve, client, failing, status
):
    down = set()
    model = serve(
        lambda seen: Answer(status=status) if "model" in down and len(model.seen) == 4 else say(seen, "Hi")
    )
    site = serve(lambda seen: Answer(status=status) if "site" in down else "ok")

    def agent():
        return [ask(client, model), client.get(site.url).is_success, ask(client, model)]

    tape.record(agent)
    good = tape.path.read_bytes()
    down.add(failing)
    with pytest.raises(
        harness.CheckFailed, match=f"got the status {status}, and in the cassette it succeeds"
    ):
        tape.record(agent)
    assert tape.path.read_bytes() == good
    down.clear()
    assert tape.replay(agent, record="missing").output == [True] * 3
    assert len(model.seen) == (5 if failing == "model" else 4)


def test_a_retried_failure_or_a_first_recording_is_stored(tape, serve, client):
    calls = count()
    model = serve(lambda seen: say(seen, "Hi") if next(calls) in (1, 3) else Answer(status=429))
    assert tape.record(lambda: ask(client, model)).output is False
    tape.record(lambda: ask(client, model))
    tape.record(lambda: ask(client, model) or ask(client, model))
    assert len(tape.replay(lambda: ask(client, model) or ask(client, model)).exchanges) == 2


@pytest.mark.parametrize(
    "table",
    ["tool.Harness", "tools.harness", "Tool.harness", "harness", "tool.harnes", "tool.replay_harness"],
)
def test_a_misspelt_table_is_refused(tmp_path, table):
    (tmp_path / "pyproject.toml").write_text(f'[{table}]\nredact = ["pin"]\n')
    with pytest.raises(harness.UsageError, match=rf"\[{table}\]. Rename it to \[tool.harness\]"):
        settings(tmp_path)


def test_other_tables_are_not_refused(tmp_path):
    (tmp_path / "pyproject.toml").write_text(
        "[tool.test-harness]\n[tool.hatch]\n[project.scripts]\nharness = 'a'\n"
    )
    assert settings(tmp_path) is None


def test_names_joined_by_commas_are_refused(tape):
    with pytest.raises(harness.UsageError, match=r'Write \["account_number", "pin"\]'):
        tape.record(list, redact="account_number, pin")


@pytest.mark.slow
def test_junit_and_the_log_hold_no_secret(pytester, serve, monkeypatch):
    site, key = serve(lambda seen: {"access_token": SECRET}), "otter-2031-harbour"
    monkeypatch.setenv("SHOP_API_KEY", key)
    pytester.makepyfile(f"""
        import os, httpx
        def agent():
            token = httpx.get("{site.url}", verify=False).json()["access_token"]
            print("got", token)
            raise RuntimeError(f"refused {{token}} and {{os.environ['SHOP_API_KEY']}}")
        def test_it(replay):
            replay.run(agent)
    """)
    result = pytester.runpytest_subprocess(
        "--harness-record=all", "--junitxml=j.xml", "-ojunit_logging=all", "-l"
    )
    for text in (result.stdout.str(), (pytester.path / "j.xml").read_text()):
        assert "refused __SECRET_" in text
        assert "got __SECRET_" in text
        assert SECRET not in text
        assert key not in text
