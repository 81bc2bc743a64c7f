"""Model calls in formats that have no dialect yet.

They are still told apart from tools, so that a spend check fails on them and does not overlook them.
"""

import re
from typing import NoReturn

from harness.core.conversation import Conversation
from harness.core.errors import UsageError
from harness.core.exchange import HttpReply, HttpRequest, Json
from harness.core.usage import Reading, Usage
from harness.dialects.base import Dialect
from harness.dialects.replies import Failure, Turn, plain_words
from harness.dialects.reports import error_in, model_asked_for, status_error, whole_object
from harness.dialects.values import mapping, mappings, string

# These take a model call's body, and bill nothing.
_FREE = re.compile(
    r"[/:](count[-_]?[tT]okens(:rawPredict)?|computeTokens|input_tokens|(de)?tokenize|tokenize-text"
    r"|token_counter|estimate-token-count|apply-template|moderations)$"
)
# Paths at which a POST is a model call whatever its body.
_CALLS = re.compile(
    r"(:(batchGenerateContent|asyncBatchEmbedContent)"
    r"|/(models|endpoints)/[^/]+:(predict|predictLongRunning|rawPredict|streamRawPredict)"
    r"|/model/.+/invoke-with-bidirectional-stream"
    r"|/agentAliases/[^/]+/sessions/[^/]+/text|/retrieveAndGenerate(Stream)?"
    r"|/images/(generations|edits|variations)|/audio/(speech|transcriptions|translations)"
    r"|/v1/(text-to-speech/.+|speech-to-text))$"
)
# Paths that a tool might have too, each with a field that settles it.
_CALLS_WITH_FIELD = (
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
)
# A call that runs in the background reports its usage to a later GET.
_RESULTS = re.compile(r"//api\.replicate\.com/v1/predictions/[^/?]+(\?|$)")
# Here the model is optional, and the body looks like any tool's.
_DEFAULT_MODEL = re.compile(
    r"//api\.cohere\.(com|ai)/v1/(chat|generate|embed|rerank|classify|summarize)(\?|$)"
)
_PROMPTS = ("messages", "prompt", "input", "inputs", "contents", "texts", "documents")
_SAMPLING = ("max_tokens", "max_completion_tokens", "max_new_tokens", "n_predict", "top_p")


class Unread(Dialect):
    name = "unread"
    writable = False

    def claims(self, request: HttpRequest, path: str) -> bool:
        if request.method == "GET":
            return _RESULTS.search(request.url) is not None
        if request.method != "POST" or _FREE.search(path):
            return False
        body = mapping(request.body)
        return (
            _CALLS.search(path) is not None
            or _DEFAULT_MODEL.search(request.url) is not None
            or any(field in body and re.search(pattern, path) for pattern, field in _CALLS_WITH_FIELD)
            or _prompts_a_model(body)
        )

    def read(self, request: HttpRequest, reply: HttpReply | None) -> Reading:
        document = whole_object(reply.body) if reply else None
        named = mapping(document)
        model = string(named.get("model")) or string(named.get("modelVersion")) or model_asked_for(request)
        return Reading(
            usage=Usage(model=model),
            terminated=document is not None,
            error=(status_error(reply) or error_in(named)) if reply else None,
        )

    def conversation(self, request: HttpRequest) -> Conversation:
        return Conversation(settings=request.body, tools={}, entries=())

    def history_errors(self, request: HttpRequest) -> list[str]:
        return []

    def _body(self, turn: Turn) -> Json:
        _cannot_write()

    def _frames(self, turn: Turn) -> list[bytes]:
        _cannot_write()

    def _error_body(self, what: Failure) -> Json:
        return {"error": {"message": plain_words(what)}}


def _cannot_write() -> NoReturn:
    raise UsageError(
        "The harness cannot write a reply in this model call's format. "
        "Use a fault that needs no reply, such as timeout, disconnect or status."
    )


def _prompts_a_model(body: dict[str, Json]) -> bool:
    if any(mappings(turn.get("parts")) for turn in mappings(body.get("contents"))):
        return True
    if not any(isinstance(body.get(field), str | list | dict) for field in _PROMPTS):
        return False
    parameters = mapping(body.get("parameters"))
    return bool(string(body.get("model"))) or any(name in body or name in parameters for name in _SAMPLING)
