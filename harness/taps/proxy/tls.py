"""One side of a TLS session, with no socket of its own."""

import ssl
from contextlib import suppress

RECORD_HEAD = 5


class Tls:
    def __init__(self, context: ssl.SSLContext, hostname: str | None = None) -> None:
        """The client's side if there is a `hostname` to verify, else the server's."""
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._session = context.wrap_bio(self._incoming, self._outgoing, hostname is None, hostname)
        self._unfinished = bytearray()
        self.ended = False
        self.failure: ssl.SSLError | None = None

    @property
    def protocol(self) -> str | None:
        return self._session.selected_alpn_protocol()

    @property
    def is_mid_record(self) -> bool:
        return bool(self._unfinished)

    def shake_hands(self, data: bytes) -> bool:
        """Take the handshake as far as `data` allows, and say whether it is done."""
        self._feed(data)
        try:
            self._session.do_handshake()
        except ssl.SSLWantReadError:
            return False
        return True

    def decrypt(self, data: bytes) -> bytes:
        self._feed(data)
        pieces = []
        try:
            while piece := self._session.read(1 << 14):
                pieces.append(piece)
            self.ended = True
        except ssl.SSLWantReadError:
            pass
        except ssl.SSLZeroReturnError:
            self.ended = True
        except ssl.SSLError as error:
            self.ended, self.failure = True, error
        return b"".join(pieces)

    def encrypt(self, data: bytes) -> bytes:
        if data:
            self._session.write(data)
        return self.output()

    def output(self) -> bytes:
        return self._outgoing.read()

    def say_goodbye(self) -> None:
        with suppress(ssl.SSLError):  # It would go on to wait for the peer's goodbye.
            self._session.unwrap()

    def _feed(self, data: bytes) -> None:
        self._incoming.write(data)
        # OpenSSL does not tell when it holds half a record, so follow the records' lengths here.
        self._unfinished += data
        while len(self._unfinished) >= RECORD_HEAD:
            size = RECORD_HEAD + int.from_bytes(self._unfinished[3:RECORD_HEAD])
            if len(self._unfinished) < size:
                break
            del self._unfinished[:size]
