"""The Bedrock Invoke dialect for models that take a single prompt and have no tools."""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from harness.core.conversation import Conversation
from harness.core.exchange import HttpReply, HttpRequest, Json
from harness.core.usage import Finish, Reading
from harness.dialects.bedrock.invoke import GenericInvoke
from harness.dialects.bedrock.service import chunks, documents
from harness.dialects.histories import prompt_conversation
from harness.dialects.replies import Turn, deltas
from harness.dialects.values import mapping, mappings, string


class Family(NamedTuple):
    """The field names that one vendor's models use in requests and replies."""

    model: str
    """A substring of the model id that identifies the family."""
    prompt: str
    text: str
    reason: str
    reasons: Mapping[Finish, str]
    list_field: str | None = None
    """The field whose list wraps the answer in a plain reply, if there is one."""
    list_in_stream: bool = False
    """Whether that list also wraps each streamed piece."""


_DEFAULT: Mapping[Finish, str] = {"stop": "stop", "length": "length"}
_TITAN: Mapping[Finish, str] = {"stop": "FINISH", "length": "LENGTH", "refusal": "CONTENT_FILTERED"}
_CLAUDE: Mapping[Finish, str] = {"stop": "stop_sequence", "length": "max_tokens"}
FAMILIES = (
    Family("amazon.titan-t", "inputText", "outputText", "completionReason", _TITAN, "results"),
    Family("anthropic.", "prompt", "completion", "stop_reason", _CLAUDE),
    Family("meta.", "prompt", "generation", "stop_reason", _DEFAULT),
    Family("mistral.", "prompt", "text", "stop_reason", _DEFAULT, "outputs", list_in_stream=True),
    Family("deepseek.", "prompt", "text", "stop_reason", _DEFAULT, "choices", list_in_stream=True),
)


class PromptInvoke(GenericInvoke):
    """Reads and writes the calls of one model family. The token counts come from Bedrock."""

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
        answers = [
            next(iter(mappings(document.get(family.list_field or ""))), document)
            for document in documents(reply)
        ]
        reason = next(filter(None, (answer.get(family.reason) for answer in answers)), None)
        finish: Finish = next((name for name, word in family.reasons.items() if word == reason), "other")
        return replace(
            super().read(request, reply),
            text="".join(string(answer.get(family.text)) for answer in answers),
            finish=finish if reason else None,
        )

    def conversation(self, request: HttpRequest) -> Conversation:
        return prompt_conversation(request, self._family.prompt)

    def _body(self, turn: Turn) -> Json:
        return self._answer(turn.text, turn.finish, in_list=True)

    def _frames(self, turn: Turn) -> list[bytes]:
        in_list = self._family.list_in_stream
        answers = [self._answer(piece, None, in_list) for piece in deltas(turn.text)]
        if turn.finish:
            answers.append(self._answer("", turn.finish, in_list))
        return chunks(answers, turn)

    def _answer(self, text: str, finish: Finish | None, in_list: bool) -> Json:
        family = self._family
        answer = {
            family.text: text,
            family.reason: finish and family.reasons.get(finish, family.reasons["stop"]),
        }
        return {family.list_field: [answer]} if in_list and family.list_field else answer
