"""What a recording needs from the runner to be a safe refresh: real log-ins, and the words to explain it."""

import os
from collections.abc import Sequence
from dataclasses import replace

from harness.core.cassette import Branch, Cassette
from harness.core.exchange import Chunk, HttpReply, WireRequest
from harness.core.journal import Entry, Journal
from harness.core.text import clip, count, listed
from harness.core.watch import Footprint, Watching
from harness.engine.encodings import Undecodable
from harness.engine.intake import assemble
from harness.engine.matching.misses import describe_call
from harness.engine.refresh.logins import MUST_LOG_IN
from harness.engine.refresh.source import RefreshSource
from harness.engine.sources import is_reusable
from harness.engine.tool_registry import ToolRegistry, address
from harness.runner.frontend import FrontendName
from harness.taps.inside.hosts import is_loopback

ALLOW_EFFECTS: dict[FrontendName, str] = {
    "pytest": "--harness-allow-effects",
    "cli": "--allow-effects",
    "python": "allow_effects=True",
}
_LOGIN_TIMEOUT = 30
_SET_BY_URLLIB = ("content-length", "connection", "transfer-encoding", "accept-encoding", "expect")


def send_login(wire: WireRequest) -> HttpReply:
    """Really make a replayed log-in, with the user's proxy and certificates. Raise OSError if not."""
    import http.client
    import urllib.request

    from harness.taps.proxy.certificates import TrustStore

    # Without the default handlers, an error status or a redirect is a reply like any other.
    opener = urllib.request.OpenerDirector()
    opener.add_handler(urllib.request.HTTPHandler())
    opener.add_handler(urllib.request.HTTPSHandler(context=TrustStore(os.environ).context))
    headers = {name: value for name, value in wire.headers if name not in _SET_BY_URLLIB}
    request = urllib.request.Request(wire.url, wire.content or None, headers, method=wire.method)
    if not is_loopback(address(wire.url)[0]):
        opener.add_handler(urllib.request.ProxyHandler())
    try:
        with opener.open(request, timeout=_LOGIN_TIMEOUT) as response:
            received = tuple((name.lower(), value) for name, value in response.getheaders())
            return assemble(wire.method, response.status, received, [Chunk(0, response.read())])
    except (http.client.HTTPException, Undecodable) as error:
        raise OSError(str(error)) from error


def without_failed_functions(draft: Cassette) -> Cassette:
    """Return a draft in which the calls inside a function that must run again can still be matched."""
    kept = (
        exchange
        for exchange in draft.trunk
        if exchange.kind != "function" or is_reusable(exchange) or exchange.detail == MUST_LOG_IN
    )
    return replace(draft, trunk=tuple(kept))


def with_served_changes(new: Cassette, old: Cassette, journal: Journal) -> Cassette:
    """Return the new cassette with the changes to watched state that its replayed effects once made."""
    ours, theirs = new.outcome and new.outcome.footprint, old.outcome and old.outcome.footprint
    if not (new.outcome and ours and theirs) or ours.watches != theirs.watches:
        return new
    if all(entry.evidence == "live" for entry in journal.effects):
        return new
    places = {(mark.watch, mark.place) for mark in ours.marks}
    replayed = next((event.replayed for event in journal.events if isinstance(event, Watching)), ())
    by_tools = (
        mark
        for number, mark in enumerate(theirs.marks)
        if number not in theirs.own and mark.watch not in replayed
    )
    kept = [(mark, False) for mark in by_tools if (mark.watch, mark.place) not in places]
    marks = sorted([*kept, *((mark, number in ours.own) for number, mark in enumerate(ours.marks))])
    own = tuple(number for number, (_, is_own) in enumerate(marks) if is_own)
    footprint = Footprint(ours.watches, tuple(mark for mark, _ in marks), own)
    return replace(new, outcome=replace(new.outcome, footprint=footprint))


def blocked_tools(journal: Journal) -> list[str]:
    """Return a line for each running tool that was kept from reaching outside its process."""
    messages = [problem.message for problem in journal.problems if problem.kind == "bypass"]
    names = {tool.function: tool.name for tool in journal.tools_found.tools} if journal.tools_found else {}
    blocked = {
        name: entry
        for entry in journal.entries
        if (name := names.get(getattr(entry.request, "name", ""))) and entry.evidence == "live"
        if any(f"tool {name} " in message for message in messages)
    }
    return [
        f"So step {entry.index} counts as a new effect: {_describe([entry])}" for entry in blocked.values()
    ]


def refusal_advice(frontend: FrontendName) -> str:
    """Return the next step after a refresh has refused an effect."""
    return (
        "A refresh runs no new effect. If this one is right, and may really happen, add "
        f"{ALLOW_EFFECTS[frontend]}. If the call changes nothing, list it under `reads`."
    )


def real_effects_note(journal: Journal, why: str) -> list[str]:
    """Return a line about the effects that a recording has really run, or nothing if it ran none."""
    # A discovered tool that stayed inside its process has changed nothing.
    found = journal.tools_found.tools if journal.tools_found else ()
    harmless = {tool.function for tool in found if tool.touches is None}
    effects = [
        entry
        for entry in journal.effects
        if entry.evidence == "live" and getattr(entry.request, "name", None) not in harmless
    ]
    if not effects:
        return []
    return [f"Ran {count(len(effects), 'effect')} for real, {why}: {_describe(effects)}"]


def summary(journal: Journal) -> str:
    """Return how much of a refresh went live."""
    calls = journal.model_calls
    live = sum(entry.evidence == "live" for entry in calls)
    text = f"Refreshed: {live} of {count(len(calls), 'model call')} went to the live model"
    if served := sum(entry.evidence != "live" for entry in journal.effects):
        text += f", and {count(served, 'recorded effect')} did not run again"
    return f"{text}."


def dropped_notes(
    source: RefreshSource, tool_registry: ToolRegistry, dropped: Sequence[Branch], command: str
) -> list[str]:
    """Name the effects and the `dropped` branches that a cassette loses. `command` records branches again."""
    lines = []
    gone = [step for step in source.unused() if tool_registry.change(step.kind, step.request)]
    if gone:
        effects = listed([describe_call(step.kind, step.request) for step in gone], 3)
        lines.append(f"No longer asked for, and so dropped from the cassette: {effects}")
    if dropped:
        names = listed([clip(branch.scenario) for branch in dropped], 3)
        lines.append(
            f"Dropped {count(len(dropped), 'branch')} that followed a changed step ({names}). "
            f"A sweep uses the stand-in there. To record branches again: {command}"
        )
    return lines


def _describe(entries: Sequence[Entry]) -> str:
    return listed([describe_call(entry.kind, entry.request) for entry in entries], 3)
