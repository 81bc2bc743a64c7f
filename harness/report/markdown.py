"""Render test results as Markdown, for a pull request comment or a GitHub step summary.

Any text that a test or a recording can influence goes inside a code span or a code fence. Nothing there is
read as markup, so it cannot inject HTML, links, images or @mentions.
"""

import re
from collections.abc import Iterable, Sequence
from typing import Any, cast

from harness.core.text import clip, count, dollars, inert
from harness.report import gates, sweep
from harness.report.causes import group_lines
from harness.report.numbers import as_decimal
from harness.report.results import Results, Sweep, Test
from harness.report.scores import Score
from harness.report.spend import evidence_of, usage_totals
from harness.runner.sweep_policy import CLEAN_FAILED, fails_the_sweep, stops_the_sweep

LIMIT = 60_000
"""The maximum length of a report. GitHub refuses a comment of more than 65,536 characters."""
_MAX_TABLE_ROWS = 100
_MAX_FENCE_LINES = 40
_MAX_SWEEP_LINES = 80
_FAILED = "**failed**"


def render(results: Results) -> str:
    """Return the whole report. Blocks that would take it past `LIMIT` are left out."""
    totals = results.totals()
    outcomes = [f"{totals[name]:,} {name}" for name in ("failed", "passed", "skipped") if totals[name]]
    counts = ", ".join([*outcomes, *results.excused_counts()])
    shards = f" in {count(len(results.shards), 'shard')}" if len(results.shards) > 1 else ""
    failed_groups = {score.test for score in results.datasets() if results.problems_of(score)}
    failed_groups |= {result.test for result in results.sweeps() if result.problems}
    causes = [cause for cause in results.causes() if cause["count"] > 1]
    explained = {test for cause in causes for test in cause["tests"]}
    failures = [test for test in results.tests if _is_own_failure(test) and test.id not in explained]
    blocks = [
        f"## Agent evals: {'passed' if results.passed else 'FAILED'}",
        f"{counts or 'No tests'}{shards}. {count(totals['model_calls'], 'model call')} and "
        f"{count(totals['tool_calls'], 'tool call')}; would-be spend {_money(totals['spend_usd'])}, "
        f"billed {_money(totals['billed_usd'])}.",
        *_judges_line(totals["judges"]),
        *_text_section("Problems", results.problems()),
        *_text_section("Warnings", results.warnings()),
        *_section("Data sets", map(_dataset_block, results.datasets())),
        *_section("Changes", (fence(group_lines(cause)) for cause in causes)),
        *_section("Evals", _evals_table(results.tests, failed_groups)),
        *_section("Failures", map(_failure_block, failures)),
        *_section("Against the baseline", _baseline_table(results.tests)),
        *_section("Trials", (_trials_block(test) for test in results.tests if test.trials and not test.case)),
        *_section("Sweeps", map(_sweep_block, results.sweeps())),
    ]
    kept, room = [], LIMIT
    for block in blocks:  # Keep or drop whole blocks, so that no fence is left open.
        if len(block) + 2 <= room:
            kept.append(block)
            room -= len(block) + 2
    if len(kept) < len(blocks):
        kept.append(f"{count(len(blocks) - len(kept), 'more part')} did not fit. The JSON has everything.")
    return "\n\n".join(kept) + "\n"


def code(text: str) -> str:
    """Wrap text in a code span that no backticks in the text can close."""
    text = clip(text, 150)
    ticks = "`" * (_longest_backtick_run(text) + 1)
    return f"{ticks} {text} {ticks}"


def fence(texts: Iterable[str], max_lines: int = _MAX_FENCE_LINES) -> str:
    """Wrap lines of text in a code fence that no backticks in the text can close."""
    lines = [clip(line, 300) for text in texts for line in text.split("\n")]
    kept = lines[:max_lines]
    if len(lines) > max_lines:
        kept.append(f"({count(len(lines) - max_lines, 'more line')})")
    body = "\n".join(kept)
    ticks = "`" * max(3, _longest_backtick_run(body) + 1)
    return f"{ticks}text\n{body}\n{ticks}"


def _longest_backtick_run(text: str) -> int:
    return max(map(len, re.findall("`+", text)), default=0)


