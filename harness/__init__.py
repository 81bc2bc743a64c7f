"""Record an AI agent once, then replay it for $0.00 and assert its outcome.

The names in `__all__`, here and in `harness.faults`, are public. Every other module is private.

PYTEST_DONT_REWRITE
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from harness import faults
    from harness.core.errors import (
        AgentFailed,
        CannotFire,
        CheckFailed,
        FileError,
        HarnessError,
        Inconclusive,
        Mismatch,
        UnseenTool,
        UsageError,
    )
    from harness.core.tool_decorator import tool
    from harness.core.tools import Effect, Read
    from harness.core.version import __version__
    from harness.core.watch import Command, Database, Folder
    from harness.report.forks import fork_table
    from harness.runner.capture import capture
    from harness.runner.conversation import Conversation
    from harness.runner.expect import Expect
    from harness.runner.intents import intent
    from harness.runner.replay import Replay
    from harness.runner.run import Fork, Run
    from harness.runner.trials import Trial, Trials
    from harness.runner.turn import Turn
    from harness.runner.user_checks import CheckedRun
    from harness.runner.views import Exchange, StateChange
    from harness.store.importers import Importer

__all__ = [
    "AgentFailed",
    "CannotFire",
    "CheckFailed",
    "CheckedRun",
    "Command",
    "Conversation",
    "Database",
    "Effect",
    "Exchange",
    "Expect",
    "FileError",
    "Folder",
    "Fork",
    "HarnessError",
    "Importer",
    "Inconclusive",
    "Mismatch",
    "Read",
    "Replay",
    "Run",
    "StateChange",
    "Trial",
    "Trials",
    "Turn",
    "UnseenTool",
    "UsageError",
    "__version__",
    "capture",
    "faults",
    "fork_table",
    "intent",
    "tool",
]

# Every pytest run imports this package, so each name is loaded only when it is first used.
_MODULES = {
    "CheckedRun": "runner.user_checks",
    "Command": "core.watch",
    "Conversation": "runner.conversation",
    "Database": "core.watch",
    "Effect": "core.tools",
    "Exchange": "runner.views",
    "Expect": "runner.expect",
    "Folder": "core.watch",
    "Fork": "runner.run",
    "Importer": "store.importers",
    "Read": "core.tools",
    "Replay": "runner.replay",
    "Run": "runner.run",
    "StateChange": "runner.views",
    "Trial": "runner.trials",
    "Trials": "runner.trials",
    "Turn": "runner.turn",
    "__version__": "core.version",
    "capture": "runner.capture",
    "fork_table": "report.forks",
    "intent": "runner.intents",
    "tool": "core.tool_decorator",
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'harness' has no attribute {name!r}")
    if name == "faults":
        return import_module("harness.faults")
    return getattr(import_module(f"harness.{_MODULES.get(name, 'core.errors')}"), name)


def __dir__() -> list[str]:
    return __all__
