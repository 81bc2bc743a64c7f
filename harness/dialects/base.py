"""What every dialect can do."""

from abc import ABC, abstractmethod

from harness.core.exchange import HttpReply, HttpRequest
from harness.core.usage import Reading


class Dialect(ABC):
    name: str

    @abstractmethod
    def claims(self, request: HttpRequest, path: str) -> bool:
        """Whether this is a model call in this format. `path` is decoded and has no closing slash."""

    @abstractmethod
    def read(self, request: HttpRequest, reply: HttpReply | None) -> Reading:
        """What the reply used and said, as far as it got. It never raises, whatever the bytes."""
