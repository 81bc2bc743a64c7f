"""The dialect for OpenAI's legacy Completions API, which takes a prompt, returns text and has no tools."""

from collections.abc import Mapping

from harness.core.conversation import Conversation
from harness.core.exchange import HttpRequest, Json, set_only
from harness.dialects import sse
from harness.dialects.histories import prompt_conversation
from harness.dialects.openai_chat import OpenAIChat
from harness.dialects.openai_chat.writing import closing_frames, usage_json
from harness.dialects.parsing import is_model_request
from harness.dialects.replies import CREATED, Turn, deltas
from harness.dialects.values import dump

_FINISH_REASONS: Mapping[str | None, str] = {"length": "length", "refusal": "content_filter"}


class OpenAICompletions(OpenAIChat):
    """OpenAI's `/completions`. Its replies are read in the same way as chat completions."""

    name = "openai_completions"

    def claims(self, request: HttpRequest, path: str) -> bool:
        is_route = path.endswith("/completions") and not path.endswith(
            ("/chat/completions", "/fim/completions")
        )
        return is_route and is_model_request(request, path, "prompt")

    def conversation(self, request: HttpRequest) -> Conversation:
        return prompt_conversation(request, "prompt")

    def _body(self, turn: Turn) -> Json:
        reason = _FINISH_REASONS.get(turn.finish, "stop")
        return _completion(turn, turn.text, reason) | set_only(usage=usage_json(turn.usage))

    def _frames(self, turn: Turn) -> list[bytes]:
        frames = [sse.frame(dump(_completion(turn, piece, None))) for piece in deltas(turn.text)]
        if turn.finish is None:
            return frames
        last = _completion(turn, "", _FINISH_REASONS.get(turn.finish, "stop"))
        return [*frames, sse.frame(dump(last)), *closing_frames(last, turn)]


def _completion(turn: Turn, text: str, finish_reason: str | None) -> dict[str, Json]:
    choice = {"index": 0, "text": text, "logprobs": None, "finish_reason": finish_reason}
    head = {"id": f"cmpl-{turn.id}", "object": "text_completion", "created": CREATED, "model": turn.model}
    return head | set_only(service_tier=turn.usage.service_tier) | {"choices": [choice]}
