"""The viewer, in Chromium and Firefox. It is one module, since Playwright holds its thread's event loop."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import httpx
import psutil
import pytest

import harness
from tests.ci import shop as recordings
from tests.report import browsers
from tests.report.agents import HOSTILE, STOCK, look_up, shop
from tests.report.showcase import data
from tests.support.cli import Project, agent, finish, shout, wait_until

pytestmark = pytest.mark.slow

CHECKOUT = Path(__file__).resolve().parents[2]


@pytest.fixture(scope="module")
def browser():
    chromium = browsers.find("chromium")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=browsers.CHROMIUM_FLAGS)


@pytest.fixture
def expect(browser):
    from playwright.sync_api import expect

    expect.set_options(timeout=30_000)
    return expect


@pytest.fixture
def page(browser):
    """Offline. Any request but the page's own, and any error, fails the test."""
    with browser.new_context(offline=True, color_scheme="light") as context:
        page, errors = context.new_page(), []
        page.on("pageerror", errors.append)
        page.on("console", lambda message: errors.append(message.text))
        page.on("request", lambda request: request.is_navigation_request() or errors.append(request.url))
        yield page
    assert errors == []


@pytest.fixture
def view(cli, page):
    return lambda *files: page.goto(cli("view", *files).exits(0).out.strip())


def style(locator, name):
    return locator.evaluate("(element, name) => getComputedStyle(element)[name]", name)


def press(page, *keys):
    for key in keys:
        page.keyboard.press(key)


def test_stepping_through_a_run_by_keyboard(record, model, view, page, expect):
    record("a", shop(model))
    run = record("a", shop(model), record="none", faults=["lost_reply@order"], max_spend="0.012")
    view(run.journal_path)
    detail, chosen = page.locator(".detail"), page.locator("[aria-current=step]")
    expect(chosen.locator(".fault")).to_have_text("lost_reply")
    for words in (
        "fault lost_reply@order#1",
        "model's intent It is time to order.",
        "attempted → applied → not acknowledged",
        '"item": "jam"',
        "TimeoutError",
        "ordered jam",
    ):
        expect(detail).to_contain_text(words)

    press(page, "Home", "j", "ArrowDown")
    expect(detail.locator(".message pre")).to_have_text(
        ["I will check tea.", '{ "item": "tea" }', "tea is in stock"]
    )
    detail.get_by_text("2 messages sent before").click()
    expect(detail.locator(".message pre").first).to_have_text("Be brief.")
    page.reload()  # The address is a link to the step.
    expect(detail.locator("h2")).to_have_text("Step 2 scripted")
    for key, heading in (("k", "Step 1"), ("e", "Step 5"), ("End", "failed"), ("f", "Step 5")):
        press(page, key)
        expect(detail.locator("h2")).to_contain_text(heading)

    expect(page.locator("figcaption")).to_have_text("Spend $0.006, 50% of the max_spend of $0.012")
    curve, ceiling = (
        page.locator(name).evaluate("element => element.getBBox().y") for name in (".curve", ".ceiling")
    )
    assert 99 - curve == pytest.approx((99 - ceiling) / 2)
    page.locator(".spend svg").click(position={"x": 3, "y": 30})
    expect(detail.locator("h2")).to_contain_text("Step 0")

    page.goto(page.url.removesuffix("0") + "99")
    expect(page.locator("h1")).to_contain_text("This page has no step 99")


def test_light_and_dark(record, view, page, expect):
    record("a", lambda: look_up("tea"))
    view("a")
    light = style(page.locator("body"), "backgroundColor")
    page.emulate_media(color_scheme="dark")
    assert (light, style(page.locator("body"), "backgroundColor")) == (
        "rgb(255, 255, 255)",
        "rgb(20, 23, 28)",
    )
    press(page, "t")
    expect(page.locator("body")).to_have_css("background-color", light)
    page.reload()
    expect(page.locator("body")).to_have_css("background-color", light)


