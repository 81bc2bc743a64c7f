"""The `forget` fault: an agent that keeps its ids passes, and one that trusts the summary fails."""

import re

import pytest

import harness
from harness import CheckFailed
from harness.faults.forgetting import ids_in
from harness.runner.options import Options
from harness.runner.sweep import plan_sweep
from tests.controls import desk
from tests.support.provider import say, tool_results


def forgetful(tape, agent, faults=("forget@model",), **options):
    """Record the agent, and replay it as a user would, so that any failed check is raised."""
    options = desk.OPTIONS | options
    tape.record(agent, **options)
    with harness.Replay(tape.path, **options) as replay:
        return replay.run(agent, faults=faults)


def planned(tape):
    sweep = plan_sweep(tape.path, Options(), functions=True)
    return [str(fault) for scenario in sweep.scenarios for fault in scenario if fault.name == "forget"]


@pytest.fixture
def url(serve):
    return serve(desk.model).url


def test_an_agent_that_trusts_the_summary_fails(tape, url):
    with pytest.raises(CheckFailed, match=r"remembers: The summary at step 2 left out 'ORD-4417'") as caught:
        forgetful(tape, desk.agent(url))
    assert "no_unexpected_effects" not in str(caught.value)
    assert planned(tape) == ["forget@model#2"]


def test_a_test_can_expect_that_failure(tape, url):
    tape.record(desk.agent(url), **desk.OPTIONS).expect.remembers(["ORD-4417"])
    with harness.Replay(tape.path, **desk.OPTIONS) as replay:
        run = replay.run(desk.agent(url), faults=[harness.faults.forget()])
        with pytest.raises(CheckFailed, match="no longer holds 'ORD-4417'"):
            run.expect.remembers(["ORD-4417"])


@pytest.mark.parametrize(
    "notes", [desk.pinned, lambda text: text if "ORD-4417" in text else desk.pinned(text)]
)
def test_an_agent_that_puts_its_ids_back_passes(tape, url, notes):
    run = forgetful(tape, desk.agent(url, notes))
    run.expect.recovers().remembers(["ORD-4417"]).called(desk.refund, arguments={"order_id": "ORD-4417"})
    assert run.evidence == "stand-in"


def test_an_agent_that_takes_the_id_from_its_state_passes(tape, url):
    run = forgetful(tape, desk.agent(url, fix=lambda arguments: arguments | {"order_id": "ORD-4417"}))
    run.expect.completed().called(desk.refund, times=1)


def test_an_agent_that_reads_the_id_from_the_summary_fails(tape, url):
    with pytest.raises(CheckFailed, match=r"remembers: .*and then the run ended as failed"):
        forgetful(tape, desk.agent(url, lambda text: f"{text} Order: {re.search(r'ORD-.{4}', text)[0]}"))


def store(text):
    return "stored"


def test_storing_the_summary_is_not_trusting_it(tape, url):
    agent = desk.agent(url, lambda text: store(text) and desk.pinned(text))
    forgetful(tape, agent, effects=[desk.refund, store]).expect.recovers()


def test_the_stand_ins_own_summary_can_forget(tape, url):
    faults = ["status:context_overflow@model#2", "forget@model"]
    forgetful(tape, desk.agent(url, desk.pinned, on_overflow=True), faults).expect.recovers()
    with pytest.raises(CheckFailed, match="remembers: The summary"):
        forgetful(tape, desk.agent(url, on_overflow=True), faults)


def test_a_sweep_leaves_the_summary_of_a_document_alone(tape, url):
    def agent():
        summary = desk.chat(url, [desk.user("Summarise this letter: ORD-4417 came broken.")])["content"]
        return desk.chat(url, [desk.user(f"Was it paid? {summary}")])["content"]

    tape.record(agent)
    assert planned(tape) == []


def test_a_run_without_a_summary_says_so(tape, url):
    with pytest.raises(CheckFailed, match="never fired: the harness found no summary"):
        forgetful(tape, desk.agent(url, on_overflow=True))


def test_what_counts_as_an_id():
    ids = ["A3", "cus_9xK2", "ann@example.com", "88123", "alpha"]
    text = (
        "A3 of cus_9xK2 (ann@example.com), ticket #88123, in alpha: 12500 cents, 3rd try, 2026-01-05, 10am."
    )
    assert sorted(ids_in(text + " Z9", [text, '{"project_id": "alpha"}'])) == sorted(ids)


@pytest.mark.slow
@pytest.mark.parametrize("is_sound", [True, False])
def test_langchains_summarization_middleware(tape, serve, is_sound):
    pytest.importorskip("langchain")
    from langchain.agents import create_agent
    from langchain.agents.middleware import SummarizationMiddleware
    from langchain_openai import ChatOpenAI

    def get_order(order_id: str) -> str:
        """Look up an order."""
        return "damaged"

    def policy() -> str:
        """Read the policy."""
        return "refund in full"

    def pay(order_id: str) -> str:
        """Refund an order."""
        return "paid"

    def model(seen):
        if "tools" not in seen.json:
            return say(seen, desk.SUMMARY)
        order = {"order_id": "ORD-4417"}
        calls = {None: ("get_order", order), "damaged": ("policy", {}), "refund in full": ("pay", order)}
        call = calls.get(next(reversed(tool_results(seen)), None))
        return say(seen, calls=[call]) if call else say(seen, "Refunded ORD-4417.")

    url = serve(model).url

    def task():
        llm = ChatOpenAI(model="scripted", base_url=f"{url}/v1", api_key="dummy", max_retries=0)
        agent = create_agent(
            llm,
            [get_order, policy, pay],
            system_prompt="You are a support agent." + (" The order is ORD-4417." if is_sound else ""),
            middleware=[SummarizationMiddleware(llm, trigger=("messages", 5), keep=("messages", 2))],
        )
        return agent.invoke({"messages": [desk.user("Please refund ORD-4417")]})["messages"][-1].content

    options = {"reads": [get_order, policy], "effects": [pay]}
    if is_sound:
        forgetful(tape, task, **options).expect.recovers().remembers(["ORD-4417"])
    else:
        tape.record(task, **options).expect.remembers(["ORD-4417"])
        with pytest.raises(CheckFailed, match="remembers: The summary"):
            forgetful(tape, task, **options)
    assert planned(tape) == ["forget@model#3", "forget@model#5"]
