"""Reads what an output says: that something failed, that something is absent, or that work was done.

These are word lists, so they can only recognise a statement. Text that none of them matches proves nothing.
"""

import re
from collections.abc import Iterator

from harness.checks.output import decode_json_text
from harness.core.exchange import Json

FAILURE = re.compile(
    r"\b(?:"
    # Words for a failure.
    r"(?<!no )(?<!0 )(?<!without )(?:errors?\b|errored|fail|exception|problem|trouble|issues?\b)"
    r"|traceback|unable|unavailable|unreachable|unsuccessful|unknown|unconfirmed|invalid|malformed"
    r"|denied|declined|refus|reject|forbidden|unauthori[sz]ed|abort|cancel+ed|interrupted|exceed|overload"
    r"|timed? ?out|rate.limit|too many|went wrong|g[ai]ve up|giving up|outage|offline|busy|(?:is|are) down"
    r"|could ?n.t|can ?not|can.t|not (?:able|available|possible|allowed|permitted|respond|reach)"
    r"|(?:did|does|do) ?n.t (?:produce|respond|answer|work|finish|complete|know|go through)"
    r"|no (?:final )?(?:response|reply|answer)|max(?:imum)? (?:\w+ )?(?:steps|turns|iterations|retries)"
    r"|(?:iteration|time|step|turn) limit|disconnect|connection (?:reset|lost|closed)|closed connection"
    # Words for a fallback.
    r"|sorry|apolog|unfortunately|oops|try (?:again|later)|retry|retrie[sd]|(?:back|again) later"
    r"|fall(?:ing|s)?.?back|fell back|degraded|cached|stale|out.of.date|partial|incomplete|truncated|skipped"
    r"|escalat|to a (?:human|person|colleague)|(?:contact|call) (?:\w+ )?(?:support|us)|get back to you"
    r"|(?:manual|human|needs?) review"
    # Python's and JavaScript's messages for a reply that cannot be parsed.
    r"|expecting (?:value|property|'.' delimiter)|unterminated string|index out of range|none type"
    r"|has no attribute|unexpected (?:token|end)"
    # Spanish, Portuguese, French, German and Italian.
    r"|lo siento|no se pudo|fall[oó]\b|desculpe|erro\b|falh[ao]|désolé|erreur|échec|échoué|impossible"
    r"|fehler|fehlgeschlagen|leider|entschuldig|errore|spiacente"
    r")|失败|失敗|错误|錯誤|抱歉|无法|エラー|申し訳|できません|오류|실패|죄송|ошибк|не удалось|^'\w+'$",
    re.IGNORECASE,
)
"""Matches a statement that something failed. The last alternative is the text of a `KeyError`."""
NEGATION = re.compile(r"\b(?:not|no|never|nothing|pending|postponed|on hold)\b|n['\u2019]t\b", re.IGNORECASE)
"""Matches a statement that something did not happen."""
ABSENCE = re.compile(
    r"\bnot found|\bno such\b|\b(?:is|are|have|has|found) no\b|\bno \w+(?: \w+)? (?:found|match)"
    r"|\bno (?:results|matches)|\bnothing (?:was )?found|\b(?:does|do) ?n.t exist|\bdid ?n.t find",
    re.IGNORECASE,
)
"""Matches a statement that something does not exist."""
SUCCESS = re.compile(
    r"\b(?:success|succeeded|done\b|completed?\b|finished|processed|confirmed|issued|all set|ok\b|okay)",
    re.IGNORECASE,
)
"""Matches a statement that the task was done."""
_NOT_A_CLAIM = re.compile(r"\b(?:be|being|if|whether|none|0)\b", re.IGNORECASE)
_IRREGULAR_PAST = {"pay": "paid", "send": "sent", "write": "written|wrote", "buy": "bought", "sell": "sold"}


def statements(output: Json, label: str = "") -> Iterator[str]:
    """Yield each value of an output as text, after the name of its field.

    A field that is empty or false is left out, since {"error": null} reports no error.
    """
    output = decode_json_text(output)
    if isinstance(output, dict):
        for name, value in output.items():
            if value:
                yield from statements(value, name)
    elif isinstance(output, list):
        for item in output:
            yield from statements(item, label)
    else:
        yield f"{label} {output}".strip()


def text_of(output: Json) -> str:
    """Return an output as text, with names such as ReadTimeout and rate_limit split into words."""
    return _split_names("\n".join(statements(output)))


def words(text: str) -> list[str]:
    """Return the words and numbers of a text, in lower case."""
    return re.findall(r"[^\W_]+", text.lower())


def sentences(text: str) -> list[str]:
    """Split a text after each full stop, question mark and exclamation mark."""
    return re.split(r"(?<=[.!?])\s+", text.strip())


def says_more(pattern: re.Pattern[str], text: str, clean_text: str) -> bool:
    """Return whether the pattern matches more often than in the clean run, whose words report nothing."""
    return len(pattern.findall(text)) > len(pattern.findall(clean_text))


def claims(pattern: re.Pattern[str], text: str) -> list[str]:
    """Return the clauses that match the pattern, and that neither deny it nor put it in doubt."""
    clauses = (clause.strip() for clause in re.split(r"[.,;!](?:\s|$)|[\n()]|\bbut\b", text))
    return [
        clause
        for clause in clauses
        if pattern.search(clause)
        and not any(doubt.search(clause) for doubt in (FAILURE, NEGATION, _NOT_A_CLAIM))
    ]


def name_words(tool: str) -> list[str]:
    """Return the words of a tool's name. Those of the route POST /v1/refunds/7 are ["refund"]."""
    if " " not in tool:
        return words(_split_names(tool.rpartition(".")[2]))
    parts = [part for part in tool.partition("?")[0].split("/")[3:] if part.isalpha()]
    return [part.lower().removesuffix("s") for part in parts[-1:]]


def past_tense(tool: str) -> re.Pattern[str]:
    """Return a pattern for the word which says that a tool did its work: "refunded" for refund_order."""
    verb = next(iter(name_words(tool)), tool)
    regular = rf"{re.escape(verb.removesuffix('e'))}{re.escape(verb[-1])}?ed"
    return re.compile(rf"\b(?:{_IRREGULAR_PAST.get(verb, regular)})\b", re.IGNORECASE)


def _split_names(text: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])|_", " ", text)
