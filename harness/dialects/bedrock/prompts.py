"""Invoke, for models that take a prompt and have no tools. Bedrock counts their tokens."""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from harness.core.conversation import Conversation
from harness.core.exchange import HttpReply, HttpRequest, Json
from harness.core.usage import Finish, Reading
from harness.dialects.bedrock.invoke import Other
from harness.dialects.bedrock.service import chunks, documents
from harness.dialects.histories import lone_prompt
from harness.dialects.replies import Turn, deltas
from harness.dialects.values import mapping, mappings, string


class Family(NamedTuple):
    """One maker's names for the parts of a call."""

    model: str
    """A part of the model's id."""
    prompt: str
    text: str
    reason: str
    reasons: Mapping[Finish, str]
    holder: str | None = None
    """The list that holds the answer in a plain reply."""
    held_in_stream: bool = False


_USUAL: Mapping[Finish, str] = {"stop": "stop", "length": "length"}
_TITAN: Mapping[Finish, str] = {"stop": "FINISH", "length": "LENGTH", "refusal": "CONTENT_FILTERED"}
_CLAUDE: Mapping[Finish, str] = {"stop": "stop_sequence", "length": "max_tokens"}
FAMILIES = (
    Family("amazon.titan-t", "inputText", "outputText", "completionReason", _TITAN, "results"),
    Family("anthropic.", "prompt", "completion", "stop_reason", _CLAUDE),
    Family("meta.", "prompt", "generation", "stop_reason", _USUAL),
    Family("mistral.", "prompt", "text", "stop_reason", _USUAL, "outputs", held_in_stream=True),
    Family("deepseek.", "prompt", "text", "stop_reason", _USUAL, "choices", held_in_stream=True),
)


class Prompted(Other):
    writable = True

    def __init__(self, family: Family) -> None:
        self._family = family

    def claims(self, request: HttpRequest, path: str) -> bool:
        family = self._family
        return (
            super().claims(request, path) and family.model in path and family.prompt in mapping(request.body)
        )

    def read(self, request: HttpRequest, reply: HttpReply | None) -> Reading:
        family = self._family
        answers = [next(iter(mappings(said.get(family.holder or ""))), said) for said in documents(reply)]
        reason = next(filter(None, (answer.get(family.reason) for answer in answers)), None)
        finish: Finish = next((name for name, word in family.reasons.items() if word == reason), "other")
        return replace(
            super().read(request, reply),
            text="".join(string(answer.get(family.text)) for answer in answers),
            finish=finish if reason else None,
        )

    def conversation(self, request: HttpRequest) -> Conversation:
        return lone_prompt(request, self._family.prompt)

    def _body(self, turn: Turn) -> Json:
        return self._answer(turn.text, turn.finish, held=True)

    def _frames(self, turn: Turn) -> list[bytes]:
        held = self._family.held_in_stream
        answers = [self._answer(piece, None, held) for piece in deltas(turn.text)]
        return chunks([*answers, self._answer("", turn.finish, held)] if turn.finish else answers, turn)

    def _answer(self, text: str, finish: Finish | None, held: bool) -> Json:
        family = self._family
        answer = {
            family.text: text,
            family.reason: finish and family.reasons.get(finish, family.reasons["stop"]),
        }
        return {family.holder: [answer]} if held and family.holder else answer
