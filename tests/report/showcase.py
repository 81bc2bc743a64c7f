"""A project with one of everything that the viewer shows. With BROKEN set, its tests fail in every way."""

import json
import re

from tests.support.cli import KEY, Project
from tests.support.provider import last_user_text, say, tool_results
from tests.support.server import Server

PASSWORD = "correct-horse-battery-staple-and-more"
"""A secret that only a test's own marker names."""

AGENT = """
import json, os, pathlib, urllib.request

BROKEN = bool(os.environ.get("BROKEN"))

def get_order(order):
    return {"order": order, "item": "teapot", "total": 40, "damaged": True}

def refund(order, amount):
    return f"Refunded ${amount} for {order}"

def edit(path):
    file = pathlib.Path(os.environ["HARNESS_SCRATCH"], path)
    file.write_text(file.read_text().replace("price - tax", "price + tax  # <b>not bold</b>"))
    return "Edited."

def complete(messages):
    body = json.dumps({"model": "scripted", "messages": messages}).encode()
    headers = {"content-type": "application/json", "authorization": "Bearer " + os.environ["OPENAI_API_KEY"]}
    request = urllib.request.Request(os.environ["MODEL_URL"] + "/v1/chat/completions", body, headers)
    with urllib.request.urlopen(request, timeout=60) as reply:
        return json.load(reply)["choices"][0]["message"]

def use(name, arguments):
    try:
        return globals()[name](**arguments)
    except TimeoutError:
        if BROKEN:  # A blind retry, which may refund twice.
            return globals()[name](**arguments)
        raise

def ask(question, tone="politely", messages=None):
    messages = messages if messages is not None else []
    if not messages:
        messages.append({"role": "system", "content": f"You work in a tea shop. Answer {tone}."})
    messages.append({"role": "user", "content": question})
    while True:
        messages.append(message := complete(messages))
        if not message.get("tool_calls"):
            return message["content"]
        for call in message["tool_calls"]:
            result = use(call["function"]["name"], json.loads(call["function"]["arguments"]))
            messages.append({"role": "tool", "tool_call_id": call["id"], "content": json.dumps(result)})

def settle():
    return ask("Refund order A3")

def judge(prompt):
    return complete([{"role": "user", "content": prompt}])["content"]
"""
TESTS = f"""
import os, pytest
from shop import BROKEN, ask, edit, get_order, judge, refund, settle

pytestmark = pytest.mark.replay("refund", reads=[get_order], effects=[refund, edit])
secret = pytest.mark.replay(redact=["{PASSWORD}"])

@pytest.fixture
def database():
    assert not BROKEN, "the database refused {PASSWORD}"

@pytest.fixture
def cleanup():
    yield
    assert not BROKEN, "the cleanup failed for {PASSWORD}"

def test_within_budget(replay):
    replay.run(settle).expect.spend_under(0.012)

def test_expect(replay):
    replay.run(settle).expect.called(refund, times=2 if BROKEN else 1)

def test_assert(replay):
    run = replay.run(settle)
    assert run.output == ("Use the key {KEY} at the till" if BROKEN else run.output)

def test_before_its_run(replay):
    assert not BROKEN, "there is no order to refund"
    replay.run(settle)

@secret
def test_setup(database, replay):
    replay.run(settle)

@secret
def test_teardown(cleanup, replay):
    replay.run(settle)

def test_miss(replay):
    replay.run(lambda: ask("Refund order A3", "rudely" if BROKEN else "politely"))

def test_ceiling(replay):
    replay.run(settle, max_calls=3 if BROKEN else 50)

def test_plain():
    assert not BROKEN, "{PASSWORD}"

@pytest.mark.skip(reason="not today")
def test_skipped(replay):
    pass

def test_restart(replay):
    replay.run(settle, faults=["crash:after@get_order#1"], resume=settle)

@pytest.mark.sweep(faults=["lost_reply", "tool_error", "denied", "status:500"])
def test_every_fault(replay):
    replay.run(settle)

@pytest.mark.sweep(faults=["timeout@get_order#1"])
@pytest.mark.parametrize("shop", ["the_shop_on_the_high_street", "the_shop_at_the_railway_station", "online"])
def test_own_check_under_faults(replay, shop):
    run = replay.run(settle)
    if BROKEN and shop == "online" and any(step.fault for step in run.exchanges):
        run.expect.never_called(refund)

@pytest.mark.replay("chat")
def test_chat(replay):
    history = []
    with replay.conversation() as chat:
        chat.turn(lambda: ask("Do you sell teapots?", messages=history))
        chat.turn(lambda: ask("Refund order A3", messages=history))

@pytest.mark.replay("edit")
def test_workspace(replay):
    (replay.scratch / "till.py").write_text("def total(price, tax):\\n    return price - tax\\n")
    replay.run(lambda: ask("Fix till.py"), watch=[replay.scratch])

@pytest.mark.replay("case")
@pytest.mark.dataset("cases.csv", min_score=0.9 if BROKEN else 0.7, by="topic")
def test_answers(replay, case):
    replay.run(lambda: ask(case["input"])).expect.judged("It mentions " + case["word"], ask=judge)
"""
CASES = """\
id,topic,input,word
teapots,stock,Do you sell teapots?,teapots
matcha,stock,Do you sell matcha?,matcha
sunday,hours,Are you open on Sunday?,Sunday
closing,hours,When do you close?,six
"""


def shopkeeper(seen):
    """The scripted model."""
    text, done = last_user_text(seen), len(tool_results(seen))
    if rubric := re.search(r"Rubric:\nIt mentions (\w+)\n\nThe output is .*\n(.*)\n", text):
        has = rubric[1] in rubric[2]
        reason = f"The answer {'mentions' if has else 'never mentions'} {rubric[1]}."
        return say(seen, json.dumps({"reason": reason, "pass": has}))
    if text.startswith("Fix"):
        return say(seen, "The tax is added now.") if done else say(seen, "", [("edit", {"path": "till.py"})])
    if not text.startswith("Refund"):
        return say(seen, f"Thank you for asking “{text}” The answer is yes.")
    if done == 0:
        return say(seen, "I will look at the order.", [("get_order", {"order": "A3"})])
    if done == 1:
        return say(seen, "The teapot arrived damaged.", [("refund", {"order": "A3", "amount": 40})])
    return say(seen, "I have refunded $40 for order A3.")


def data(path):
    """Return the data of a page."""
    return json.loads(re.search('type="application/json">(.*?)</script>', path.read_text("utf-8"))[1])


def build(folder):
    """Write green.html and red.html with --harness-report, and view.html with `harness view` after both."""
    with Server(shopkeeper) as server:
        project = Project(folder, server)
        project.write("shop.py", AGENT)
        project.write("test_shop.py", TESTS)
        project.write("cases.csv", CASES)
        project.pytest(
            "--harness-record=all", "-k", "budget or chat or workspace or answers", key=True
        ).exits(0)
        project.green = project.pytest("--harness-report=green.html").exits(0)
        project.red = project.pytest("--harness-report=red.html", env={"BROKEN": "1"}).exits(1)
    project.harness("view", "-o", "view.html").exits(0)
    return project
