"""The recording proxy: a tap that translates between sockets and a run's `Port`.

Each run starts its own proxy on 127.0.0.1, on first use. The proxy has one thread with its own event loop,
and one task for each connection. The *client* is the agent's side, and the *upstream* is the real server.

A client can come in five ways:

- It sends a full URL, as to any HTTP proxy.
- It opens a CONNECT tunnel. If it then starts TLS, the proxy answers with a certificate from its own CA.
- It ignores proxy settings, and uses a base URL of the form `http://127.0.0.1:PORT/TOKEN/https/host/path`.
- It speaks on a raw socket, which a hook has made a tunnel before knowing the protocol. The run fails if that
  tunnel never carries an HTTP request.
- It is one of the harness's own hooks, and opens a tunnel to a reserved name: the control channel, the
  CA's certificate, or the pipes of an MCP server.

The proxy reads each HTTP request in full and opens a call on the port. If the call has a delivery, `delivery`
sends it. Otherwise `relay` makes the real call.

The parts, from the outside in:
    server        `Proxy`: the listening socket, the thread, and starting and closing.
    connection    Serves one connection: checks the token, opens tunnels and refuses other protocols.
    routes        Checks the token, and works out which URL a request is for.
    client        Parses the client's HTTP and frames the replies to it.
    delivery      Sends a recorded reply or an injected fault.
    relay         Makes a real call and forwards the reply as it arrives.
    upstream      Connects to the real server, directly or through the user's own proxy.
    mcp_stdio     Carries MCP over stdio between a client and its server.
    control       Answers the hooks inside a child process: its clock, its guards and its tools.
    finders       Asks child processes to find the tools that a model request names.
    link          Reads and writes the bytes of one socket, with or without TLS.
    certificates  Holds the temporary CA, and the root certificates that the user trusts.
    workers       Runs blocking work off the event loop.

The rules:

- Nothing gets through without the run's token, and a client without it cannot fail the run.
- Traffic that cannot be recorded, such as HTTP/2 or a WebSocket, is refused and fails the run. It is never
  passed on unrecorded.
- A request goes upstream at most once. The proxy never retries, since a retry could repeat a side effect.
- A call is reported as ended before the client gets the last byte of a complete reply. The agent therefore
  cannot see a call end before the journal does.
- The clock may skip ahead only when `Proxy.poll` finds the proxy idle: no bytes are unread or unsent, and
  every connection is waiting for its client or for a time on the run's clock.
- The proxy's own work runs outside the agent's scope, where no hook intercepts it.
"""

from harness.taps.proxy.server import Proxy

__all__ = ["Proxy"]
