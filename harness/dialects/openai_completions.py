"""OpenAI's older Completions: a prompt in, text out, and no tools."""

from collections.abc import Mapping

from harness.core.conversation import Conversation
from harness.core.exchange import HttpRequest, Json, set_only
from harness.dialects import sse
from harness.dialects.histories import lone_prompt
from harness.dialects.openai_chat import OpenAIChat
from harness.dialects.openai_chat.writing import closing_frames, usage_of
from harness.dialects.replies import CREATED, Turn, deltas
from harness.dialects.reports import asks_with
from harness.dialects.values import dump

_FINISH_REASONS: Mapping[str | None, str] = {"length": "length", "refusal": "content_filter"}


class OpenAICompletions(OpenAIChat):
    name = "openai_completions"

    def claims(self, request: HttpRequest, path: str) -> bool:
        is_route = path.endswith("/completions") and not path.endswith(
            ("/chat/completions", "/fim/completions")
        )
        return is_route and asks_with(request, path, "prompt")

    def conversation(self, request: HttpRequest) -> Conversation:
        return lone_prompt(request, "prompt")

    def _body(self, turn: Turn) -> Json:
        reason = _FINISH_REASONS.get(turn.finish, "stop")
        return _completion(turn, turn.text, reason) | set_only(usage=usage_of(turn.usage))

    def _frames(self, turn: Turn) -> list[bytes]:
        written = [sse.frame(dump(_completion(turn, piece, None))) for piece in deltas(turn.text)]
        if turn.finish is None:
            return written
        last = _completion(turn, "", _FINISH_REASONS.get(turn.finish, "stop"))
        return [*written, sse.frame(dump(last)), *closing_frames(last, turn)]


def _completion(turn: Turn, text: str, finish_reason: str | None) -> dict[str, Json]:
    choice = {"index": 0, "text": text, "logprobs": None, "finish_reason": finish_reason}
    head = {"id": f"cmpl-{turn.id}", "object": "text_completion", "created": CREATED, "model": turn.model}
    return head | set_only(service_tier=turn.usage.service_tier) | {"choices": [choice]}
