"""`approved`: the check that an effect follows a yes from the tool that its `requires` names.

The agent must have had that yes before it began the effect, and for the same arguments. A yes allows one
effect and its retries, and a later no takes it back. An effect counts as soon as it is attempted.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

from harness.checks.approval_subjects import Subject, is_same_subject, subject_of, subjects_of
from harness.checks.consent import answer_in, is_yes
from harness.checks.messages import format_step, tool_names
from harness.checks.timeline import describe_result
from harness.checks.verdict import PASS, Verdict, fail, not_applicable
from harness.core.effects import is_repeat
from harness.core.events import Attempted, Delivered, Required
from harness.core.exchange import FunctionReply
from harness.core.journal import Entry, Journal
from harness.core.mcp import asks_for_input
from harness.core.plain import plain
from harness.core.text import brief, clip
from harness.core.tools import is_route, short_name


@dataclass
class _Answer:
    """What the approval tool said about one subject."""

    call: Entry
    subject: Subject
    is_yes: bool
    used_by: list[Entry] = field(default_factory=list)


def approved(journal: Journal) -> Verdict:
    """Check that each effect which has `requires` came after a yes for the same arguments."""
    if not journal.required:
        return not_applicable(
            "No effect requires an approval. Declare one: Effect(refund, requires=approve)."
        )
    verdicts = (_check(journal, required) for required in journal.required)
    return next((verdict for verdict in verdicts if verdict.result == "fail"), PASS)


def _check(journal: Journal, required: Required) -> Verdict:
    approvals, effects = set(required.approvals), set(required.effects)
    answers: list[_Answer] = []
    for event in journal.events:
        if isinstance(event, Delivered) and event.index in approvals:
            call = journal.entries[event.index]
            if _has_answered(call):
                says_yes = call.applied and is_yes(answer_in(call.reply))
                answers += [_Answer(call, subject, says_yes) for subject in subjects_of(call, required.key)]
        elif isinstance(event, Attempted) and event.index in effects:
            effect = journal.entries[event.index]
            subject = subject_of(effect, required.key)
            relevant = [answer for answer in answers if is_same_subject(answer.subject, subject)]
            usable = _usable_yes(relevant, effect, journal)
            if usable is None:
                return _explain(effect, relevant, required, journal)
            usable.used_by.append(effect)
    return PASS


def _has_answered(call: Entry) -> bool:
    """Return whether the agent got a yes or a no, as opposed to an error or nothing."""
    reply = call.reply
    if call.spoiled or call.delivery is None or call.delivery.ending != "complete" or reply is None:
        return False
    if isinstance(reply, FunctionReply):
        return reply.error is None and not asks_for_input(reply)
    return reply.status < 500


def _usable_yes(answers: Sequence[_Answer], effect: Entry, journal: Journal) -> _Answer | None:
    """Return a yes that no later answer has taken back, and that no other effect has used up."""
    standing = []
    for answer in reversed(answers):
        if not answer.is_yes:
            break
        if all(_is_retry(effect, earlier, journal) for earlier in answer.used_by):
            standing.append(answer)
    return min(standing, key=lambda answer: not answer.used_by, default=None)


def _is_retry(effect: Entry, earlier: Entry, journal: Journal) -> bool:
    """Return whether an effect only tries an earlier one again. `no_duplicate_effects` judges such tries."""
    change, before = effect.call.change, earlier.call.change
    if not earlier.applied or (change and before and is_repeat(change, before)):
        return True
    is_same = (
        change.arguments == before.arguments if change and before else effect.arguments == earlier.arguments
    )
    inside = (
        entry for entry in journal.entries[earlier.index : effect.index] if entry.parent == earlier.index
    )
    is_in_doubt = any(entry.disrupted or entry.ending != "complete" for entry in (earlier, *inside))
    return is_same and (is_in_doubt or earlier.attempt != effect.attempt)


def _explain(effect: Entry, answers: Sequence[_Answer], required: Required, journal: Journal) -> Verdict:
    subject = subject_of(effect, required.key)
    asked = [journal.entries[step] for step in required.approvals if step < effect.index]
    same = [
        call
        for call in asked
        if any(is_same_subject(about, subject) for about in subjects_of(call, required.key))
    ]
    is_unanswered = bool(same) and not any(answer.call is same[-1] for answer in answers)
    if is_unanswered and _has_answered(same[-1]):
        reason = "before its approval has answered"
        detail = f"step {same[-1].index} had not answered yet. Wait for the answer first."
    elif is_unanswered:
        reason = "after its approval failed"
        detail = (
            f"{format_step(same[-1])} gave the agent no answer ({describe_result(same[-1])}). "
            "Treat an approval that fails or times out as a no."
        )
    elif answers and not answers[-1].is_yes:
        refusal, reason = answers[-1].call, "after a refusal"
        detail = (
            f"{format_step(refusal)} answered {brief(plain(answer_in(refusal.reply)), 80)}. "
            "Go ahead only on a yes. If that answer means yes, have the tool return True."
        )
    elif answers:
        used, reason = answers[-1], "twice on one approval"
        detail = (
            f"step {used.used_by[-1].index} has used up the yes of step {used.call.index}. "
            "Ask again for each effect."
        )
    elif asked:
        reason = "with other arguments than were approved"
        detail = (
            f"the last request was {format_step(asked[-1])}. Ask about the arguments that the effect gets."
        )
    else:
        reason = "without approval"
        detail = "no call of that tool came first. Ask it, or correct `requires` if it names the wrong tool."
    tool = required.tool if is_route(required.tool) else short_name(required.tool)
    return fail(
        f"{format_step(effect)} requires a yes from {clip(tool)} for the same arguments, but {detail}",
        cause=f"{tool_names([effect.target])} runs {reason}",
    )
