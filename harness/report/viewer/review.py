"""Write the page for the review of a pull request, with both versions of each cassette that differs."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

from harness.core.errors import HarnessError
from harness.core.exchange import Json
from harness.core.text import dollars
from harness.core.tools import Tool
from harness.engine.tool_registry import ToolRegistry
from harness.report import review_text, traces
from harness.report.review import Review, Totals
from harness.report.viewer import page
from harness.report.viewer.runs import RunCollection
from harness.runner.options import Options
from harness.store.lines import display_path
from harness.store.revisions import Revision


def write(
    path: Path,
    review: Review,
    revision: Revision,
    paths: Sequence[Path],
    options: Options,
    tools: Sequence[Tool],
) -> None:
    """Write the page. `review` was made from `revision` and `paths`."""
    page.check_destination(path)
    runs, names = RunCollection(options.volatile, tools), {}
    for versions in revision.changed_cassettes(paths, options.redact):
        name = display_path(versions.path)
        names[name] = f"{name} at {review.ref}", name
        with suppress(HarnessError):  # The review lists the files that cannot be read.
            for cassette, run in zip(versions.load(), names[name], strict=True):
                if cassette is not None:
                    runs.add(traces.from_cassette(cassette, options.prices, ToolRegistry(tools), name=run))
    sections = [
        {
            "title": part.title,
            "items": [*map(asdict, part.items)],
            "advice": part.advice,
            "alarming": part.is_alarming,
        }
        for part in review_text.sections(review, is_whole=True)
    ]
    cassettes = [
        {
            "path": file.path,
            "change": file.change,
            "totals": [_totals(file.before), _totals(file.after)],
            "runs": [run if run in runs.runs else None for run in names.get(file.path, ())],
        }
        for file in review.cassettes
    ]
    data = {
        "against": f"{review.ref} ({review.commit[:8]})",
        "headline": review_text.headline(review),
        "spend": review_text.spend_line(review) if review.cassettes else "",
        "sections": sections,
        "cassettes": cassettes,
    }
    page.write(path, runs, review=data)


def _totals(totals: Totals | None) -> list[Json] | None:
    if totals is None:
        return None
    return [totals.status, totals.model_calls, totals.tool_calls, dollars(totals.spend)]
