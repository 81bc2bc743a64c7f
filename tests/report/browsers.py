"""Finds the system's own Chromium and Firefox, and keeps them from making background connections.

Playwright drives Chromium. It needs its own build of Firefox, or commands that Firefox ESR lacks, so the
stock one is driven directly over WebDriver BiDi.
"""

import base64
import itertools
import json
import os
import re
import shutil
import subprocess
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.support.cli import PATIENCE, wait_until

CHROMIUM_FLAGS = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]
FIREFOX_PREFERENCES = {
    "app.normandy.enabled": False,
    "app.update.disabledForTesting": True,
    "browser.region.network.url": "",
    "browser.safebrowsing.downloads.enabled": False,
    "browser.safebrowsing.malware.enabled": False,
    "browser.safebrowsing.phishing.enabled": False,
    "browser.startup.page": 0,
    "datareporting.healthreport.uploadEnabled": False,
    "datareporting.policy.dataSubmissionEnabled": False,
    "datareporting.usage.uploadEnabled": False,
    "dom.ipc.processPrelaunch.enabled": False,
    "dom.push.connection.enabled": False,
    "extensions.update.enabled": False,
    "media.gmp-manager.updateEnabled": False,
    "network.captive-portal-service.enabled": False,
    "network.connectivity-service.enabled": False,
    "network.dns.disabled": True,  # Whatever is left cannot find its host. The pages are local files.
    "network.proxy.type": 0,
    "toolkit.telemetry.enabled": False,
    "toolkit.telemetry.unified": False,
}
KEYS = {"Enter": "\ue007", "End": "\ue010", "ArrowRight": "\ue014", "ArrowDown": "\ue015"}
"""WebDriver's codes."""


def find(name):
    """Return the browser's program. Without it the test is skipped, except in CI."""
    program = shutil.which(name) or shutil.which(f"{name}-esr")
    if program is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{name} is not installed")
    return program


@contextmanager
def firefox_page(folder):
    """Start Firefox with its profile and home in a new folder, and yield its one tab."""
    from websockets.sync.client import connect

    lines = (
        f"user_pref({json.dumps(name)}, {json.dumps(value)});\n"
        for name, value in FIREFOX_PREFERENCES.items()
    )
    (folder / "user.js").write_text("".join(lines))
    command = [find("firefox"), "--headless", "--no-remote", "--remote-debugging-port=0", "--profile", folder]
    env = {"PATH": os.environ["PATH"], "HOME": str(folder), "MOZ_CRASHREPORTER_DISABLE": "1"}
    log = folder / "log"
    with log.open("wb") as file, subprocess.Popen(command, env=env, stdout=file, stderr=file) as process:
        try:
            wait_until(lambda: "ws://" in log.read_text() or process.poll() is not None)
            address = re.search(r"ws://\S+", log.read_text())
            assert address, log.read_text()
            with connect(f"{address[0]}/session", proxy=None, max_size=None, open_timeout=PATIENCE) as socket:
                yield FirefoxPage(socket)
        finally:
            process.terminate()


class FirefoxPage:
    """The few methods of Playwright's `Page` that the tests use in both browsers, over WebDriver BiDi."""

    def __init__(self, socket):
        self.errors = []
        """Whatever the page has logged or thrown."""
        self.keyboard = self
        self._socket, self._numbers = socket, itertools.count()
        self._send("session.new", capabilities={})
        self._context = self._send("browsingContext.getTree")["contexts"][0]["context"]
        self._send("session.subscribe", events=["log.entryAdded"], contexts=[self._context])

    def goto(self, url):
        self._send("browsingContext.navigate", context=self._context, url=url, wait="complete")

    def set_viewport_size(self, size):
        self._send("browsingContext.setViewport", context=self._context, viewport=size)

    def evaluate(self, function, argument=None):
        code = f"(async () => JSON.stringify((await ({function})({json.dumps(argument)})) ?? null))()"
        reply = self._send(
            "script.evaluate", expression=code, target={"context": self._context}, awaitPromise=True
        )
        assert reply["type"] == "success", reply
        return json.loads(reply["result"]["value"])

    def click(self, selector):
        x, y = self.evaluate(
            """(selector) => {
                const element = document.querySelector(selector);
                element.scrollIntoView({ block: "nearest" });
                const box = element.getClientRects()[0];
                return [box.x + box.width / 2, box.y + box.height / 2].map(Math.round);
            }""",
            selector,
        )
        presses = ({"type": kind, "button": 0} for kind in ("pointerDown", "pointerUp"))
        self._act("pointer", [{"type": "pointerMove", "x": x, "y": y}, *presses])

    def press(self, key):
        self._act("key", [{"type": kind, "value": KEYS.get(key, key)} for kind in ("keyDown", "keyUp")])

    def screenshot(self, path):
        picture = self._send("browsingContext.captureScreenshot", context=self._context)
        Path(path).write_bytes(base64.b64decode(picture["data"]))

    def _act(self, device, actions):
        source = {"type": device, "id": device, "actions": actions}
        self._send("input.performActions", context=self._context, actions=[source])

    def _send(self, method, **params):
        number = next(self._numbers)
        self._socket.send(json.dumps({"id": number, "method": method, "params": params}))
        while (reply := json.loads(self._socket.recv(PATIENCE))).get("id") != number:
            self.errors.append(reply["params"]["text"])
        assert reply["type"] == "success", reply
        return reply["result"]