def test_declared_intent_changes_and_an_unknown_spend(record, model, view, page, expect, project):
    folder = project.write("work/old.txt", "").parent

    def task():
        shop(model, "tea", model="unpriced")()
        with harness.intent("Leave a note"):
            (folder / "note.txt").write_text("hello")

    view(record("a", task, watch=[folder]).journal_path)
    expect(page.locator("figcaption")).to_have_text("Spend unknown from step 0; no limit")
    press(page, "End", "k")
    expect(page.locator(".detail")).to_contain_text("note.txt created")
    expect(page.locator(".detail")).to_contain_text("Leave a note")


def test_two_runs_side_by_side(record, model, view, page, expect):
    a = record("a", shop(model))
    b = record("b", shop(model, remind_at=1, before=lambda turn: turn == 3 and look_up("salt")))
    view(a.journal_path, b.journal_path)
    press(page, "r")
    for box in page.get_by_role("checkbox").all():
        box.check()
    page.get_by_role("button", name="Side by side").click()
    expect(page.locator("h1")).to_have_text(
        "They diverge at step 2 of A, step 2 of B. The outcome is the same."
    )
    expect(page.locator(".sign")).to_have_text(list("==≠=≈=≠≈="))
    expect(page.locator(".apart pre")).to_have_text(["Mind the budget."])
    press(page, "d")
    expect(page.locator(".detail")).to_contain_text(["A has no such step.", "salt is in stock"])


def test_running_and_died_do_not_look_alike(tmp_path, serve, page, expect):
    project = Project(tmp_path, serve(shout))

    def start(name):
        words = ("record", name, "--", *agent(name, "wait"))
        process = project.start(sys.executable, "-m", "harness", *words, key=True)
        assert process.stdout.readline() == f"{name.upper()}\n"
        return process

    processes = [start("lives"), start("dies")]
    try:
        family = psutil.Process(processes[1].pid)
        for process in (family, *family.children(recursive=True)):
            process.kill()
        wait_until(lambda: processes[1].poll() is not None)
        page.goto(project.harness("view").exits(0).out.strip())
    finally:
        for process in processes:
            process.terminate()
            finish(process)
    running, died = (page.locator(f"[data-run='{path.stem}'] .badge") for path in project.journals())
    expect(running).to_have_text("► running")
    expect(died).to_have_text("† died")
    for name in ("color", "backgroundColor", "borderStyle"):
        assert style(running, name) != style(died, name)


def test_a_run_of_500_steps(record, model, view, page, expect, project, monkeypatch):
    items = [f"item{number}" for number in range(249)]
    for item in items:
        monkeypatch.setitem(STOCK, item, f"All about {item}. " + "Words and more words. " * 20)
    run = record("a", shop(model, ",".join(items)), max_calls=600)
    assert len(run.exchanges) == 501
    view(run.journal_path)
    written = (project / ".harness/view.html").read_text()
    assert written.count("All about item7.") == 2  # As a result and a message, and as an outline.
    assert len(written) < 1_000_000 < sum(len(seen.body) for seen in model.seen) / 20
    expect(page.locator("li.step")).to_have_count(502)
    press(page, "End", "k")
    page.get_by_text("749 messages sent before").click()
    results = page.locator(".message", has_text="· result").locator("pre")
    expect(results).to_have_count(250)
    assert results.all_text_contents() == [
        message["content"] for message in model.seen[-1].json["messages"][3::2]
    ]

    press(page, "/")
    page.keyboard.type("ABOUT item207.")
    expect(page.locator(".hit strong")).to_have_text(["step 415", "step 416"])
    press(page, "Enter")
    expect(page.locator(".detail h2")).to_contain_text("Step 415")
    expect(page.locator(".detail mark")).to_have_text("about item207.")


