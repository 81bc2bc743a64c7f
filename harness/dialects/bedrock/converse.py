"""Converse, and Amazon's Nova, which speaks the same format through Invoke."""

import re
from collections.abc import Mapping

from harness.core.conversation import Conversation
from harness.core.exchange import HttpReply, HttpRequest, Json
from harness.core.usage import Reading
from harness.dialects import eventstream
from harness.dialects.bedrock import history, reading, writing
from harness.dialects.bedrock.service import Service, chunks, documents, metered
from harness.dialects.editing import edit
from harness.dialects.replies import Turn
from harness.dialects.values import mapping, mappings

_CONVERSE = re.compile(r"/model/.+/converse(-stream)?$")


class Converse(Service):
    name = "bedrock_converse"

    def claims(self, request: HttpRequest, path: str) -> bool:
        return request.method == "POST" and _CONVERSE.search(path) is not None

    def read(self, request: HttpRequest, reply: HttpReply | None) -> Reading:
        whole = reply is not None and not eventstream.is_one(reply.body)
        return metered(request, reply, reading.read(documents(reply), whole))

    def conversation(self, request: HttpRequest) -> Conversation:
        return history.conversation(request.body)

    def history_errors(self, request: HttpRequest) -> list[str]:
        return history.errors(request.body)

    def with_call_ids(self, reply: HttpReply, ids: Mapping[str, str]) -> HttpReply:
        return edit(reply, lambda document: writing.rename_calls(document, ids))

    def _body(self, turn: Turn) -> Json:
        return writing.body(turn)

    def _frames(self, request: HttpRequest, turn: Turn) -> list[bytes]:
        return [eventstream.event(name, value) for name, value in writing.events(turn)]


class Nova(Converse):
    name = "bedrock_invoke"

    def claims(self, request: HttpRequest, path: str) -> bool:
        if not Service.claims(self, request, path):
            return False
        messages = mappings(mapping(request.body).get("messages"))
        # Only this format's blocks have no type.
        return any("type" not in block for message in messages for block in mappings(message.get("content")))

    def _frames(self, request: HttpRequest, turn: Turn) -> list[bytes]:
        return chunks([{name: value} for name, value in writing.events(turn)], turn)
