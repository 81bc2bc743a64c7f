"""How the checks speak of calls."""

from harness.core.journal import Entry
from harness.core.text import listed
from harness.engine.matching.misses import describe_call


def call_of(entry: Entry) -> str:
    return describe_call(entry.kind, entry.request)


def step_of(entry: Entry) -> str:
    return f"{call_of(entry)} (step {entry.index})"


def steps_of(entries: list[Entry]) -> str:
    return "steps " + listed([str(entry.index) for entry in entries])
