"""Keeps track of all the MCP connections of one run."""

import threading
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager

from harness.core.exchange import Exchange, HttpRequest, WireRequest
from harness.core.journal import took_effect
from harness.core.limits import PastLimit
from harness.core.mcp import HANDSHAKE_METHODS, UNPROMPTED, Catalogue, McpRequest, server_key
from harness.dialects.mcp import server_name
from harness.taps.call import Call, CallPort
from harness.taps.mcp import server_setup
from harness.taps.mcp.conversation import Conversation, PendingRequest
from harness.taps.mcp.invented_tasks import InventedTasks
from harness.taps.mcp.streamable import StreamableHttp


class McpConnections:
    """Creates and numbers a run's MCP conversations, and holds the lock that guards them all.

    `is_live` takes a server and the names of its tools, and returns whether any call may really reach that
    server.
    """

    def __init__(
        self,
        port: CallPort,
        recorded: Sequence[Exchange],
        is_live: Callable[[str, set[str]], bool],
        redact_variables: Callable[[Mapping[str, str]], None],
        *,
        recording: bool,
    ) -> None:
        self.lock = threading.RLock()
        self.catalogue = Catalogue(recorded)
        self.processes: dict[Conversation, Sequence[str]] = {}
        """The stdio servers that the agent has started and not ended, each with its command."""
        self.abandoned: list[str] = []
        """The names of the stdio servers whose client disconnected without ending them."""
        self.redact_variables = redact_variables
        """Registers a stdio server's environment, so that its secrets are redacted from now on."""
        self._port = port
        self._tasks = InventedTasks()
        self._is_live = is_live
        self._recording = recording
        self._conversations: list[Conversation] = []
        self._connection_counts: Counter[str] = Counter()
        calls = [
            (exchange, exchange.request) for exchange in recorded if isinstance(exchange.request, McpRequest)
        ]
        self._with_unprompted_messages = [
            (server_key(request.server), request.arguments.get("connection"))
            for _, request in calls
            if request.method == UNPROMPTED
        ]
        self._recorded_connections = Counter(
            server_key(request.server)
            for exchange, request in calls
            if request.method in HANDSHAKE_METHODS
            and exchange.reply
            and took_effect(exchange.reply, exchange.ending)
        )
        # A cassette imported from vcrpy holds MCP as plain HTTP, and must be replayed as such.
        is_plain_http = not recording and not calls and any(map(_is_json_rpc, recorded))
        self._http = None if is_plain_http else StreamableHttp(self)

    def over_http(self, wire: WireRequest, parent: int | None) -> Call | None:
        """Return the call for an HTTP request, or None if the request is not MCP."""
        if self._http is None:
            return None
        return self._http.open(wire, parent)

    def connect(self, server: str, *, counted: bool = True) -> Conversation:
        """Begin a conversation with a server. Unless it is `counted`, it does not take a new number."""
        if counted:
            self._connection_counts[server] += 1
        number = self._connection_counts[server]
        if not self._recording:
            # An extra connection, made after a fault, replays the last one that was recorded.
            number = min(number, self._recorded_connections[server_key(server)])
        self._conversations.append(Conversation(self._port, self.catalogue, self._tasks, server, number))
        return self._conversations[-1]

    def start(self, command: Sequence[str]) -> Conversation:
        """Begin a conversation with the stdio server that `command` starts.

        If a different command is already running under the same server name, this one gets a suffix such as
        "(2)".
        """
        name = server_name(command)
        taken = {running.server for running, other in self.processes.items() if other != command}
        names = (name, *(f"{name} ({number})" for number in range(2, len(taken) + 2)))
        conversation = self.connect(next(candidate for candidate in names if candidate not in taken))
        conversation.setup = server_setup.of_command(command)
        self.processes[conversation] = command
        return conversation

    @contextmanager
    def within_limits(self, server: str) -> Iterator[None]:
        """Fail the run as well as the call if a size limit is passed, since the client may catch errors."""
        try:
            yield
        except PastLimit as cause:
            message = (
                f"The traffic with the MCP server {server} cannot be stored: {cause}. "
                "Ask for less in one call."
            )
            self._port.report("unsupported", message)
            raise PastLimit(message) from None

    def may_reach(self, server: str) -> bool:
        """Return whether any call in this run may reach the real server."""
        return self._is_live(server, self.catalogue.names(server))

    def replay_unprompted(self, conversation: Conversation) -> PendingRequest | None:
        """Open the call that replays this connection's unprompted messages, if the recording has any."""
        has_any = (server_key(conversation.server), conversation.number) in self._with_unprompted_messages
        if not has_any:
            return None
        return conversation.begin_unprompted(must_arrive=False)

    def close(self) -> None:
        """Close every conversation at the end of the run."""
        with self.lock:
            for conversation in self._conversations:
                conversation.close("still open when the run ended")


def _is_json_rpc(exchange: Exchange) -> bool:
    request = exchange.request
    return isinstance(request, HttpRequest) and isinstance(request.body, dict) and "jsonrpc" in request.body
