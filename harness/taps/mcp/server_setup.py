"""Describes how a client has set up its MCP server: a command's arguments, or a request's headers.

The same tool call does something else on a server that was started with another database, so each call
carries this description and is matched on it.
"""

import os
import re
from collections.abc import Sequence

from harness.core.exchange import Headers, Json
from harness.core.lazy import lazy_regex
from harness.dialects.mcp import server_name
from harness.engine.matching.headers import PRESENT, compared_headers, is_credential
from harness.engine.secrets import rules, vendors
from harness.engine.secrets.ids import id_placeholder
from harness.taps.portable_paths import portable

# These options of a launcher, such as docker, choose the server's data. Its other options do not.
_LAUNCHER_OPTIONS = frozenset({"-e", "--env", "--env-file", "-v", "--volume", "--mount"})
_ASSIGNMENT = lazy_regex(r"(-{0,2}[\w.-]+=)(.*)", re.DOTALL).fullmatch
_TRANSPORT_HEADERS = ("accept", "content-type", "cache-control", "cookie", "last-event-id", "mcp-")


def of_command(command: Sequence[str]) -> dict[str, Json]:
    """Return the arguments of a stdio server, without credentials and without the folders of this machine."""
    name = server_name(command)
    is_named = (server_name(command[: end + 1]) == name for end in range(len(command)))
    named_at = next(position for position, found in enumerate(is_named) if found)
    arguments = []
    for position, (previous, word) in enumerate(zip(["", *command], command, strict=False)):
        is_variable = not word.startswith("-") and _ASSIGNMENT(word)
        if position > named_at or previous in _LAUNCHER_OPTIONS or is_variable:
            arguments.append(_argument(previous, word))
    return {"arguments": arguments}


def of_headers(headers: Headers) -> dict[str, Json]:
    """Return the headers of a request to an HTTP server, without those of the protocol itself."""
    own = compared_headers(tuple(pair for pair in headers if not pair[0].startswith(_TRANSPORT_HEADERS)))
    return {"headers": [f"{name}: {_header_value(name, value)}" for name, value in sorted(own.items())]}


def _header_value(name: str, value: str) -> str:
    is_secret = is_credential(name) or rules.role_of(name) not in (None, "account")
    return PRESENT if is_secret else _without_secret(value)


def _argument(previous: str, word: str) -> str:
    if assignment := _ASSIGNMENT(word):
        name, value = assignment.groups()
        return name + (PRESENT if _names_a_secret(name) else _without_secret(value))
    if previous.startswith("-") and "=" not in previous and _names_a_secret(previous) and word[:2] != "--":
        return PRESENT
    return _without_secret(word)


def _names_a_secret(option: str) -> bool:
    return rules.is_secret_name(option.strip("-="))


def _without_secret(value: str) -> str:
    """Return a value that may be stored. Redaction finds only the secrets that have a name or a shape."""
    if (path := portable(value)) != value or not rules.looks_random(value):
        return path
    is_variable = any(value == held and rules.is_secret_name(name) for name, held in os.environ.items())
    return PRESENT if is_variable or vendors.has_key_shape(value) else id_placeholder(value)
