"""A real call of a refresh carries real credentials, although the log-in before it was replayed."""

import base64
import json

import httpx
import pytest

import harness
from tests.refresh.store import chat, request


def log_in(store, path="/login"):
    return json.loads(request(store.url + path, {"user": "ann"}))["access_token"]


def assert_only_real_secrets(store, tape):
    assert all(store.token in repr(seen) for seen in store.seen if seen.path != "/login")
    assert not any(store.token in path.read_text() for path in tape.path.parent.glob("c.*"))


@pytest.mark.parametrize(
    "read",
    [
        lambda url, token: request(url, authorization=f"Bearer {token}"),
        lambda url, token: httpx.get(url, headers={"cookie": f"session={token}"}).text,
        lambda url, token: request(f"{url}?access_token={token}"),
    ],
)
def test_a_replayed_log_in_is_made_again_only_for_a_new_read(run, store, tape, read):
    def agent(*orders):
        return lambda: [read(f"{store.url}/{order}", token) for token in [log_in(store)] for order in orders]

    run("all", agent("a"))
    run("missing", agent("a"))
    assert store.calls() == []
    run("missing", agent("a", "b", "c"))
    assert [call.partition("?")[0] for call in store.calls()] == ["POST /login", "GET /b", "GET /c"]
    assert_only_real_secrets(store, tape)
    assert "401" not in str(run("none", agent("a", "b", "c")).output)


def test_a_model_gets_the_real_secret_that_the_agent_shows_it(run, store, tape):
    def agent(prompt):
        return lambda: bool(
            chat(store.url, [{"role": "user", "content": f"{prompt} {log_in(store)}"}], False, ())
        )

    run("all", agent("one"))
    run("missing", agent("two"))
    assert store.calls() == ["POST /login", "model"]
    assert_only_real_secrets(store, tape)


def test_a_function_that_logs_in_really_runs(run, store, tape):
    def login():
        return {"access_token": log_in(store)}

    def agent(order):
        return lambda: request(f"{store.url}/{order}", authorization="Bearer " + login()["access_token"])

    run("all", agent("a"), reads=[login])
    before = tape.path.read_bytes()
    run("missing", agent("a"), reads=[login])
    assert tape.path.read_bytes() == before
    run("missing", agent("b"), reads=[login])
    assert store.calls() == ["POST /login", "GET /b"]
    assert_only_real_secrets(store, tape)
    run("none", agent("b"), reads=[login])


def test_a_secret_that_the_agent_encodes_is_fetched_on_the_next_attempt(run, store):
    def agent(order):
        def read():
            proof = base64.b32encode(log_in(store).encode()).decode()
            return request(
                f"{store.url}/{order}?"
                + (store.token if store.token.encode() == base64.b32decode(proof) else "")
            )

        return read

    run("all", agent("a"))
    with pytest.raises(harness.CheckFailed, match="log-in was only replayed"):
        run("missing", agent("b"))
    run("missing", agent("b"))
    assert [call.partition("?")[0] for call in store.calls()] == ["POST /login", "GET /b"]


def test_an_effect_that_gave_a_secret_is_not_repeated_for_it(run, store):
    def agent(order):
        return lambda: request(f"{store.url}/{order}", authorization="Bearer " + log_in(store, "/keys"))

    run("all", agent("a"))
    with pytest.raises(harness.Mismatch, match=r"stand-in for a secret.*`reads`"):
        run("missing", agent("b"))
    assert store.calls() == []
    run("missing", agent("b"), reads=["POST */keys"])
    assert store.calls() == ["POST /keys", "GET /b"]
