"""All of one run's MCP connections."""

import threading
from collections import Counter
from collections.abc import Callable, Sequence

from harness.core.exchange import Exchange, HttpRequest, WireRequest
from harness.core.mcp import UNPROMPTED, Catalogue, McpRequest
from harness.dialects.mcp import server_name
from harness.taps.mcp.conversation import Conversation, Pending
from harness.taps.mcp.streamable import Streamable
from harness.taps.port import Call, Port


class Switchboard:
    def __init__(
        self,
        port: Port,
        recorded: Sequence[Exchange],
        is_live: Callable[[str, set[str]], bool],
        *,
        recording: bool,
    ) -> None:
        """`is_live` says whether any call may really reach a server that has these tools."""
        self.lock = threading.RLock()
        self.catalogue = Catalogue(recorded)
        self.processes: dict[Conversation, Sequence[str]] = {}
        """The stdio servers that the agent has started and not ended, each with its command."""
        self.outlived: set[Conversation] = set()
        """Those of them that are known to have outlived the agent."""
        self._port = port
        self._is_live = is_live
        self._recording = recording
        self._conversations: list[Conversation] = []
        self._numbers: Counter[str] = Counter()
        requests = [one.request for one in recorded if isinstance(one.request, McpRequest)]
        self._talkative = [one for one in requests if one.method == UNPROMPTED]
        # A vcrpy file holds MCP as the plain HTTP that it saw.
        is_plain = not recording and not requests and any(map(_is_json_rpc, recorded))
        self._http = None if is_plain else Streamable(self)

    def over_http(self, wire: WireRequest, parent: int | None) -> Call | None:
        """None for a request that is not MCP."""
        return self._http.open(wire, parent) if self._http else None

    def connect(self, server: str, *, counted: bool = True) -> Conversation:
        self._numbers[server] += counted
        self._conversations.append(Conversation(self._port, self.catalogue, server, self._numbers[server]))
        return self._conversations[-1]

    def start(self, command: Sequence[str]) -> Conversation:
        """Two commands that go by one name are numbered for as long as both run."""
        name = server_name(command)
        taken = {one.server for one, other in self.processes.items() if other != command}
        names = (name, *(f"{name} ({number})" for number in range(2, len(taken) + 2)))
        conversation = self.connect(next(one for one in names if one not in taken))
        self.processes[conversation] = command
        return conversation

    def may_reach(self, server: str) -> bool:
        return self._is_live(server, self.catalogue.names(server))

    def unprompted(self, conversation: Conversation) -> Pending | None:
        """What the server said of its own accord on this connection, if the recording has any."""
        known = Catalogue()
        for request in self._talkative:
            if request.arguments.get("connection") == conversation.number:
                known.learn(request, None)
        if self._recording or not known.names(conversation.server):
            return None
        return conversation.listen(must_arrive=False)

    def close(self) -> None:
        with self.lock:
            for conversation in self._conversations:
                conversation.close("still open when the run ended")


def _is_json_rpc(exchange: Exchange) -> bool:
    request = exchange.request
    return isinstance(request, HttpRequest) and isinstance(request.body, dict) and "jsonrpc" in request.body
