"""The README and the pages under docs/, read as a browser reads them."""

import re
import shlex
from dataclasses import dataclass
from functools import cache
from itertools import pairwise
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
PAGES = ["README.md", *sorted(f"docs/{path.name}" for path in ROOT.glob("docs/*.md"))]


@dataclass
class Block:
    page: str
    line: int
    language: str
    text: str

    def commands(self):
        """Each line of a shell block, as words. In a console block, those after a prompt."""
        lines = self.text.replace("\\\n", " ").splitlines()
        typed = [line[2:] for line in lines if line.startswith("$ ")] if self.language == "console" else lines
        return [words for line in typed if (words := shlex.split(re.sub(r"(^|\s)#.*", "", line)))]


def text_of(page):
    return (ROOT / page).read_text("utf-8")


@cache
def tokens(page):
    from markdown_it import MarkdownIt

    return MarkdownIt().enable("table").parse(text_of(page))


def blocks(page, *languages):
    fences = (one for one in tokens(page) if one.type == "fence" and one.info in languages)
    return [Block(page, one.map[0] + 1, one.info, one.content) for one in fences]


def inline(page, *types):
    return [child for one in tokens(page) for child in one.children or () if child.type in types]


def code_spans(page):
    return [one.content for one in inline(page, "code_inline")]


def anchors(page):
    found = []
    for opening, heading in pairwise(tokens(page)):
        if opening.type == "heading_open":
            anchor = re.sub(r"[^\w\- ]", "", heading.content.lower()).replace(" ", "-")
            found.append(f"{anchor}-{found.count(anchor)}" if anchor in found else anchor)
    return found
