"""Files that the real vcrpy records, replayed, swept, imported and exported."""

import json
from dataclasses import dataclass
from decimal import Decimal

import pytest
import requests

import harness
from harness.store import cassettes
from tests.conftest import CHECKOUT
from tests.support.cli import KEY, Project, agent, shout
from tests.support.inspected import inspected
from tests.support.provider import last_user_text, say, tool_results
from tests.support.server import Answer


@pytest.fixture
def taped(tmp_path):
    """Records with vcrpy, and gives the file."""

    def record(work, name="c.yaml", **options):
        import vcr

        with vcr.use_cassette(str(tmp_path / name), **options):
            work()
        return tmp_path / name

    return record


def replayed(path, work, **options):
    with inspected(path, **options) as replay:
        return replay.run(work)


def asking(server, text="hello", model="gpt-4o", **more):
    body = {"model": model, "messages": [{"role": "user", "content": text}]}
    url = server.url + "/v1/chat/completions"
    return lambda: requests.post(url, json=body, **more).json()["choices"][0]["message"]["content"]


@pytest.mark.parametrize("serializer", ["yaml", "json"])
def test_a_file_replays_as_it_is_and_has_a_spend(serve, taped, serializer):
    server = serve(shout)
    path = taped(asking(server), f"c.{serializer}", serializer=serializer)
    run = replayed(path, asking(server))
    assert (run.output, run.evidence, len(server.seen)) == ("HELLO", "recorded", 1)
    assert run.spend == Decimal("0.00045")  # 100 tokens at $2.50 and 20 at $10 a million.
    with pytest.raises(harness.CheckFailed):
        run.expect.spend_under(0.0004)
    with pytest.raises(harness.Mismatch, match="harness import"):
        replayed(path, asking(server, "goodbye"))


def test_an_unknown_price_is_not_free(serve, taped):
    work = asking(serve(shout), model="my-own")
    path = taped(work)
    with pytest.raises(harness.CheckFailed, match="my-own"):
        replayed(path, work).expect.spend_under(1)
    assert replayed(path, work, prices={"my-own": {"input": 10, "output": 50}}).spend == Decimal("0.002")


@pytest.mark.parametrize("replacement", [None, "REDACTED"])
@pytest.mark.parametrize("how", ["json", "data", "files"])
def test_filtered_credentials_match_and_other_fields_still_count(serve, taped, how, replacement):
    server = serve(lambda seen: "found")

    def search(text):
        fields = {"api_key": KEY, "client_secret": "another-0-made-up-one", "q": text}
        fields = {name: (None, value) for name, value in fields.items()} if how == "files" else fields
        return lambda: requests.post(server.url, params={"key": KEY, "page": 2}, **{how: fields}).text

    path = taped(
        search("cats"),
        filter_headers=["content-type"] * (how == "data"),
        filter_query_parameters=[("key", replacement)],
        filter_post_data_parameters=[("api_key", replacement), ("client_secret", replacement)],
    )
    assert KEY not in path.read_text()
    assert replayed(path, search("cats")).output == "found"
    with pytest.raises(harness.Mismatch, match="dogs"):
        replayed(path, search("dogs"))


def test_a_key_that_is_no_credential_still_counts(serve, taped):
    server = serve(lambda seen: "value")
    path = taped(lambda: requests.get(server.url, params={"key": "colour"}))
    with pytest.raises(harness.Mismatch):
        replayed(path, lambda: requests.get(server.url, params={"key": "size"}))


def test_a_filtered_body_is_served_only_as_stale_evidence(serve, taped):
    def blank(request):
        request.body, request.headers = None, {}
        return request

    server = serve(lambda seen: say(seen, "HELLO"))
    body = {"model": "claude-sonnet-4-5", "messages": []}

    def work():
        return requests.post(server.url + "/v1/messages", json=body).json()["content"][0]["text"]

    path = taped(work, before_record_request=blank)
    with pytest.raises(harness.Mismatch, match='match="relaxed"'):
        replayed(path, work)
    run = replayed(path, work, match="relaxed")
    assert (run.output, run.evidence, run.spend) == ("HELLO", "stale", Decimal("0.0006"))


@pytest.mark.parametrize("record", ["all", "missing"])
def test_recording_never_writes_to_the_file(serve, taped, record):
    server = serve(shout)
    path = taped(asking(server))
    before = path.read_bytes()
    with pytest.raises(harness.HarnessError, match="harness import"):
        replayed(path, asking(server, "goodbye"), record=record)
    assert (path.read_bytes(), len(server.seen), list(path.parent.glob("*.draft*"))) == (before, 1, [])


