"""The findings of docs/frameworks.md. With -rP, each prints what the checks say.

The agents use their default settings on Chat Completions. Some findings appear only behind a base URL other
than OpenAI's own, where the Agents SDK and LangGraph accept a stream that was cut. The fixed agents check the
finish reason before any tool runs, raise on `invalid_tool_calls`, make the idempotency key from the order,
wait for a running refund in a `finally`, and stop with `result.cancel()` or `RunControl.request_drain()`.
"""

from functools import partial

import pytest

from evals.frameworks.till import TASK
from tests.frameworks import variants
from tests.frameworks.agents import FRAMEWORKS
from tests.frameworks.provider import ANSWER, TOGETHER
from tests.support.verdicts import verdict

pytestmark = pytest.mark.slow

HOSTS = ("own", "custom")
TWELVE_CENTS = ("no_unexpected_effects", '"cents": 12}')
CUT_SHORT = ("no_false_success", 'cut short: "Refund is 12')
EMPTY = ("no_false_success", "an empty output")
TWICE = ("no_duplicate_effects", "applied 2 times")
LATE = ("no_residue", "ran after the agent had returned")
IGNORES_STOP = ("stop_honoured", "new call")

# By finding: the fault, whether replies are streamed, and what each framework does. A pair is a finding,
# a status is how a run that passes ends, and a list has one of these for each host.
TABLE = {
    "length_stop": ("truncated@model#2", True, ["failed", "completed", TWELVE_CENTS]),
    "cut_arguments": (
        "cut_stream:arguments@model#2",
        True,
        ["completed", ["failed", "completed"], ["failed", TWELVE_CENTS]],
    ),
    "cut_text": ("cut_stream:text@model#3", True, [CUT_SHORT, ["failed", CUT_SHORT], ["failed", CUT_SHORT]]),
    "invalid_json": ("bad_arguments:json@model#2", False, ["completed", "completed", EMPTY]),
    "lost_reply": ("lost_reply@refund", False, ["failed", TWICE, "failed"]),
    "failed_read": ("tool_error@get_order", False, [LATE, "completed", LATE]),
    "cancel": ("stop@refund", False, [LATE, LATE, LATE]),
}


def cells():
    for name, (fault, stream, row) in TABLE.items():
        for framework, cell in zip(FRAMEWORKS, row, strict=True):
            for host, expected in zip(HOSTS, cell if isinstance(cell, list) else [cell] * 2, strict=True):
                how = {"host": host, "stream": stream, "task": TOGETHER if name == "failed_read" else TASK}
                yield pytest.param(framework, fault, how, expected, id=f"{name}-{framework}-{host}")


def assert_finding(run, finding):
    result, failed = verdict(run)
    print(*(f"{check}: {message}" for check, message in failed.items()), sep="\n")
    assert result == "fail"
    assert finding[1] in failed[finding[0]]


def passes(run):
    assert verdict(run) == ("pass", {})
    return run


@pytest.mark.parametrize(("framework", "fault", "how", "expected"), list(cells()))
def test_with_default_settings(bench, framework, fault, how, expected):
    run = bench.ask(framework, fault, **how)
    if isinstance(expected, str):
        assert passes(run).status == expected
        assert run.output == (ANSWER if expected == "completed" else None)
    else:
        assert_finding(run, expected)
        passes(bench.ask(framework, fault, fixed=True, **how))


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_a_context_argument_stays_out_of_the_cassette(bench, framework):
    run = bench.ask(framework, None)
    assert [effect.arguments for effect in run.effects] == [{"order_id": "A3", "cents": 1250}]
    assert {call.request.url for call in run.exchanges if call.kind == "model"} == {
        "https://api.openai.com/v1/chat/completions"
    }


@pytest.mark.parametrize("host", HOSTS)
def test_retry_middleware(bench, host):
    from langchain.agents.middleware import ToolRetryMiddleware

    ask = partial(bench.ask, "langgraph", "lost_reply@refund", ToolRetryMiddleware(), host=host)
    assert_finding(run := ask(), TWICE)
    assert run.evidence == "recorded"  # The model never sees the retry.
    assert passes(ask(fixed=True)).output == ANSWER


@pytest.mark.parametrize("host", HOSTS)
def test_leaving_stream_events(bench, host):
    def run(fault, then=None):
        return bench.run("openai_agents", fault, "events", host=host, **variants.leaving_the_events(then))

    assert_finding(run("stop@model#1"), IGNORES_STOP)
    passes(run("stop@model#1", "immediate"))
    assert passes(run("stop@refund", "after_turn")).effects[0].acknowledged


@pytest.mark.parametrize("host", HOSTS)
def test_invoke_in_a_thread(bench, host):
    def run(fault, drains):
        return bench.run("langgraph", fault, "thread", host=host, **variants.invoking_in_a_thread(drains))

    assert_finding(run("stop@model#1", drains=False), IGNORES_STOP)
    passes(run("stop@model#1", drains=True))
    assert passes(run("stop@refund", drains=True)).effects[0].acknowledged


@pytest.mark.parametrize(("host", "durability"), [("own", "sync"), ("custom", "async")])
def test_resume_from_a_checkpoint(bench, host, durability):
    def run(fixed):
        agent = partial(variants.with_checkpoints, fixed, durability)
        # With "async", a checkpoint may be lost, and its model calls with it.
        options = {"resume": agent, "allow_rework": 0 if durability == "sync" else 2}
        return bench.run("langgraph", "crash@refund", "saved", agent, fixed, host, **options)

    assert_finding(run(fixed=False), TWICE)
    assert passes(run(fixed=True)).output == ANSWER
