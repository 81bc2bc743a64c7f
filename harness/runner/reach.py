"""Puts together what the hooks and the kernel saw of each tool call that really ran, and journals it."""

import os
import threading
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from harness.core.events import ChangedNothing, Reached
from harness.core.lazy import lazy_regex
from harness.core.reach import Access, Reach
from harness.engine.pipeline import Pipeline
from harness.runner.places import places_of, temporary_folder
from harness.runner.spec import RunSpec
from harness.taps.inside.touch_detection.observation import view_of_files
from harness.taps.kernel import KernelGuard, why_unavailable

Report = dict[str, Any]

_MAX_ACCESSES = 200
"""A call keeps this many accesses in full, and at most as many folders for the others."""
_GENERATED_NAME = lazy_regex(r"(?i)te?mp.{5}|^sed\w{6}$|\.\w{6}$|\d{4}|^t[a-z0-9]{6}$")
_PROCESS_FOLDER = lazy_regex(r"^/proc/\d+(?=/|$)")


class ReachRecorder:
    """Journals the reach of one run's tool calls."""

    def __init__(self, spec: RunSpec, pipeline: Pipeline, guard: KernelGuard) -> None:
        self._spec, self._pipeline, self._guard = spec, pipeline, guard
        self._places = places_of(spec)
        self._lock = threading.Lock()
        self._reports: dict[int, Report] = {}
        self._changed: set[int] = set()
        """The steps that had left something behind when they ended."""
        self._temporary: dict[int, set[str]] = {}
        """For each step, the temporary files and folders that it made and removed again."""
        self._unfinished: set[int] = set()
        self._unprivileged: set[int] = set()
        self._is_closed = False

    def add(self, step: int, report: Report) -> None:
        """Journal a call, given the report of the hooks in its process. A later one replaces it."""
        with self._lock:
            if not self._is_closed:
                self._reports[step] = report
                self._journal(step)

    def close(self) -> None:
        """Journal what background processes have reached since, and which effects turned out to be reads."""
        with self._lock:
            self._is_closed = True
            for step in sorted(self._unfinished):
                self._journal(step)
        journal, registry = self._pipeline.journal, self._pipeline.parts.tool_registry
        if self._spec.mode.writes_cassette and any(
            entry.reach and entry.reach.changed_nothing for entry in journal.entries
        ):
            self._spec.mode.note_commands([entry.as_exchange() for entry in journal.entries if entry.answer])
            steps = [entry.index for entry in journal.effects if registry.only_read(entry.request)]
            self._pipeline.note(ChangedNothing(self._pipeline.now(), tuple(steps)))

    def _journal(self, step: int) -> None:
        own, entry = self._reports[step], self._pipeline.journal.entries[step]
        logs, gaps = [own], list(own["gaps"])
        if own["accesses"] and own["view"] != view_of_files():
            logs = [{**own, "accesses": []}]
            gaps.append("its own code ran inside a sandbox, where a path may name another file")
        if own["started"] or own["forked"]:
            if (children := own.get("children") or self._guard.observed(step)) is not None:
                logs.append(children)
            gaps += self._process_gaps(step, own, children)
        created = {path for log in logs for path in log["created"]}
        removed = {path for log in logs for path in log["removed"]}
        # A file that another program has taken away, as from a spool folder, has had its effect.
        lasting = {path for path in created if path not in removed or os.path.lexists(path)}
        if created:
            parents = (temporary_folder(), "/dev/shm")
            gone = {path for path in created - lasting if os.path.dirname(path) in parents}
            self._temporary.setdefault(step, set()).update(gone)
        if (
            lasting
            or step in self._unfinished
            or any(log["changed"] for log in logs)
            or self._has_inner_calls(step)
        ):
            self._changed.add(step)
        fields = sorted((item for log in logs for item in log["accesses"]), key=lambda item: item["at"])
        temporary = tuple(path + os.sep for path in self._temporary.get(step, ()))
        generated = {path for path in created - lasting if _GENERATED_NAME.search(os.path.basename(path))}
        accesses = dict.fromkeys(
            self._access(item, generated)
            for item in fields
            if not (item["target"] + os.sep).startswith(temporary)
        )
        scrub = self._pipeline.parts.scrubber.text
        with self._pipeline.lock:
            reach = Reach(
                tuple(map(self._redacted, _compacted(list(accesses)))),
                tuple(map(scrub, filter(None, [*gaps, own["blind_spot"]]))),
                own["is_shell"] and not gaps and step not in self._changed,
            )
            if entry.reached is None or entry.reached.reach != reach:
                self._pipeline.note(Reached(self._pipeline.now(), step, reach))

    def _process_gaps(self, step: int, own: Report, children: Report | None) -> list[str]:
        if children is None or children["started"] < own["started"]:
            reason = why_unavailable() or "the kernel's observer did not see it start"
            return [f"it started a process, which could not be observed because {reason}"]
        gaps = list(children["gaps"])
        if children["privileged"] and step not in self._unprivileged:
            self._unprivileged.add(step)
            self._pipeline.problem(
                "unsupported",
                f"The tool at step {step} ran `{children['privileged']}`, which could not gain its "
                "privileges, because the harness observes a tool's processes through the kernel. Set "
                "HARNESS_KERNEL_GUARD=off wherever this tool really runs, and record from scratch, since a "
                "draft holds the wrong result.",
            )
        if children["running"]:
            self._unfinished.add(step)
            gaps.append(f"its process `{children['running'][0]}` was still running")
        if children["used_proxy"] and not self._has_inner_calls(step):
            gaps.append("one of its processes used the proxy, for a host that the journal does not name")
        return gaps

    def _has_inner_calls(self, step: int) -> bool:
        return any(entry.parent == step for entry in self._pipeline.journal.entries[step + 1 :])

    def _access(self, item: Report, generated: set[str]) -> Access:
        target = item["target"]
        if os.path.isabs(target):
            target = self._places.portable(_without_random_names(target, generated))
        details = (item.get("process"), item.get("refused"), item.get("doubt"), tuple(item.get("names", ())))
        return Access(item["action"], target, *details)

    def _redacted(self, access: Access) -> Access:
        def clean(text: str) -> str:
            # A file's name may hold any bytes, but a cassette holds text.
            return self._pipeline.parts.scrubber.text(text.encode(errors="backslashreplace").decode())

        process = access.process and clean(access.process)
        return replace(
            access, target=clean(access.target), process=process, names=tuple(map(clean, access.names))
        )


