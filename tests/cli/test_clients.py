"""Real clients over TLS, each recorded and then replayed with the server gone."""

import json
import shutil
import sys

import pytest

from tests.support.cli import KEY, Project, shout
from tests.support.server import Server

OPENAI = """
import os, openai

chat = openai.OpenAI(base_url=os.environ["MODEL_URL"] + "/v1").chat.completions
ask = dict(model="scripted", messages=[{"role": "user", "content": "hello there"}])
print(chat.create(**ask).choices[0].message.content)
chunks = chat.create(**ask, stream=True, stream_options={"include_usage": True})
print("|".join(filter(None, (chunk.choices[0].delta.content for chunk in chunks if chunk.choices))))
"""
ANTHROPIC = """
import os, anthropic

messages = anthropic.Anthropic(base_url=os.environ["MODEL_URL"]).messages
ask = dict(model="scripted", max_tokens=50, messages=[{"role": "user", "content": "hello there"}])
print(messages.create(**ask).content[0].text)
with messages.stream(**ask) as stream:
    print("|".join(stream.text_stream))
"""


@pytest.fixture
def model(tmp_path):
    import trustme

    authority = trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "authority.pem")
    with Server(shout, authority.issue_cert("127.0.0.1")) as server:
        yield server


def round_trip(project: Project, model, command):
    trust = {"SSL_CERT_FILE": str(project / "authority.pem")}
    recorded = project.record("demo", command, env=trust).exits(0)
    assert all(KEY in str(seen.headers) for seen in model.seen)
    model.close()
    replayed = project.replay("demo", command).exits(0)
    assert replayed.out == recorded.out
    assert project.holds(KEY) == []
    return replayed


@pytest.mark.slow
@pytest.mark.parametrize("script", [OPENAI, ANTHROPIC], ids=["openai", "anthropic"])
def test_an_sdk(project, model, script):
    project.write("sdk_agent.py", script)
    replayed = round_trip(project, model, [sys.executable, "sdk_agent.py"])
    assert replayed.out == "HELLO THERE\nHELL|O TH|ERE\n"
    assert "2 model calls, 0 tool calls, 240 tokens: would-be spend $0.004, billed $0.00" in replayed.err


@pytest.mark.skipif(not shutil.which("curl"), reason="curl is not installed")
def test_curl(project, model):
    project.write(
        "ask.json", json.dumps({"model": "scripted", "messages": [{"role": "user", "content": "hi"}]})
    )
    curl = (
        'curl -sS --fail -H "Authorization: Bearer $OPENAI_API_KEY" -H "Content-Type: application/json" '
        '-d @ask.json "$MODEL_URL/v1/chat/completions"'
    )
    replayed = round_trip(project, model, ["sh", "-c", curl])
    assert json.loads(replayed.out)["choices"][0]["message"]["content"] == "HI"