@dataclass
class Order:
    name: str
    total: float


RAN = []


def get_order(name: str, full: bool = True) -> Order:
    RAN.append(name)
    return Order(name, 12.0)


def refund(name: str, amount: float):
    RAN.append(requests.post(SHOP[-1] + "/refunds", json={"name": name}).text)
    return {"refunded": amount}


SHOP = []


def clerk(seen):
    if seen.path == "/refunds":
        return "done"
    results = tool_results(seen)
    if any("failed" in result for result in results[-1:]):
        return say(seen, "It failed.")
    turns = [[("get_order", {"name": "A1"}), ("get_order", {"name": "A3"})], [], [("refund", REFUND)]]
    return say(seen, calls=turns[len(results)]) if len(results) < 3 else say(seen, "Refunded A3.")


REFUND = {"name": "A3", "amount": 12}


def shopping(server, retries=0, tools=()):
    SHOP.append(server.url)

    def use(call):
        tool, arguments = {**globals(), **dict(tools)}[call["name"]], json.loads(call["arguments"])
        for _ in range(retries):
            try:
                return tool(**arguments)
            except OSError:
                continue
        return tool(**arguments)

    def work():
        messages = [{"role": "user", "content": "Refund the damaged order"}]
        while True:
            body = {"model": "gpt-4o", "messages": messages}
            reply = requests.post(server.url + "/v1/chat/completions", json=body, timeout=60)
            reply.raise_for_status()
            messages.append(message := reply.json()["choices"][0]["message"])
            if not message.get("tool_calls"):
                return message["content"]
            for call in message["tool_calls"]:
                content = json.dumps(use(call["function"]), default=vars)
                messages.append({"role": "tool", "tool_call_id": call["id"], "content": content})

    return work


def test_declared_tools_are_answered_from_later_requests(serve, taped):
    work = shopping(serve(clerk))
    path = taped(work)
    RAN.clear()
    run = replayed(path, work, reads=[get_order], effects=[refund])
    run.expect.completed().found(["A3"]).called(get_order, times=2).called(refund, times=1)
    assert (RAN, len(run.effects)) == ([], 1)


def test_live_tools_really_run_and_their_http_is_replayed(serve, taped):
    server = serve(clerk)
    path = taped(shopping(server))
    RAN.clear()
    server.close()
    assert replayed(path, shopping(server), live=[get_order, refund]).output == "Refunded A3."
    assert RAN == ["A1", "A3", "done"]


SWEEP = """
import pytest
from types import SimpleNamespace
from tests.store.vcrpy.test_replaying import get_order, refund, shopping

@pytest.mark.sweep
@pytest.mark.replay("c.yaml", {options})
def test_it(replay):
    replay.run(shopping(SimpleNamespace(url="{url}"), {retries}))
"""


@pytest.mark.slow
def test_a_sweep_catches_a_blind_retry_and_passes_its_twin(serve, taped, tmp_path):
    server = serve(clerk)
    before = taped(shopping(server)).read_bytes()
    server.close()
    project = Project(tmp_path)
    declared = 'reads=[get_order], effects=[refund], faults=["lost_reply", "tool_error"]'
    for name, options, retries in (
        ("sound", declared, 0),
        ("blind", declared, 1),
        ("unseen", "faults=['timeout']", 0),
    ):
        project.write(f"test_{name}.py", SWEEP.format(options=options, url=server.url, retries=retries))
    out = (
        project.pytest("-v", "--tb=short", "--harness-update", env={"PYTHONPATH": str(CHECKOUT)}).exits(1).out
    )
    assert "test_sound.py::test_it[clean] PASSED" in out
    assert "test_sound.py::test_it[lost_reply@refund#1] PASSED" in out
    assert "FAILED test_sound.py" not in out
    assert "test_blind.py::test_it[lost_reply@refund#1] FAILED" in out
    assert "no_duplicate_effects" in out
    assert "test_unseen.py::test_it[clean] PASSED" in out  # Its tools run, and stay inside the process.
    assert (tmp_path / "c.yaml").read_bytes() == before


