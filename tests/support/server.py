"""A loopback HTTP server that plays the remote side."""

import json
import socket
import ssl
import struct
import sys
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from time import sleep

RESET = object()
"""As a reply or as a piece of one: break the connection."""
STALL = object()
"""As a reply or as a piece of one: say no more until the server closes."""


@dataclass
class Seen:
    method: str
    path: str
    headers: dict
    body: bytes

    @property
    def json(self):
        return json.loads(self.body)


@dataclass
class Answer:
    """`body` is bytes, text or a JSON value. `stream` holds bytes, pauses in seconds, RESET and STALL."""

    body: object = b""
    status: int = 200
    headers: dict = field(default_factory=dict)
    stream: object = None


class Server:
    """Answers with `respond(seen)`: an Answer, RESET, STALL or just a body. `seen` lists the requests."""

    def __init__(self, respond, certificate=None):
        self.respond = respond
        self.seen = []
        self.closing = threading.Event()
        self._httpd = _Httpd(("127.0.0.1", 0), _Handler)
        self._httpd.owner = self
        if certificate is not None:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            certificate.configure_cert(context)
            self._httpd.socket = context.wrap_socket(
                self._httpd.socket, server_side=True, do_handshake_on_connect=False
            )
        self.port = self._httpd.server_address[1]
        self.url = f"{'https' if certificate else 'http'}://127.0.0.1:{self.port}"
        threading.Thread(target=self._httpd.serve_forever, args=(0.01,), daemon=True).start()

    def close(self):
        if not self.closing.is_set():
            self.closing.set()
            self._httpd.shutdown()
            self._httpd.server_close()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()


class _Httpd(ThreadingHTTPServer):
    request_queue_size = 256

    def handle_error(self, request, client_address):
        if not isinstance(sys.exc_info()[1], OSError):  # Clients hang up on purpose in these tests.
            super().handle_error(request, client_address)


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def serve(self):
        owner = self.server.owner
        if owner.closing.is_set():
            self.close_connection = True
            return
        seen = Seen(self.command, self.path, {k.lower(): v for k, v in self.headers.items()}, self.read())
        owner.seen.append(seen)
        answer = owner.respond(seen)
        if answer is RESET or answer is STALL:
            self.interrupt(answer)
        else:
            self.write(answer if isinstance(answer, Answer) else Answer(answer))

    do_GET = do_HEAD = do_POST = do_PUT = do_PATCH = do_DELETE = serve

    def read(self):
        if "chunked" not in self.headers.get("transfer-encoding", ""):
            return self.rfile.read(int(self.headers.get("content-length", 0)))
        body = b""
        while size := int(self.rfile.readline(), 16):
            body += self.rfile.read(size + 2)[:-2]
        self.rfile.readline()
        return body

    def write(self, answer):
        body, headers = answer.body, {k.lower(): v for k, v in answer.headers.items()}
        if answer.stream is not None:
            headers = {"content-type": "text/event-stream", "transfer-encoding": "chunked", **headers}
        else:
            if not isinstance(body, bytes | str):
                body, headers = json.dumps(body), {"content-type": "application/json", **headers}
            body = body.encode() if isinstance(body, str) else body
            headers = {"content-type": "text/plain", "content-length": str(len(body)), **headers}
        self.send_response(answer.status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        if answer.stream is not None:
            self.write_stream(answer.stream)
        elif self.command != "HEAD":
            self.wfile.write(body)

    def write_stream(self, pieces):
        for piece in pieces:
            if piece is RESET or piece is STALL:
                return self.interrupt(piece)
            if isinstance(piece, bytes):
                self.wfile.write(b"%x\r\n%s\r\n" % (len(piece), piece))
            else:
                sleep(piece)
        self.wfile.write(b"0\r\n\r\n")

    def interrupt(self, how):
        if how is STALL:
            self.server.owner.closing.wait()
        self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self.close_connection = True
