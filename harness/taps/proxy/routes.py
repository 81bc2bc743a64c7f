"""Who may use the proxy, and which URL a request means."""

import base64
import hmac
import re
from dataclasses import dataclass, replace
from urllib.parse import urlsplit

DEFAULT_PORTS = {"http": 80, "https": 443}
_ABSOLUTE = re.compile(r"([A-Za-z][A-Za-z0-9+.-]*)://([^/?#]*)(.*)", re.DOTALL)
_ROUTE = re.compile(r"/([^/]*)/([^/]*)/(.*)", re.DOTALL)


@dataclass(frozen=True, slots=True)
class Origin:
    scheme: str
    host: str
    """In lower case, and without the brackets of an IPv6 address."""
    port: int

    @classmethod
    def parse(cls, scheme: str, authority: str) -> "Origin":
        """Raises ValueError, as does everything here that reads an address."""
        if scheme not in DEFAULT_PORTS:
            raise ValueError(f"its scheme is {scheme!r}, not http or https")
        parts = urlsplit(f"//{authority}")
        if not parts.hostname:
            raise ValueError("it names no host")
        return cls(scheme, parts.hostname, DEFAULT_PORTS[scheme] if parts.port is None else parts.port)

    @property
    def address(self) -> str:
        """Always with the port."""
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @property
    def authority(self) -> str:
        """Without a default port."""
        return self.address.removesuffix(f":{DEFAULT_PORTS[self.scheme]}")


@dataclass(frozen=True, slots=True)
class Target:
    origin: Origin
    path: str
    """With the query, exactly as the agent wrote it."""
    routed: bool = False
    """Whether it came by a base-URL route, so that its Host header names the proxy."""

    @classmethod
    def parse(cls, url: str) -> "Target":
        match = _ABSOLUTE.fullmatch(url)
        if match is None:
            raise ValueError("it is not a full URL")
        scheme, authority, path = match.groups()
        return cls(Origin.parse(scheme.lower(), authority), path if path.startswith("/") else f"/{path}")

    @property
    def url(self) -> str:
        return f"{self.origin.scheme}://{self.origin.authority}{self.path}"


@dataclass(frozen=True, slots=True)
class Router:
    port: int
    token: str

    def proxy_url(self, parent: int | None = None) -> str:
        user = "harness" if parent is None else f"harness-{parent}"
        return f"http://{user}:{self.token}@127.0.0.1:{self.port}"

    def base_url(self, url: str) -> str:
        origin = Target.parse(url).origin
        match = _ABSOLUTE.fullmatch(url)
        rest = match[3] if match else ""
        return f"http://127.0.0.1:{self.port}/{self.token}/{origin.scheme}/{origin.authority}{rest}"

    def user(self, authorization: str | None) -> str | None:
        """The user name in a Proxy-Authorization header, if its password is the token."""
        scheme, _, encoded = (authorization or "").partition(" ")
        try:
            user, _, password = base64.b64decode(encoded).decode("latin-1").partition(":")
        except ValueError:
            return None
        return user if scheme.lower() == "basic" and self._is_token(password) else None

    def has_route(self, text: str) -> bool:
        """Whether a request's target is a base-URL route with the token in it."""
        absolute = _ABSOLUTE.fullmatch(text)
        route = _ROUTE.fullmatch(absolute[3] if absolute else text)
        return route is not None and self._is_token(route[1])

    def target(self, text: str, tunnel: Origin | None) -> Target:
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
    """The exchange named by a `harness-parent` header, or else by a user name such as `harness-3`."""
    text = declared or (user or "").removeprefix("harness-")
    return int(text) if re.fullmatch(r"[0-9]{1,18}", text) else None
