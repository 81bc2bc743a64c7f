"""`remembers`: the check that values stay in what the model reads."""

from collections.abc import Iterator, Sequence

from harness.checks.conversations import ModelTurn, model_turns
from harness.checks.output import output_of
from harness.checks.tokens import whole_tokens
from harness.checks.verdict import PASS, Verdict, fail, inconclusive, not_applicable
from harness.core.events import Attempted, TurnBegan
from harness.core.exchange import Json
from harness.core.journal import Journal
from harness.core.lazy import lazy_regex
from harness.core.text import clip, listed
from harness.dialects import Unsupported
from harness.engine.model_calls import dialect_of
from harness.engine.recovery.words import texts_in
from harness.faults.forgetting import text_of

_ESCAPE = lazy_regex(r"\\+(?:u([0-9a-fA-F]{4})|([nrt])|(?=[\"'/]))")


def remembers(journal: Journal, values: Sequence[str]) -> Verdict:
    """Check that once the model has seen a value, each later request of that conversation holds it."""
    calls = journal.model_calls
    for entry in calls:
        if isinstance(dialect_of(entry.kind, entry.request), Unsupported):
            return inconclusive(f"The request at step {entry.index} is in a format that cannot be read.")
    # The journal of one turn of a conversation also gives the steps of the turns before it.
    entries = [journal.entries[step] for step in range(calls[-1].index + 1 if calls else 0)]
    first_seen: dict[ModelTurn, dict[str, int]] = {}
    ever_seen: set[str] = set()
    for turn in model_turns(entries, _user_turns(journal, len(entries)), text_of(output_of(journal))):
        held = _held_values(turn.prompt.values, values)
        known: dict[str, int] = {}
        for earlier in turn.follows:
            known = first_seen[earlier] | known
        lost = [value for value in known if value not in held]
        if lost and not turn.is_summary and turn.entry.index >= calls[0].index:
            return fail(
                f"The model saw {clip(repr(lost[0]))} at step {known[lost[0]]}, but the request at step "
                f"{turn.entry.index}, which continues that conversation, no longer holds {_names(lost)}. "
                "Keep such values in the agent's own state, and put them in every request after the history "
                "has been summarised or trimmed.",
                cause="a value drops out of the conversation",
            )
        first_seen[turn] = {value: turn.entry.index for value in values if value in held} | known
        ever_seen |= held
    if unseen := [value for value in values if value not in ever_seen]:
        verdict = not_applicable if journal.started.faults else fail
        return verdict(
            f"The model never saw {_names(unseen)}, so it had nothing to remember. A value must be in a "
            "request as a whole token, and in the same case. Check its spelling."
        )
    return PASS


def _user_turns(journal: Journal, steps: int) -> list[int]:
    """Return the number of the conversation's turn for each step."""
    numbers, number = [0] * steps, 0
    for event in journal.events:
        if isinstance(event, TurnBegan):
            number = event.number
        elif isinstance(event, Attempted) and event.index < steps:
            numbers[event.index] = number
    return numbers


def _held_values(content: Json, values: Sequence[str]) -> set[str]:
    texts = [form for text in texts_in(content) for form in _forms(text)]
    return {value for value in values if any(value in text and whole_tokens(value, text) for text in texts)}


def _forms(text: str) -> Iterator[str]:
    """Yield a text, and also what it says if it holds JSON or a repr with escapes in it."""
    yield text
    if "\\" in text:
        yield _ESCAPE.sub(
            lambda match: chr(int(match[1], 16)) if match[1] else "\n" if match[2] else "", text
        )


def _names(values: Sequence[str]) -> str:
    return listed([clip(repr(value), 60) for value in values], 5)
