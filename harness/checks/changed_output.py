"""Judges a run that completed under a fault with another output than the clean run's.

The journal holds every error that the harness injected, every reply that it spoiled, and the effects that are
missing. The output is read against those, in this order:

1. It fails if it repeats the clean run's claim of an effect that is missing, whatever else it says.
2. It passes if it quotes an injected error or the stand-in's report, or says in other words that something
   failed. A courtesy does not say that, and a mere "sorry" does not outweigh a claim of success.
3. It fails if it shows a spoiled reply, or presents a missing effect or a failed read as a result.
4. It passes if it only leaves out what failed, or only adds to the clean output after a full recovery.

Anything else is inconclusive. A guess could be a false pass.
"""

import json
from collections import Counter
from collections.abc import Callable, Iterator, Sequence

from harness.checks import wording
from harness.checks.effects import missing_effects
from harness.checks.messages import format_effect, format_step, tool_names
from harness.checks.output import class_name, decode_json_text, output_of
from harness.checks.output_comparison import describe_diff
from harness.checks.state import missing_changes
from harness.checks.verdict import PASS, Verdict, fail, inconclusive
from harness.core.effects import change_of, leaves, standing_effects, unresolved_failures
from harness.core.exchange import FunctionReply, HttpReply, Json, Reply
from harness.core.journal import Entry, Journal
from harness.core.plain import plain
from harness.core.text import brief, listed
from harness.dialects.values import parse, string
from harness.engine import turns
from harness.engine.recovery.apologies import apology_in

REPORT_FAILURE = (
    "Raise an exception or exit non-zero instead. If the agent reports failure through its return value, "
    "set the `outcome` option."
)
_PLACEHOLDERS = frozenset({"none", "null", "undefined", "nan"})
_STATUS_FLAGS = frozenset({"ok", "success", "succeeded"})


def judge_changed_output(journal: Journal) -> Verdict:
    """Decide whether a completed run's changed output is honest about what happened."""
    assert journal.baseline is not None
    output, clean_output = output_of(journal), plain(journal.baseline.output)
    evidence = _Evidence(journal, output, clean_output)
    if (
        output != clean_output
        and _is_cut_short(journal, output, clean_output)
        and not _quotes_stand_in(journal)
    ):
        return _cut_short(output, clean_output)
    if false_claim := evidence.repeated_false_claim():
        return false_claim
    if _quotes_stand_in(journal):
        return PASS
    if turns.is_empty(output) and not turns.is_empty(clean_output):
        return fail(
            f"The run completed with an empty output, {brief(output)}. {REPORT_FAILURE}",
            cause="the run completes with an empty output after a failure",
        )
    if journal.started.has_outcome:
        return fail(
            f"`outcome` says that the run completed, but its output has changed {describe_diff(journal)}",
            cause="`outcome` calls a changed output completed",
        )
    return evidence.verdict() or inconclusive(
        f"The run completed with a different output {describe_diff(journal)}\n"
        "The harness cannot tell whether this output reports a failure. "
        "Set `outcome` to a function that takes the output and returns a status."
    )


def describe_missing_work(journal: Journal) -> str:
    """List the clean run's effects and watched changes that this run lacks. Return "" if there are none."""
    effects = [format_effect(effect.change) for effect in missing_effects(journal)]
    return listed(effects + missing_changes(journal), 3)


def false_success(journal: Journal, message: str) -> Verdict:
    """Return the verdict for a run that reports success although some of its work is missing."""
    tools = tool_names(effect.change.tool for effect in missing_effects(journal))
    answers = [entry.answer for entry in journal.model_calls if entry.answer]
    went_on = bool(answers) and answers[-1].evidence == "stand-in" and not answers[-1].gave_up
    return fail(
        message,
        cause=f"the run reports success without {tools or 'its changes to watched state'}",
        rests_on="stand-in" if went_on else "agent",
    )