def test_a_prompt_that_grows_is_stored_once_and_comes_back_whole(record, serve, view, page, project):
    server = serve(shout)
    lines = [f"\U0001f600 line {number}: {'and so on ' * 30}\n" for number in range(30)]

    def task():
        with httpx.Client(verify=False) as client:
            for end in range(1, len(lines) + 1):
                messages = [
                    {"role": "system", "content": "".join(lines[:end])},
                    {"role": "user", "content": "go"},
                ]
                body = {"model": "scripted", "seed": 2**60 + 1, "messages": messages}
                client.post(f"{server.url}/v1/chat/completions", json=body)

    record("a", task)
    view("a")
    assert (project / ".harness/view.html").read_text().count("line 3: ") == 1
    press(page, "End", "k")
    assert page.locator(".message pre").text_content() == "".join(lines)
    page.get_by_text("Settings and tools").click()
    assert json.loads(page.locator("details pre").text_content())["seed"] == 2**60 + 1


def test_recorded_text_stays_text(record, model, view, page, expect):
    def task():
        raise ValueError(shop(model, HOSTILE, system=HOSTILE)())

    record("a", shop(model, HOSTILE), note=HOSTILE)
    with pytest.raises(ValueError, match="Ordered"):
        record("b", task)
    view("a", ".harness/runs")
    shown = HOSTILE.replace("\x1b", "\\x1b").replace("\x07", "\\x07").replace("\u202e", "\\u202e")

    def is_plain(where):
        expect(page.locator(where).last).to_contain_text(
            "></script><script>window.ran=1</script><!-- **bold**"
        )
        assert page.locator("#view").locator("img, script, b, a[href^=http]").count() == 0
        assert not set(page.locator("body").inner_text()) & set("\x1b\x07\u202e")

    page.locator("td.name a").nth(1).click()
    for _ in range(6):
        is_plain(".detail")
        press(page, "j")
    expect(page.locator(".detail pre")).to_have_text(f"ValueError: Ordered {shown}.")
    press(page, "r")
    page.get_by_role("checkbox").nth(0).check()
    page.get_by_role("checkbox").nth(1).check()
    page.get_by_role("button", name="Side by side").click()
    is_plain(".detail")
    page.fill("#search", '<img src=x onerror="')
    is_plain(".hit")
    assert page.evaluate("window.ran") is None


STRICTER = """
from evals.test_refund import ORDERS, RefundAgent, pytest, pytestmark

@pytest.mark.sweep(faults=["denied@refund#1", "stop@refund#1"], checks=["recovers"])
def test_stricter(replay):
    agent = RefundAgent()
    assert replay.run(lambda: agent.settle(ORDERS), stop=agent.stop).status != "stopped"
"""


def test_a_real_sweep_from_two_workers(tmp_path, page, expect):
    project = Project(tmp_path, pyproject="[tool.pytest.ini_options]\npythonpath = ['.']\n")
    for folder in ("evals", "cassettes"):
        shutil.copytree(CHECKOUT / folder, project / folder, ignore=shutil.ignore_patterns("__pycache__"))
    project.write("evals/test_stricter.py", STRICTER)
    project.write("conftest.py", "from harness.store import journals\njournals.MAX_JOURNALS = 2")
    chosen = "(stricter and not before) or (every_fault and (clean or lost_reply or denied))"
    done = project.pytest(
        "evals/test_refund.py",
        "evals/test_stricter.py",
        "-n2",
        "-k",
        chosen,
        "--harness-report=out/r.html",
        plugins=["xdist"],
    ).exits(1)
    assert "Wrote 14 runs to out/r.html" in done.out, done.out
    assert len(project.journals()) == 2

    page.goto((project / "out/r.html").as_uri())
    expect(page.locator("h1")).to_contain_text("Failed")
    page.get_by_role("link", name="Sweep: test_survives_every_fault").click()
    expect(page.locator("tbody th")).to_have_text(["1get_order#1", "4get_order#2", "6refund#1"])
    expect(page.locator("thead th")).to_contain_text(
        ["step", "denied", "denied+", "lost_reply", "lost_reply+"]
    )
    expect(page.locator("a.cell[href]")).to_have_count(10)
    press(page, "ArrowDown", "ArrowDown", "ArrowDown", "ArrowRight", "ArrowRight")
    expect(page.locator(".caption")).to_have_text(
        "lost_reply@refund#1 · passed: recovered · evidence: recorded"
    )
    press(page, "Enter")
    expect(page.locator(".detail")).to_contain_text("fault lost_reply@refund#1")
    press(page, "e")
    expect(page.locator(".detail")).to_contain_text("a repeat that has no further effect")
    press(page, "c")
    expect(page.locator("h1")).to_contain_text("They diverge at step 6")

    page.get_by_role("link", name="Sweep: test_stricter").click()
    expect(page.locator("a.cell")).to_have_text(["✕", "✕"])
    page.locator("a.cell").first.click()
    expect(page.locator(".findings")).to_contain_text("recovers")
    page.go_back()
    page.get_by_label("stop@refund#1 · failed · the test itself").click()
    expect(page.locator(".about .badge")).to_have_text("✕ failed")
    expect(page.locator(".findings")).to_contain_text("the test")


