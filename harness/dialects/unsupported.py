"""The fallback dialect, for model calls in formats that the harness cannot read.

These calls must still be distinguished from tool calls, so that a spend check fails on them instead of
overlooking them.
"""

import re
from typing import NoReturn

from harness.core.conversation import Conversation
from harness.core.errors import UsageError
from harness.core.exchange import HttpReply, HttpRequest, Json
from harness.core.lazy import lazy_regex
from harness.core.usage import Reading, Usage
from harness.dialects.base import Dialect
from harness.dialects.parsing import error_in, json_object, model_asked_for, status_error
from harness.dialects.providers import is_provider
from harness.dialects.replies import Failure, Turn, default_message
from harness.dialects.values import mapping, mappings, string

# These routes take the same body as a model call, but are free.
_FREE_ROUTES = lazy_regex(
    r"[/:](count[-_]?[tT]okens(:rawPredict)?|computeTokens|input_tokens|(de)?tokenize|tokenize-text"
    r"|token_counter|estimate-token-count|apply-template|moderations)$"
)
# A POST to one of these routes is a model call, whatever its body.
_MODEL_ROUTES = lazy_regex(
    r"(:(batchGenerateContent|asyncBatchEmbedContent)"
    r"|/(models|endpoints)/[^/]+:(predict|predictLongRunning|rawPredict|streamRawPredict)"
    r"|/model/.+/invoke-with-bidirectional-stream"
    r"|/agentAliases/[^/]+/sessions/[^/]+/text|/retrieveAndGenerate(Stream)?"
    r"|/flows/[^/]+/aliases/[^/]+(/executions)?|/agenticRetrieveStream"
    r"|/images/(generations|edits|variations)|/audio/(speech|transcriptions|translations)"
    r"|/v1/(text-to-speech/.+|speech-to-text))$"
)
# A tool could also have these routes, so each comes with a body field that identifies a model call.
_AMBIGUOUS_ROUTES = (
    (r"/batches$", "input_file_id"),
    (r"/batch/jobs$", "input_files"),
    (r"/messages/batches$", "requests"),
    (r"/threads(/[^/]+)?/runs$", "assistant_id"),
    (r"/submit_tool_outputs$", "tool_outputs"),
    (r"/fine_tuning/jobs$", "training_file"),
    (r"/v1(/(models|deployments)/[^/]+/[^/]+)?/predictions$", "input"),
    (r"/v1/chat$", "model"),
    (r"/v1/chat$", "preamble"),
    (r"/v1/agents/completions$", "messages"),
    (r"/v1/conversations(/[^/]+(/restart)?)?$", "inputs"),
    (r"/(async-invoke|model-invocation-job)$", "modelId"),
    (r"/ai/run/@.+", "prompt"),
    (r"/ai/run/@.+", "messages"),
    (r"/v1\w*(/.+)?/interactions$", "agent"),
    (r"/v1/ocr$", "document"),
    (r"/agents/[^/]+$", "foundationModel"),
)
# These routes run a model if the request goes to a model provider.
_PROVIDER_ROUTES = lazy_regex(
    r"/(sessions(/[^/]+/events)?|interactions|videos(/edits|/extensions|/[^/]+/remix)?|ocr|rerank|dreams"
    r"|decisions|optimize-prompt|generateQuery|runtimes/.+/invocations)$"
)
# A call that runs in the background reports its usage to a later GET.
_RESULT_ROUTES = lazy_regex(r"//api\.replicate\.com/v1/predictions/[^/?]+(\?|$)")
# On these routes the model is optional, so the body can look like any tool's.
_DEFAULT_MODEL_ROUTES = lazy_regex(
    r"//api\.cohere\.(com|ai)/v1/(chat|generate|embed|rerank|classify|summarize)(\?|$)"
)
_PROMPT_FIELDS = ("messages", "prompt", "input", "inputs", "contents", "texts", "documents")
_SAMPLING_FIELDS = ("max_tokens", "max_completion_tokens", "max_new_tokens", "n_predict", "top_p")
_INFERENCE_WORDS = lazy_regex(
    r"embed|rerank|generat|completion|chat|infer|predict|classif|pooling|invo[ck]|interactions|responses|llm"
    r"|/score$|/v\d+/messages$"
)
_MODEL_FAMILIES = lazy_regex(
    r"gpt|claude|gemini|gemma|llama|mistral|qwen|deepseek|grok|command|embed|^[\w.-]+/[\w.:-]+$",
    re.IGNORECASE,
)


class Unsupported(Dialect):
    """Recognises a model call and reads its model and error, but not its usage or history."""

    name = "unread"
    writable = False

    def claims(self, request: HttpRequest, path: str) -> bool:
        if request.method == "GET":
            return _RESULT_ROUTES.search(request.url) is not None
        if request.method != "POST" or _FREE_ROUTES.search(path):
            return False
        body = mapping(request.body)
        return (
            _MODEL_ROUTES.search(path) is not None
            or _DEFAULT_MODEL_ROUTES.search(request.url) is not None
            or any(field in body and re.search(pattern, path) for pattern, field in _AMBIGUOUS_ROUTES)
            or _looks_like_prompt(body, path)
            or (_PROVIDER_ROUTES.search(path) is not None and is_provider(request))
        )

    def read(self, request: HttpRequest, reply: HttpReply | None) -> Reading:
        document = json_object(reply.body) if reply else None
        fields = mapping(document)
        model = string(fields.get("model")) or string(fields.get("modelVersion")) or model_asked_for(request)
        return Reading(
            usage=Usage(model=model),
            terminated=document is not None,
            error=(status_error(reply) or error_in(fields)) if reply else None,
        )

    def conversation(self, request: HttpRequest) -> Conversation:
        return Conversation(settings=request.body, tools={}, entries=())

    def history_errors(self, request: HttpRequest) -> list[str]:
        return []

    def _body(self, turn: Turn) -> Json:
        _cannot_write()

    def _frames(self, turn: Turn) -> list[bytes]:
        _cannot_write()

    def _error_body(self, failure: Failure) -> Json:
        return {"error": {"message": default_message(failure)}}


def _cannot_write() -> NoReturn:
    raise UsageError(
        "The harness cannot write a reply in this model call's format. "
        "Use a fault that needs no reply, such as timeout, disconnect or status."
    )


def _looks_like_prompt(body: dict[str, Json], path: str) -> bool:
    if any(mappings(turn.get("parts")) for turn in mappings(body.get("contents"))):
        return True
    if not any(isinstance(body.get(field), str | list | dict) for field in _PROMPT_FIELDS):
        return False
    parameters = mapping(body.get("parameters"))
    if any(name in body or name in parameters for name in _SAMPLING_FIELDS):
        return True
    # A washing machine has a model and documents too, so something else must point to a language model.
    return bool(string(body.get("model"))) and (
        "prompt" in body
        or any("role" in message for message in mappings(body.get("messages")))
        or {"query", "documents"} <= body.keys()
        or _INFERENCE_WORDS.search(path) is not None
        or _MODEL_FAMILIES.search(body["model"]) is not None
    )
