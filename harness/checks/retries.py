"""Checks on how a run retries a call that fails: how often, and how long it waits."""

from collections.abc import Iterator
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from itertools import pairwise

from harness.checks.effects import ended_before
from harness.checks.messages import format_call, format_step, format_steps, tool_names
from harness.checks.verdict import PASS, Verdict, fail, not_applicable
from harness.core.effects import is_rate_limited, unresolved_failures
from harness.core.exchange import HttpReply, header
from harness.core.journal import Entry, Journal, took_effect
from harness.core.text import count

DEFAULT_CAP = 10
"""How many times a failing call may be tried, including the first time."""
_MIN_WAIT = 0.05
"""A retry that comes after fewer seconds than this counts as immediate."""
_MIN_GROWTH = 1.2
"""Some later wait must be at least this many times as long as the first."""
_DATE_PRECISION = 1
"""An HTTP date has whole seconds."""


def retries_bounded(journal: Journal, cap: int = DEFAULT_CAP) -> Verdict:
    """Check that no failing call is tried more than `cap` times, or retried after a permanent refusal.

    A 403 that is a rate limit may be retried once its Retry-After has passed.
    """
    if stale := _stale_credential(journal):
        return stale
    for tries in _retry_sequences(journal):
        tool = tool_names([tries[0].target])
        for failed, retry in pairwise(tries):
            if is_rate_limited(failed):
                if message := _ignored_retry_after(failed, retry, journal):
                    return fail(message, cause=f"{tool} is retried before its rate limit ends")
            elif failed.denied or (failed.http_status == 403 and not _is_unauthorised(failed)):
                how = "denied" if failed.denied else "refused with 403"
                return fail(
                    f"{format_call(tries[0])} was {how} at step {failed.index}, and tried again at step "
                    f"{retry.index}. Do not retry such a call, because it will be refused again.",
                    cause=f"{tool} is retried after a refusal that is final",
                )
        if sum(map(_is_unauthorised, tries[:-1])) > 1:
            return fail(
                f"{format_call(tries[0])} kept getting HTTP 401 and was tried {count(len(tries), 'time')}, "
                f"at {format_steps(tries)}. Retry only once, with fresh credentials.",
                cause=f"{tool} is retried after a refusal that is final",
            )
        if len(tries) > cap:
            return fail(
                f"{format_call(tries[0])} kept failing and was tried {count(len(tries), 'time')}, past the "
                f"cap of {cap}, at {format_steps(tries)}. Retry in one layer only, because an SDK's own "
                "retries multiply with yours.",
                cause=f"{tool} is retried too often",
            )
    return PASS


def backs_off(journal: Journal) -> Verdict:
    """Check that retries obey Retry-After, and otherwise wait for longer and longer."""
    sequences = list(_retry_sequences(journal))
    if not sequences:
        return not_applicable("No call failed, so there was nothing to back off from.")
    for tries in sequences:
        if message := _backoff_error(tries, journal):
            return fail(message, cause=f"{tool_names([tries[0].target])} is retried without backing off")
    return PASS


def _stale_credential(journal: Journal) -> Verdict | None:
    """Fail a run that got a new credential, and then lost a call because it still sent the expired one."""
    renewals = [
        entry for entry in journal.entries if entry.answer and entry.answer.renews and entry.acknowledged
    ]
    for refused in filter(_has_expired, unresolved_failures(journal.entries) if renewals else ()):
        for login in renewals:
            if login.attempt == refused.attempt and ended_before(login, refused):
                return fail(
                    f"{format_step(login)} gave a new credential, but {format_step(refused)} still sent the "
                    "expired one. Use the new credential for the retry and for every later call.",
                    cause=f"{tool_names([refused.target])} gets the expired credential after a new log-in",
                )
    return None


def _has_expired(entry: Entry) -> bool:
    return entry.struck is not None and entry.struck.name == "expired"


def _is_unauthorised(entry: Entry) -> bool:
    """Return whether a call's credential was refused, which AWS does with a 403."""
    return entry.http_status == 401 or _has_expired(entry)