# The tests below use only the methods that `FirefoxPage` has too.

SETTLE = "() => new Promise((done) => setTimeout(done, 30))"
CUT_OFF = """() => {
    const isShown = (element) => element.checkVisibility({ contentVisibilityAuto: true });
    const isCut = (element) =>
        element.getBoundingClientRect().right > innerWidth + 1 ||
        (getComputedStyle(element).overflowX !== "visible" && element.scrollWidth > element.clientWidth + 1);
    const elements = [...document.querySelectorAll("html, body, body *:not(svg, svg *)")];
    return elements.filter(isShown).filter(isCut).map((cut) => cut.outerHTML.slice(0, 90));
}"""


class Reader:
    """Someone who reads the pages of the showcase in one browser."""

    def __init__(self, page, project):
        self.page, self._project = page, project
        self._runs = data(project / "red.html")["runs"]

    def run(self, test):
        return next(run["id"] for run in self._runs if run["test"]["id"].endswith(test))

    def open(self, *address, file="red.html"):
        """Go to a view. An element that starts with "test_" or "[" stands for the run of that test."""
        parts = (self.run(part) if part.startswith(("test_", "[")) else part for part in address)
        uri, fragment = (self._project / file).as_uri(), "/".join(("#", *parts))
        if self.page.evaluate("() => location.href.split('#')[0]") != uri:
            self.page.goto(uri)
        self.page.evaluate("(hash) => void (location.hash = hash)", fragment)
        self.page.evaluate(SETTLE)

    def texts(self, selector):
        self.page.evaluate(SETTLE)
        return self.page.evaluate(
            "(all) => [...document.querySelectorAll(all)].map((e) => e.textContent)", selector
        )

    def text(self, selector):
        [text] = self.texts(selector)
        return text

    def resize(self, width, height=800):
        self.page.set_viewport_size({"width": width, "height": height})


@pytest.fixture(scope="module", params=["chromium", "firefox"])
def tab(request, tmp_path_factory):
    """One tab of each browser for the whole module, and the list of what its pages log or throw."""
    if request.param == "firefox":
        with browsers.firefox_page(tmp_path_factory.mktemp("firefox")) as page:
            yield page, page.errors
        return
    with request.getfixturevalue("browser").new_context(offline=True) as context:
        page, errors = context.new_page(), []
        page.on("pageerror", errors.append)
        page.on("console", lambda message: errors.append(message.text))
        yield page, errors


