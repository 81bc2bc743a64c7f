"""Stands in for the outcome of a traced run. A trace holds the model's last reply, but not the output."""

from dataclasses import replace

from harness.core.cassette import Outcome
from harness.core.effects import leaves
from harness.core.events import Baseline
from harness.core.exchange import Json
from harness.core.journal import Journal
from harness.core.lazy import lazy_regex
from harness.core.plain import plain
from harness.dialects.values import dump, parse
from harness.engine.traces.tools import is_converted

_WORD = lazy_regex(r"\w+")


def with_final_answer(baseline: Baseline, journal: Journal, outcome: Outcome) -> Baseline:
    """Return a baseline that holds the agent's output to the model's last reply.

    Prose must contain that reply, or be a part of it. An object must agree with a structured reply in the
    fields that they share. Any other output is reported as not compared.
    """
    replies = [entry.reading for entry in journal.model_calls if entry.parent is None]
    last = replies[-1] if replies else None
    answer = last.text if last and not last.tool_calls else ""
    output = plain(outcome.output)
    value = parse(output, otherwise=output) if isinstance(output, str) else output
    fields = _structured_answer(journal)
    if isinstance(fields, dict) and isinstance(value, dict) and not fields.keys().isdisjoint(value):
        if (answered := _as_answered(value, fields)) != value:
            stored = dump(answered) if isinstance(output, str) else answered
            return replace(baseline, status=outcome.status, output=stored)
        if value.keys() == fields.keys():
            return baseline
        return replace(baseline, uncompared=(*baseline.uncompared, "output"))
    expected, given = _words(answer), _words(" ".join(leaves(value)))
    if expected.strip() and (expected in given or expected in _words(str(output))):
        return baseline
    is_prose = isinstance(value, str) and len(given.split()) > 1 and parse(answer) is None
    if not is_prose or not expected.strip() or given in expected:
        return replace(baseline, uncompared=(*baseline.uncompared, "output"))
    return replace(baseline, status=outcome.status, output=answer)


def _structured_answer(journal: Journal) -> Json:
    """Return the last reply as a value: its JSON text, or the arguments of a call that only ends the run."""
    steps = [entry for entry in journal.entries if entry.parent is None]
    last = steps[-1].reading if steps and steps[-1].kind == "model" else None
    if last is None or len(last.tool_calls) > 1:
        return None
    return parse(last.tool_calls[0].arguments if last.tool_calls else last.text)


def _as_answered(value: Json, answer: Json) -> Json:
    """Return an output with the model's value in each place where the two disagree."""
    if isinstance(value, dict) and isinstance(answer, dict):
        return {name: _as_answered(item, answer.get(name, item)) for name, item in value.items()}
    if isinstance(value, list) and isinstance(answer, list) and len(value) == len(answer):
        return list(map(_as_answered, value, answer))
    return value if answer is None or is_converted(answer, value) else answer


def _words(text: str) -> str:
    return f" {' '.join(_WORD.findall(text.casefold()))} "