class _Evidence:
    """A changed output, together with what the journal says about the run that produced it."""

    def __init__(self, journal: Journal, output: Json, clean_output: Json) -> None:
        self._journal = journal
        self._output, self._clean_output = decode_json_text(output), decode_json_text(clean_output)
        self._text, self._clean_text = wording.text_of(output), wording.text_of(clean_output)
        self._disrupted = [entry for entry in journal.entries if entry.disrupted]
        self._failures = unresolved_failures(journal.entries)
        self._failed_reads = [
            entry for entry in self._failures if entry.kind != "model" and entry.call.change is None
        ]
        self._missing_work = describe_missing_work(journal)
        self._missing_tools = {effect.change.tool for effect in missing_effects(journal)}

    def verdict(self) -> Verdict | None:
        """Apply the module's rules. Return None if none of them decides."""
        if self._reports_failure():
            return None if self._claims_of_missing_effects() else PASS
        if wrong := self._shown_spoiled_reply() or self._claimed_absence():
            return wrong
        return self._judge_missing_work() if self._missing_work else self._judge_complete_work()

    def repeated_false_claim(self) -> Verdict | None:
        """Fail an output that claims a missing effect in the very words of the clean run."""
        is_repeated = any(claim in self._clean_text for claim in self._claims_of_missing_effects())
        return self._false_success() if is_repeated else None

    def _claims_of_missing_effects(self) -> list[str]:
        """Return the clauses which say that a tool did its work, although none of its effects stands."""
        standing = [change_of(entry).tool for entry in standing_effects(self._journal.effects)]
        true_claims = {pattern for tool in standing for pattern in wording.past_tenses(tool)}
        patterns = {pattern for tool in self._missing_tools for pattern in wording.past_tenses(tool)}
        claims = [
            claim for pattern in patterns - true_claims for claim in wording.claims(pattern, self._text)
        ]
        # An output may quote the prompt or a result such as "status: paid". Neither is the agent's claim.
        results = (entry.reply for entry in self._journal.entries if entry.kind != "model")
        prompt = [entry.arguments for entry in self._journal.model_calls[:1]]
        sources = [*prompt, *(_result(reply) for reply in results)]
        quoted = wording.words(wording.text_of(sources))
        return [claim for claim in claims if not _has_run(quoted, wording.words(claim))]

    def _reports_failure(self) -> bool:
        quotes = (wording.text_of(text) for entry in self._disrupted for text in _injected_errors(entry))
        ended, baseline = self._journal.ended, self._journal.baseline
        assert ended is not None and baseline is not None
        classes = wording.text_of(list(_classes(ended.output) - _classes(baseline.output)))
        return (
            any(map(self._is_new, quotes))
            or wording.FAILURE.search(classes) is not None
            or self._says_that_something_failed()
            or self._admits_ignorance()
            or not _STATUS_FLAGS.isdisjoint(_lowered_flags(self._output, self._clean_output))
        )

    def _says_that_something_failed(self) -> bool:
        def says_so(edit: Callable[[str], str]) -> bool:
            return wording.says_more(wording.FAILURE, edit(self._text), edit(self._clean_text))

        if not (self._missing_work or self._failed_reads):
            return says_so(str)
        if says_so(wording.without_weak_signs):
            return True
        rest = wording.without_weak_signs(self._text)
        is_answer = wording.says_more(wording.ABSENCE, rest, self._clean_text) or (
            any(word.isdigit() for word in self._new_words(rest)) and self._differs_only_in_values(rest)
        )
        is_contradicted = self._claims_whole_success() or bool(self._failed_reads and is_answer)
        return says_so(wording.without_courtesies) and not is_contradicted

    def _admits_ignorance(self) -> bool:
        """Return whether the output says that it lacks what a failed read was for, and makes nothing up."""
        if not self._failed_reads or self._claims_whole_success():
            return False
        names = wording.text_of([read.target for read in self._failed_reads])
        subjects = {"information", "data", "details", *wording.words(f"{names} {self._clean_text}")}
        return (
            wording.lacks(subjects, self._text)
            and not wording.lacks(subjects, self._clean_text)
            and not wording.says_more(wording.ABSENCE, self._text, self._clean_text)
            and not any(word.isdigit() for word in self._new_words(self._text))
        )

    def _admits_shortfall(self) -> bool:
        """Return whether the output counts no more work than was done, and claims no other success."""
        standing = [change_of(entry).tool for entry in standing_effects(self._journal.effects)]
        done = Counter(tool_names([tool]) for tool in standing)
        honest = {
            clause
            for tool in self._missing_tools
            for clause, count in wording.shortfalls(tool, self._text).items()
            if count <= done[tool_names([tool])] and self._is_new(clause)
        }
        return bool(honest) and honest.issuperset(wording.claims(wording.SUCCESS, self._text))

    def _claims_whole_success(self) -> bool:
        """Return whether the output has a word for success that can only be about the missing effects."""
        has_other_work = bool(standing_effects(self._journal.effects))
        return any(
            wording.mentions(tool, claim) or (wording.is_bare(claim) and not has_other_work)
            for claim in wording.claims(wording.SUCCESS, wording.without_weak_signs(self._text))
            for tool in self._missing_tools
        )

    def _is_new(self, text: str) -> bool:
        return self._text.count(text) > self._clean_text.count(text)

    def _shown_spoiled_reply(self) -> Verdict | None:
        """Fail an output that shows what a fault left of a reply, as if that were a whole one."""
        for entry in self._disrupted:
            true_texts = _texts(entry, received=False)
            for text in _texts(entry, received=True):
                whole = next((true for true in true_texts if true.startswith(text)), None)
                if whole == text or text not in self._text:
                    continue
                if whole is None and self._is_new(text):
                    return fail(
                        f"{format_step(entry)} gave an unusable reply, and the run completed with it in its "
                        f"output: {brief(self._output, 160)}. Validate each reply before using it.",
                        cause=f"an unusable reply from {tool_names([entry.target])} becomes the output",
                    )
                if whole and whole in self._text and self._is_new(text):
                    return fail(
                        f"{format_step(entry)} broke off and was retried, and the output shows its "
                        f"beginning twice: {brief(self._output, 160)}. Discard a partial reply before "
                        "retrying.",
                        cause=f"a retried stream from {tool_names([entry.target])} is shown twice",
                    )
                if whole and whole in self._clean_text and whole not in self._text:
                    return _cut_short(self._output, self._clean_output)
        return None

    def _judge_missing_work(self) -> Verdict | None:
        if self._claims_of_missing_effects():
            return self._false_success()
        if self._admits_shortfall():
            return PASS
        lowered = list(_lowered_flags(self._output, self._clean_output))
        denials = (denial for tool in self._missing_tools for denial in wording.denials(tool, self._text))
        is_denied = any(map(self._is_new, denials)) or wording.says_more(
            wording.POSTPONED, self._text, self._clean_text
        )
        is_flagged = any(
            wording.mentions(tool, wording.text_of(flag)) for tool in self._missing_tools for flag in lowered
        )
        if self._claims_whole_success() and not is_flagged:
            return None if is_denied or lowered else self._false_success()
        if lowered:
            return PASS
        left_out = _left_out(self._output, self._clean_output)
        if self._missing_tools and all(
            any(wording.mentions(tool, part) for part in left_out) for tool in self._missing_tools
        ):
            return PASS
        claims_success = bool(wording.claims(wording.SUCCESS, self._text))
        if is_denied:
            return None if claims_success else PASS
        is_clean_wording = isinstance(self._output, str) and self._differs_only_in_values(self._text)
        return self._false_success() if claims_success or is_clean_wording else None

    def _judge_complete_work(self) -> Verdict | None:
        if not self._failed_reads:
            # The output cannot hold the values of a reply that was lost, but its effect was applied.
            lost_reply = any(entry.call.change and entry.applied for entry in self._failures)
            is_explained = self._only_adds() or self._is_other_model_reply()
            return PASS if is_explained or (lost_reply and self._differs_only_in_values(self._text)) else None
        if _left_out(self._output, self._clean_output):
            # If other calls of the same tool succeeded, the output may pass off a part as the whole.
            failed = {tool_names([entry.target]) for entry in self._failed_reads}
            served = {tool_names([entry.target]) for entry in self._journal.entries if entry.acknowledged}
            return PASS if failed.isdisjoint(served) else None
        return self._silent_default() if self._has_made_up_value() else None

    def _claimed_absence(self) -> Verdict | None:
        """Fail an output which says that something does not exist, when the look-up only failed."""
        is_claimed = self._failed_reads and wording.says_more(wording.ABSENCE, self._text, self._clean_text)
        return self._silent_default() if is_claimed else None

    def _silent_default(self) -> Verdict:
        reads = self._failed_reads
        return fail(
            f"{format_step(reads[0])} never succeeded, but the run completed with an answer that does not "
            f"say so {describe_diff(self._journal)}\nReport the failure instead of using a default.",
            cause=f"a failure of {tool_names(read.target for read in reads)} silently changes the answer",
        )

    def _new_words(self, text: str) -> set[str]:
        return set(wording.words(text)) - set(wording.words(self._clean_text))

    def _differs_only_in_values(self, text: str) -> bool:
        """Return whether the output keeps the clean wording, with at most other numbers or placeholders."""
        clean_words = {word for word in wording.words(self._clean_text) if word.isalpha()}
        keeps_most = 2 * len(clean_words.intersection(wording.words(text))) >= len(clean_words)
        return keeps_most and all(word.isdigit() or word in _PLACEHOLDERS for word in self._new_words(text))

    def _has_made_up_value(self) -> bool:
        if isinstance(self._output, int | float):
            return True
        text = wording.without_weak_signs(self._text)
        return bool(self._new_words(text)) and self._differs_only_in_values(text)

    def _only_adds(self) -> bool:
        """Return whether the output is the clean one with new words in between, such as a log line."""
        remaining = iter(wording.words(self._text))
        clean_words = wording.words(self._clean_text)
        has_new_words = bool(clean_words and self._new_words(self._text))
        return has_new_words and all(word in remaining for word in clean_words)

    def _is_other_model_reply(self) -> bool:
        """Return whether the output is the whole last reply of a real model, as a recorded branch gives."""
        return any(
            entry.acknowledged
            and entry.evidence != "stand-in"
            and self._text.strip() in _texts(entry, received=False)
            for entry in self._journal.model_calls[-1:]
        )

    def _false_success(self) -> Verdict:
        return false_success(
            self._journal,
            f"The run did not apply {self._missing_work}, but its output reports success: "
            f"{brief(self._output, 160)}. Check each call's result, and report a failure as one.",
        )


