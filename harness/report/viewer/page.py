"""Puts the runs, the script and the styles into one file."""

import base64
import hashlib
import json
from collections.abc import Sequence
from datetime import UTC, datetime
from importlib.resources import files
from pathlib import Path
from string import Template

from harness.core.errors import UsageError
from harness.core.exchange import Json
from harness.report.viewer.runs import Runs
from harness.store.lines import replace_file, shown

_SCRIPTS = ("dom", "data", "spend", "step", "timeline", "pair", "sweep", "runs", "search", "main")
_STYLES = ("theme", "layout", "run", "sweep")


def check_destination(path: Path) -> None:
    """So that a slip of the hand cannot put the page in the place of a cassette."""
    if path.is_dir() or (path.exists() and path.suffix.lower() not in (".html", ".htm")):
        raise UsageError(f"The page would replace {shown(path)}. Give it a name that ends in .html.")


def write(path: Path, runs: Runs, sweeps: Sequence[Json]) -> None:
    data = {
        "written": datetime.now(UTC).isoformat(),
        "runs": list(runs.runs.values()),
        "requests": runs.requests,
        "results": [*map(json.loads, runs.results)],
        "sweeps": sweeps,
    }
    script = '"use strict";\n' + "\n".join(_asset(f"{name}.js") for name in _SCRIPTS)
    style = "\n".join(_asset(f"{name}.css") for name in _STYLES)
    page = Template(_asset("page.html")).substitute(
        script=script,
        style=style,
        script_hash=_hash(script),
        style_hash=_hash(style),
        # With no "<", no recorded text can end the element that holds it.
        data=json.dumps(data, separators=(",", ":")).replace("<", "\\u003c"),
    )
    replace_file(path, [page.encode()])


def _asset(name: str) -> str:
    return files(__package__).joinpath("assets", name).read_text(encoding="utf-8")


def _hash(text: str) -> str:
    return base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()
