"""MCP at message level. Stdio comes in through the proxy: see proxy/pipes.py."""
