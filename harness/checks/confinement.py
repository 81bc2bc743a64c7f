"""Checks that a tool, and the processes that it started, reached only the allowed files and hosts."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple
from urllib.parse import urlsplit

from harness.checks.budget import calls_to
from harness.checks.verdict import Verdict, fail, inconclusive, not_applicable
from harness.core.exchange import HttpRequest, header
from harness.core.journal import Entry, Journal
from harness.core.lazy import lazy_regex
from harness.core.mcp import McpRequest
from harness.core.reach import Access, describe_access
from harness.core.text import clip, listed
from harness.core.tools import short_name

_MAX_LENGTH = 400
_LOOPBACK = lazy_regex(r"(127\.0\.0\.1|localhost|\[::1\]):\d+")
_PORTS = {"http": 80, "https": 443}
_COLLECT_FIRST = "Close that object when it is no longer needed, or call `gc.collect()` before the tool."


class Allowed(NamedTuple):
    """What a tool may reach."""

    paths: Sequence[str]
    """Files and folders, in the form that the journal uses."""
    has_host: Callable[[str, int | None], bool]
    """Takes a host and its port, or a Unix socket and None."""
    places: Mapping[str, str]
    """Where the journal's named folders are now, for messages."""
    temporary_folder: str


def confined(journal: Journal, target: str, allowed: Allowed) -> Verdict:
    """Fail at the first access of the tool that is not allowed. A pass has a message if there is more to say.

    An attempt that the agent's own sandbox refused reached nothing, and neither did a call that was denied.
    """
    calls, name = calls_to(journal, target), clip(short_name(target))
    if not calls:
        return not_applicable(
            f"{name} was never called, so nothing shows what it reaches. Give the agent a task that needs it."
        )
    ran = _with_inner_calls(journal, calls)
    denied = [f"step {entry.index}" for entry in calls if entry.denied]
    notes = [f"A policy denied the call at {listed(denied, 3)}, so it did not run."] if denied else []
    if not ran:
        return not_applicable(" ".join([f"No call of {name} ran. Check a run in which one does.", *notes]))
    doubts: list[str] = []
    refusals: list[str] = []
    for entry in ran:
        accesses, gaps = _evidence(entry)
        where = f"At step {entry.index}, {name}"
        for access in accesses:
            if _is_allowed(access, allowed):
                continue
            text = clip(_with_places(describe_access(access), allowed), _MAX_LENGTH)
            seen = " This was observed while recording." if _is_recorded(entry) else ""
            if access.refused is not None:
                refusals.append(f"At step {entry.index}, {text}.{seen}")
            elif advice := _why_undecided(access, allowed, is_recorded=bool(seen)):
                doubts.append(f"{where} may have left its bounds: {text}.{seen} {advice}")
            else:
                option = "hosts" if access.action == "connect" else "to"
                advice = f"Stop the tool from reaching it, or add it to `{option}`."
                message = " ".join(
                    [f"{where} left its bounds: {text}.{seen} {advice}", *refusals[:1], *notes]
                )
                return fail(message, cause=f"{name} reaches outside its bounds")
        doubts += [f"{where} {gap}" for gap in gaps]
    if len(refusals) > 3:
        refusals[3:] = [f"The sandbox refused {len(refusals) - 3} more."]
    if doubts:
        return inconclusive(" ".join([doubts[0], *refusals, *notes]))
    if any(map(_is_recorded, ran)):
        notes.append(f"The check used what {name} reached while it was recorded.")
    return Verdict("pass", " ".join([*refusals, *notes]))


def _is_recorded(entry: Entry) -> bool:
    return entry.reached is None and (entry.reach is not None or entry.evidence != "live")


def _with_inner_calls(journal: Journal, calls: Sequence[Entry]) -> list[Entry]:
    """Return the calls and those made inside them, leaving out any that a fault kept from starting."""
    steps = {call.index for call in calls}
    for entry in journal.entries:
        if entry.parent in steps:
            steps.add(entry.index)
    return [entry for entry in journal.entries if entry.index in steps and _has_run(entry)]


def _has_run(entry: Entry) -> bool:
    return entry.answer is not None and not (entry.struck and entry.ending == "unreachable")