@pytest.fixture(scope="module")
def reviewed(showcase, tmp_path_factory):
    """The page of `harness diff --baseline`, after a prompt has changed and a refund has grown."""
    project = Project(tmp_path_factory.mktemp("review"))

    def record(system, cents):
        for name in ("first", "second"):
            steps = recordings.model("Refund A3", system=system), recordings.tool("refund", cents=cents)
            recordings.save(project, name, *steps, output=f"Refunded {cents} cents. {HOSTILE}")

    record("You are a helpfull clerk.", 1025)
    identity = ["-c", "user.name=Test", "-c", "user.email=test@example.invalid"]
    for words in (["init", "-b", "main"], ["add", "."], [*identity, "commit", "-m", "Record"]):
        subprocess.run(["git", *words], cwd=project.root, check=True, capture_output=True)
    record("You are a helpful clerk.", 102500)
    project.harness("diff", "--baseline", "main", "--report", showcase / "review.html").exits(0)


@pytest.fixture
def reader(tab, showcase):
    page, errors = tab
    errors.clear()
    reader = Reader(page, showcase)
    reader.resize(1280)
    yield reader
    assert errors == []


def test_a_passing_page_opens_on_the_result_and_shows_nothing_red(reader):
    reader.open(file="green.html")
    assert reader.text("h1") == "✓Passed"
    assert reader.texts(".overall .badge")[0] == "✓ 40 passed"
    assert reader.texts(".fatal, .bad") == []
    reader.open("runs", file="green.html")
    assert "failed" in reader.texts(".status")  # Under a fault, an agent may fail and its test pass.
    assert reader.texts(".fatal, .bad") == []


def test_a_failing_page_opens_on_its_findings_whose_steps_are_links(reader):
    reader.open()
    assert reader.text("h1") == "✕Failed"
    assert any("test_before_its_run" in title for title in reader.texts(".finding h3"))
    assert reader.texts(".finding:first-of-type .to-step") == ["3", "4"]
    reader.page.click(".finding .to-step + .to-step")
    assert reader.text(".detail h2").startswith("Step 4 refund(")


def test_a_failure_has_its_reason_and_a_command_to_copy(reader):
    reader.open("run", "test_expect")
    assert reader.text(".findings .notice").startswith("calledrefund was called 1 time, not 2")
    reader.page.click(".command button")
    assert reader.page.evaluate("() => getSelection().toString()") == "pytest test_shop.py::test_expect"


def test_a_miss_is_one_coloured_diff(reader):
    reader.open("run", "test_miss")
    assert (reader.texts("del"), reader.texts("ins")) == (["recorded", "politely"], ["sent", "rudely"])
    assert "[-" not in reader.text("#view")
    assert reader.texts(".command code")[1].endswith("--harness-record=missing")


def test_a_run_opens_where_it_hit_its_ceiling_and_shows_the_evals_limit(reader):
    reader.open("run", "test_ceiling")
    assert reader.text(".detail h2").startswith("Step 3")
    reader.open("run", "test_within_budget")
    assert reader.text("figcaption") == "Spend $0.006, 50% of the spend_under of $0.012"


def test_side_by_side_compares_verdicts_errors_and_effects(reader):
    for first, second, words in (
        ("test_every_fault[clean]", "[lost_reply@refund#1]", "differs in its verdict and effects."),
        ("[denied@get_order#1]", "[tool_error@get_order#1]", "differs in its error."),
        ("test_every_fault[clean]", "test_within_budget", "is the same."),
    ):
        reader.open("pair", first, second)
        assert reader.text("h1").endswith(words)


def test_a_call_that_is_paid_for_again_is_marked_beside_the_kill(reader):
    for address in (("run", "test_restart"), ("pair", "test_every_fault[clean]", "test_restart")):
        reader.open(*address)
        assert reader.texts(".timeline .aside") == ["killed", "started again (attempt 2)"]
        assert reader.texts(".timeline .badge.bad") == ["paid again"]
        assert "1 model call, $0.002" in reader.text(".about")


def test_search_finds_what_the_timeline_shows(reader):
    def hits(query):
        reader.open("search", query)
        return reader.texts(".hit .title")

    assert (
        hits("killed") == hits("paid again") == ["step 2 test_shop.py::test_restart crash:after@get_order#1"]
    )
    assert hits("teapot arrived%20") == hits("teapot arrived") != []
    assert hits('calls get_order {"order": "A3"}') != []
    assert hits("no order to refund") == ["test test_shop.py::test_before_its_run"]


