"""The `disconnect` fault: the connection breaks before the request is handled."""

from collections.abc import Sequence

from harness.core.exchange import Delivery
from harness.faults.kind import FaultKind, Scene


class Disconnect(FaultKind):
    """Drops the connection, or makes a function raise its declared error or `ConnectionResetError`."""

    name = "disconnect"

    def arrives(self, argument: str | None) -> bool:
        return False

    def swept(self, scene: Scene) -> Sequence[str | None]:
        return [] if scene._is_stdio else [None]  # Over stdio it is the same as `server_dies`.

    def strike(self, argument: str | None, scene: Scene) -> Delivery | None:
        if scene.kind == "function":
            return scene.raising(ConnectionResetError, "connection reset by peer")
        return Delivery(
            None, "dropped", "RemoteProtocolError: Server disconnected without sending a response."
        )