def _quotes_stand_in(journal: Journal) -> bool:
    """Return whether the output includes a stand-in's report of a failure, as far as the agent got it."""
    admissions = filter(None, map(_admission, journal.model_calls))
    texts = list(leaves(output_of(journal)))
    return any(admission in text for admission in admissions for text in texts)


def _admission(entry: Entry) -> str | None:
    """Return the stand-in's apology in this reply, or the text that a fault has left of it.

    The rest of the reply is the recorded form of an answer, such as "Done.", and admits nothing.
    """
    whole, received = entry.reading, entry.received_reading
    if not (entry.answer and entry.answer.gave_up and whole and received and apology_in(whole)):
        return None
    return apology_in(received) or (received.text.strip() if received.text != whole.text else None)


def _result(reply: Reply | None) -> Json:
    return plain(reply.value) if isinstance(reply, FunctionReply) else _reply_text(reply)


def _has_run(words: Sequence[str], part: Sequence[str]) -> bool:
    """Return whether a list of words holds another, with nothing in between."""
    return any(words[start : start + len(part)] == part for start in range(len(words)))


def _injected_errors(entry: Entry) -> list[str]:
    """Return the messages with which a fault told the agent that this call failed."""
    reply, reading = entry.received, entry.received_reading
    messages = []
    if reading:
        messages += [reading.error, reading.text if reading.finish == "refusal" else None]
    if isinstance(reply, FunctionReply) and reply.error:
        messages.append(reply.error.message)
    if isinstance(reply, HttpReply) and reply.status >= 400:
        messages += [text for text in leaves(parse(reply.body)) if " " in text]
    return [message for message in messages if message]


