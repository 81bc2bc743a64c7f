"""What makes two requests the same."""

import itertools
import json

import httpx
import pytest

from harness import Effect
from tests.engine.agents import MODEL_PATH, both_ways, by_httpx, chat, mirror, parrot, trust
from tests.support.server import Answer


@both_ways
def test_key_order_spacing_and_noise_in_headers_do_not_matter(tape, serve, send):
    site = serve(mirror)
    first = tape.record(
        lambda: send(f"{site.url}/?x=a+b&y=2", b'{"a":[{"b":1,"c":"\\u00e9"}],"d":2}', {"x-request-id": "1"})
    )
    again = ' { "d" : 2,\n"a": [ {"c": "é", "b": 1} ] }\n'.encode()
    assert (
        tape.replay(lambda: send(f"{site.url}/?y=2&x=a%20b", again, {"traceparent": "2"})).output
        == first.output
    )


@pytest.mark.parametrize("padding", [0, 2000])
@pytest.mark.parametrize(("recorded", "sent"), list(itertools.permutations([1, 1.0, True, "1"], 2)))
def test_1_and_its_look_alikes_differ(tape, serve, recorded, sent, padding):
    site = serve(mirror)
    tape.record(lambda: by_httpx(site.url, {"pad": "x" * padding, "items": [{"n": recorded}]}))
    message = tape.miss(lambda: by_httpx(site.url, {"pad": "x" * padding, "items": [{"n": sent}]}))
    assert f"at $.items[0].n: [-{json.dumps(recorded)}-]{{+{json.dumps(sent)}+}}" in message


FORM = {"content-type": "application/x-www-form-urlencoded"}


@pytest.mark.parametrize(
    ("recorded", "sent"),
    [
        (("/a", {"a": None}), ("/a", {})),
        (("/a", [1, 2]), ("/a", [2, 1])),
        (("/a", {"a": []}), ("/a", {"a": {}})),
        (("/a", {"text": "hello"}), ("/a", b"hello")),
        (("/a", {"base64": "/w=="}), ("/a", b"\xff")),
        (("/a", {"a": "1"}), ("/a", b"a=1", FORM)),
        (("/a", b"a  b"), ("/a", b"a b")),
        (("/a", {}), ("/a", {}, None, "PUT")),
        (("/a",), ("/a/",)),
        (("/a?n=1&n=2",), ("/a?n=2&n=1",)),
        (("/a?n=",), ("/a",)),
        (("/a", {"call_id": "1"}), ("/a", {"call_id": "2"})),
        (("/a", {"prompt_cache_key": "1"}), ("/a", {"prompt_cache_key": "2"})),
    ],
)
def test_requests_that_mean_something_else_miss(tape, serve, recorded, sent):
    site = serve(mirror)
    tape.record(lambda: by_httpx(site.url + recorded[0], *recorded[1:]))
    assert "\n  at " in tape.miss(lambda: by_httpx(site.url + sent[0], *sent[1:]))


@pytest.mark.parametrize(
    "body",
    [
        b"[" * 99 + b"]" * 99,
        b'{"a":' * 99 + b"1" + b"}" * 99,
        b"[" * 99,
        b'{"a": NaN}',
        b"[1e999]",
        b"[" + b"9" * 5000 + b"]",
        b'["\\ud800"]',
    ],
    ids=["deep list", "deep object", "unclosed", "nan", "overflow", "long number", "surrogate"],
)
def test_odd_json_is_replayed_and_still_compared(tape, serve, body):
    site = serve(lambda seen: "ok")
    tape.round_trip(lambda: by_httpx(site.url, body))
    tape.miss(lambda: by_httpx(site.url, b"[" + body + b"]"))


@both_ways
def test_identical_requests_are_served_in_recorded_order_and_others_in_any(tape, serve, send):
    numbers = itertools.count()
    site = serve(lambda seen: f"{seen.path}{next(numbers)}")

    def agent(paths):
        return lambda: [send(f"{site.url}/{path}") for path in paths]

    served = []
    tape.record(lambda: sorted(agent("aaba")()))
    tape.replay(lambda: served.extend(agent("baaa")()) or sorted(served))
    assert served == [b"/b2", b"/a0", b"/a1", b"/a3"]
    assert "made the call more often than in the recording" in tape.miss(agent("aabaa"))


