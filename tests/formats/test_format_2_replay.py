"""A replay's journal of format 2 refers to a copy of its cassette, and leaves out what can be derived."""

from dataclasses import fields

from harness.core.events import Answered, Attempted
from harness.store import cassettes, journals
from tests.formats.accounts import FORMAT_2

# A journal leaves these values out, so changing a default would change what stored journals say.
DEFAULTS = {
    Attempted: {"parent": None, "change": None, "digest": 0},
    Answered: dict.fromkeys(["detail", "recorded", "recorded_at", "reading", "drift", "reach"])
    | dict.fromkeys(["estimated", "gave_up", "asks_again", "renews"], False)
    | dict.fromkeys(["duration", "cost", "overlaps"], 0)
    | dict.fromkeys(["uncompared", "lacks", "files"], ()),
}


def test_its_calls_come_from_the_copy_and_its_readings_from_their_replies():
    entries = journals.load(FORMAT_2 / "journals/replay.jsonl").entries
    trunk = cassettes.load(FORMAT_2 / "cassettes/discovered.jsonl").trunk
    assert [(entry.request, entry.reply) for entry in entries] == [
        (step.request, step.reply) for step in trunk
    ]
    asked_for = [[call.name for call in entry.reading.tool_calls] for entry in entries[::2]]
    assert asked_for == [["get_order"], ["refund"], []]


def test_the_fields_that_it_leaves_out_keep_their_defaults():
    for kind, frozen in DEFAULTS.items():
        assert {field.name: field.default for field in fields(kind) if field.name in frozen} == frozen