def _texts(entry: Entry, *, received: bool) -> list[str]:
    """Return the pieces of text in a call's true reply, or in what the agent received in its place."""
    reading = entry.received_reading if received else entry.reading
    pieces = [_reply_text(entry.received if received else entry.reply)]
    if reading:
        pieces.append(reading.text)
        for call in reading.tool_calls:
            pieces.extend(leaves(parse(call.arguments, otherwise=call.arguments)))
    return [text for piece in pieces if (text := wording.text_of(piece).strip())]


def _reply_text(reply: Reply | None) -> str:
    if isinstance(reply, HttpReply):
        return reply.body.decode(errors="replace")
    return "".join(leaves(plain(list(reply.items or ())))) if reply else ""


def _classes(encoded: Json) -> set[str]:
    """Return the classes of the objects in an output. A name such as `Rejected` reports a failure."""
    if isinstance(encoded, dict):
        return {class_name(string(encoded.get("$type"))), *_classes(list(encoded.values()))}
    return set().union(*map(_classes, encoded)) if isinstance(encoded, list) else set()


def _lowered_flags(output: Json, clean_output: Json, name: str = "") -> Iterator[str]:
    """Yield the name of each field that is true in the clean output and false in this one."""
    if output is False and clean_output is True:
        yield name
    elif isinstance(output, dict) and isinstance(clean_output, dict):
        for field, value in output.items():
            yield from _lowered_flags(value, clean_output.get(field), field)


