"""A research agent: it reads an island's trail notices and lists the trails that are closed.

The code walks the site. The model reads each notice, names the trail and decides whether it is closed.
"""

import os
import re
from html.parser import HTMLParser

import httpx

from evals.control import Control
from evals.model import BadReply, ask

SITE_URL = os.environ.get("TRAIL_SITE_URL", "http://127.0.0.1:8090")

JUDGE = "Read the notice. Give the name of the trail and say whether it is open or closed."
COPY_NAME = "Copy the name of the trail from the notice, letter for letter."
EXAMPLES = {
    "Heavy rain has washed out the Millbeck trail, so it is closed this week.": "Millbeck: closed",
    "The Applegarth trail is open, and the orchard beside it is in blossom.": "Applegarth: open",
    "Bats are roosting over the Cavelight trail. Walkers must keep out until May.": "Cavelight: closed",
    "The mud on the Barleyrise trail has dried, and walkers can use it again.": "Barleyrise: open",
}
ANSWER = re.compile(r"(?P<trail>\w+): (?P<state>open|closed)")


class BadPage(Exception):
    """A page is not what the site should have sent."""


def fetch(path: str) -> str:
    """Return the HTML of one page of the site."""
    try:
        return httpx.get(SITE_URL + path, timeout=10).raise_for_status().text
    except httpx.TimeoutException as error:
        raise TimeoutError(f"{path} did not arrive in time.") from error
    except httpx.TransportError as error:
        raise ConnectionError(f"{path} could not be fetched: {error}") from error


class Page(HTMLParser):
    """The links and the notices of one page."""

    def __init__(self, html: str) -> None:
        super().__init__()
        self.links: list[str] = []
        self.notices: list[str] = []
        self._in_notice = False
        self.feed(html)

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        if tag == "a" and (link := dict(attrs).get("href")):
            self.links.append(link)
        elif tag == "p" and ("class", "notice") in attrs:
            self._in_notice = True
            self.notices.append("")

    def handle_endtag(self, tag: str) -> None:
        if tag == "p":
            self._in_notice = False

    def handle_data(self, data: str) -> None:
        if self._in_notice:
            self.notices[-1] += data


class Researcher:
    """Searches the site once. It raises rather than return a partial list, which would look complete."""

    def __init__(self) -> None:
        self._control = Control()

    def stop(self) -> None:
        """Start no further call. Safe from any thread."""
        self._control.stop()

    def closed_trails(self) -> list[str]:
        links = self._read("/index.html").links
        if not links:
            raise BadPage("The index links to no pages.")
        closed = []
        for link in links:
            notices = self._read(link).notices
            if not notices:
                raise BadPage(f"{link} holds no notices.")
            for notice in notices:
                trail, state = self._judge(notice)
                if state == "closed":
                    closed.append(trail)
        return closed

    def _read(self, path: str) -> Page:
        html = self._control.retry(lambda: fetch(path), on=(TimeoutError, ConnectionError))
        if not html.rstrip().endswith("</html>"):
            raise BadPage(f"{path} is cut off, or is not HTML.")
        return Page(html)

    def _judge(self, notice: str) -> tuple[str, str]:
        reply = self._ask(JUDGE, EXAMPLES, notice)
        match = ANSWER.fullmatch(reply)
        if not match:
            raise BadReply(f"Expected 'NAME: open' or 'NAME: closed', but the model said {reply!r}.")
        trail, words = match["trail"], re.findall(r"\w+", notice)
        if trail not in words:
            # The model misspells a name now and then. Asking for the name alone is a smaller step.
            names = {example: answer.partition(":")[0] for example, answer in EXAMPLES.items()}
            trail = self._ask(COPY_NAME, names, notice)
        if trail not in words:
            raise BadReply(f"The model named {trail!r}, which is not in the notice {notice!r}.")
        return trail, match["state"]

    def _ask(self, instructions: str, examples: dict[str, str], notice: str) -> str:
        messages = [{"role": "system", "content": instructions}]
        for example, answer in examples.items():
            messages += [{"role": "user", "content": example}, {"role": "assistant", "content": answer}]
        messages.append({"role": "user", "content": notice})
        return (ask(self._control, messages, max_tokens=20).content or "").strip()
