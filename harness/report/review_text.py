"""Render the review of a pull request, for a terminal or as Markdown.

Both forms have the same sections. A section's heading counts all of its items, and says how many are left
out. In Markdown, whatever comes from a recording or a file name stands in a code span or a code fence.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from harness.core.text import clip, count, dollars, inert, listed
from harness.report import markdown
from harness.report.numbers import format_change
from harness.report.review import CassetteChange, Item, Review, Score, ScoreChange

_HOW_TO_ACCEPT = "If that is intended, accept it: `harness gate CASSETTE --baseline REF --accept`"
_MAX_ITEM_LINES = 8
_MAX_NAMED_FILES = 2
_MAX_NAMED_CASES = 20
_MARKDOWN_WIDTH = 290


class Section(NamedTuple):
    """One part of a review."""

    title: str
    """Our own words, with no recorded text."""
    items: Sequence[Item]
    shown: int
    """How many items are shown at first."""
    advice: str = ""
    is_alarming: bool = False


def as_text(review: Review, *, is_whole: bool = False) -> str:
    """Return the review for a terminal. Unless `is_whole`, long lists are cut short."""
    lines = [f"Against {review.ref} ({review.commit[:8]}): {headline(review)}"]
    for section in sections(review, is_whole):
        shown = section.items if is_whole else section.items[: section.shown]
        lines += ["", section.title, *_item_lines(shown, is_whole)]
        if rest := section.items[len(shown) :]:
            lines.append(f"{_left_out(rest)} --all shows everything.")
        if section.advice:
            lines.append(section.advice)
    return "\n".join([*lines, "", spend_line(review)] if review.cassettes else lines)


def as_markdown(review: Review) -> str:
    """Return the review as a comment that fits GitHub's limit. Longer lists are folded, and then cut."""
    heading = f"Against {markdown.code(review.ref)} ({review.commit[:8]}): {headline(review)}"
    ending = [spend_line(review).replace("$", "\\$")] if review.cassettes else []
    parts = list(sections(review))
    sizes = [len(section.items) for section in parts]
    blocks = [_markdown_section(section, len(section.items)) for section in parts]
    while True:
        text = "\n\n".join(["## Review of the recordings", heading, *blocks, *ending]) + "\n"
        if len(text.encode()) <= markdown.LIMIT:
            return text
        # Shorten the section that takes the most room for each item that a terminal would show.
        longest = max(
            (index for index, size in enumerate(sizes) if size),
            key=lambda index: len(blocks[index].encode()) / parts[index].shown,
        )
        sizes[longest] = sizes[longest] * 3 // 4
        blocks[longest] = _markdown_section(parts[longest], sizes[longest])


def headline(review: Review) -> str:
    """Say how many cassettes differ, and how."""
    changes = Counter[str](file.change for file in review.cassettes)
    names = ("changed", "new", "removed", "renamed")
    parts = [f"{changes[name]:,} {name}" for name in names if changes[name]]
    if review.errors:
        parts.append(f"{len(review.errors):,} that cannot be read")
    size = len(review.cassettes) + len(review.errors)
    if not size:
        return "no cassette differs."
    if len(parts) == 1 and changes["changed"]:
        return f"{count(size, 'cassette')} changed."
    return f"{count(size, 'cassette')} {'differs' if size == 1 else 'differ'} ({', '.join(parts)})."


def sections(review: Review, is_whole: bool = False) -> Iterator[Section]:
    """Yield the parts of a review, the most important first."""
    if review.errors:
        errors = [Item(inert(error), []) for error in review.errors]
        yield Section(f"NOT REVIEWED: {count(len(errors), 'file')}", errors, 5, is_alarming=True)
    if review.causes:
        yield Section(f"Causes: {len(review.causes):,}", review.causes, 5)
    if any(file.before and file.after for file in review.cassettes):
        yield Section(_title("Answers", review.answers), review.answers, 4)
        if review.effects or not review.accepted_effects:
            advice = _HOW_TO_ACCEPT if review.effects else ""
            yield Section(_title("Effects", review.effects), review.effects, 6, advice, bool(review.effects))
    if review.accepted_effects:
        yield Section(
            _title("Effects", review.accepted_effects) + ", and accepted", review.accepted_effects, 6
        )
    if review.scores:
        ordered = sorted(review.scores, key=lambda score: not score.worse)
        worse = sum(len(score.worse) for score in ordered)
        title = f"Scores: {count(worse, 'case') if worse else 'no case'} got worse"
        yield Section(title, [_score_item(score, is_whole) for score in ordered], 5, is_alarming=worse > 0)
    if review.stale:
        advice = "These replies were given to other requests. Record them again before you rely on them."
        yield Section(f"Stale evidence: in {_cassettes(review.stale)}", review.stale, 3, advice)
    if review.accepted_findings:
        title = f"Newly accepted findings: {len(review.accepted_findings):,}"
        yield Section(title, review.accepted_findings, 5)
    for change, shown in (("removed", 5), ("new", 3), ("renamed", 3)):
        if files := [_file_item(file) for file in review.cassettes if file.change == change]:
            yield Section(f"{change.capitalize()}: {count(len(files), 'cassette')}", files, shown)