def history(calls, results, style):
    if style == "openai":
        function = {"name": "look", "arguments": "{}"}
        said = {"role": "assistant", "tool_calls": [{"id": id, "function": function} for id in calls]}
        return [
            said,
            *({"role": "tool", "tool_call_id": id, "content": str(n)} for n, id in enumerate(results)),
        ]
    uses = [{"type": "tool_use", "id": id, "name": "look", "input": {}} for id in calls]
    backs = [{"type": "tool_result", "tool_use_id": id, "content": str(n)} for n, id in enumerate(results)]
    return [{"role": "assistant", "content": uses}, {"role": "user", "content": backs}]


@pytest.mark.parametrize("style", ["openai", "anthropic"])
def test_tool_call_ids_are_renamed_but_a_wrong_pairing_is_caught(tape, serve, style):
    model = serve(lambda seen: {})
    url = model.url + (MODEL_PATH if style == "openai" else "/v1/messages")

    def agent(calls, results):
        body = {"model": "scripted", "max_tokens": 9, "messages": history(calls, results, style)}
        return lambda: by_httpx(url, body)

    tape.record(agent("ab", "ab"))
    assert tape.replay(agent("yx", "yx")).evidence == "recorded"
    for calls, results in [("xy", "yx"), ("xx", "xx"), ("xy", "xz")]:
        assert "paired differently" in tape.miss(agent(calls, results))


@pytest.mark.parametrize(
    "data", [lambda n: {"call_id": n}, lambda n: {"who": {"id": n, "function": "sales"}}]
)
def test_a_tools_own_data_is_not_taken_for_a_tool_call_id(tape, serve, data):
    model = serve(lambda seen: {})

    def agent(number):
        use = {"type": "tool_use", "id": "a", "name": "hang_up", "input": data(number)}
        body = {"model": "scripted", "max_tokens": 9, "messages": [{"role": "assistant", "content": [use]}]}
        return lambda: by_httpx(model.url + "/v1/messages", body)

    tape.record(agent("17"))
    assert "[-17-]{+18+}" in tape.miss(agent("18"))


def test_prompt_cache_key_is_renamed(tape, serve):
    model = serve(parrot)
    tape.record(lambda: [chat(model, text, prompt_cache_key="old") for text in "ab"])
    run = tape.replay(lambda: [chat(model, text, prompt_cache_key="new") for text in "ab"])
    assert run.output == ["You said: a", "You said: b"]


@both_ways
def test_loopback_ports_are_renamed_in_requests_and_replies(tape, serve, send):
    def links(seen):
        return {"next": f"http://{seen.headers['host']}/2"}

    def agent(first, second):
        return lambda: [
            json.loads(send(f"{first.url}/a"))["next"],
            json.loads(send(f"{second.url}/b"))["next"],
        ]

    tape.record(agent(serve(links), serve(links)))
    first, second = serve(links), serve(links)
    assert tape.replay(agent(first, second)).output == [f"{first.url}/2", f"{second.url}/2"]
    assert "different values must stay different" in tape.miss(agent(first, first))
    assert first.seen == second.seen == []


def test_multipart_boundaries_do_not_matter_but_the_parts_do(tape, serve):
    site = serve(lambda seen: Answer(status=201))

    def agent(name="a.bin", content=b"\xff\r\n--x", note="hi"):
        files = {"file": (name, content)}
        return lambda: httpx.post(site.url, data={"note": note}, files=files, verify=trust()).status_code

    tape.round_trip(agent())
    for changed in (agent(name="b.bin"), agent(content=b"\xfe\r\n--x"), agent(note="ho")):
        tape.miss(changed)


@pytest.mark.parametrize("place", ["header", "body", "argument"])
def test_idempotency_keys_are_journalled_and_not_matched(tape, serve, place):
    site = serve(lambda seen: "ok")

    def refund(cents, once):
        return "ok"

    call, effects = {
        "header": (lambda cents, key: by_httpx(site.url, {"cents": cents}, {"Idempotency-Key": key}), []),
        "body": (
            lambda cents, key: by_httpx(site.url, {"cents": cents, "once": key}),
            [Effect("POST *", key="once")],
        ),
        "argument": (refund, [Effect(refund, key="once")]),
    }[place]
    tape.record(lambda: call(5, "first"), effects=effects)
    run = tape.replay(lambda: call(5, "second"), effects=effects)
    assert ([effect.key for effect in run.effects], run._journal.effects[0].call.change.arguments) == (
        ["second"],
        {"cents": 5},
    )
    assert "$.cents" in tape.miss(lambda: call(6, "first"), effects=effects)
