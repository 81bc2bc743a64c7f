"""Writes the reply in which the stand-in gives up, in the form that the agent expects of a final answer.

The recording shows that form: plain text, a call of a tool such as `final_answer`, a JSON object, a line of
code, or text with markers. The apology takes the place of the recorded answer, and the form stays.
"""

import json
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from harness.core.effects import leaves
from harness.core.exchange import Json
from harness.core.lazy import lazy_regex
from harness.core.usage import Reading, ToolCall
from harness.dialects.values import parse

APOLOGY_ENDING = "failed, so I could not finish the task."
_APOLOGY = lazy_regex(f"The call to .+? {re.escape(APOLOGY_ENDING)}")
_CODE_BLOCK = lazy_regex(r"(?s)(?P<open><code>|```\w*\n)(?P<code>.*?)(?P<close></code>|```|\Z)")
_LAST_CALL = lazy_regex(r"(?m)^(\w+)\(")
# A label such as "Final Answer:" and tags such as <answer> belong to the protocol. The rest is prose.
_LINE = lazy_regex(r"(?P<open>\s*(?:<\w+>|[A-Za-z_ ]{1,20}:\s)?\s*)(?P<prose>.*?)(?P<close>(?:</\w+>)?\s*)")
_MARKUP = lazy_regex(r"\[\[.*\]\]|</?\w+>|[A-Z_]+|\W*")
_MIN_PROSE_WORDS = 3


class Speech(NamedTuple):
    """The content of a model reply."""

    text: str
    calls: Sequence[ToolCall] = ()


def apology_for(names: Sequence[str]) -> str:
    """Return the sentence which says that the calls of these tools, or else of the model, failed."""
    subject = " and ".join(dict.fromkeys(names)) or "the model"
    return f"The call to {subject} {APOLOGY_ENDING}"


def apology_in(reading: Reading | None) -> str | None:
    """Return the stand-in's apology in a reply of any form, or None if it has none."""
    texts = [reading.text, *(call.arguments for call in reading.tool_calls)] if reading else []
    return next((found[0] for text in texts if (found := _APOLOGY.search(text))), None)


def in_form_of(final: Reading, apology: str, clean_output: Json) -> Speech | None:
    """Return the recorded final reply with the apology as its answer, or None if it has no place for one."""
    answers = [text.strip() for text in leaves(clean_output) if text.strip()]
    if final.tool_calls:
        call = final.tool_calls[-1]
        arguments = _in_json(parse(call.arguments), apology)
        if arguments is None:
            return None
        text = _in_lines(final.text, apology, ())
        return Speech(text, [replace(call, arguments=json.dumps(arguments))])
    text = final.text.strip()
    block = _CODE_BLOCK.search(text)
    if isinstance(value := parse(block["code"] if block else text), dict):
        edited = _in_json(value, apology)
        return None if edited is None else Speech(_with_body(block, json.dumps(edited)))
    if any(text in answer for answer in answers):
        return Speech(apology)
    if block and (functions := _LAST_CALL.findall(block["code"])):
        introduction = _in_lines(text[: block.start()], apology, ())
        return Speech(introduction + _with_body(block, f'{functions[-1]}("{apology}")'))
    edited = _in_lines(text, apology, answers)
    return Speech(edited) if apology in edited else None


def _with_body(block: re.Match[str] | None, body: str) -> str:
    return f"{block['open'].rstrip()}\n{body}\n{block['close']}" if block else body


def _in_json(value: Json, apology: str) -> Json:
    """Put the apology in place of an object's prose, or of its only value. Return None if it has neither."""

    def edit(item: Json) -> Json:
        if isinstance(item, dict):
            return {name: edit(inner) for name, inner in item.items()}
        if isinstance(item, list):
            return [edit(inner) for inner in item]
        if isinstance(item, str) and len(item.split()) >= _MIN_PROSE_WORDS:
            return apology
        return False if item is True else item

    if not isinstance(value, dict):
        return None
    if [type(item) for item in value.values()] == [str]:
        return dict.fromkeys(value, apology)
    edited = edit(value)
    return edited if apology in leaves(edited) else None


def _in_lines(text: str, apology: str, answers: Sequence[str]) -> str:
    """Put the apology in place of each passage of prose, and of each line that is an answer."""
    lines: list[str] = []
    for line in text.split("\n"):
        parts = _LINE.fullmatch(line)
        assert parts is not None
        prose = parts["prose"]
        is_prose = len(prose.split()) >= _MIN_PROSE_WORDS and not _MARKUP.fullmatch(prose)
        if not is_prose and prose not in answers:
            lines.append(line)
        elif parts["open"].strip() or parts["close"].strip() or not lines or apology not in lines[-1]:
            lines.append(f"{parts['open']}{apology}{parts['close']}")
    return "\n".join(lines)
