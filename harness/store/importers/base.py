"""Defines `Importer`, the interface for reading another tool's files, and what an importer can yield."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from harness.core.cassette import Cassette
from harness.core.lazy import dataclass
from harness.store.vcrpy.reading import Secrets

FORMATS = (
    "OTLP, Jaeger, Tempo, span dumps, Langfuse, LangSmith, MLflow, Braintrust, Phoenix, Logfire, "
    "lists of messages and vcrpy's files"
)

IMPORTERS: list[type["Importer"]] = []
"""Every subclass of `Importer`, in the order in which they were defined."""


class Importer(ABC):
    """Reads one kind of file. Defining a subclass registers it, and a later one is asked first."""

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        IMPORTERS.append(cls)

    @abstractmethod
    def recognises(self, path: Path, start: bytes) -> bool:
        """Return whether this importer reads the file. `start` is its first MiB, after any gzip is undone."""

    @abstractmethod
    def read(self, path: Path) -> Iterable[Any]:
        """Yield the file's records as JSON values, in any of the shapes that the harness imports.

        The simplest is one run as `{"id": ..., "messages": [...]}`. The harness redacts what is yielded.
        """


@dataclass(frozen=True)
class WireRecording:
    """A recording of real requests, which becomes a cassette without being read as a trace."""

    id: str
    load: Callable[[Secrets], Cassette]
    """Returns the cassette, redacted of these extra secrets and of those found automatically."""


@dataclass(frozen=True)
class Refused:
    """A trace, or a part of a file, that cannot be imported."""

    name: str
    reason: str
    """The cause and the next step, as full sentences."""
    is_unrelated: bool = False
    """Whether it is a trace of something other than an agent, such as a health check."""
    traces: tuple[str, ...] = ()
    """The ids of the traces that lose spans with this part of a file."""


class UnusableTrace(Exception):
    """Raised while one trace is read, to refuse it. The message gives the cause and the next step."""
