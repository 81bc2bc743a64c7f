"""Talks to the support app as its web page would, through a `TestClient` or an httpx client."""

import json
from typing import Any


class AppFailed(Exception):
    """The app's stream ended with an error, or broke off."""


class Customer:
    """One session. Each method reads a whole stream, and returns what the page would show."""

    def __init__(self, client: Any) -> None:
        self._client = client

    def say(self, text: str) -> str:
        """Send a message."""
        return self._post("messages", {"text": text})

    def decide(self, *, approved: bool) -> str:
        """Approve or decline the refund that is waiting."""
        return self._post("approval", {"approved": approved})

    def _post(self, route: str, body: dict[str, Any]) -> str:
        with self._client.stream("POST", f"/sessions/1/{route}", json=body) as response:
            *parts, last = map(json.loads, response.raise_for_status().iter_lines())
        if last["type"] == "approval":
            return f"Approve a refund of {last['cents']} cents for {last['order_id']}?"
        if last["type"] != "done":
            raise AppFailed("The app could not answer.")
        return "".join(part["text"] for part in parts)