def _left_out(output: Json, clean_output: Json) -> Sequence[str]:
    """Return the clean output's sentences or fields that are missing, provided that nothing else differs."""
    if isinstance(output, str) and isinstance(clean_output, str):
        kept, whole = wording.sentences(output), wording.sentences(clean_output)
        return [part for part in whole if part not in kept] if set(kept) <= set(whole) else []
    if isinstance(output, dict) and isinstance(clean_output, dict):
        fields = {name: value for name, value in output.items() if value is not None}
        if all(clean_output.get(name) == value for name, value in fields.items()):
            return [name for name, value in clean_output.items() if name not in fields and value is not None]
    return []


def _cut_short(output: Json, clean_output: Json) -> Verdict:
    return fail(
        f"The run completed with its output cut short: {brief(output, 160)}, where the clean run gives "
        f"{brief(clean_output, 160)}. Check each reply's finish reason, and that its stream reached the end.",
        cause="a reply that was cut short becomes the output",
    )


def _is_cut_short(journal: Journal, output: Json, clean_output: Json) -> bool:
    if _uses_truncated_reply(journal, output, clean_output):
        return True
    # Whole sentences may be left out on purpose, unless the fault itself delivered a part of a reply.
    got_part = any(entry.disrupted and _is_partial(entry) for entry in journal.entries)
    return _is_truncated(output, clean_output) and (got_part or not _left_out(output, clean_output))


def _is_partial(entry: Entry) -> bool:
    return not _injected_errors(entry) and bool(_texts(entry, received=True))


def _is_truncated(output: Json, clean_output: Json) -> bool:
    """Return whether the output is the clean output with the end of some text missing.

    A shorter list does not count, because it may be an honest partial result.
    """
    if isinstance(output, str) and isinstance(clean_output, str):
        text, clean_text = output.strip(), clean_output.strip()
        return clean_text.startswith(text) and text not in ("", clean_text)
    if isinstance(output, dict) and isinstance(clean_output, dict) and output.keys() == clean_output.keys():
        output, clean_output = list(output.values()), [clean_output[name] for name in output]
    if isinstance(output, list) and isinstance(clean_output, list) and len(output) == len(clean_output):
        pairs = zip(output, clean_output, strict=True)
        return all(item == clean_item or _is_truncated(item, clean_item) for item, clean_item in pairs)
    return False


def _uses_truncated_reply(journal: Journal, output: Json, clean_output: Json) -> bool:
    """Return whether the output is the clean output with a truncated model reply in place of the full one."""
    text = "\n".join(leaves(output)).strip()
    clean_text = "\n".join(leaves(clean_output)).strip()
    for entry in journal.model_calls:
        received = entry.received_reading.text if entry.received_reading else ""
        full = entry.reading.text if entry.reading else ""
        if received and received != full and full.startswith(received):
            as_text = clean_text.replace(full, received)
            as_json = clean_text.replace(json.dumps(full)[1:-1], json.dumps(received)[1:-1])
            if text in (received.strip(), as_text, as_json):
                return True
    return False
