"""What `remote_port` and `remote_call` share to send requests to a run in another process."""

from typing import Any

from harness.core.errors import CheckFailed
from harness.taps.inside.control import Control
from harness.taps.inside.scope import RunEnded


def ask_run(control: Control, op: str, **fields: Any) -> dict[str, Any]:
    """Send a request to the run. Raise `RunEnded` if it is over, and `CheckFailed` if it refuses."""
    answer = control.ask({"op": op, **fields})
    if answer.get("ended"):
        raise RunEnded
    if "error" in answer:
        raise CheckFailed(answer["error"])
    return answer


def journal_name(function: str) -> str:
    """Return a function's name in the journal. A `multiprocessing` worker renames its parent's script."""
    return function.replace("__mp_main__:", "__main__:", 1)
