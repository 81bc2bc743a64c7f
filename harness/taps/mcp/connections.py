"""All of one run's MCP connections."""

import threading
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager

from harness.core.exchange import Exchange, HttpRequest, WireRequest
from harness.core.journal import took_effect
from harness.core.limits import PastLimit
from harness.core.mcp import OPENINGS, UNPROMPTED, Catalogue, McpRequest, place_of
from harness.dialects.mcp import server_name
from harness.taps.mcp.conversation import Conversation, PendingRequest
from harness.taps.mcp.streamable import StreamableHttp
from harness.taps.port import Call, Port


class McpConnections:
    def __init__(
        self,
        port: Port,
        recorded: Sequence[Exchange],
        is_live: Callable[[str, set[str]], bool],
        redact_variables: Callable[[Mapping[str, str]], None],
        *,
        recording: bool,
    ) -> None:
        """`is_live` says whether any call may really reach a server that has these tools."""
        self.lock = threading.RLock()
        self.catalogue = Catalogue(recorded)
        self.processes: dict[Conversation, Sequence[str]] = {}
        """The stdio servers that the agent has started and not ended, each with its command."""
        self.abandoned: list[str] = []
        """Those whose client went away and never ended them."""
        self.redact_variables = redact_variables
        """Has the secrets among a stdio server's variables redacted from now on."""
        self._port = port
        self._is_live = is_live
        self._recording = recording
        self._conversations: list[Conversation] = []
        self._connection_counts: Counter[str] = Counter()
        calls = [(one, one.request) for one in recorded if isinstance(one.request, McpRequest)]
        self._with_unprompted_messages = [
            (place_of(request.server), request.arguments.get("connection"))
            for _, request in calls
            if request.method == UNPROMPTED
        ]
        self._recorded_connections = Counter(
            place_of(request.server)
            for one, request in calls
            if request.method in OPENINGS and one.reply and took_effect(one.reply, one.ending)
        )
        # A vcrpy file holds MCP as the plain HTTP that it saw.
        is_plain_http = not recording and not calls and any(map(_is_json_rpc, recorded))
        self._http = None if is_plain_http else StreamableHttp(self)

    def over_http(self, wire: WireRequest, parent: int | None) -> Call | None:
        """None for a request that is not MCP."""
        return self._http.open(wire, parent) if self._http else None

    def connect(self, server: str, *, counted: bool = True) -> Conversation:
        self._connection_counts[server] += counted
        number = self._connection_counts[server]
        if not self._recording:  # One that is made after a fault stands for the last that was recorded.
            number = min(number, self._recorded_connections[place_of(server)])
        self._conversations.append(Conversation(self._port, self.catalogue, server, number))
        return self._conversations[-1]

    def start(self, command: Sequence[str]) -> Conversation:
        """Two commands that go by one name are numbered for as long as both run."""
        name = server_name(command)
        taken = {one.server for one, other in self.processes.items() if other != command}
        names = (name, *(f"{name} ({number})" for number in range(2, len(taken) + 2)))
        conversation = self.connect(next(one for one in names if one not in taken))
        self.processes[conversation] = command
        return conversation

    @contextmanager
    def within_limits(self, server: str) -> Iterator[None]:
        """Fails the run as well as the call, since the client may swallow the error."""
        try:
            yield
        except PastLimit as cause:
            message = (
                f"The talk with the MCP server {server} cannot be stored: {cause}. Ask for less in one call."
            )
            self._port.report("unsupported", message)
            raise PastLimit(message) from None

    def may_reach(self, server: str) -> bool:
        return self._is_live(server, self.catalogue.names(server))

    def replay_unprompted(self, conversation: Conversation) -> PendingRequest | None:
        """What the server said of its own accord on this connection, if the recording has any."""
        has_any = (place_of(conversation.server), conversation.number) in self._with_unprompted_messages
        return conversation.begin_unprompted(must_arrive=False) if has_any else None

    def close(self) -> None:
        with self.lock:
            for conversation in self._conversations:
                conversation.close("still open when the run ended")


def _is_json_rpc(exchange: Exchange) -> bool:
    request = exchange.request
    return isinstance(request, HttpRequest) and isinstance(request.body, dict) and "jsonrpc" in request.body