def _cell(text: str) -> str:
    # Renderers disagree about an escaped "|", so it is replaced by a character that cannot end the cell.
    return code(text.replace("|", "\N{BROKEN BAR}"))


def _money(amount: float | None) -> str:
    # The dollar sign is escaped, because two on one line would start a maths formula.
    return dollars(as_decimal(amount)).replace("$", "\\$")


def _section(title: str, blocks: Iterable[str]) -> list[str]:
    blocks = list(blocks)
    if not blocks:
        return []
    return [f"### {title}", *blocks]


def _text_section(title: str, lines: Sequence[str]) -> list[str]:
    if not lines:
        return []
    return _section(title, [fence(lines)])


def _table(headers: Sequence[str], rows: Sequence[Sequence[str]]) -> list[str]:
    if not rows:
        return []
    lines = [f"| {' | '.join(row)} |" for row in (headers, ["---"] * len(headers), *rows[:_MAX_TABLE_ROWS])]
    blocks = ["\n".join(lines)]
    if len(rows) > _MAX_TABLE_ROWS:
        blocks.append(f"And {count(len(rows) - _MAX_TABLE_ROWS, 'more row')}.")
    return blocks


def _judges_line(used: dict[str, Any]) -> list[str]:
    if not used["model_calls"]:
        return []
    return [
        f"Judges made {count(used['model_calls'], 'more model call')}; "
        f"would-be spend {_money(used['spend_usd'])}, billed {_money(used['billed_usd'])}."
    ]


def _dataset_block(score: Score) -> str:
    return f"Of {code(score.test)}:\n\n{fence(score.lines(), _MAX_SWEEP_LINES)}"


def _evals_table(tests: Sequence[Test], failed_groups: set[str]) -> list[str]:
    groups: dict[str, list[Test]] = {}
    for test in tests:
        groups.setdefault(test.case["test"] if test.case else test.eval, []).append(test)
    rows = []
    for name, group in groups.items():
        runs = [run for test in group for run in test.summaries]
        used, evidence = usage_totals(runs), evidence_of(runs)
        rows.append(
            [
                _cell(name),
                _FAILED if name in failed_groups else _overall_outcome(group),
                *(f"{used[part]:,}" for part in ("model_calls", "tool_calls")),
                *(_money(used[part]) for part in ("spend_usd", "billed_usd")),
                evidence and _cell(evidence),
            ]
        )
    rows.sort(key=lambda row: row[1] != _FAILED)
    return _table(
        ["Eval", "Result", "Model calls", "Tool calls", "Would-be spend", "Billed", "Evidence"], rows
    )


def _overall_outcome(tests: Sequence[Test]) -> str:
    tallies = {test.tally for test in tests}
    if "failed" in tallies:
        return _FAILED
    return "skipped" if tallies == {"skipped"} else "passed"


def _is_own_failure(test: Test) -> bool:
    """Return whether a test goes under Failures. Failed scenarios are grouped under their sweep instead."""
    row = test.scenario and test.scenario["row"]
    return test.outcome == "failed" and not (row and fails_the_sweep(row))


def _failure_block(test: Test) -> str:
    return f"{code(test.id)} failed:\n\n{fence([test.message])}"


def _baseline_table(tests: Sequence[Test]) -> list[str]:
    rows = []
    for test in tests:
        for comparison in cast(list[gates.Comparison], test.baseline):
            rows.append(
                [_cell(test.eval), _cell(comparison["ref"]), _cell(gates.comparison_line(comparison))]
            )
    return _table(["Eval", "Ref", "Change"], rows)


def _trials_block(test: Test) -> str:
    assert test.trials is not None
    return f"Of {code(test.id)}:\n\n{fence(test.trials['lines'])}"


def _sweep_block(result: Sweep) -> str:
    lines = []
    if any(map(stops_the_sweep, result.rows)) and len(result.rows) == 1:
        lines.append(f"{CLEAN_FAILED.capitalize()}.")
    elif len(result.rows) < result.size:
        lines.append(f"Only {len(result.rows)} of its {result.size} scenarios are here.")
    lines += sweep.summary(result.rows)
    lines += map(inert, sweep.findings(result.rows, result.record, result.accept))
    return f"Of {code(result.test)}:\n\n{fence(lines, _MAX_SWEEP_LINES)}"
