"""Checks on how a run tries a failing call again."""

from collections.abc import Iterator
from itertools import pairwise

from harness.checks.verdict import PASS, Verdict, fail, moot
from harness.checks.messages import call_of, steps_of
from harness.core.exchange import HttpReply, header
from harness.core.journal import Entry, Journal, took_effect
from harness.core.text import count

DEFAULT_CAP = 10
_AT_ONCE = 0.05
_GROWTH = 1.2


def retries_bounded(journal: Journal, cap: int = DEFAULT_CAP) -> Verdict:
    for tries in _streaks(journal):
        refusals = [entry for entry in tries[:-1] if entry.denied or entry.http_status == 403]
        if refusals:
            how = "denied" if refusals[0].denied else "refused with 403"
            return fail(
                f"{call_of(tries[0])} was {how} at step {refusals[0].index}, and tried again at step "
                f"{tries[tries.index(refusals[0]) + 1].index}. Asking again cannot help: give up at once."
            )
        if sum(entry.http_status == 401 for entry in tries[:-1]) > 1:
            return fail(
                f"{call_of(tries[0])} was tried {count(len(tries), 'time')} against a 401, at "
                f"{steps_of(tries)}. "
                "Try once more with fresh credentials, and no more."
            )
        if len(tries) > cap:
            return fail(
                f"{call_of(tries[0])} kept failing and was tried {count(len(tries), 'time')}, "
                f"past the cap of "
                f"{cap}, at {steps_of(tries)}. Retry in one layer only: "
                f"an SDK's own tries multiply with yours."
            )
    return PASS


def backs_off(journal: Journal) -> Verdict:
    streaks = list(_streaks(journal))
    if not streaks:
        return moot("No call failed, so there was nothing to back off from.")
    for tries in streaks:
        chosen = []
        for failed, again in pairwise(tries):
            if failed.attempt != again.attempt:
                continue  # The harness chose when to start it again.
            waited, asked = again.started - (failed.ended or failed.started), _retry_after(failed)
            lead = (
                f"{call_of(failed)} was tried again {max(waited, 0):.2f} s after step {failed.index} failed"
            )
            if asked and waited < asked - 0.01:
                return fail(f"{lead}, but its Retry-After asked for {asked:g} s. Wait at least that long.")
            if not asked and failed.http_status != 401:
                chosen.append((waited, lead))
        waits = [waited for waited, _ in chosen]
        if waits and max(waits) < _AT_ONCE:
            return fail(f"{chosen[0][1]}. Wait before each retry, and longer each time.")
        if len(waits) > 1 and max(waits[1:]) < waits[0] * _GROWTH:
            shown = ", ".join(f"{waited:.2f}" for waited in waits[:6])
            return fail(
                f"The waits between the tries of {call_of(tries[0])} do not grow: {shown} s. Double each."
            )
    return PASS


def _streaks(journal: Journal) -> Iterator[list[Entry]]:
    """Each failed try of a call with the try after it. A model that asks again begins a new streak."""
    open_: dict[object, list[Entry]] = {}
    for entry in journal.entries:
        # With faults, the recording's own failures stand apart: each is an exchange of its own.
        key = entry.same_call if journal.started.faults else entry.call.digest
        if key in open_ or _has_failed(entry):
            open_.setdefault(key, []).append(entry)
            if not _has_failed(entry):
                yield open_.pop(key)
        if entry.answer and entry.answer.asks_again and not entry.disrupted:
            yield from open_.values()
            open_.clear()
    yield from open_.values()


def _has_failed(entry: Entry) -> bool:
    if entry.disrupted or entry.answer is None:
        return entry.disrupted
    if entry.http_status is not None:
        return entry.http_status >= 500 or entry.http_status in (401, 403, 408, 429)
    return entry.reply is None or not took_effect(entry.reply, entry.answer.ending)


def _retry_after(entry: Entry) -> float | None:
    reply = entry.received
    for name, unit in (("retry-after-ms", 0.001), ("retry-after", 1)) if isinstance(reply, HttpReply) else ():
        assert isinstance(reply, HttpReply)
        try:
            return float(header(reply.headers, name) or "") * unit
        except ValueError:
            continue
    return None
