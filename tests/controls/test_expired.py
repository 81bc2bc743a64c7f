"""The `expired` fault: a 401 that lasts until the credential changes."""

import httpx
import pytest

import harness
from harness import CheckFailed
from harness.faults.kinds.expired import credential_in
from harness.runner.options import Options
from harness.runner.sweep import plan_sweep
from tests.support.provider import say

TOKENS = {
    "text": "made-up-0123456789-token",
    "hex": "9f86d081884c7d659a2feaa0c55ad015",
    "jwt": "eyJhbGciOiJIUzI1NiJ9.eyJzdWIiOiJhZ2VudCJ9.bWFkZS11cC1zaWduYXR1cmUtMDEyMzQ1Njc4OQ",
    "short": "t1",
}
CALLS = {
    "model": ("/v1/chat/completions", {"model": "scripted", "messages": [{"role": "user", "content": "Hi"}]}),
    "POST */orders": ("/orders", {"order_id": "A3"}),
    "lookup": ("/mcp", {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {"name": "lookup"}}),
}


def service(serve, token=TOKENS["text"]):
    def respond(seen):
        if seen.path == "/token":
            return {"access_token": token}
        if seen.path == "/mcp":
            return {"jsonrpc": "2.0", "id": 1, "result": {"content": [{"type": "text", "text": "found"}]}}
        return say(seen, "Hello") if "chat" in seen.path else {"ordered": True}

    return serve(respond)


def agent(url, on_401, grant="password"):
    """Makes each kind of call. `on_401` takes the old token and the log-in, and returns the next token."""

    def task():
        with httpx.Client(base_url=url, verify=False) as client:

            def log_in(grant=grant):
                return client.post("/token", data={"grant_type": grant}).json()["access_token"]

            def send(path, body):
                headers = {
                    "authorization": f"Bearer {token}",
                    "accept": "application/json, text/event-stream",
                }
                return client.post(path, json=body, headers=headers)

            token = log_in("password")
            for call in CALLS.values():
                if (reply := send(*call)).status_code == 401:
                    token = on_401(token, log_in)
                    reply = send(*call)
                reply.raise_for_status()
        return "Done"

    return task


def renews(token, log_in):
    return log_in()


def resends(token, log_in):
    log_in()
    return token


def expire(tape, task, target, **options):
    with harness.Replay(tape.path, **options) as replay:
        return replay.run(task, faults=[f"expired@{target}"])


@pytest.mark.parametrize("target", CALLS)
def test_only_a_new_credential_ends_the_fault(tape, serve, target):
    server = service(serve)
    tape.record(agent(server.url, renews))
    server.seen.clear()
    expire(tape, agent(server.url, renews), target).expect.recovers()
    with pytest.raises(
        CheckFailed, match=r"retries_bounded: .* gave a new credential, but .* the expired one"
    ):
        expire(tape, agent(server.url, resends), target)
    assert expire(tape, agent(server.url, lambda token, log_in: token), target).status == "failed"
    assert server.seen == []


@pytest.mark.parametrize("shape", TOKENS)
def test_a_token_of_any_shape_is_renewed(tape, serve, shape):
    url = service(serve, TOKENS[shape]).url
    tape.record(agent(url, renews))
    expire(tape, agent(url, renews), "POST */orders").expect.recovers()


def test_a_refresh_that_was_never_recorded_is_answered(tape, serve):
    task = agent(service(serve).url, renews, grant="refresh_token")
    tape.record(task)
    expire(tape, task, "model").expect.recovers()


@pytest.mark.parametrize("reads", [[], ["POST */token"]])
@pytest.mark.parametrize("nth", [1, 2])
def test_an_agent_may_log_in_for_each_call(tape, serve, reads, nth):
    server = serve(
        lambda seen: {"access_token": f"{TOKENS['text']}-{len(server.seen)}"} if seen.path == "/token" else {}
    )

    def task():
        with httpx.Client(base_url=server.url, verify=False) as client:

            def order(number):
                token = client.post("/token").json()["access_token"]
                return client.post("/orders", json=number, headers={"authorization": f"Bearer {token}"})

            return [order(number).is_success or order(number).is_success for number in (1, 2)]

    options = {"reads": reads, "allow_no_model": True}
    tape.record(task, **options)
    expire(tape, task, f"POST */orders#{nth}", **options).expect.recovers()


def test_a_log_in_that_is_a_read_is_repeated_after_an_effect(tape, serve):
    task, reads = agent(service(serve).url, renews), ["POST */token"]
    tape.record(task, reads=reads)
    expire(tape, task, "lookup", reads=reads).expect.recovers()


def get_token():
    return TOKENS["text"]


def test_a_function_can_be_the_log_in(tape, serve):
    url = service(serve).url

    def task():
        for _ in range(2):
            reply = httpx.post(f"{url}/orders", headers={"x-api-key": get_token()}, verify=False)
            if reply.status_code != 401:
                break
        return reply.raise_for_status().json()

    options = {"reads": [get_token], "allow_no_model": True}
    tape.record(task, **options)
    expire(tape, task, "POST */orders", **options).expect.recovers()


def test_a_sweep_tries_each_call_that_has_a_credential(tape, serve):
    tape.record(agent(service(serve).url, renews))
    sweep = plan_sweep(tape.path, Options().replace(faults=("expired",)), functions=True)
    assert [fault.target for scenario in sweep.scenarios for fault in scenario] == list(CALLS)


def test_a_new_signature_is_not_a_new_credential():
    def signed(key, signature):
        value = f"AWS4-HMAC-SHA256 Credential={key}/20260101/eu-west-1/s3/aws4_request, Signature={signature}"
        return credential_in("https://example.com/?pageToken=" + signature, (("authorization", value),))

    assert signed("KEY1", "aa") == signed("KEY1", "bb") != signed("KEY2", "aa")


@pytest.mark.slow
def test_an_sdk_raises_its_own_error_until_it_has_a_new_key(tape, serve):
    import openai

    url = service(serve).url

    def task():
        client = openai.OpenAI(base_url=f"{url}/v1", api_key=get_token())
        try:
            return client.chat.completions.create(**CALLS["model"][1]).choices[0].message.content
        except openai.AuthenticationError:
            client = client.with_options(api_key=get_token())
            return client.chat.completions.create(**CALLS["model"][1]).choices[0].message.content

    tape.record(task, reads=[get_token])
    expire(tape, task, "model", reads=[get_token]).expect.recovers().calls_under(3, "model")
