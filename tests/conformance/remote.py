"""The other side of the conformance suite: it says what it was told, in capitals."""

import json
import struct
import threading
import time
import zlib
from email import message_from_bytes

from tests.support.provider import last_user_text, say
from tests.support.server import Answer

AT_ONCE = [f"together {number}" for number in range(4)]
PATIENCE = 30


class Remote:
    """What any protocol's server keeps track of. It holds replies back in ways that a sound tap allows."""

    def __init__(self, signal):
        self.signal = signal
        self.asked = []
        self.first_piece_arrived = False
        self.overlapped = False
        self._barrier = threading.Barrier(len(AT_ONCE), timeout=PATIENCE)

    def answer(self, prompt):
        """No prompt of AT_ONCE is answered until all of them have come."""
        self.asked.append(prompt)
        if prompt in AT_ONCE:
            self._barrier.wait()
            self.overlapped = True
        return prompt.upper()

    def await_first_piece(self):
        """Call it in the middle of a stream."""
        deadline = time.monotonic() + PATIENCE
        while not self.signal.exists() and time.monotonic() < deadline:
            time.sleep(0.005)
        self.first_piece_arrived = self.signal.exists()

    def respond(self, seen):
        """For tests/support/server.py, in the dialect that the path names."""
        if seen.path.endswith("/files"):
            self.asked.append("upload")
            return {"id": "UPLOAD" if bytes(range(256)) in _parts(seen) else "damaged"}
        if "/converse" in seen.path:
            answer = _converse(seen, self.answer(seen.json["messages"][0]["content"][0]["text"]))
        elif "/models/" in seen.path:
            answer = _gemini(seen, self.answer(seen.json["contents"][0]["parts"][0]["text"]))
        else:
            answer = say(seen, self.answer(last_user_text(seen)), piece=1)
        if answer.stream is not None:
            answer.stream = self._paused(answer.stream)
        return answer

    def _paused(self, frames):
        yield from frames[: len(frames) // 2]
        self.await_first_piece()
        yield from frames[len(frames) // 2 :]


def _parts(seen):
    head = f"content-type: {seen.headers['content-type']}\r\n\r\n".encode()
    return [part.get_payload(decode=True) for part in message_from_bytes(head + seen.body).get_payload()]


def _gemini(seen, text):
    def reply(text, **ending):
        candidate = {"content": {"role": "model", "parts": [{"text": text}]}, **ending}
        usage = {"promptTokenCount": 100, "candidatesTokenCount": 20, "totalTokenCount": 120}
        return {"candidates": [candidate], "usageMetadata": usage, "modelVersion": "scripted"}

    if ":streamGenerateContent" not in seen.path:
        return Answer(reply(text, finishReason="STOP"))
    replies = [*map(reply, text[:-1]), reply(text[-1], finishReason="STOP")]
    return Answer(stream=[f"data: {json.dumps(reply)}\r\n\r\n".encode() for reply in replies])


def _converse(seen, text):
    used = {
        "usage": {"inputTokens": 100, "outputTokens": 20, "totalTokens": 120},
        "metrics": {"latencyMs": 1},
    }
    if not seen.path.endswith("-stream"):
        message = {"role": "assistant", "content": [{"text": text}]}
        return Answer({"output": {"message": message}, "stopReason": "end_turn", **used})
    events = [
        _event("messageStart", {"role": "assistant"}),
        *(_event("contentBlockDelta", {"contentBlockIndex": 0, "delta": {"text": piece}}) for piece in text),
        _event("contentBlockStop", {"contentBlockIndex": 0}),
        _event("messageStop", {"stopReason": "end_turn"}),
        _event("metadata", used),
    ]
    return Answer(stream=events, headers={"content-type": "application/vnd.amazon.eventstream"})


def _event(name, payload):
    fields = {":event-type": name, ":content-type": "application/json", ":message-type": "event"}
    headers = b"".join(
        bytes([len(key)]) + key.encode() + struct.pack(">BH", 7, len(value)) + value.encode()
        for key, value in fields.items()
    )
    body = json.dumps(payload).encode()
    prelude = struct.pack(">II", 16 + len(headers) + len(body), len(headers))
    message = prelude + struct.pack(">I", zlib.crc32(prelude)) + headers + body
    return message + struct.pack(">I", zlib.crc32(message))