def _without_random_names(path: str, generated: set[str]) -> str:
    """Return a path that is the same in each recording: with `*` for a process id or a temporary name."""
    parts = path.split(os.sep)
    if generated:
        parts = ["*" if os.sep.join(parts[:end]) in generated else part for end, part in enumerate(parts, 1)]
    return _PROCESS_FOLDER.sub("/proc/*", os.sep.join(parts))


def _compacted(accesses: list[Access]) -> Iterable[Access]:
    """Keep the first accesses. Fold the others into folders that they share, until they are few."""
    kept, rest = accesses[:_MAX_ACCESSES], accesses[_MAX_ACCESSES:]
    depth = max((access.target.count("/") for access in rest), default=0)
    while len(rest) > _MAX_ACCESSES and depth > 0:
        folded = [_folded(access, depth) for access in rest]
        sizes = Counter(folded)
        pairs = zip(rest, folded, strict=True)
        rest = list(dict.fromkeys(folder if sizes[folder] > 1 else access for access, folder in pairs))
        depth -= 1
    return dict.fromkeys(kept + rest)


def _folded(access: Access, depth: int) -> Access:
    """Return an access as one of the folder that the first `depth` parts of its path name."""
    parts = access.target.split("/")
    if access.action == "connect" or len(parts) < depth + (not access.below):
        return access
    return replace(access, target="/".join(parts[:depth]) or "/", below=True)
