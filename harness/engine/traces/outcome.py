"""Stands in for the outcome of a traced run. A trace holds the model's last reply, but not the output."""

import re
from dataclasses import replace

from harness.core.cassette import Outcome
from harness.core.effects import leaves
from harness.core.events import Baseline
from harness.core.journal import Journal
from harness.core.plain import plain
from harness.dialects.values import parse

_WORD = re.compile(r"\w+")


def with_final_answer(baseline: Baseline, journal: Journal, outcome: Outcome) -> Baseline:
    """Return a baseline that holds an agent which answers in prose to the model's last reply.

    Such an output must contain that reply, or be a part of it. Any other output is reported as not compared.
    """
    replies = [entry.reading for entry in journal.model_calls if entry.parent is None]
    last = replies[-1] if replies else None
    answer = last.text if last and not last.tool_calls else ""
    output = plain(outcome.output)
    value = parse(output, otherwise=output) if isinstance(output, str) else output
    expected, given = _words(answer), _words(" ".join(leaves(value)))
    if expected.strip() and (expected in given or expected in _words(str(output))):
        return baseline
    is_prose = isinstance(value, str) and len(given.split()) > 1 and parse(answer) is None
    if not is_prose or not expected.strip() or given in expected:
        return replace(baseline, uncompared=(*baseline.uncompared, "output"))
    return replace(baseline, status=outcome.status, output=answer)


def _words(text: str) -> str:
    return f" {' '.join(_WORD.findall(text.casefold()))} "
