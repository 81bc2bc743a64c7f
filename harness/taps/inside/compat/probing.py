"""Checks that another project's private names exist, and fails the run if one does not."""

from __future__ import annotations

import sys
from typing import Any, NoReturn

from ..patches import PatchError
from ..scope import current

PYTHON = "Python"

_DISTRIBUTIONS = {"grpc": "grpcio"}
_KNOWN_VERSIONS = {
    PYTHON: "3.14",
    "aiohttp": "3.14",
    "dspy": "3.5",
    "grpc": "1.86",
    "httpcore": "1.0",
    "httpcore2": "2.18",
    "httpx": "0.29",
    "httpx2": "2.18",
    "litellm": "1.114",
    "mcp": "2.4",
    "psycopg": "3.3",
    "psycopg2": "2.9",
    "urllib3": "2.8",
}
"""A version of each project that has all the names that this package uses."""


def explain(library: str, missing: str, purpose: str) -> str:
    """Return the message for a missing name. `purpose` completes "the harness needs to ..."."""
    name = _DISTRIBUTIONS.get(library, library)
    return (
        f"{name} {_installed_version(library)} does not have {missing}, which the harness needs to "
        f"{purpose}. Upgrade replay-harness, or use {name} {_KNOWN_VERSIONS[library]}."
    )


def fail(library: str, missing: str, purpose: str) -> NoReturn:
    """Fail the current run because of a missing name, and raise `PatchError`.

    If no run has started yet, `Owner.install` reports the exception to the run that is being set up.
    """
    message = explain(library, missing, purpose)
    owner = current().owner
    if owner is not None:
        owner.refuse(message)
    raise PatchError(message)


def require(library: str, holder: Any, name: str, purpose: str) -> Any:
    """Return an attribute of a module, a class or an instance. Fail the run if it is missing."""
    try:
        return getattr(holder, name)
    except AttributeError:
        fail(library, describe(holder, name), purpose)


def require_used(library: str, cls: type, names: tuple[str, ...], purpose: str) -> None:
    """Fail the run unless a class's own methods use these names.

    This checks for instance attributes in classes that cannot be instantiated without side effects.
    """
    codes = [getattr(method, "__code__", None) for method in vars(cls).values()]
    used = {name for code in codes if code is not None for name in code.co_names}
    for name in names:
        if name not in used:
            fail(library, describe(cls, name), purpose)


def describe(holder: Any, name: str) -> str:
    """Return an attribute's name as a message shows it, such as `Thread._target`."""
    return f"`{getattr(holder, '__name__', type(holder).__name__)}.{name}`"


def _installed_version(library: str) -> str:
    if library == PYTHON:
        return sys.version.split()[0]
    from importlib import metadata

    try:
        return metadata.version(_DISTRIBUTIONS.get(library, library))
    except metadata.PackageNotFoundError:
        return str(getattr(sys.modules.get(library), "__version__", "(unknown version)"))
