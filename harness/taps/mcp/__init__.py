"""Records and replays MCP as messages, so that a cassette does not depend on the transport or on ids.

    connections     `McpConnections` holds all of one run's connections, and the lock that guards them.
    conversation    `Conversation` pairs the requests and responses of one connection, on any transport.
    streamable      Adapts Streamable HTTP requests, which the HTTP taps intercept, to conversations.
    server_setup    Describes the arguments or the headers of a server, on which its calls are matched.
    invented_tasks  Plays the server for a task whose result came from a fault or from the user.

MCP over stdio comes in through the proxy, in `harness.taps.proxy.mcp_stdio`.

The rules:

- The handshake, the list calls and a task's polls are served in recorded order, and then the last one again.
  They are never left over, and checks do not count them.
- Pings, the client's notifications, the standing GET and the closing DELETE are not stored.
- A stdio server is named by the first word of its command that is not a launcher or an option, without its
  folder.
- On stdio a log message does not say which call it belongs to, so it is stored with the latest open one.
- In the stateless protocol, tasks are an extension and replay as separate requests.
"""
