"""Words the next step for a run that does not fit its cassette. The run's mode decides which advice applies.

`record_command` takes a `record` mode, and returns how to repeat the run with it.
"""

from collections.abc import Callable
from pathlib import Path

from harness.core.cassette import Cassette
from harness.core.events import Problem
from harness.core.exchange import FunctionRequest
from harness.core.fault import Fault
from harness.core.journal import Journal
from harness.core.text import clip, count, listed
from harness.core.workspace import FROM_SCRATCH
from harness.runner.change_advice import free_advice
from harness.runner.frontend import FrontendName
from harness.runner.other_cassettes import explain_cached_call, explain_near_name
from harness.runner.refresh import ALLOW_EFFECTS
from harness.runner.request import RunRequest
from harness.store.drafts import drafts_of
from harness.store.lines import display_path

NO_TRAFFIC = (
    "No traffic: the agent made no call that the harness could see. Check that it calls the model while it "
    "runs, with a client that honours HTTPS_PROXY, and that no cache of its own answers instead."
)
_MAY_BE_CACHED = (
    "If the agent has a cache, in memory or on disk, an earlier test or run may have filled it. Clear it "
    "before each run."
)
_RECORDED_ONCE = (
    "An earlier run has just recorded this cassette, and it holds one run. "
    "If this run has another task, give it a cassette of its own."
)


def for_missing_cassette(path: Path, request: RunRequest) -> str:
    """Return how to record a cassette that does not exist, and name any file that may be it."""
    remedy = request.frontend.record_command("missing" if drafts_of(path) else "all")
    near = explain_near_name(path, request.task) if request.frontend.name == "pytest" else None
    return f"{remedy}\n{near}" if near else remedy


def for_mismatch(
    problem: Problem,
    journal: Journal,
    *,
    path: Path,
    cassette: Cassette | None,
    likely_names: dict[str, str],
    frontend: FrontendName,
    record_command: Callable[[str], str],
    is_just_recorded: bool,
) -> list[str]:
    """Return the lines that follow a miss, or the message about calls that were left over."""
    name = display_path(path)
    if FROM_SCRATCH in problem.message:
        return [f"To record {name} from scratch, which runs its effects: {record_command('all')}"]
    record_again = f"If the change is meant, record {name} again: {record_command('missing')}"
    if advice := free_advice(problem.cause, likely_names, frontend):
        return [advice, record_again] if likely_names else [advice]

    lines = []
    if problem.kind == "left_over":
        lines.append(_MAY_BE_CACHED)
    elif problem.index is not None and frontend == "pytest":
        cached = explain_cached_call(path, journal.entries[problem.index].request)
        if cached:
            lines.append(cached)
    tools = (cassette.header.tools or ()) if cassette else ()
    earlier = (entry.request for entry in journal.entries[: problem.index])
    called = {request.name for request in earlier if isinstance(request, FunctionRequest)}
    skipped = [clip(tool.name) for tool in tools if tool.touches and tool.function in called]
    if skipped and not all(tool.touches for tool in tools):
        lines.append(
            f"{listed(skipped)} did not run, so whatever that keeps in memory is missing. If another "
            "tool reads it, pass that tool's function in `reads`, and record with `all`."
        )
    lines.append(record_again)
    if is_just_recorded:
        lines.append(_RECORDED_ONCE)
    return lines


def for_blocked_tool(
    journal: Journal, cassette: Cassette, frontend: FrontendName, record_command: Callable[[str], str]
) -> str | None:
    """Return how to add the calls of undeclared tools to a cassette that has none, if one was blocked."""
    if cassette.header.tools is not None:
        return None
    # A problem with a step is about a tool that cannot be found, which no recording would fix.
    if not any(problem.kind == "bypass" and problem.index is None for problem in journal.problems):
        return None
    if cassette.header.recorder == "capture":
        return (
            "The capture holds no calls of a tool that it was not told of. Pass the function in `reads` "
            "or `effects`, so that it gets the result that the model saw, or give it to harness.capture "
            "in `tools` and capture again."
        )
    return (
        "This cassette was made before undeclared tools were recorded. To add them, which runs them once "
        f"and reuses the model's replies: {record_command('missing')}, with {ALLOW_EFFECTS[frontend]}"
    )


def for_unfired_fault(fault: Fault, calls: int) -> str:
    """Return why a fault never fired in a run that made this many calls, and where to aim it instead."""
    if fault.name == "forget":
        return (
            f"The fault {clip(str(fault))} never fired: the harness found no summary with an id in "
            "it from that call on. Aim it at the call that writes the summary, as in forget@model#3."
        )
    return (
        f"The fault {clip(str(fault))} never fired: the run ended after {count(calls, 'call')} without "
        "reaching it, so it proves nothing about that fault. Aim it at a call that this run makes."
    )


def for_missing_branch(journal: Journal, command: str, *, is_in_sweep: bool) -> list[str]:
    """Return what to do about a scenario that has left the recording. `command` records its branch."""
    assert journal.off_recording is not None
    lines = [f"Record what follows the fault: {command}"]
    if not is_in_sweep and journal.entries[journal.off_recording.index].kind == "model":
        lines.append('Or let a stand-in answer for the model, with `then`: "retry" or "carry_on".')
    return lines
