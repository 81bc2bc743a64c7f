"""The recording proxy: a tap that translates between sockets and a run's `Port`.

server        `Proxy`: the listener, its thread, and its life
connection    one client's connection: the ways in, and what is refused
client        HTTP with the agent
routes        the token, and which URL a request means
relay         a real call
upstream      reaching the real server
delivery      a reply that the run dictates
pipes         MCP over stdio
control       the channel for the clock inside an agent
link, tls     bytes on a socket
certificates  the throwaway CA and the user's own trust
workers       blocking work, off the loop
"""

from harness.taps.proxy.server import Proxy

__all__ = ["Proxy"]
