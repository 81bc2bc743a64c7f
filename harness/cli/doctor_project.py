"""The checks of `harness doctor` that need no agent: the plugin, the environment, options and cassettes."""

import os
import re
import subprocess
from collections.abc import Iterator
from contextlib import suppress
from importlib.metadata import entry_points
from importlib.util import find_spec
from pathlib import Path
from typing import Literal, NamedTuple

from harness.core.errors import HarnessError
from harness.core.text import clip, count, listed
from harness.engine.unseen_tools import unseen_tools
from harness.runner.options import Options, project_options
from harness.store import cassettes
from harness.store.lines import display_path
from harness.store.project import find_root, settings
from harness.taps.kernel import why_unavailable

_PYTEST_FILES = ("pyproject.toml", "pytest.toml", "pytest.ini", "tox.ini", "setup.cfg")


class Finding(NamedTuple):
    """One line of the doctor's output."""

    level: Literal["ok", "note", "problem"]
    text: str


def check_project(here: Path) -> tuple[list[Finding], Options | None]:
    """Return the findings, and the project's options if they are valid."""
    root = find_root(here)
    findings = [_plugin(root), _guard(), *_environment()]
    try:
        table, options = settings(root), project_options(root)
    except HarnessError as error:
        return [*findings, Finding("problem", str(error))], None
    if table is None:
        findings.append(Finding("note", "There is no [tool.harness] table. `harness init` writes one."))
    else:
        findings.append(Finding("ok", "[tool.harness] is valid."))
    if options.ignore:
        hosts = listed([clip(host) for host in options.ignore])
        findings.append(
            Finding("note", f"Calls to {hosts} are never captured, since they are under `ignore`.")
        )
    return [*findings, *_cassettes(root / options.cassettes)], options


def _plugin(root: Path) -> Finding:
    if find_spec("pytest") is None:
        return Finding("note", "pytest is not installed beside the harness, so only the command line works.")
    given = os.environ.get("PYTEST_ADDOPTS", "")
    for name in _PYTEST_FILES:
        with suppress(OSError):
            given += "\n" + re.sub(r"(?m)^\s*#.*", "", (root / name).read_text("utf-8", "replace"))
    if "no:harness" in given:
        return Finding("problem", "`-p no:harness` switches the plugin off. Remove it from pytest's addopts.")
    if not entry_points(group="pytest11", name="harness"):
        return Finding("problem", "pytest cannot find the plugin. Install replay-harness here with pip.")
    is_off = os.environ.get("PYTEST_DISABLE_PLUGIN_AUTOLOAD") or "--disable-plugin-autoload" in given
    if is_off and not re.search(r"""-p[\s"',]*harness""", given):
        return Finding("problem", "pytest is told to load no plugins by itself. Give it `-p harness`.")
    return Finding("ok", "pytest loads the plugin. It captures only what happens inside replay.run().")


def _guard() -> Finding:
    reason = why_unavailable()
    if reason is None:
        return Finding("ok", "The kernel keeps child processes in any language from bypassing the proxy.")
    return Finding(
        "note",
        f"There is no kernel guard, since {reason}.\n"
        "Only the hooks in Python and Node guard the network. Any other program that ignores the proxy "
        "variables really connects, in a replay and under the doctor.",
    )


def _environment() -> Iterator[Finding]:
    if os.environ.get("HARNESS_RUN"):
        yield Finding("problem", "HARNESS_RUN is set, so Python processes join some other run. Unset it.")
    for name, value in sorted(os.environ.items()):
        if name.upper() in ("HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY") and value.lower().startswith("socks"):
            yield Finding(
                "note", f"{name} is a SOCKS proxy, through which the harness's proxy cannot record."
            )
        elif name == "SSL_CERT_FILE" and value and not os.path.isfile(value):
            yield Finding(
                "problem", "SSL_CERT_FILE names no file, so no server can be verified. Fix or unset it."
            )


def _cassettes(folder: Path) -> Iterator[Finding]:
    paths, readable = sorted(folder.rglob("*.jsonl")), 0
    for path in paths:
        try:
            trunk = cassettes.load(path).trunk
        except HarnessError as error:
            yield Finding("problem", str(error))
            continue
        readable += 1
        if unseen := unseen_tools(trunk):
            yield Finding(
                "note",
                f"{display_path(path)} has no call of {listed([clip(name) for name in unseen])}, though "
                "the model was given such results.\n"
                "Unless the agent refused those calls, record again, which finds the tools. If one is still "
                "missing, the recording says what to do.",
            )
        if not any(exchange.kind == "model" for exchange in trunk):
            yield Finding("note", f"{display_path(path)} has no model call. Was the model's client captured?")
    if readable:
        yield Finding("ok", f"{count(readable, 'cassette')} in {display_path(folder)} can be read.")
    if paths and _is_ignored_by_git(paths[0]):
        yield Finding(
            "problem", f"git ignores {display_path(paths[0])}, so CI will not have it. Fix .gitignore."
        )


def _is_ignored_by_git(path: Path) -> bool:
    with suppress(OSError):
        command = ["git", "check-ignore", "--quiet", "--", path.name]
        return subprocess.run(command, cwd=path.parent, capture_output=True).returncode == 0
    return False