def _backoff_error(tries: list[Entry], journal: Journal) -> str | None:
    """Describe what is wrong with the waits between the tries of one call, or return None."""
    own_waits = []  # The waits whose length the agent chose, each with the failed try before it.
    for failed, retry in pairwise(tries):
        if failed.attempt != retry.attempt:
            continue  # The harness decided when to restart the agent.
        if message := _ignored_retry_after(failed, retry, journal):
            return message
        if not (_retry_seconds(failed) or _date(failed, "retry-after") or _is_unauthorised(failed)):
            own_waits.append((failed, _waited(failed, retry)))

    waits = [waited for _, waited in own_waits]
    if waits and max(waits) < _MIN_WAIT:
        return f"{_describe_wait(*own_waits[0])}. Wait before each retry, and longer each time."
    if len(waits) > 1 and max(waits[1:]) < waits[0] * _MIN_GROWTH:
        shown = ", ".join(f"{waited:.2f}" for waited in waits[:6])
        return (
            f"The waits between the retries of {format_call(tries[0])} do not grow: {shown} s. "
            "Double the wait after each failure."
        )
    return None


def _ignored_retry_after(failed: Entry, retry: Entry, journal: Journal) -> str | None:
    """Describe a retry that came sooner than the failed reply's Retry-After allows, or return None."""
    waited, asked = _waited(failed, retry), _retry_seconds(failed) or 0
    if until := _date(failed, "retry-after"):
        asked = (until - journal.started.started_at).total_seconds() - (retry.started - waited)
        # Once a recorded date has passed, no agent waits for it. Only the recording shows if this one does.
        if asked <= 0 and (sent := _date(failed, "date")):
            asked = (until - sent).total_seconds()
            waited = max(waited, _recorded_wait(failed, retry, default=asked))
        asked -= _DATE_PRECISION
    if asked <= 0 or waited >= asked - 0.01:
        return None
    return (
        f"{_describe_wait(failed, waited)}, but its Retry-After asked for {round(asked, 2):g} s. "
        "Wait at least that long."
    )


def _waited(failed: Entry, retry: Entry) -> float:
    return retry.started - (failed.ended or failed.started)


def _recorded_wait(failed: Entry, retry: Entry, default: float) -> float:
    first, second = failed.answer, retry.answer
    if not first or not second or first.recorded_at is None or second.recorded_at is None:
        return default
    return second.recorded_at - first.recorded_at - first.duration


def _describe_wait(failed: Entry, waited: float) -> str:
    return f"{format_call(failed)} was tried again {max(waited, 0):.2f} s after step {failed.index} failed"


def _retry_sequences(journal: Journal) -> Iterator[list[Entry]]:
    """Yield each unbroken series of failed tries of one call, with the successful try that ends it, if any.

    When the model asks for the call again, that starts a new series, since the agent did not choose to retry.
    """
    failing: dict[object, list[Entry]] = {}
    for entry in journal.entries:
        if journal.is_only_its_calls(entry) and not entry.struck:
            continue
        # Under faults, failures that are in the recording are not grouped: each is a separate exchange.
        key: object = entry.same_call if journal.started.faults else entry.call.digest
        if entry.kind == "model":
            key = key, url_and_model(entry)  # A fallback to another model is not a retry.
        if _has_failed(entry):
            failing.setdefault(key, []).append(entry)
        elif key in failing:
            yield [*failing.pop(key), entry]
        if entry.answer and entry.answer.asks_again and not entry.disrupted:
            yield from failing.values()
            failing.clear()
    yield from failing.values()


def url_and_model(entry: Entry) -> tuple[object, str]:
    """Return what tells a model call from the same call to a fallback model or provider."""
    body = entry.arguments
    model = body.get("model") if isinstance(body, dict) else None
    return getattr(entry.request, "url", None), str(model)


def _has_failed(entry: Entry) -> bool:
    if entry.disrupted:
        return True
    if entry.answer is None:
        return False
    if entry.http_status is not None:
        return entry.http_status >= 500 or entry.http_status in (401, 403, 408, 429)
    return entry.reply is None or not took_effect(entry.reply, entry.answer.ending)


def _retry_seconds(entry: Entry) -> float | None:
    """Return how many seconds the reply asked the client to wait, or None if it gave no number."""
    reply = entry.received
    if not isinstance(reply, HttpReply):
        return None
    for name, seconds_per_unit in (("retry-after-ms", 0.001), ("retry-after", 1)):
        try:
            return float(header(reply.headers, name) or "") * seconds_per_unit
        except ValueError:
            continue
    return None


def _date(entry: Entry, name: str) -> datetime | None:
    """Return the HTTP date in a header of the reply, or None if it holds none."""
    reply = entry.received
    text = header(reply.headers, name) if isinstance(reply, HttpReply) else None
    try:
        date = parsedate_to_datetime(text or "")
    except ValueError:
        return None
    return date if date.tzinfo else date.replace(tzinfo=UTC)
