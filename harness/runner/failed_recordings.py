"""Recognises a recording that was spoiled by a bad key or an outage, although its agent ended normally."""

from collections.abc import Iterable
from pathlib import Path

from harness.core.errors import FileError
from harness.core.exchange import Exchange, FunctionRequest, HttpReply
from harness.core.journal import Journal
from harness.core.lazy import lazy_regex
from harness.engine.matching.misses import describe_call
from harness.engine.model_calls import read
from harness.engine.refresh.effects import target_without_port
from harness.runner.recording import finished_exchanges
from harness.store import cassettes
from harness.store.lines import display_path

_REFUSALS = (401, 402, 403, 407, 408, 429)
_is_outage = lazy_regex(
    r"Connect|Timeout|Authenticat|Unauthori[sz]ed|Credential|RateLimit|Unavailable|OperationalError"
).search
_is_about_access = lazy_regex(r"status 40[13]|Auth|Unauthori|Credential|OperationalError").search


def explain_failed_recording(journal: Journal, path: Path) -> str | None:
    """Return why this recording must not replace the cassette at `path`, or None if it may.

    It must not if its last call to the model, to a URL or to a function failed, and the cassette's did not.
    A failure that the agent retried with success does not count. To record such a failure on purpose, the
    user deletes the cassette first.
    """
    failures = {
        target: (exchange, cause)
        for target, exchange in _last_calls(finished_exchanges(journal)).items()
        if (cause := _failure(exchange))
    }
    if not failures or not path.exists():
        return None
    try:
        before = _last_calls(cassettes.load(path).trunk)
    except FileError:
        return None  # A damaged cassette is not worth keeping.
    for target, (exchange, cause) in failures.items():
        if target in before and not _failure(before[target]):
            return (
                f"The recording is not stored: step {exchange.index}, "
                f"{describe_call(exchange.kind, exchange.request)}, {cause}, and in the cassette it "
                "succeeds. Check the key and the server, and record again. If you mean to record this "
                f"failure, delete {display_path(path)} first."
            )
    return None


def explain_denied_access(journal: Journal) -> str | None:
    """Return a message if a real call of a refresh was denied access after a replayed log-in."""
    live = (entry.as_exchange() for entry in journal.entries if entry.evidence == "live")
    for exchange in _last_calls(live).values():
        cause = _failure(exchange)
        if cause and exchange.kind != "model" and _is_about_access(cause):
            return (
                f"The recording is not stored: step {exchange.index}, "
                f"{describe_call(exchange.kind, exchange.request)}, {cause}, and the agent's log-in was only "
                "replayed. Run the same command again, and it will really log in."
            )
    return None


def _last_calls(exchanges: Iterable[Exchange]) -> dict[str, Exchange]:
    """Return the last call to each target. All models are one target, since an agent may fall back."""
    last = {}
    for exchange in exchanges:
        request = exchange.request
        if exchange.kind == "model":
            last["model"] = exchange
        elif isinstance(request, FunctionRequest):
            last[request.name] = exchange
        else:
            last[target_without_port(exchange.kind, request)] = exchange
    return last


def _failure(exchange: Exchange) -> str | None:
    """Return how a call failed. A tool's ordinary answer, such as "not found", is not a failure."""
    reply = exchange.reply
    if exchange.ending in ("unreachable", "dropped") or (reply is None and exchange.ending == "stalled"):
        return "got no complete reply"
    if isinstance(reply, HttpReply):
        if reply.status in _REFUSALS or reply.status >= (400 if exchange.kind == "model" else 500):
            return f"got the status {reply.status}"
        reading = read(exchange.kind, exchange.request, reply)
        return "got an error in its reply" if reading and reading.error else None
    if reply and reply.error and _is_outage(name := reply.error.type.rpartition(":")[2]):
        return f"raised {name}"
    return None
