"""Converse, and Amazon's Nova, which speaks the same format through Invoke."""

import re

from harness.core.exchange import HttpReply, HttpRequest
from harness.core.usage import Reading
from harness.dialects import eventstream
from harness.dialects.bedrock import history, reading, writing
from harness.dialects.bedrock.service import Service, chunks, documents, metered
from harness.dialects.replies import Turn
from harness.dialects.values import mapping, mappings

_CONVERSE = re.compile(r"/model/.+/converse(-stream)?$")


class Converse(Service):
    name = "bedrock_converse"
    conversation = staticmethod(history.conversation)
    history_errors = staticmethod(history.errors)
    _rename_calls = staticmethod(writing.rename_calls)
    _body = staticmethod(writing.body)

    def claims(self, request: HttpRequest, path: str) -> bool:
        return request.method == "POST" and _CONVERSE.search(path) is not None

    def read(self, request: HttpRequest, reply: HttpReply | None) -> Reading:
        whole = reply is not None and not eventstream.is_one(reply.body)
        return metered(request, reply, reading.read(documents(reply), whole))

    def _frames(self, turn: Turn) -> list[bytes]:
        return [eventstream.event(name, value) for name, value in writing.events(turn)]


class Nova(Converse):
    name = "bedrock_invoke"

    def claims(self, request: HttpRequest, path: str) -> bool:
        if not Service.claims(self, request, path):
            return False
        messages = mappings(mapping(request.body).get("messages"))
        # Only this format's blocks have no type.
        return any("type" not in block for message in messages for block in mappings(message.get("content")))

    def _frames(self, turn: Turn) -> list[bytes]:
        return chunks([{name: value} for name, value in writing.events(turn)], turn)
