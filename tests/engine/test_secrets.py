"""No secret reaches a file or a message, and replay works without it."""

import base64
import datetime
import hashlib
import ipaddress
import json
import os
import uuid
from decimal import Decimal
from pathlib import Path

import httpx
import pytest
from click.testing import CliRunner
from pydantic import AnyUrl

from harness import CheckFailed
from harness.cli import harness
from tests.engine.agents import both_sdks, both_ways, by_httpx, chat, mirror, parrot, tool_loop, trust
from tests.support.provider import say
from tests.support.server import Answer


def made_up(name, prefix=""):
    return prefix + hashlib.sha256(name.encode()).hexdigest()[:32]


def key(name):
    return made_up(name, "sk-" + "proj-")


@pytest.fixture
def assert_kept_out(tmp_path):
    """Looks in every file of the test, in what `harness show` makes of each, and in `messages`."""

    def check(*secrets, messages=()):
        files = [path for path in tmp_path.rglob("*") if path.is_file()]
        assert any(".harness" in path.parts and path.suffix == ".jsonl" for path in files)
        texts = {path.name: path.read_text() for path in files} | dict(enumerate(messages))
        for path in (path for path in files if ".jsonl" in path.name and path.stat().st_size):
            for flags in ([], ["--json"]):
                shown = CliRunner().invoke(harness, ["show", str(path), *flags])
                assert shown.exit_code == 0, shown.output
                texts[f"show {path.name} {flags}"] = shown.output
        for where, text in texts.items():
            for secret in secrets:
                pieces = [secret[-12:], secret[-24:-12]] if len(secret) >= 24 else [secret]
                assert not any(piece in text for piece in pieces), where

    return check


@both_ways
def test_secrets_in_header_query_body_cookie_prompt_argument_and_exception(
    tape, serve, send, assert_kept_out
):
    places = ("header", "query", "body", "cookie", "new cookie", "argument")
    real = {place: made_up(place) for place in places} | {"prompt": key("prompt"), "error": key("error")}
    model = serve(parrot)
    site = serve(
        lambda seen: Answer(
            [seen.path, seen.headers["authorization"], seen.headers["cookie"], seen.json],
            headers={"set-cookie": f"session={real['new cookie']}; HttpOnly"},
        )
    )

    def log_in(password):
        raise PermissionError(f"{password} is wrong, and so is {real['error']}")

    def agent(held):
        headers = {"authorization": f"Bearer {held['header']}", "cookie": f"sid={held['cookie']}"}
        body = {"account": {"settings": [{"api_key": held["body"]}]}}
        echoed = json.loads(send(f"{site.url}/?api_key={held['query']}", body, headers))
        with pytest.raises(PermissionError) as caught:
            log_in(held["argument"])
        return echoed[0], echoed[3], chat(model, f"Use {held['prompt']}", send), str(caught.value).split()[0]

    recorded = tape.record(lambda: agent(real), reads=[log_in])
    assert recorded.output[2] == f"You said: Use {real['prompt']}"
    other = {place: key(f"other {place}") + "longer" for place in real}
    path, body, said, password = tape.replay(lambda: agent(other), reads=[log_in]).output
    assert path == f"/?api_key={other['query']}" and other["body"] in str(body)
    assert (said, password) == (f"You said: Use {other['prompt']}", other["argument"])
    message = tape.miss(lambda: chat(model, f"Lose {real['prompt']}", send), reads=[log_in])
    assert_kept_out(*real.values(), *other.values(), messages=[message])


def test_secrets_leave_a_replayed_reply_with_the_right_length(tape, serve):
    site = serve(lambda seen: {"access_token": made_up("token")})

    def agent():
        reply = httpx.get(site.url, verify=trust())
        return int(reply.headers["content-length"]) - len(reply.content)

    assert tape.round_trip(agent).output == 0


@both_sdks
def test_secrets_of_the_environment_split_across_stream_deltas(
    tape, serve, sdk, monkeypatch, assert_kept_out
):
    model, secret = serve(parrot), "correct horse " + made_up("staple")

    def agent():
        return tool_loop(sdk, model, f"Use {os.environ['SHOP_TOKEN']} now", stream=True)

    monkeypatch.setenv("SHOP_TOKEN", secret)
    assert secret in tape.record(agent).output
    monkeypatch.setenv("SHOP_TOKEN", made_up("another"))
    assert tape.replay(agent).output == f"You said: Use {made_up('another')} now"
    monkeypatch.delenv("SHOP_TOKEN")
    run = tape.replay(agent)
    assert "dummy" in run.output and run.exchanges[0].text == "You said: Use __SECRET_SHOP_TOKEN__ now"
    assert "SHOP_TOKEN" not in os.environ
    assert_kept_out(secret, made_up("another"))