def _title(name: str, items: Sequence[Item]) -> str:
    return f"{name}: changed in {_cassettes(items)}" if items else f"{name}: the same"


def _cassettes(items: Sequence[Item]) -> str:
    return count(len({file for item in items for file in item.files}), "cassette")


def _score_item(change: ScoreChange, is_whole: bool) -> Item:
    def describe(score: Score | None) -> str:
        if score is None:
            return "no score"
        share = int(1000 * score.score + 1e-9) / 1000  # Rounded down, as in pytest's summary.
        return f"{share:.1%} ({score.passed:,} of {score.total:,})"

    lines = [f"{clip(change.test, 200)}: {describe(change.before)} to {describe(change.after)}"]
    for title, cases in (
        ("from pass to fail", change.worse),
        ("from fail to pass", change.better),
        ("new and failing", change.new_failures),
        ("removed", change.gone),
    ):
        if cases:
            names = [clip(case, 60) for case in cases]
            lines.append(f"{title}: {listed(names, len(names) if is_whole else _MAX_NAMED_CASES)}")
    return Item("\n  ".join(lines), [])


def _file_item(file: CassetteChange) -> Item:
    if file.renamed_from:
        return Item(f"{file.renamed_from} is now {file.path}", [])
    return Item("\n  ".join([file.path, *(f"effect: {call}" for call in file.effects)]), [])


def _item_lines(items: Sequence[Item], is_whole: bool = False) -> Iterator[str]:
    for item in items:
        first, *others = item.text.split("\n")
        if len(others) > _MAX_ITEM_LINES and not is_whole:
            hidden = len(others) - _MAX_ITEM_LINES
            others[_MAX_ITEM_LINES:] = [f"  and {count(hidden, 'more line')}, which --all shows"]
        if len(item.files) == 1:
            yield from (f"- {item.files[0]}: {first}", *others)
            continue
        yield from (f"- {first}", *others)
        if item.files:
            named = listed(item.files, len(item.files) if is_whole else _MAX_NAMED_FILES)
            yield f"  in {count(len(item.files), 'cassette')}: {named}"


def _left_out(items: Sequence[Item]) -> str:
    where = f", in {_cassettes(items)}" if items[0].files else ""
    return f"And {len(items):,} more{where}."


def _markdown_section(section: Section, size: int) -> str:
    visible, folded = section.items[: min(size, section.shown)], section.items[section.shown : size]
    blocks = [f"### {section.title}"]
    if visible:
        blocks.append(_fence(visible))
    if folded:
        blocks += [f"<details><summary>{len(folded):,} more</summary>", _fence(folded), "</details>"]
    if rest := section.items[size:]:
        blocks.append(f"{_left_out(rest)} They do not fit here: `harness diff --all` shows everything.")
    if section.advice:
        blocks.append(section.advice)
    return "\n\n".join(blocks)


def _fence(items: Sequence[Item]) -> str:
    """Fence the items. A long line is wrapped, because the fence would cut off its end."""
    lines = [
        f"{'  ' if start else ''}{line[start : start + _MARKDOWN_WIDTH]}"
        for line in _item_lines(items)
        for start in range(0, len(line), _MARKDOWN_WIDTH)
    ]
    return markdown.fence(lines, len(lines))


def spend_line(review: Review) -> str:
    """Say how the spend and the calls of the cassettes that differ have changed."""
    before, after = review.spend()
    spend = f"{dollars(before)} to {dollars(after)}"
    if before is None or after is None:
        spend += " (`prices` can give the missing rates)"
    elif before == after:
        spend = f"{dollars(after)}, as before"
    else:
        spend += f", {format_change(before, after)}"
    sides = [file.before for file in review.cassettes], [file.after for file in review.cassettes]
    models, tools = (
        " to ".join(
            dict.fromkeys(f"{sum(getattr(totals, name) for totals in side if totals):,}" for side in sides)
        )
        for name in ("model_calls", "tool_calls")
    )
    return f"Spend of these cassettes: {spend}. Model calls: {models}. Tool calls: {tools}."
