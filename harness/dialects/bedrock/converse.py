"""The dialects for Bedrock's Converse API, and for Amazon Nova, which uses the same format through Invoke."""

from harness.core.exchange import HttpReply, HttpRequest
from harness.core.lazy import lazy_regex
from harness.core.usage import Reading
from harness.dialects import eventstream
from harness.dialects.bedrock import history, reading, writing
from harness.dialects.bedrock.service import BedrockDialect, chunks, documents, with_bedrock_metadata
from harness.dialects.replies import Turn
from harness.dialects.values import mapping, mappings

_CONVERSE = lazy_regex(r"/model/.+/converse(-stream)?$")


class Converse(BedrockDialect):
    """Bedrock's Converse and ConverseStream."""

    name = "bedrock_converse"
    conversation = staticmethod(history.conversation)
    history_errors = staticmethod(history.errors)
    _rename_calls = staticmethod(writing.rename_calls)
    _body = staticmethod(writing.body)

    def claims(self, request: HttpRequest, path: str) -> bool:
        return request.method == "POST" and _CONVERSE.search(path) is not None

    def read(self, request: HttpRequest, reply: HttpReply | None) -> Reading:
        is_plain = reply is not None and not eventstream.is_stream(reply.body)
        return with_bedrock_metadata(request, reply, reading.read(documents(reply), is_plain))

    def _frames(self, turn: Turn) -> list[bytes]:
        return [eventstream.event(name, value) for name, value in writing.events(turn)]


class Nova(Converse):
    """Amazon Nova, which sends the Converse format through Invoke."""

    name = "bedrock_invoke"

    def claims(self, request: HttpRequest, path: str) -> bool:
        if not BedrockDialect.claims(self, request, path):
            return False
        messages = mappings(mapping(request.body).get("messages"))
        # Nova is the only format whose content blocks have no type.
        return any("type" not in block for message in messages for block in mappings(message.get("content")))

    def _frames(self, turn: Turn) -> list[bytes]:
        return chunks([{name: value} for name, value in writing.events(turn)], turn)
