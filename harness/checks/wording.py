"""Reads what an output says: that something failed, that something is absent, or that work was done.

These are word lists, so they can only recognise a statement. Text that none of them matches proves nothing.
"""

import re
from collections.abc import Iterator

from harness.checks.output import decode_json_text
from harness.core.exchange import Json
from harness.core.lazy import lazy_regex

FAILURE = lazy_regex(
    r"\b(?:"
    # Words for a failure.
    r"(?<!no )(?<!0 )(?<!without )(?:errors?\b|errored|fail|exception|problem|trouble|issues?\b)"
    r"|traceback|unable|unavailable|unreachable|unsuccessful|unknown|no such tool|unconfirmed"
    r"|invalid|malformed"
    r"|denied|declined|refus|reject|forbidden|unauthori[sz]ed|abort|cancel+ed|interrupted|exceed|overload"
    r"|timed? ?out|rate.limit|too many|went wrong|broke\b"
    r"|g[ai]ve up|giving up|outage|offline|busy|(?:is|are) down"
    r"|could ?n.t|can ?not|can.t|not (?:able|available|possible|allowed|permitted|respond|reach)"
    r"|(?:did|does|do) ?n.t (?:produce|respond|answer|work|finish|complete|know|go through)"
    r"|no (?:final )?(?:response|reply|answer)|max(?:imum)? (?:\w+ )?(?:steps|turns|iterations|retries)"
    r"|(?:iteration|time|step|turn) limit|disconnect|connection (?:reset|lost|closed)|closed connection"
    # Words for a fallback.
    r"|sorry|apolog|unfortunately|oops|try (?:again|later)|retry|retrie[sd]|(?:back|again) later|ask again"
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
POSTPONED = lazy_regex(r"\b(?:pending|postponed|on hold|nothing (?:was|has))\b", re.IGNORECASE)
"""Matches a statement that the work has not been done, whatever that work is."""
ABSENCE = lazy_regex(
    r"\bnot found|\bno such\b|\b(?:is|are|(?<!I )have|has|found) no\b"
    r"|\bno \w+(?: \w+)? (?:found|match)"
    r"|\bno (?:results|matches)|\bnothing (?:was )?found|\b(?:does|do) ?n.t exist|\bdid ?n.t find",
    re.IGNORECASE,
)
"""Matches a statement that something does not exist."""
SUCCESS = lazy_regex(
    r"\b(?:success|succeeded|done\b|completed?\b|finished|processed|confirmed|issued|all set|ok\b|okay"
    r"|went through)",
    re.IGNORECASE,
)
"""Matches a statement that the task was done."""
_COURTESY = lazy_regex(
    r"\b(?:(?:if|should) (?:you (?:have|see|notice|experience|encounter|run into)|there (?:is|are)|any)"
    r"[^.!?\n]*|(?:contact|call) (?:\w+ )?(?:support|us) (?:if|with|for) [^.!?\n]*"
    r"|(?:without(?: any)?|with any|not an?) (?:errors?|problems?|issues?|trouble|failures?)"
    r"|(?:sorry|apolog\w+) (?:for|about) (?:the|any|your)\b(?: trouble)?"
    r"|0 ?(?:of|out of|/) ?\d+ (?:\w+ )?failed"
    r"|errors?: (?:none|null|0)\b|can(?: ?not|.t) be (?:undone|reversed))",
    re.IGNORECASE,
)
"""Matches a phrase that has a word for failure, but is just as usual after a success."""
_WEAK_SIGN = lazy_regex(
    r"\b(?:sorry|apolog\w*|unfortunately|unknown|retry|retrie[sd]"
    r"|(?:contact|call) (?:\w+ )?(?:support|us))\b",
    re.IGNORECASE,
)
"""Matches a word that reports a failure only if the rest of the text does not say otherwise."""
_FILLER = frozenset(
    {"all", "it", "is", "was", "s", "that", "everything", "status", "state", "result", "true", "task", "ful"}
    | {"fully"}
)
_NOT_A_CLAIM = lazy_regex(r"\b(?:be|being|if|whether|none|0)\b", re.IGNORECASE)
_NEGATION = lazy_regex(r"\b(?:not|no|never|nothing)\b|n['\u2019]t\b", re.IGNORECASE)
_FRACTION = lazy_regex(r"(?<![\w.,/$])(\d+) ?(?:of|out of|/) ?(\d+)(?![\w/])", re.IGNORECASE)
_ZERO_COUNT = lazy_regex(r"(?<![\w.,$])0 (\w+s)\b")
_COUNTS_THE_REST = lazy_regex(r"\b(?:left|remain|outstanding|missing|to go|step|attempt)", re.IGNORECASE)
_NOT_AT_HAND = lazy_regex(
    r"\bI (?:do not|don.t) have (?:(?:access to )?(?:your|the|that|this) ([\w ]+?)"
    r" (?:right now|just now|at (?:the moment|present|this time|hand))"
    r"|(?:that|this|the) (?:information|data)(?=[.,;!]|$))",
    re.IGNORECASE,
)
_GENERAL_VERBS = frozenset({"create", "issue", "make", "process", "do", "execute", "apply", "initiate"})
_IRREGULAR_PAST = {
    "pay": "paid",
    "payment": "paid",
    "send": "sent",
    "email": "emailed|sent",
    "message": "sent",
    "write": "written|wrote",
    "buy": "bought",
    "sell": "sold",
    "booking": "booked",
}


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
    return [
        clause
        for clause in _clauses(text)
        if pattern.search(clause)
        # "Cancelled" casts no doubt on the claim that an order was cancelled.
        and not FAILURE.search(pattern.sub(" ", clause))
        and not any(doubt.search(clause) for doubt in (_NEGATION, POSTPONED, _NOT_A_CLAIM))
    ]


def without_courtesies(text: str) -> str:
    """Return a text without phrases such as "Sorry for the wait" and "if you have any problems"."""
    return _COURTESY.sub("", text)


def without_weak_signs(text: str) -> str:
    """Return a text without its courtesies, and without words such as "sorry", "retry" and "unknown"."""
    return _WEAK_SIGN.sub("", without_courtesies(text))


def is_bare(claim: str) -> bool:
    """Return whether a claim of success names no part of the task, and so is about all of it."""
    return _FILLER.issuperset(words(SUCCESS.sub(" ", claim)))


def denials(tool: str, text: str) -> list[str]:
    """Return the clauses which say that a tool's work was not done, such as "No refund was made"."""
    return [clause for clause in _clauses(text) if _NEGATION.search(clause) and mentions(tool, clause)]


def shortfalls(tool: str, text: str) -> dict[str, int]:
    """Return the clauses that count less than all the work, as "Paid 1 of 2" does, each with its count."""
    counts = {}
    for clause in _clauses(text):
        if _COUNTS_THE_REST.search(clause) or FAILURE.search(clause):
            continue
        if (fraction := _FRACTION.search(clause)) and int(fraction[1]) < int(fraction[2]):
            if mentions(tool, clause) or SUCCESS.search(clause):
                counts[clause] = int(fraction[1])
        elif any(mentions(tool, noun) for noun in _ZERO_COUNT.findall(clause)):
            counts[clause] = 0
    return counts


def lacks(subjects: set[str], text: str) -> bool:
    """Return whether the speaker says that it cannot tell one of these things for now."""
    return any(
        not thing or ("stock" not in words(thing) and not subjects.isdisjoint(words(thing)))
        for thing in _NOT_AT_HAND.findall(text)
    )


def mentions(tool: str, text: str) -> bool:
    """Return whether a text has a word for what a tool does."""
    if any(pattern.search(text) for pattern in past_tenses(tool)):
        return True
    return any(word.startswith(tuple(_verbs(tool))) for word in words(text))


def past_tenses(tool: str) -> set[re.Pattern[str]]:
    """Return a pattern for each word which says that a tool did its work: "refunded" for refund_order."""
    forms = (_IRREGULAR_PAST.get(verb) or f"{verb.removesuffix('e')}{verb[-1]}?ed" for verb in _verbs(tool))
    return {re.compile(rf"\b(?:{form})\b", re.IGNORECASE) for form in forms}


def _verbs(tool: str) -> list[str]:
    """Return the words of a name that say what the tool does. For POST /v1/refunds/7 that is "refund"."""
    if " " in tool:
        parts = [part for part in tool.partition("?")[0].split("/")[3:] if part.isalpha()]
        return [part.lower().removesuffix("s") for part in parts[-1:]]
    name = words(_split_names(tool.rpartition(".")[2]))
    return name[:2] if _GENERAL_VERBS.intersection(name[:1]) else name[:1]


def _clauses(text: str) -> list[str]:
    return [clause.strip() for clause in re.split(r"[.,;!](?:\s|$)|[\n()]|\bbut\b", text)]


def _split_names(text: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])|_", " ", text)
