"""show and verify, on good files and bad."""

import json
import urllib.request

import pytest

import harness
from tests.support.cli import agent
from tests.support.provider import say

FIELDS = [
    "index",
    "kind",
    "target",
    "http_status",
    "model",
    "input_tokens",
    "cache_read_tokens",
    "cache_write_tokens",
    "output_tokens",
    "tool_calls",
    "sub_calls",
    "cost_usd",
]
HEADER = {
    "type": "cassette",
    "version": 1,
    "recorded_at": "2025-01-01T00:00:00Z",
    "harness": "0.1",
    "task": "t",
}
PAGE = {"type": "http", "request": {"method": "GET", "url": "http://a.test/"}, "reply": {"status": 200}}
GOOD = "".join(
    json.dumps(line) + "\n"
    for line in (HEADER, {**PAGE, "index": 0}, {**PAGE, "index": 1}, {"type": "outcome", "exchanges": 2})
)
LINES = GOOD.splitlines(keepends=True)


def look_up(order):
    return {"order": order}


def test_show_json_has_the_promised_fields(cli, model):
    def respond(seen):
        if seen.method == "GET":
            return "a page"
        return say(seen, calls=[("look_up", {"order": "A3"})], usage=seen.json["model"] == "scripted")

    def task():
        for name in ("scripted", "silent"):
            body = json.dumps({"model": name, "messages": [{"role": "user", "content": "hi"}]}).encode()
            urllib.request.urlopen(f"{model.url}/v1/chat/completions", body).read()
        urllib.request.urlopen(f"{model.url}/page").read()
        look_up("A3")

    model.respond = respond
    with harness.Replay("demo", record="all", reads=[look_up]) as replay:
        run = replay.run(task)
    shown = json.loads(cli("show", "demo", "--json").exits(0).out)
    assert [[one[name] for name in FIELDS] for one in shown["exchanges"]] == [
        [0, "model", "model", 200, "scripted", 100, None, None, 20, ["look_up"], [], 0.002],
        [1, "model", "model", 200, "silent", None, None, None, None, ["look_up"], [], None],
        [2, "http", f"GET {model.url}/page", 200, None, None, None, None, None, [], [], 0],
        [3, "function", "look_up", None, None, None, None, None, None, [], [], 0],
    ]
    totals = shown["totals"]
    assert (totals["exchanges"], totals["input_tokens"], totals["cost_usd"]) == (4, None, None)
    of_journal = json.loads(cli("show", run.journal_path, "--json").exits(0).out)
    assert (of_journal["exchanges"], of_journal["totals"]) == (shown["exchanges"], totals)


def test_recorded_text_cannot_steer_the_terminal(cli, model):
    model.respond = lambda seen: say(seen, "\x1b]0;title\x07\x9b2J\rdone")
    cli("record", "demo", "--note", "\x1b[2J", "--", *agent("one")).exits(0)
    out = cli("show", "demo").exits(0).out
    assert "title" in out and "1 exchange, 100 input and 20 output tokens, $0.002" in out
    assert not set(out) & set("\x1b\x07\x9b\r")


BAD = {
    "empty": ("", 1, "empty"),
    "cut in a line": (GOOD[: GOOD.rindex("reply")], 3, "cut off"),
    "cut between lines": ("".join(LINES[:3]), 3, "cut off"),
    "merge markers": (f"{LINES[0]}<<<<<<< HEAD\n{LINES[1]}=======\n>>>>>>> other\n", 2, "merge conflict"),
    "LFS pointer": ("version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n", 1, "git lfs pull"),
    "newer version": (GOOD.replace('"version": 1', '"version": 3, "new": 1'), 1, "Upgrade"),
    "line deleted": ("".join(LINES[:2] + LINES[3:]), 3, "counts 2 exchanges"),
    "line doubled": ("".join(LINES[:2] + LINES[1:]), 3, "expected exchange 1, but found exchange 0"),
    "two in one": (GOOD * 2, 5, "does not belong"),
    "bad field": (GOOD.replace("200", '"fine"'), 2, "reply.status"),
    "bad base": (GOOD.replace('"method"', '"base": 7, "method"'), 2, "exchange 7"),
    "bad URL": (GOOD.replace("a.test", "["), 2, "URL"),
    "other JSON": ('{"prompt": "hi"}\n', 1, "not the header of a cassette"),
    "not text": (LINES[0] + "\xff\xfe\xfd\n", 2, "not UTF-8"),
}


@pytest.mark.parametrize("name", BAD)
def test_a_bad_file_exits_with_2_and_names_the_line_and_the_cause(cli, project, name):
    text, line, cause = BAD[name]
    path = project / "bad.jsonl"
    path.write_bytes(text.encode("latin-1"))
    for command in ("show bad.jsonl", "verify bad.jsonl", "replay bad.jsonl -- touch ran"):
        cli(*command.split()).refuses(f"bad.jsonl, line {line}: ", cause)
    cli("record", "bad.jsonl", "--record=missing", "--", "touch", "ran").refuses(cause)
    assert path.read_bytes() == text.encode("latin-1")
    assert not (project / "ran").exists()


def test_a_damaged_cassette_can_be_recorded_again(cli, project):
    project.write("cassettes/demo.jsonl", f"<<<<<<< HEAD\n{GOOD}=======\n{GOOD}>>>>>>> other\n")
    cli("record", "demo", "--", *agent("one")).exits(0)
    assert cli("verify", "demo").exits(0).out == "cassettes/demo.jsonl: ok, 1 exchange\n"


def test_a_file_reads_the_same_however_an_editor_saved_it(cli, demo):
    clean, expected = demo.read_text(), cli("show", "demo", "--json").exits(0).out
    for text, encoding in [
        (clean.replace("\n", "\r\n"), "utf-8"),
        (clean.replace("\n", "\r"), "utf-8"),
        (clean.rstrip(), "utf-8"),
        (clean, "utf-16"),
        ("\r\n" + clean.replace("\n", " \r\n\r\n"), "utf-8-sig"),
    ]:
        demo.write_bytes(text.encode(encoding))
        assert cli("show", "demo", "--json").exits(0).out == expected
    assert cli("replay", "demo", "--", *agent("one", "two", "three")).exits(0).out == "ONE\nTWO\nTHREE\n"


def test_verify_goes_on_past_a_bad_file(cli, project):
    for name, text in {"a": "", "deep/b": GOOD, "c": LINES[0]}.items():
        project.write(f"cassettes/{name}.jsonl", text)
    done = cli("verify", "cassettes").exits(2)
    assert done.out == "cassettes/deep/b.jsonl: ok, 2 exchanges\n"
    assert [line.split(",")[0] for line in done.err.splitlines()] == [
        "harness: cassettes/a.jsonl",
        "harness: cassettes/c.jsonl",
    ]


def test_verifying_nothing_is_no_pass(cli, project):
    (project / "cassettes").mkdir()
    cli("verify", "cassettes").refuses("nothing was verified")
    cli("verify", "gone").refuses("There is no file at gone or cassettes/gone.jsonl")


def test_schema_prints_the_schema(cli):
    from harness.store.json_schema import json_schema

    assert json.loads(cli("schema").exits(0).out) == json_schema()
