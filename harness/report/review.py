"""Review a whole pull request: everything that differs between its cassettes and those at a git ref.

The result is plain data. `review_text` renders it for a terminal and as Markdown.

A difference that follows a changed reply counts as its result and not as a cause, unless it is in a setting
or several cassettes share it. A new cassette counts as a removed one renamed if they alone share their test,
or their first question to the model.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from decimal import Decimal
from pathlib import Path
from typing import Literal

from harness.checks.budget import calls_to
from harness.core.cassette import Cassette
from harness.core.errors import FileError, UsageError
from harness.core.exchange import Json
from harness.core.journal import total
from harness.core.text import clip, listed
from harness.core.tools import Tool
from harness.engine.matching.causes import changed_words
from harness.report import traces
from harness.report.comparison import Change, Comparison, compare
from harness.report.effect_changes import RecordingPair, effect_calls, is_key_field
from harness.report.numbers import as_float
from harness.report.scores import StoredScore, stored_scores
from harness.report.traces import Trace
from harness.runner.options import Options
from harness.store import accepted, accepted_effects, cassettes
from harness.store.lines import display_path
from harness.store.revisions import CassetteVersions, Revision


@dataclass
class Item:
    """One entry of a review, with every file to which it applies."""

    text: str
    """One or more lines that are safe to print."""
    files: list[str]


@dataclass(frozen=True)
class Totals:
    """What one version of a cassette did and would cost."""

    status: str
    output: Json
    model_calls: int
    tool_calls: int
    spend: Decimal | None


@dataclass(frozen=True)
class CassetteChange:
    """A cassette that differs from the baseline's."""

    path: str
    change: Literal["changed", "new", "removed", "renamed"]
    renamed_from: str | None
    before: Totals | None
    after: Totals | None
    effects: list[str] = field(default_factory=list)
    """The effects of a new or a removed cassette."""


@dataclass(frozen=True)
class Score:
    """The score of a data set. `total` counts the cases that have a stored result."""

    score: float
    passed: int
    total: int


@dataclass(frozen=True)
class ScoreChange:
    """The score of a data set before and now, and the ids of the cases that moved it."""

    test: str
    before: Score | None
    after: Score | None
    worse: list[str]
    better: list[str]
    new_failures: list[str]
    """The cases that are wrong now, and had no result before."""
    gone: list[str]
    """The cases that had a result before, and have none now."""


@dataclass
class Review:
    """Everything that differs from the baseline."""

    ref: str
    commit: str
    """The commit that was compared: the last one that the ref and HEAD share."""
    errors: list[str] = field(default_factory=list)
    """Why some files could not be reviewed."""
    cassettes: list[CassetteChange] = field(default_factory=list)
    causes: list[Item] = field(default_factory=list)
    answers: list[Item] = field(default_factory=list)
    effects: list[Item] = field(default_factory=list)
    accepted_effects: list[Item] = field(default_factory=list)
    scores: list[ScoreChange] = field(default_factory=list)
    stale: list[Item] = field(default_factory=list)
    accepted_findings: list[Item] = field(default_factory=list)

    @property
    def same(self) -> bool:
        """Whether the cassettes differ at most in their ids, times, tokens and spend."""
        items = self.causes, self.answers, self.effects, self.accepted_effects, self.stale
        others = (
            self.errors,
            self.accepted_findings,
            [score for score in self.scores if score.worse or score.better],
        )
        return not any((*items, *others)) and all(file.change == "changed" for file in self.cassettes)

    def spend(self) -> tuple[Decimal | None, Decimal | None]:
        """Return what the cassettes that differ would have cost before, and would cost now."""
        before = total(file.before.spend for file in self.cassettes if file.before)
        return before, total(file.after.spend for file in self.cassettes if file.after)

    def as_json(self) -> dict[str, Json]:
        """Return the whole review as a JSON object."""

        def fields(pairs: list[tuple[str, Json]]) -> dict[str, Json]:
            return dict(("spend_usd", as_float(pair[1])) if pair[0] == "spend" else pair for pair in pairs)

        before, after = map(as_float, self.spend())
        document = asdict(self, dict_factory=fields)
        return {"same": self.same, **document, "spend_usd": {"before": before, "after": after}}


def review(revision: Revision, paths: Sequence[Path], options: Options, tools: Sequence[Tool]) -> Review:
    """Compare the cassettes and accepted findings under `paths` with those of a revision."""
    return _Reviewer(revision, options, tools).review(paths)