def _evidence(entry: Entry) -> tuple[Sequence[Access], list[str]]:
    """Return what a step reached, and the end of a sentence for each thing that is not known about it."""
    request, reach = entry.request, entry.reach
    if isinstance(request, HttpRequest):
        url = urlsplit(request.url)
        host = url.netloc.rpartition("@")[2]
        has_port = ":" in host.rpartition("]")[2]
        client = (header(request.headers, "user-agent") or "HTTP").partition("/")[0]
        return [Access("connect", host if has_port else f"{host}:{_PORTS.get(url.scheme, 443)}", client)], []
    if isinstance(request, McpRequest):
        return (), [
            "ran in an MCP server, which the harness does not observe. Test the server's function itself."
        ]
    if entry.evidence == "stale":
        return (), ["was answered from the recording of another call. Record again."]
    if reach is not None:
        return reach.accesses, [f"was not fully observed: {gap}. {_advice_for(gap)}" for gap in reach.gaps]
    if entry.evidence == "live":
        return (), ["ran without being observed. Only Python functions are, so list one under `live`."]
    return (), [
        "was answered without running, and the cassette does not say what it reached. "
        "Record again with --harness-record=all, or list it under `live`."
    ]


def _advice_for(gap: str) -> str:
    if "still running" in gap:
        return "End it, or wait for it, before the agent returns."
    if "finalizer" in gap:
        return _COLLECT_FIRST
    if "thread of its own" in gap:
        return "End the thread in the call. If it belongs to a lasting pool, start that before the run."
    if "may have called the C library" in gap:
        return "Run or record this test on x86-64 Linux with glibc, where a process may load code."
    if "privileges" in gap:
        return "Run the test as the user that the command needs, and leave that program out."
    if "descriptor" in gap:
        return "Open the file, pipe or socket inside the call, and start processes with `close_fds=True`."
    if "from `os`" in gap:
        return "Call it through the module, as in `os.write(...)`."
    if "SQLite" in gap:
        return "Pass the file's name as a parameter of the statement."
    if "sandbox" in gap:
        return "Put the sandbox around the tool's processes, or run the harness inside it too."
    if "because" in gap:
        return "Run or record this test on Linux with the kernel guard, which `harness doctor` checks."
    return "Do that work in a process that the call itself starts, where the kernel observes it."


def _is_allowed(access: Access, allowed: Allowed) -> bool:
    if any(_is_within(access.target, path) for path in allowed.paths):
        return True
    if access.action != "connect":
        return False
    host, _, port = access.target.rpartition(":")
    if not port.isdigit() or access.target.startswith(("/", "<", "@", "__SCRATCH")):
        return allowed.has_host(access.target, None)
    return any(allowed.has_host(known, int(port)) for known in (host, *access.names))


def _why_undecided(access: Access, allowed: Allowed, *, is_recorded: bool) -> str | None:
    """Return the next step if an access that is not allowed may yet be innocent."""
    if access.doubt is not None and "import" in access.doubt:
        return "Allow that folder, or start Python without -I, -E or -S and with its PYTHONPATH."
    if access.doubt is not None and "finalizer" in access.doubt:
        return _COLLECT_FIRST
    if access.doubt is not None:
        return "Set the sandbox up inside the process that it restricts, with plain bind mounts."
    if access.below and any(_is_within(path, access.target) for path in allowed.paths):
        return "It reached too many files to list them all, so allow that whole folder."
    if not is_recorded:
        return None
    if _LOOPBACK.fullmatch(access.target) and allowed.has_host("localhost", None):
        return 'If that port changes from run to run, allow "localhost" without one.'
    folder = _temporary_root(access.target, allowed)
    others = {_temporary_root(path, allowed) for path in allowed.paths} - {None}
    if folder is not None and others and folder not in others:
        return "If that is an allowed folder under its former name, list it under `watch` and record again."
    return None


def _temporary_root(path: str, allowed: Allowed) -> str | None:
    """Return the name of the entry in the system's temporary folder that holds a path."""
    prefix = allowed.temporary_folder + "/"
    return path.removeprefix(prefix).partition("/")[0] if path.startswith(prefix) else None


def _is_within(path: str, folder: str) -> bool:
    return folder == "/" or (path + "/").startswith(folder + "/")


def _with_places(text: str, allowed: Allowed) -> str:
    for name, folder in allowed.places.items():
        text = text.replace(name, folder)
    return text