@both_sdks
def test_secrets_replay_needs_no_api_key(tape, serve, sdk, monkeypatch, assert_kept_out):
    model, variable = serve(parrot), f"{sdk.upper()}_API_KEY"
    monkeypatch.setenv(variable, made_up("api"))
    tape.record(lambda: tool_loop(sdk, model, "Hi", api_key=None))
    assert made_up("api") in str(model.seen[0].headers)
    monkeypatch.delenv(variable)
    assert tape.replay(lambda: tool_loop(sdk, model, "Hi", api_key=None)).output == "You said: Hi"
    assert_kept_out(made_up("api"))


@pytest.mark.parametrize("fails", [False, True], ids=["cassette", "draft"])
def test_secrets_that_are_learned_only_later(tape, serve, fails, assert_kept_out):
    secret = made_up("late")
    model = serve(lambda seen: say(seen, f"Try {secret}", piece=1))
    site = serve(lambda seen: "ok")

    def agent():
        value = tool_loop("openai", model, "What opens it?", stream=True).split()[-1]
        by_httpx(site.url, {"note": value})
        by_httpx(site.url, b"\xff" + value.encode())
        by_httpx(site.url, headers={"authorization": f"Bearer {value}"})
        return 1 / (not fails)

    if fails:
        with pytest.raises(ZeroDivisionError):
            tape.record(agent)
        assert list(tape.path.parent.glob("*.draft*"))
    else:
        run = tape.round_trip(agent)
        assert secret.encode() not in base64.b64decode(run.exchanges[2].request.body)
    assert_kept_out(secret, base64.b64encode(b"\xff" + secret.encode()).decode())


def test_secrets_that_the_agent_holds_and_gives_away_only_later(tape, serve, assert_kept_out):
    site = serve(mirror)

    def agent(secret):
        said = by_httpx(site.url, {"note": f"Use {secret} there"})
        by_httpx(site.url, headers={"x-api-key": secret})
        return json.loads(said)["note"]

    tape.record(lambda: agent(made_up("one")))
    for secret in (made_up("one"), made_up("two"), "dummy"):
        assert tape.replay(lambda secret=secret: agent(secret)).output == f"Use {secret} there"
    assert_kept_out(made_up("one"), made_up("two"))


def test_secrets_that_differ_stay_different(tape, serve):
    site = serve(mirror)

    def agent(*names):
        return lambda: [
            json.loads(by_httpx(f"{site.url}/{n}", {"api_key": key(name)})) for n, name in enumerate(names)
        ]

    tape.record(agent("a", "b", "a"))
    assert tape.replay(agent("x", "y", "x")).output == [{"api_key": key(name)} for name in "xyx"]
    assert "must stay different" in tape.miss(agent("x", "x", "x"))
    assert "must stay equal" in tape.miss(agent("x", "y", "y"))


def test_secrets_place_takes_a_dummy_but_no_other_change(tape, serve):
    model = serve(parrot)
    tape.record(lambda: chat(model, f"Use {key('a')} to pay 5"))
    assert tape.replay(lambda: chat(model, "Use test to pay 5")).output == "You said: Use test to pay 5"
    tape.miss(lambda: chat(model, "Use test to pay 6"))
    tape.miss(lambda: chat(model, "Use test or not to pay 5"))


def test_secrets_stay_out_of_failed_checks_and_the_agents_last_error(tape, serve, assert_kept_out):
    site, secret = serve(mirror), key("output")
    run = tape.record(lambda: {"said": by_httpx(site.url, {"note": secret}).decode()})
    messages = []
    for check in (
        lambda: run.expect.found([key("target")]),
        lambda: run.expect.found(["A3"], of=lambda run: key("picked")),
        lambda: run.expect.output_equals({"said": key("expected")}),
        lambda: run.expect.output_matches({"type": "array"}),
        lambda: run.expect.called("POST *", arguments={"note": key("argument")}),
        lambda: run.expect.never_called("POST *"),
    ):
        with pytest.raises(CheckFailed) as caught:
            check()
        messages.append(str(caught.value))
    run.expect.found([secret]).called("POST *", arguments={"note": secret})

    def failing():
        raise ValueError(by_httpx(site.url, {"note": secret}))

    with pytest.raises(ValueError, match=secret):
        tape.replay(failing)
    assert_kept_out(secret, *map(key, ["target", "picked", "expected", "argument"]), messages=messages)


