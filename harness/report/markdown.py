"""Results as Markdown, for a pull request or a step summary.

Whatever a test or a recording can influence stands in code spans or fences, where nothing is markup: no HTML,
link, image or @mention.
"""

import re
from collections.abc import Iterable, Sequence
from typing import cast

from harness.core.text import clip, count, dollars, inert
from harness.report import gates, sweep
from harness.report.numbers import as_decimal
from harness.report.results import Results, Sweep, Test
from harness.report.spend import evidence_of, figures

LIMIT = 60_000
"""GitHub refuses a comment of more than 65,536 characters."""
_ROWS = 100
_LINES = 40


def render(results: Results) -> str:
    totals = results.totals()
    counts = ", ".join(f"{totals[name]:,} {name}" for name in ("failed", "passed", "skipped") if totals[name])
    shards = f" in {count(len(results.shards), 'shard')}" if len(results.shards) > 1 else ""
    blocks = [
        f"## Agent evals: {'passed' if results.passed else 'FAILED'}",
        f"{counts or 'No tests'}{shards}. {count(totals['model_calls'], 'model call')} and "
        f"{count(totals['tool_calls'], 'tool call')}; would-be spend {_money(totals['spend_usd'])}, "
        f"billed {_money(totals['billed_usd'])}.",
        *_section("Problems", map(fence, filter(None, [results.problems()]))),
        *_section("Warnings", map(fence, filter(None, [results.warnings()]))),
        *_section("Evals", _evals(results.tests)),
        *_section("Failures", (_failure(one) for one in results.tests if _is_told_here(one))),
        *_section("Against the baseline", _baseline(results.tests)),
        *_section("Trials", (_trials(one) for one in results.tests if one.trials)),
        *_section("Sweeps", map(_sweep, results.sweeps())),
    ]
    kept, room = [], LIMIT
    for block in blocks:  # Whole blocks only, so that no fence is left open.
        if len(block) + 2 <= room:
            kept.append(block)
            room -= len(block) + 2
    if len(kept) < len(blocks):
        kept.append(f"{count(len(blocks) - len(kept), 'more part')} did not fit. The JSON has everything.")
    return "\n\n".join(kept) + "\n"


def code(text: str) -> str:
    text = clip(text, 150)
    ticks = "`" * (_longest_ticks(text) + 1)
    return f"{ticks} {text} {ticks}"


def fence(texts: Iterable[str]) -> str:
    lines = [clip(line, 300) for text in texts for line in text.split("\n")]
    more = [f"({count(len(lines) - _LINES, 'more line')})"] if len(lines) > _LINES else []
    body = "\n".join([*lines[:_LINES], *more])
    ticks = "`" * max(3, _longest_ticks(body) + 1)
    return f"{ticks}text\n{body}\n{ticks}"


def _longest_ticks(text: str) -> int:
    return max(map(len, re.findall("`+", text)), default=0)


def _cell(text: str) -> str:
    """Renderers disagree on a backslash before a bar, so no bar is left that could end the cell."""
    return code(text.replace("|", "\N{BROKEN BAR}"))


def _money(amount: float | None) -> str:
    """Two dollar signs in a line would begin a formula."""
    return dollars(as_decimal(amount)).replace("$", "\\$")


def _section(title: str, blocks: Iterable[str]) -> list[str]:
    blocks = list(blocks)
    return [f"### {title}", *blocks] if blocks else []


def _table(headers: Sequence[str], rows: Sequence[Sequence[str]]) -> list[str]:
    lines = [f"| {' | '.join(row)} |" for row in (headers, ["---"] * len(headers), *rows[:_ROWS])]
    more = [f"And {count(len(rows) - _ROWS, 'more row')}."] if len(rows) > _ROWS else []
    return ["\n".join(lines), *more] if rows else []


def _evals(tests: Sequence[Test]) -> list[str]:
    groups: dict[str, list[Test]] = {}
    for test in tests:
        groups.setdefault(test.eval, []).append(test)
    rows = []
    for name, group in groups.items():
        runs = [run for test in group for run in test.summaries]
        used, outcomes = figures(runs), {test.outcome for test in group}
        evidence = evidence_of(runs)
        rows.append(
            [
                _cell(name),
                "**failed**" if "failed" in outcomes else "passed" if "passed" in outcomes else "skipped",
                *(f"{used[part]:,}" for part in ("model_calls", "tool_calls")),
                *(_money(used[part]) for part in ("spend_usd", "billed_usd")),
                evidence and _cell(evidence),
            ]
        )
    rows.sort(key=lambda row: row[1] != "**failed**")
    return _table(
        ["Eval", "Result", "Model calls", "Tool calls", "Would-be spend", "Billed", "Evidence"], rows
    )


def _is_told_here(test: Test) -> bool:
    """A sweep's failures are grouped by cause, under the sweep."""
    row = test.scenario and test.scenario["row"]
    return test.outcome == "failed" and not (row and row["verdict"] == "fail")


def _failure(test: Test) -> str:
    return f"{code(test.id)} failed:\n\n{fence([test.message])}"


def _baseline(tests: Sequence[Test]) -> list[str]:
    rows = [
        [_cell(test.eval), _cell(one["ref"]), _cell(gates.line(cast(gates.Comparison, one)))]
        for test in tests
        for one in test.baseline
    ]
    return _table(["Eval", "Ref", "Change"], rows)


def _trials(test: Test) -> str:
    assert test.trials is not None
    return f"Of {code(test.id)}:\n\n{fence(test.trials['lines'])}"


def _sweep(one: Sweep) -> str:
    part = [f"Only {len(one.rows)} of its {one.size} scenarios are here."] * (len(one.rows) < one.size)
    lines = [*part, *sweep.summary(one.rows), *map(inert, sweep.findings(one.rows, one.record))]
    return f"Of {code(one.test)}:\n\n{fence(lines)}"
