"""Records and replays MCP as messages, so that a cassette does not depend on the transport or on ids.

    connections   `McpConnections` holds all of one run's connections, and the lock that guards them.
    conversation  `Conversation` pairs the requests and responses of one connection, on any transport.
    streamable    Adapts Streamable HTTP requests, which the HTTP taps intercept, to conversations.

MCP over stdio comes in through the proxy, in `harness.taps.proxy.mcp_stdio`.
"""
