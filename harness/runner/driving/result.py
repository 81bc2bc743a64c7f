"""What came back from an agent."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Result:
    output: Any = None
    error: BaseException | None = None
    killed: bool = False
    described: Any = None
    """The output as JSON, if it comes from another process and so may be only a likeness."""

    @classmethod
    def of_error(cls, error: BaseException) -> "Result":
        """An agent's `main` may well end with `sys.exit(0)`."""
        return cls() if isinstance(error, SystemExit) and not error.code else cls(error=error)
