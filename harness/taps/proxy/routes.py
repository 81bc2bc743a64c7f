"""Checks the proxy's token, and works out which URL a request is for.

Every function here that parses an address raises ValueError for an invalid one.
"""

import base64
import hmac
import re
from dataclasses import replace
from urllib.parse import urlsplit

from harness.core.exchange import DEFAULT_PORTS
from harness.core.lazy import dataclass, lazy_regex

_ABSOLUTE = lazy_regex(r"([A-Za-z][A-Za-z0-9+.-]*)://([^/?#]*)(.*)", re.DOTALL)
_ROUTE = lazy_regex(r"/([^/]*)/([^/]*)/(.*)", re.DOTALL)


@dataclass(frozen=True, slots=True)
class Origin:
    """The scheme, host and port of a server."""

    scheme: str
    host: str
    """The host in lower case, without the brackets of an IPv6 address."""
    port: int

    @classmethod
    def parse(cls, scheme: str, authority: str) -> "Origin":
        """Return the origin for a scheme and a `host[:port]`."""
        if scheme not in DEFAULT_PORTS:
            raise ValueError(f"its scheme is {scheme!r}, not http or https")
        parts = urlsplit(f"//{authority}")
        if not parts.hostname:
            raise ValueError("it names no host")
        return cls(scheme, parts.hostname, DEFAULT_PORTS[scheme] if parts.port is None else parts.port)

    @property
    def address(self) -> str:
        """The `host:port` form, always with the port."""
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @property
    def authority(self) -> str:
        """The `host[:port]` form, without the scheme's default port."""
        return self.address.removesuffix(f":{DEFAULT_PORTS[self.scheme]}")


@dataclass(frozen=True, slots=True)
class Target:
    """The real destination of a request."""

    origin: Origin
    path: str
    """The path and the query, exactly as the agent wrote them."""
    routed: bool = False
    """Whether the request used a base URL, in which case its Host header names the proxy."""

    @classmethod
    def parse(cls, url: str) -> "Target":
        """Return the target of a full URL."""
        match = _ABSOLUTE.fullmatch(url)
        if match is None:
            raise ValueError("it is not a full URL")
        scheme, authority, path = match.groups()
        return cls(Origin.parse(scheme.lower(), authority), path if path.startswith("/") else f"/{path}")

    @property
    def url(self) -> str:
        """The full URL, in the form that the run records."""
        return f"{self.origin.scheme}://{self.origin.authority}{self.path}"


@dataclass(frozen=True, slots=True)
class Router:
    """Builds the URLs that lead to one proxy, and interprets the requests that arrive through them."""

    port: int
    token: str

    def proxy_url(self, parent: int | None = None) -> str:
        """Return the URL for HTTP_PROXY. Its user name carries `parent`, and its password is the token."""
        user = "harness" if parent is None else f"harness-{parent}"
        return f"http://{user}:{self.token}@127.0.0.1:{self.port}"

    def base_url(self, url: str) -> str:
        """Return a URL on the proxy that stands for `url`, for a client that ignores proxy settings."""
        origin = Target.parse(url).origin
        match = _ABSOLUTE.fullmatch(url)
        rest = match[3] if match else ""
        return f"http://127.0.0.1:{self.port}/{self.token}/{origin.scheme}/{origin.authority}{rest}"

    def user(self, authorization: str | None) -> str | None:
        """Return the user name in a Proxy-Authorization header, or None if its password is not the token."""
        scheme, _, encoded = (authorization or "").partition(" ")
        try:
            user, _, password = base64.b64decode(encoded).decode("latin-1").partition(":")
        except ValueError:
            return None
        return user if scheme.lower() == "basic" and self._is_token(password) else None

    def has_route(self, text: str) -> bool:
        """Return whether a request's target is a base URL that holds the token."""
        absolute = _ABSOLUTE.fullmatch(text)
        route = _ROUTE.fullmatch(absolute[3] if absolute else text)
        return route is not None and self._is_token(route[1])

    def target(self, text: str, tunnel: Origin | None) -> Target:
        """Return the real destination of a request, given its target and the tunnel that it came through."""
        # A client that has both a base URL and the proxy variables sends the route through the proxy.
        if self.has_route(text):
            scheme, _, rest = text.partition(f"/{self.token}/")[2].partition("/")
            return replace(Target.parse(f"{scheme}://{rest}"), routed=True)
        target = Target(tunnel, text) if tunnel and text.startswith("/") else Target.parse(text)
        if target.origin.port == self.port and target.origin.host in ("127.0.0.1", "localhost"):
            raise ValueError("it names the proxy itself, and is not one of its base URLs")
        return target

    def _is_token(self, text: str) -> bool:
        return hmac.compare_digest(text.encode(), self.token.encode())


def parse_parent(user: str | None, declared: str | None) -> int | None:
    """Return the parent exchange named by a `harness-parent` header or a user name such as `harness-3`."""
    text = declared or (user or "").removeprefix("harness-")
    return int(text) if re.fullmatch(r"[0-9]{1,18}", text) else None