class _Items:
    """Collects items, and merges those that have the same key."""

    def __init__(self, others: str = "") -> None:
        """`others` is added to the first line of an item that also stands for some with another text."""
        self._others = others
        self._merged: set[object] = set()
        self._texts: dict[object, str] = {}
        self._files: dict[object, dict[str, None]] = defaultdict(dict)

    def add(self, text: str, file: str, key: object = None) -> None:
        if self._texts.setdefault(key or text, text) != text:
            self._merged.add(key)
        self._files[key or text][file] = None

    def is_shared(self, key: object) -> bool:
        return len(self._files[key]) > 1

    def sorted(self, keys: Iterable[object] | None = None) -> list[Item]:
        """Return the items, or those with these keys, the most widespread first."""
        items = (
            Item(self._text(key), [*self._files[key]]) for key in (self._texts if keys is None else keys)
        )
        return sorted(items, key=lambda item: -len(item.files))

    def _text(self, key: object) -> str:
        first, line_end, rest = self._texts[key].partition("\n")
        return f"{first}{self._others if key in self._merged else ''}{line_end}{rest}"


class _Reviewer:
    """Reads one pair of cassettes at a time, so that a large suite takes little memory."""

    def __init__(self, revision: Revision, options: Options, tools: Sequence[Tool]) -> None:
        self._revision, self._options, self._tools = revision, options, tools
        self._review = Review(revision.ref, revision.commit)
        self._causes, self._answers, self._stale, self._findings = _Items(), _Items(), _Items(), _Items()
        self._effects, self._accepted_effects = (_Items(", and other calls alike") for _ in range(2))
        self._worse: set[str] = set()
        """The cassettes whose case went from pass to fail."""
        self._is_sure_cause: dict[object, bool] = {}
        self._cases: tuple[list[Cassette], list[Cassette]] = [], []
        """The cassettes of data sets, before and now, each reduced to its result."""
        self._case_folders: set[Path] = set()

    def review(self, paths: Sequence[Path]) -> Review:
        result = self._review
        changed = self._revision.changed_cassettes(paths, self._options.redact)
        for versions in changed:
            with self._noting_errors(versions.path):
                self._add_cassette(versions)
        for path in self._revision.changed_files(paths):
            if path.name.endswith(accepted.SUFFIX):
                with self._noting_errors(path):
                    self._add_findings(path)
        result.scores = self._scores({versions.path for versions in changed})
        # A difference that follows a changed reply is usually its result, unless other cassettes have it too.
        causes = (key for key, sure in self._is_sure_cause.items() if sure or self._causes.is_shared(key))
        result.causes, result.answers = self._causes.sorted(causes), self._answers.sorted()
        result.answers.sort(key=lambda item: self._worse.isdisjoint(item.files))
        result.effects, result.accepted_effects = self._effects.sorted(), self._accepted_effects.sorted()
        result.stale, result.accepted_findings = self._stale.sorted(), self._findings.sorted()
        return result

    def _add_cassette(self, versions: CassetteVersions) -> None:
        name = display_path(versions.path)
        old, new = versions.load()
        self._add_cases(old, new)
        if (old and old.case) or (new and new.case):
            self._case_folders.add(versions.path.parent)
        if new is not None:
            self._add_stale(name, new)
        if old is None or new is None:
            cassette = old or new
            assert cassette is not None
            totals = _totals(traces.from_cassette(cassette, self._options.prices))
            effects = effect_calls(cassette, self._tools)
            if old is None:
                self._review.cassettes.append(CassetteChange(name, "new", None, None, totals, effects))
            else:
                self._review.cassettes.append(CassetteChange(name, "removed", None, totals, None, effects))
            return
        pair = RecordingPair(old, new, self._tools, self._options.volatile, self._options.prices)
        old_name = display_path(versions.old_path) if versions.old_path not in (None, versions.path) else None
        change: Literal["changed", "renamed"] = "renamed" if old_name else "changed"
        self._review.cassettes.append(
            CassetteChange(name, change, old_name, _totals(pair.old), _totals(pair.new))
        )
        for before, after in pair.renames.items():
            self._causes.add(f"the function {clip(before)} is now {clip(after)}", name, (before, after))
            self._is_sure_cause[before, after] = True
        comparison = compare(pair.old, pair.new, pair.volatile, pair.tools)
        for key, text, is_sure in _causes(pair, comparison):
            self._causes.add(text, name, key)
            self._is_sure_cause[key] = is_sure or self._is_sure_cause.get(key, False)
        if answer := _answer(comparison):
            self._answers.add(answer, name)
        is_accepted = bool(pair.effect_changes) and accepted_effects.is_accepted(versions.path, old, new)
        effects_found = self._accepted_effects if is_accepted else self._effects
        for effect, times in Counter(pair.effect_changes).items():
            text = effect.text if times == 1 else f"{times} times: {effect.text}"
            # The same change is reported once, even in calls whose other arguments differ.
            key = (effect.call.partition("(")[0], effect.differences, times) if effect.differences else None
            effects_found.add(text, name, key)
        if old.case and new.case and old.case.passed and not new.case.passed:
            self._worse.add(name)

    def _add_stale(self, name: str, cassette: Cassette) -> None:
        for text in dict.fromkeys(step.stale for step in cassette.trunk if step.stale):
            self._stale.add(
                "\n  ".join(clip(line, 300) for line in text.split("\n")), name, changed_words(text)
            )

    def _add_cases(self, old: Cassette | None, new: Cassette | None) -> None:
        for kept, cassette in zip(self._cases, (old, new), strict=True):
            if cassette and cassette.case:
                kept.append(replace(cassette, trunk=(), outcome=None, branches=(), judges=()))

    def _scores(self, reviewed: set[Path]) -> list[ScoreChange]:
        """Score each data set that has a changed case. Its other cases are the cassettes beside that one."""
        tests = sorted({test for side in self._cases for test in stored_scores(side)})
        folders, redact = sorted(self._case_folders), self._options.redact
        changed = self._revision.changed_cassettes(folders, redact) if folders else []
        for versions in changed:
            if versions.path not in reviewed:
                with self._noting_errors(versions.path):
                    self._add_cases(*versions.load())
        others = {path for folder in folders for path in folder.glob("*.jsonl")}
        for path in sorted(others - {versions.path for versions in changed}):
            if cassettes.peek(path):
                with self._noting_errors(path):
                    cassette = cassettes.load(path)
                    self._add_cases(cassette, cassette)
        before, after = map(stored_scores, self._cases)
        return [_score_change(test, before.get(test), after.get(test)) for test in tests]

    @contextmanager
    def _noting_errors(self, path: Path) -> Iterator[None]:
        try:
            yield
        except FileError as error:
            self._review.errors.append(str(error))
        except UsageError as error:  # The options that the cassette stores are not valid.
            self._review.errors.append(f"{display_path(path)}: {error}")

    def _add_findings(self, path: Path) -> None:
        with self._revision.copy_of(path) as copy:
            before = accepted.load(copy) if copy else frozenset()
        faults: dict[tuple[str, str], list[str]] = defaultdict(list)
        for entry in sorted(accepted.load(path) - before):
            faults[entry.check, entry.cause].append(clip(entry.faults, 60))
        for (check, cause), names in faults.items():
            what = f"{clip(check, 40)}: {clip(cause, 200)}" if check else "inconclusive"
            self._findings.add(f"{what}\n  under {listed(names, 4)}", display_path(path))