def test_secrets_in_a_multipart_field_whatever_the_order_of_its_headers(tape, serve, assert_kept_out):
    site, secret = serve(lambda seen: "ok"), made_up("part")
    head = 'Content-Type: text/plain\r\nContent-Disposition: form-data; name="password"'
    body = f"--b\r\n{head}\r\n\r\n{secret}\r\n--b--\r\n".encode()
    tape.round_trip(lambda: by_httpx(site.url, body, {"content-type": "multipart/form-data; boundary=b"}))
    assert_kept_out(secret)


def test_secrets_with_quotes_come_back_as_valid_json_held_in_a_string(tape, monkeypatch):
    def keep(text):
        return text

    def agent():
        return json.loads(keep(json.dumps({"note": os.environ["SHOP_PASSWORD"]})))["note"]

    monkeypatch.setenv("SHOP_PASSWORD", 'a"b\\c' + made_up("quoted"))
    assert tape.round_trip(agent, reads=[keep]).output == os.environ["SHOP_PASSWORD"]


TYPED = [
    uuid.UUID(made_up("uuid")),
    Decimal("1234567.8912345"),
    datetime.date(1984, 3, 9),
    datetime.datetime(1984, 3, 9, 8, 7, 6),
    datetime.time(8, 7, 6, 54321),
    datetime.timedelta(98765, 4321),
    ipaddress.ip_address("192.0.2.177"),
    ipaddress.ip_network("2001:db8:77::/48"),
    AnyUrl("https://hooks.test/" + made_up("url")),
    Path("vault", made_up("path")),
    made_up("bytes").encode(),
    b"\xff" + made_up("binary").encode(),
]


@pytest.mark.parametrize("value", TYPED, ids=lambda value: type(value).__name__)
def test_secrets_that_are_typed_come_back_as_dummies_of_their_type(tape, value, assert_kept_out):
    def issue():
        return {"secret": value}

    def use(secret):
        return "opened"

    def agent():
        secret = issue()["secret"]
        return type(secret).__name__, use(secret)

    tape.round_trip(agent, reads=[issue, use])
    written = (
        [base64.b64encode(value).decode(), value[1:].decode()] if isinstance(value, bytes) else [str(value)]
    )
    assert_kept_out(*written)


@pytest.mark.parametrize("source", ["header", "environment", "reply"])
def test_secrets_in_a_functions_bytes(tape, serve, monkeypatch, source, assert_kept_out):
    secret = made_up("binary")
    site = serve(lambda seen: json.dumps({"password": secret} if source == "reply" else {}))
    headers = {"x-api-key": secret} if source == "header" else {}
    if source == "environment":
        monkeypatch.setenv("SHOP_TOKEN", secret)

    def upload(data):
        return data

    def agent():
        data = b"\xff" + json.loads(by_httpx(site.url, headers=headers)).get("password", secret).encode()
        return upload(data) == data

    assert tape.round_trip(agent, effects=[upload]).output is True
    assert_kept_out(secret, base64.b64encode(b"\xff" + secret.encode()).decode())


@pytest.mark.parametrize("source", ["header", "environment"])
def test_secrets_in_what_a_recording_replays(tape, serve, tmp_path, monkeypatch, source, assert_kept_out):
    secret = made_up("replayed")
    site = serve(lambda seen: "ok" if seen.path in ("/first", "/new") else f"Use {secret}")

    def look_up():
        return len(by_httpx(f"{site.url}/child"))

    def agent(headers=None):
        by_httpx(f"{site.url}/first", headers=headers)
        return len(by_httpx(f"{site.url}/reply")), look_up()

    tape.record(agent, reads=[look_up]).journal_path.unlink()
    headers = {"x-api-key": secret} if source == "header" else {}
    if source == "environment":
        monkeypatch.setenv("SHOP_TOKEN", secret)
    tape.replay(lambda: [agent(headers), by_httpx(f"{site.url}/new")], reads=[look_up], record="missing")
    assert_kept_out(secret)
