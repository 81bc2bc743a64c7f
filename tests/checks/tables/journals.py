"""Builders for small journals, which the table-driven tests of the checks write as lists of calls."""

import zlib
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime

import pytest

from harness.core import events
from harness.core.events import Change, CleanEffect
from harness.core.exchange import Chunk, FunctionReply, FunctionRequest, HttpReply, HttpRequest, Raised
from harness.core.journal import journal_of
from harness.core.mcp import McpReply, McpRequest
from harness.core.usage import Reading

FIRST, RESTART, REDELIVERY = (
    events.Attempt(0, 1),
    events.Attempt(0, 2, "crash"),
    events.Attempt(0, 2, "redeliver"),
)
STOP, RETURNED = events.Stopped(0, "cancel"), events.Returned(0)
OFF = events.OffRecording(0, 0, "Record a branch.")
RAISED = FunctionReply(error=Raised("builtins:OSError", "no"))


@dataclass(frozen=True)
class Call:
    """One call in a test journal. Calling the object returns a copy with some fields changed."""

    kind: str
    request: object
    reply: object
    change: Change | None = None
    recorded: int | None = None
    parent: int | None = None
    evidence: str | None = "recorded"
    """None for a call that got no answer."""
    ending: str = "complete"
    delivery: str | None = "complete"
    fault: dict | None = None
    more: dict = field(default_factory=dict)
    """Other fields of the answer."""
    wait: float = 0
    takes: float = 1

    def __call__(self, **changes):
        own = {name: changes.pop(name) for name in [*changes] if name in self.__dataclass_fields__}
        return replace(self, **own, more=self.more | changes)

    def doing(self, **changes):
        """Return a copy in which these fields of the effect's `Change` are different."""
        return self(change=replace(self.change, **changes))

    def struck(self, name, spoils=True, **details):
        """Return a copy on which the named fault fires."""
        return self(
            fault={"fault": f"{name}@tool", "name": name.partition(":")[0], "spoils": spoils, **details}
        )

    @property
    def lost(self):
        """The same call, applied but with its reply lost."""
        return self.struck("lost_reply", ending="dropped")(delivery="dropped")

    @property
    def failed(self):
        """The same call, timing out before it arrives."""
        return self.struck("timeout", early=True, ending="stalled")(delivery="stalled")

    def status(self, code, **headers):
        reply = http_reply(code, **headers)
        return self.struck(f"status:{code}", reply=reply)(reply=reply)


def http_reply(status=200, body=b"ok", **headers):
    pairs = tuple((name.replace("_", "-"), value) for name, value in headers.items())
    return HttpReply(status, pairs, (Chunk(0, body),))


def read(name, recorded=None, **arguments):
    return Call(
        "function", FunctionRequest(f"shop:{name}", arguments), FunctionReply("ok"), recorded=recorded
    )


def effect(name, recorded=None, **arguments):
    return read(name, recorded, **arguments)(change=Change(name, "effect", arguments, arguments, target=name))


def undo(name, recorded=None, **arguments):
    return effect(f"undo_{name}", recorded, **arguments).doing(role="undo", undoes=name)


def escalation(**arguments):
    return effect("escalate", **arguments).doing(role="escalation")


def http(method, path, body=None, form="json", recorded=None):
    request = HttpRequest(method, f"https://shop.example{path}", (), form if body else "none", body)
    change = None if method == "GET" else Change(f"{method} {request.url}", "effect", body, body)
    return Call("http", request, http_reply(), change, recorded)


def mcp(name, method="tools/call", **arguments):
    return Call("mcp", McpRequest(f"mcp:{name}", arguments, "office", method), McpReply({}))


def model(recorded=None, *messages, text="", **body):
    body = {"model": "m", "messages": [{"role": "user", "content": f"Turn {recorded}"}, *messages], **body}
    request = HttpRequest("POST", "https://api.openai.com/v1/chat/completions", (), "json", body)
    return Call("model", request, http_reply(), recorded=recorded, more={"reading": Reading(text=text)})


def tool_turn(name, result):
    call = {"id": "c1", "type": "function", "function": {"name": name, "arguments": "{}"}}
    return {"role": "assistant", "tool_calls": [call]}, {
        "role": "tool",
        "tool_call_id": "c1",
        "content": result,
    }


def clean(*calls, status="completed", output="All done.", overlaps=0, **more):
    """Build the baseline of a clean run that made these effect calls."""
    effects = (CleanEffect(call.recorded, call.change, call.reply != RAISED, overlaps) for call in calls)
    return events.Baseline(0, status, output, tuple(effects), **{"exchanges": 20, **more})


def run(*steps, status="completed", output="All done.", mode="replay", faults=("timeout@tool#1",), **more):
    """Build a journal. Each step is a call or an event. With `status=None`, the run has not ended."""
    log, now, index = [], 0, 0
    for step in steps:
        if not isinstance(step, Call):
            log.append(step)
            continue
        began, now = now + step.wait, now + step.wait + step.takes
        digest = zlib.crc32(repr(step.request).encode())
        log.append(events.Attempted(began, index, step.kind, step.request, step.parent, step.change, digest))
        if step.evidence:
            answer = (now, index, step.reply, step.ending, step.evidence)
            log.append(events.Answered(*answer, recorded=step.recorded, **step.more))
        if step.fault:
            log.append(events.Struck(now, index, **step.fault))
        if step.delivery:
            log.append(events.Delivered(now, index, step.delivery))
        index += 1
    if status:
        log.append(events.Ended(now, status, "it ended so", output))
    when = datetime(2025, 1, 1, tzinfo=UTC)
    return journal_of(events.Started("run", "task", "c", mode, when, {}, 1, faults=faults, **more), log)


def table(check, cases):
    """Build a parametrized test of a check.

    Each case is the expected result followed by the check's arguments. The result may be followed by a colon
    and text that the message must contain.
    """

    @pytest.mark.parametrize("name", cases)
    def test(name):
        expected, *arguments = cases[name]
        result, _, words = expected.partition(": ")
        verdict = check(*arguments)
        assert verdict.result == result, verdict.message
        assert words in verdict.message

    return test


LOOK, PAY, MAIL = read("look_up", 1, order="A3"), effect("pay", 2, order="A3"), effect("mail", 3, to="bo")
PAY_B7, UNPAY, UNMAIL = effect("pay", 4, order="B7"), undo("pay", order="A3"), undo("mail", to="bo")
KEYED, HELP = PAY.doing(key="k1"), escalation(note="help")