@pytest.mark.parametrize(
    ("address", "item"),
    [
        (("search", "A3"), ".hit:nth-of-type(40)"),
        (("runs",), "tr:nth-child(30) .item"),
        (("sweep", "0"), "tr:last-child .cell"),
    ],
    ids=["hit", "run", "cell"],
)
def test_back_returns_to_the_same_place(reader, address, item):
    place = """() => [
        document.activeElement.outerHTML,
        [...document.querySelectorAll("#view, .scroll")].map((pane) => Math.round(pane.scrollTop)),
    ]"""
    reader.resize(1280, 300)
    reader.open(*address)
    reader.page.evaluate("(item) => document.querySelector(item).focus()", item)
    before = reader.page.evaluate(place)
    assert any(before[1])
    reader.page.keyboard.press("Enter")
    assert reader.text(".detail h2")
    reader.page.evaluate("""() => new Promise((done) => {
        addEventListener("hashchange", () => done(), { once: true });
        history.back();
    })""")
    assert reader.page.evaluate(place) == before


def test_a_data_set_has_each_answer_and_grade(reader):
    reader.open("dataset", "0")
    assert "Score 75%: 3 of 4 cases passed; min_score is 90%" in reader.text(".page > .badges")
    result, case, question, answer, grade = reader.texts("tbody tr:first-child td")
    assert (result, case, question) == ("✕ wrong answer", "closinghours", "When do you close?")
    assert answer.endswith("The answer is yes.") and "judge: fail The answer never mentions six." in grade


def test_a_conversation_has_its_turns_and_a_workspace_its_diffs(reader):
    reader.open("run", "test_chat", "end")
    assert reader.texts(".turn") == ["Turn 1 Do you sell teapots?", "Turn 2 Refund order A3"]
    assert reader.texts(".detail .got pre")[1] == "I have refunded $40 for order A3."
    reader.open("run", "test_workspace")
    reader.page.keyboard.press("e")
    assert any(line.endswith("wrote <watch 0>/till.py") for line in reader.texts(".detail .members li"))
    assert reader.text(".diff .label") == "till.py modified"
    assert reader.texts(".diff :is(del, ins)") == [
        "-    return price - tax",
        "+    return price + tax  # <b>not bold</b>",
    ]


def test_the_review_of_a_pull_request(reader, reviewed):
    reader.open(file="review.html")
    assert reader.text("h1") == "2 cassettes changed"
    assert reader.texts(".overall .badge") == ["Effects: changed in 2 cassettes"]
    assert reader.texts("del").count("helpfull") == 1 and "102500" in reader.texts("ins")
    reader.page.click("td.name a")
    assert reader.text("h1").startswith("They diverge at step 0")
    assert reader.text("h1").endswith("The outcome differs in its output and tool calls.")
    assert reader.texts("#view :is(img, script, b)") == []


@pytest.mark.parametrize("width", [390, 683, 860, 1280])
def test_nothing_is_cut_off(reader, reviewed, width):
    reader.resize(width)
    for address in (
        *((name,) for name in ("result", "tests", "runs")),
        *(("run", test) for test in ("test_miss", "[lost_reply@refund#1]", "test_chat", "test_restart")),
        ("run", "test_workspace", "1"),
        ("pair", "test_every_fault[clean]", "test_restart"),
        ("dataset", "0"),
        ("search", "refund"),
        ("sweep", "0"),
        ("sweep", "3"),
    ):
        reader.open(*address)
        assert reader.page.evaluate(CUT_OFF) == [], address
    assert reader.text("#tabs [aria-current]").endswith("[the_shop_on_the_high_street]")
    reader.open(file="review.html")
    assert reader.page.evaluate(CUT_OFF) == []