@pytest.mark.slow
def test_the_commands_take_a_file_as_it_is(serve, taped, tmp_path):
    server = serve(shout)
    project = Project(tmp_path, server)
    work = asking(server, model="scripted", headers={"authorization": f"Bearer {KEY}"})
    assert KEY in taped(work).read_text()
    assert project.replay("c.yaml", agent("hello")).exits(0).out == "HELLO\n"
    swept = project.harness("sweep", "c.yaml", "--json", "--fault", "status:500", "--", *agent("hello"))
    verdicts = {scenario["id"]: scenario["verdict"] for scenario in json.loads(swept.out)["scenarios"]}
    assert verdicts["clean"] == "pass"
    assert verdicts["status:500@model#1"] == "inconclusive"  # It prints "swallowed", and exits with 0.
    assert project.shown("c.yaml")["totals"]["cost_usd"] == 0.002
    assert project.harness("verify", ".").exits(0).out == "c.yaml: ok, 1 exchange (a vcrpy file)\n"
    project.harness("import", "c.yaml", "-o", "c.yaml").refuses("never writes")
    project.harness("import", "c.yaml", "-o", "mine").exits(0)
    assert project.holds(KEY) == [tmp_path / "c.yaml"]
    project.harness("export", "mine", "-o", "c.yaml").refuses("exists", "--force")


@pytest.mark.slow
def test_a_file_is_forked_as_it_is_and_has_no_output_to_compare(serve, taped, tmp_path):
    server = serve(shout)
    project = Project(tmp_path, server)
    before = taped(asking(server, model="scripted")).read_bytes()
    project.harness(
        "fork", "c.yaml", "--at", "1", "-o", "new", "--", *agent("hello", "more"), key=True
    ).exits(0)
    assert (len(server.seen), (tmp_path / "c.yaml").read_bytes()) == (2, before)
    assert "has no output to compare" in project.harness("diff", "c.yaml", "new").out


def test_a_python_object_tag_exits_with_2(tmp_path):
    project = Project(tmp_path)
    project.write("c.yaml", "interactions: !!python/object/apply:os.mkdir [ran]")
    project.harness("import", "c.yaml", "-o", "mine").refuses("c.yaml, line 1", "Python object tag")
    assert not (tmp_path / "ran").exists()
    assert project.cassettes() == []


def test_vcrpy_replays_what_is_exported(serve, tape, tmp_path):
    import vcr

    data = bytes(range(256))
    server = serve(
        lambda seen: Answer(stream=[b"data: 1\n\n", b"data: 2\n\n"]) if seen.path == "/s" else data
    )

    def work():
        sent = [
            {"json": {"b": 1, "a": "é"}},
            {"data": {"q": ["1", "2"]}},
            {"data": data},
            {"files": {"f": data}},
        ]
        replies = [requests.post(f"{server.url}/{at}", **arguments) for at, arguments in enumerate(sent)]
        return [
            get_order("A1").name,
            *(reply.content for reply in (*replies, requests.get(server.url + "/s"))),
        ]

    recorded = tape.record(work, reads=[get_order]).output
    server.close()
    project = Project(tmp_path)
    assert "left out 1 exchange" in project.harness("export", tape.path, "-o", "out.yaml").exits(0).err
    project.harness("export", tape.path, "-o", "out.json").refuses("binary")
    with vcr.use_cassette(str(tmp_path / "out.yaml"), record_mode="none") as cassette:
        assert work() == recorded
        assert cassette.all_played
    assert replayed(tmp_path / "out.yaml", work).output == recorded  # This matches the bodies too.


def test_an_imported_file_takes_a_branch_after_a_fault_on_an_answered_tool(serve, taped, tape):
    def careful(name, amount):
        try:
            return refund(name, amount)
        except OSError:
            return "failed"

    work = shopping(server := serve(clerk), tools={"refund": careful})
    cassettes.save(tape.path, cassettes.load(taped(work)))
    for record in ("branches", "none"):
        with harness.Replay(tape.path, reads=[get_order], effects=[refund], record=record) as replay:
            run = replay.run(work, faults=["timeout@refund"])
        server.close()
    assert (run.output, run.evidence) == ("It failed.", "recorded")


def test_a_password_is_kept_in_a_reply_only_if_the_prompt_shows_it(serve, taped):
    calls = {"use mellon": "mellon", "guess": "friend"}
    server = serve(lambda seen: say(seen, calls=[("enter", {"password": calls[last_user_text(seen)]})]))
    shown, hidden = cassettes.load(taped(lambda: [asking(server, text)() for text in calls])).trunk
    assert b"mellon" in shown.reply.body
    assert b"friend" not in hidden.reply.body
