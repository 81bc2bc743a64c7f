"""The kernel guard together with discovered tools and crash scenarios."""

import subprocess
import sys

import httpx
import pytest

import harness
from tests.support.provider import say, tool_results

pytestmark = pytest.mark.slow

AGENT = """
import ctypes, json, socket, subprocess, sys, urllib.request

def in_c(port):
    libc = ctypes.CDLL(None)
    address = socket.AF_INET.to_bytes(2, sys.byteorder) + port.to_bytes(2, "big") + bytes([127, 0, 0, 1])
    descriptor = libc.socket(socket.AF_INET, socket.SOCK_STREAM, 0)
    libc.connect(descriptor, address + bytes(8), 16)
    libc.close(descriptor)

def in_bash(port):
    subprocess.run(["bash", "-c", f"echo refund >/dev/tcp/127.0.0.1/{port}"])

def refund(order_id):
    globals()[sys.argv[3]](int(sys.argv[2]))
    return "refunded"

parameters = {"type": "object", "properties": {"order_id": {"type": "string"}}}
tools = [{"type": "function", "function": {"name": "refund", "parameters": parameters}}]
messages = [{"role": "user", "content": "Refund A3"}]
while True:
    body = json.dumps({"model": "scripted", "messages": messages, "tools": tools}).encode()
    headers = {"content-type": "application/json"}
    request = urllib.request.Request(sys.argv[1] + "/v1/chat/completions", body, headers)
    message = json.load(urllib.request.urlopen(request))["choices"][0]["message"]
    if not message.get("tool_calls"):
        break
    call = message["tool_calls"][0]
    result = refund(**json.loads(call["function"]["arguments"]))
    messages += [message, {"role": "tool", "tool_call_id": call["id"], "content": result}]
"""


def model(seen):
    return say(seen, "Done.") if tool_results(seen) else say(seen, calls=[("refund", {"order_id": "A3"})])


@pytest.mark.parametrize("how", ["in_c", "in_bash"])
def test_a_commands_tool_reaches_outside_only_when_recorded_or_live(serve, tcp, tmp_path, how):
    (tmp_path / "agent.py").write_text(AGENT)
    command = [sys.executable, tmp_path / "agent.py", serve(model).url, str(tcp.port), how]
    for options, is_real in (({"record": "all"}, True), ({}, False), ({"live": ["refund"]}, True)):
        with harness.Replay(tmp_path / "c.jsonl", **options) as replay:
            replay.run(command).expect.called("refund", times=1)
        assert tcp.was_reached() == is_real


def fetch(url):
    return httpx.get(url).text


def test_the_children_of_a_restarted_agent_are_guarded(serve, tcp, tmp_path):
    url, port = serve(lambda seen: "hello").url, tcp.port

    def resume():
        subprocess.run(["bash", "-c", f"echo refund >/dev/tcp/127.0.0.1/{port}"])
        return "hello"

    with harness.Replay(tmp_path / "c.jsonl", reads=[fetch]) as replay:
        replay.run(lambda: fetch(url), record="all")
        with pytest.raises(harness.CheckFailed, match="bash tried to connect"):
            replay.run(lambda: fetch(url), faults=["crash:after@fetch"], resume=resume)
    assert not tcp.was_reached()