def _score_change(test: str, before: StoredScore | None, after: StoredScore | None) -> ScoreChange:
    old, new = before or StoredScore({}), after or StoredScore({})
    return ScoreChange(
        test,
        before=Score(before.score, before.passed, before.total) if before else None,
        after=Score(after.score, after.passed, after.total) if after else None,
        worse=new.worse_than(old),
        better=new.better_than(old),
        new_failures=sorted(
            case for case in new.results.keys() - old.results.keys() if not new.results[case]
        ),
        gone=sorted(old.results.keys() - new.results.keys()),
    )


def _totals(trace: Trace) -> Totals:
    entries = calls_to(trace.journal, None)
    model_calls = sum(entry.kind == "model" for entry in entries)
    output = trace.listing.facts["output"]
    return Totals(trace.status, output, model_calls, len(entries) - model_calls, trace.spend)


def _causes(pair: RecordingPair, comparison: Comparison) -> Iterator[tuple[object, str, bool]]:
    """Yield the key and the text of each possible cause, and whether no earlier reply can explain it."""
    is_first, has_diverged = True, False
    for change in comparison.changes:
        if change.origin == "tool" and _is_incidental(pair, change):
            continue
        key = change.subject, changed_words(change.detail) or change.detail
        text = f"{change.subject}: {change.detail}"
        if change.origin in ("settings", "prompt"):
            yield key, text, change.origin == "settings" or not has_diverged
        elif change.origin == "model" and change.part == "result":
            if is_first:
                yield "model", "the model gave another reply to the same request", True
        elif not has_diverged and change.part in ("request", "result"):
            # A tool's values differ from eval to eval, although the cause is the same.
            yield change.subject, f"{change.subject}, such as: {change.detail}", True
        elif not has_diverged:
            yield key, text, True
        is_first = False
        has_diverged |= change.part in ("result", "step")


def _is_incidental(pair: RecordingPair, change: Change) -> bool:
    """Return whether a tool's change is a new idempotency key, or lies inside another tool."""
    trace, index = (pair.new, change.b) if change.a is None else (pair.old, change.a)
    assert index is not None
    is_key = change.part == "request" and is_key_field(change.subject.rpartition(" at $.")[2])
    return is_key or trace.journal.entries[index].parent is not None


def _answer(comparison: Comparison) -> str:
    """Describe how the outcome changed, or return an empty string if it did not."""
    before, after = comparison.a.status, comparison.b.status
    lines = [] if before == after else [f"the status: [-{before}-]{{+{after}+}}"]
    if "unknown" not in (before, after):
        lines += comparison.output_changes
    return "\n  ".join(lines)
