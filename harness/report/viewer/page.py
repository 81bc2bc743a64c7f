"""Write the viewer: a single HTML file that contains the runs, the script and the styles."""

import base64
import hashlib
from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path
from string import Template

from harness.core.errors import UsageError
from harness.core.exchange import Json
from harness.core.fast_json import dumps
from harness.report.viewer.overview import overview
from harness.report.viewer.runs import RunCollection
from harness.store.lines import display_path, replace_file
from harness.store.sessions import Session

_SCRIPTS = (
    *("dom", "states", "data", "messages"),  # Helpers.
    *("spend", "files", "step", "timeline", "pair"),  # Runs.
    *("overview", "lists", "sweep", "dataset", "review", "search"),  # The other views.
    *("places", "main"),
)
_STYLES = ("theme", "layout", "overview", "run", "sweep")


def check_destination(path: Path) -> None:
    """Raise `UsageError` if the page would overwrite another kind of file, such as a cassette."""
    if path.is_dir() or (path.exists() and path.suffix.lower() not in (".html", ".htm")):
        raise UsageError(f"The page would replace {display_path(path)}. Give it a name that ends in .html.")


def write(path: Path, runs: RunCollection, sessions: Sequence[Session] = (), *, review: Json = None) -> None:
    """Write a page that shows these runs, with the results of these sessions or with a review."""
    data = {
        "written": datetime.now(UTC).isoformat(),
        **overview(runs, sessions),
        "review": review,
        "runs": list(runs.runs.values()),
        "texts": runs.tables.texts,
        "items": runs.tables.items,
        "histories": runs.tables.histories,
    }
    script = '"use strict";\n' + "\n".join(_read_asset(f"{name}.js") for name in _SCRIPTS)
    style = "\n".join(_read_asset(f"{name}.css") for name in _STYLES)
    page = Template(_read_asset("page.html")).substitute(
        script=script,
        style=style,
        script_hash=_csp_hash(script),
        style_hash=_csp_hash(style),
        # Escape "<", so that recorded text cannot close the script element that holds the data.
        data=dumps(data).decode().replace("<", "\\u003c"),
    )
    replace_file(path, [page.encode()])


def _read_asset(name: str) -> str:
    return Path(__file__).with_name("assets").joinpath(name).read_text(encoding="utf-8")


def _csp_hash(text: str) -> str:
    """Return the hash by which the Content-Security-Policy allows an inline script or style."""
    return base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()
