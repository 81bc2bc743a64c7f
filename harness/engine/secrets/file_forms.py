"""Finds credentials by their place in configuration files, command lines, tables and prose.

These places also occur in source code and in documentation, so a value must look like a literal: not a
variable, a template, a type or a well-known default.
"""

import ast
import csv
import html
import json
import re
import warnings
from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from typing import TypeAlias

from harness.core.exchange import Json
from harness.core.lazy import lazy_regex
from harness.core.placeholders import PLACEHOLDER
from harness.engine.secrets import rules
from harness.engine.secrets.rules import Found, Role

RoleOf: TypeAlias = Callable[[str], Role | None]

# Each pattern begins with its own word, which makes the search for it fast.
_NAME_CUES = [
    (word, lazy_regex(word + rest).search)
    for word, rest in (
        ("pass", r"(?:w|phrase|code|(?<=[_he>]pass)|(?<=<pass))"),
        ("sec", r"(?:ret|urestring)"),
        ("key", r"(?:(?<=[\w-]key)|(?<=(?:api|ess|ate) key))"),
        ("token", r"(?:(?![s_])|s ?[:=](?:\s|\\+n)*[\[-])"),
        ("otp", r"[_-]?seed"),
        ("pwd", ""),
        ("identified ", "(?:by|with)"),
    )
]
_OTHER_CUES = ("hook", "curl ", "mariadb", "login ")
# The search for one character is many times faster than that for a word, so a rare one is looked for first.
_RARE_CUES = (
    ("q", "mysql"),
    ("-", "redis-cli"),
    ("~", "q~"),
    ("=", "auth=("),
    ("(", "auth("),
    ("@", "@tcp("),
)
_SLASH_BEFORE_AT = lazy_regex(r"/[^\s/@]{4,64}+@").search
_PORT_IN_LINE = lazy_regex(r":(?:\d{4,5}|\*):[\w*]").search

_ESCAPED = lazy_regex(r"""\\(?<!\\\\)\\*+[nrt"']""")
_ASSIGNMENT = lazy_regex(r"(?<![\w.-])(-{0,2}[A-Za-z_][\w.-]{1,80}+)([ \t]*+(?::=|=>|[:=])(?![=:])[ \t]*+)")
_QUOTED = lazy_regex(r"""(["'`])([^\n]{1,4096}?) ?\1(?!\w)""")
_UNQUOTED = lazy_regex(
    r"""(?:[a-z]{4} ){3}[a-z]{4}(?= *$)|(?>(?:[^\s"'`<]|["'](?=\w)|<(?!/)){1,4096})""", re.M
)
_UP_TO_SEMICOLON = lazy_regex(r"""\{([^}\n]+)\}|([^;\n"'<]{0,4096}[^;\s"'<])""")
_IN_CONNECTION_STRING = lazy_regex(r"=[^;\n]*; ?\Z").search
_MORE_SETTINGS = lazy_regex(r"[^;\s]{0,512}+; ?[A-Za-z][\w ]{0,40}+=").match
_STARTS_LINE = lazy_regex(r"""(?:.*["'])?[\s\d:|>+#→-]*(?:(?:export|ENV|ARG|set) +|//\S+:)?""").fullmatch
_ENDS_LINE = lazy_regex(r"""[ \t\r]*(?:$|["']|(?<=\s)[#;])""", re.M).match
_VARIABLE_NAME = lazy_regex(r"[A-Z][A-Z0-9_]+").fullmatch
_REFERENCE = lazy_regex(
    r"\$[({]|\$[A-Za-z_]\w*$|\{\{|\{[\w.]*\}$|%[(\w]\w*[%)]|%s$|<.*>$|\[.*\]$|![A-Za-z]+$|[|>][-+]?$|[*&]\w+$"
    r"|[*xX.•-]+$|.*(?:\.\.\.|…|\*\*\*)|(?:~|\.{1,2}|/[a-z]+)/|\w+://|arn:"
    r"|[A-Z]+(?:_[A-Z]+)*_(?:KEY|KEY_ID|TOKEN|SECRET|PASSWORD)$|(?i:(?:your|my|the)[-_ ].*here$|your[-_ ])"
).match
_CODE = lazy_regex(
    r"""(?:\((?=\w+\.))?[A-Za-z_][\w.]*[(\[](?:[\w.(\[]*["']|(?:.*[)\]]|[a-z_.]*)[,;]?$)"""
    r"|(?:[a-z_]+|[A-Z][a-z]+)(?:\.[A-Za-z_]\w*)+[,;]?$"
).match
_IDENTIFIER = lazy_regex(r"[A-Za-z_]+[,;.)]*").fullmatch
_ORDINARY_WORD = lazy_regex(
    r"true|false|none|null|nil|undefined|required|optional|string|text|bytes|boolean|number|hidden|redacted"
    r"|enabled|disabled|unknown|invalid|missing|expired|changed|incorrect|unchanged|secret(?:str)?|pass"
    r"|postgres|mysql|root|admin|guest|user|inherit|write|read|value|n/a|\w*(?:str|field|type|privatekey)|varchar.*",
    re.IGNORECASE,
).fullmatch
_MENTIONS_NAME = lazy_regex(r"(?i)pass|pwd|secret|token|key").search

_ARGUMENT = r"""(?:"(?P<double>[^"\n]+?) ?"|'(?P<single>[^'\n]+?) ?'|(?P<bare>[^\s"'`<-][^\s"'`]*+))"""
_ELEMENT = r"<(?:[\w-]+:)?(?P<name>[\w.-]{3,60})(?: [^<>]{0,200})?>\s*+(?:<!\[CDATA\[)?"
_POSITIONS = [
    lazy_regex(pattern, re.M)
    for pattern in (
        # XML elements, and pairs of a name and a value in XML, YAML and JSON
        _ELEMENT + r"(?P<markup>[^<\n]{1,4096}?)(?:\]\]>)?\s*+</",
        r"""\b(?i:name|key) *["']?[:=] *["']?(?P<name>[\w./:-]{3,100}) ?["']?,?"""
        r"""\s++["']?(?i:value) *["']?[:=] *""" + _ARGUMENT,
        # A YAML block, PHP's define, a Terraform variable, Python's auth=, and Go's MySQL address
        r"^[ -]*(?P<name>[\w.-]{3,60}): *[|>][-+]? *\n +(?P<bare>\S++) *$",
        r"""\b(?:define|setdefault|[sS]etenv|setProperty)\( *["'](?P<name>[\w.-]{3,60}) ?["'], *(?=["'])"""
        + _ARGUMENT,
        r"""\bvariable +"(?P<name>[\w-]{3,60}) ?" *\{[^{}]{0,300}?\bdefault *= *(?=")""" + _ARGUMENT,
        r"""(?:\bauth ?= ?|BasicAuth)\( *["'][^"'\n]{0,100}["'], *(?=["'])""" + _ARGUMENT,
        r"(?<![\w.-])[\w.-]{1,64}+:(?P<bare>[^\s@]{4,200}+)@(?:tcp|unix)\(",
        # Command lines
        r"(?<![\w-])--(?P<name>[a-z][\w-]{2,40}) +" + _ARGUMENT,
        r"\b(?:configure set|config set|setx?|ENV) +(?P<name>[\w.-]{3,60}) +" + _ARGUMENT,
        r"""\bcurl\b(?:[^\n]|\\ ?\n){0,500}? (?:-[uU] *|--(?:proxy-)?user[ =])["']?[^\s:"']*:""" + _ARGUMENT,
        r"\b(?:mysql|mariadb)\w* (?:[^\n|;&]{0,200}? )?-p" + _ARGUMENT,
        r"\b(?:sshpass|(?:docker|podman|az|registry) login) (?:[^\n|;&]{0,200}? )?-p *" + _ARGUMENT,
        r"\bredis-cli (?:[^\n|;&]{0,200}? )?-a +" + _ARGUMENT,
        # SQL, .netrc, .pgpass and redis.conf
        r"(?:(?i:identified (?:with \w+ )?by|(?:with|login|encrypted) password)|\bPASSWORD) +(?=')"
        + _ARGUMENT,
        r"\b(?:machine +\S+|default)\s+(?:(?:login|account) +\S+\s+){0,2}password +"
        r"(?=\S+ *(?:$|login|machine|['\"]))" + _ARGUMENT,
        r"""(?:^|["'])[A-Za-z\d*][\w.*-]*+:(?:\d{4,5}|\*):[\w*-]++:[\w*.@-]++:"""
        r"""(?P<bare>[^\s"']++) *(?:$|["'])""",
        r"^ *requirepass +" + _ARGUMENT,
    )
]
_ORACLE_LOGIN = lazy_regex(
    r"""(?:(?<![\w./@$#-])|(?<=:thin:))[A-Za-z][\w$#]{0,40}+/"?([^\s/@"']{4,64}+)"?@"""
    r"(?P<database>(?i://|\(description|[\w.-]++:\d{4,5}[/:]|(?:\w*db|orcl|xe)\d*(?![\w-]|\.\w)))?"
)
# Without one of these, or a database after it, the same shape is a package and its version.
_LEADS_TO_ORACLE_LOGIN = lazy_regex(
    r"(?i)(?:\b(?:sqlplus|sqlldr|sqlcl|expdp|impdp|rman)\b[^\n|;&]*|jdbc:oracle:\w+:|\bconn(?:ect)?[ (]"
    r"""|(?:oracle\w*|dsn|userid|conn\w*)["']? *[:=]) *["']?\Z"""
).search
_INPUT = lazy_regex(r"""<input\b(?:[^<>"']|"[^"\n]*+"|'[^'\n]*+'){1,500}+""", re.I)
_ATTRIBUTE = lazy_regex(r"""\s([\w:-]++) *= *(?:"([^"]*?) *"|'([^']*?) *'|([^\s"'>]++))""")
_TOKEN_LIST = lazy_regex(r"(?<![\w-])([\w-]{0,40}(?i:tokens)) ?[:=]\s*+(\[[^\[\]]*+\]|(?:- ++\S++\s*+)++)")
_QUOTED_PAIR = lazy_regex(r"""[(\[] *["']([\w.-]{3,60}) *["'], *["']([^\s"']{4,200}+) *["'] *[)\]]""")
_ROW = lazy_regex(
    r"""(?:^|(?<=["']))[ ]*+(?P<bar>\| *+)?[*`]{0,2}(?P<name>\w[\w. -]{1,40}?):?[*`]{0,2} *+(?(bar)\||\t)"""
    r"""[ \t]*+`?(?P<value>[^\s|`"']{4,200}+)`? *+(?:(?P<last>\|? *+(?:\r?$|["']))|[|\t])""",
    re.M,
)
_IS_NAME = lazy_regex(
    r"[A-Za-z][a-z]*(?:[ _./-]?[A-Za-z][a-z]*+)?|[A-Z_]+|[a-z]+(?:_[a-z]+)+"
    r"|(?i:x-[a-z-]+)|[\d.:/-]{1,5}|[\d.]*[.:/-][\d.:/-]*"
).fullmatch
_IS_USUAL_NAME = lazy_regex(
    r"(?:^|_)(?:id|(?:user)?name|user|login|e?mail|address|phone|url|host|port|type|role|code|date|at|hash|salt"
    r"|description|status|notes?|base|sha|md|oauth|argon|bcrypt|utf|u?int|line)(?:_?\d{1,3})?$"
    r"|(?:pass|pwd|secret|token|key)[a-z_]*\d?$"
).search
_SELF_EVIDENT = lazy_regex(
    r"(?:hooks\.slack\.com/(?:services|workflows|triggers)/(?:\w+/){2,3}"
    r"|discord(?:app)?\.com/api/(?:v\d+/)?webhooks/\d+/"
    r"|hooks\.zapier\.com/hooks/catch/\d+/|hook\.\w+\.make\.com/|maker\.ifttt\.com/trigger/[\w/-]+/key/"
    r"|\.office(?:365)?\.com/webhook\w*/[\w@-]+/IncomingWebhook/|/open-apis/bot/v2/hook/)([\w-]{6,}+)"
    r"|(?<![\w~.-])([\w~.-]{3}\dQ~[\w~.-]{31,34})(?![\w~])"  # The client secret of an Azure application.
)
_PROSE = lazy_regex(
    r"(?i:\b(?:password|passphrase|passcode|api key|access key|secret key|secret|token)"
    r"(?: (?:for|of|to) [\w@. -]{1,40}?)?(?:\**:\**| (?:is|was|is now|(?:re)?set to|changed to):?)) +"
    r"""[*`"']{0,2}([^\s"'`*]{8,200}+)"""
)
_HAS_LETTER_AND_DIGIT = lazy_regex(r"(?=.*[A-Za-z])(?=.*\d)").match
_OPENING = lazy_regex(r"""^[{\[(].*["']""")  # Of the string in which a table is quoted.
_SEPARATOR_ROW = lazy_regex(r"[\s|:+=-]*").fullmatch
_COLUMN = lazy_regex(r"[\w .()/#-]{0,40}").fullmatch
_MAX_LITERAL_LENGTH = 1_000_000


def may_apply(lowered: str) -> bool:
    """Return whether a text, in lower case, has a word without which nothing here finds a secret."""
    for word, search in _NAME_CUES:
        if word in lowered and search(lowered):
            return True
    if "@" in lowered and _SLASH_BEFORE_AT(lowered):
        return True
    for character, cue in _RARE_CUES:
        if character in lowered and cue in lowered:
            return True
    return any(map(lowered.__contains__, _OTHER_CUES)) or bool(_PORT_IN_LINE(lowered))


def in_text(text: str, role: RoleOf) -> list[Found]:
    """Return the credentials in a text. They are unsorted and may overlap."""
    # A file may be quoted in JSON or in a repr. Its escapes are undone without moving any character.
    flat = _ESCAPED.sub(_same_length, text) if "\\" in text else text
    found = [*_assignments(flat, role), *_positions(flat, role), *_tables(flat, role)]
    found += (*_pairs(flat, role), *_inputs(flat, role), *_token_lists(flat, role), *_oracle_logins(flat))
    for match in _SELF_EVIDENT.finditer(flat):
        group = match.lastindex or 0
        if _HAS_LETTER_AND_DIGIT(match[group]) or (len(match[group]) >= 20 and _is_literal(match[group])):
            found.append(Found(*match.span(group), match[group]))
    for match in _PROSE.finditer(flat):
        value = match[1].rstrip(".,;:)")
        if _HAS_LETTER_AND_DIGIT(value) and rules.is_distinctive(value) and _is_literal(value):
            is_password = match[0].lower().startswith("pass")
            if not _CODE(value) and (is_password or rules.looks_random(value)):
                found.append(Found(match.start(1), match.start(1) + len(value), value))
    for value in set(in_data(_parsed(text), role)):
        quoted = re.finditer(rf"""(?<=["']){re.escape(value)}(?=["'])""", text)
        found += (Found(*match.span(), value) for match in quoted)
    return found


def in_data(value: Json, role: RoleOf) -> Iterator[str]:
    """Yield the credentials in parsed data whose names are values too: in pairs, rows or argument lists."""
    pending = [value]
    while pending:
        item = pending.pop()
        if isinstance(item, dict):
            yield from _in_object({str(key).lower(): part for key, part in item.items()}, role)
            pending += item.values()
        elif isinstance(item, list | tuple):
            yield from _in_list(item, role)
            pending += item


def _in_object(fields: dict[str, Json], role: RoleOf) -> Iterator[str]:
    name = next((fields[key] for key in ("name", "key", "parameterkey") if key in fields), None)
    value = fields.get("value", fields.get("parametervalue"))
    if fields.get("type") == "SecureString" or fields.get("sensitive") is True:
        name = "secret"
    if isinstance(name, str) and isinstance(value, str) and _is_credential(name, value, role):
        yield value
    if fields.get("kind") == "Secret":  # Kubernetes
        for data in (fields.get("data"), fields.get("stringdata")):
            values = data.values() if isinstance(data, dict) else ()
            yield from (item for item in values if isinstance(item, str) and rules.is_distinctive(item))
    columns = next((fields[key] for key in ("columns", "headers", "fields", "cols") if key in fields), None)
    rows = next((fields[key] for key in ("rows", "data", "values", "records") if key in fields), None)
    if _items(columns) and _items(rows):
        names = [column.get("name") if isinstance(column, dict) else column for column in _items(columns)]
        yield from _in_rows(names, _items(rows), role)


def _in_list(items: Sequence[Json], role: RoleOf) -> Iterator[str]:
    header = _items(items[0]) if items else ()
    # Rows whose first cell is a secret's name are pairs, such as headers, and have no row of names.
    if header and all(isinstance(name, str) and _COLUMN(name) for name in header) and not role(header[0]):
        yield from _in_rows(header, items[1:], role)
    for name, value in pairwise(items):
        if not isinstance(name, str) or not isinstance(value, str) or value.startswith("-"):
            continue
        is_pair = len(items) == 2 and _VARIABLE_NAME(name) and not _VARIABLE_NAME(value)
        is_pair = is_pair or (len(items) == 2 and role(name) and not _may_be_name(value))
        if (is_pair or name.startswith("--")) and _is_credential(name, value, role):
            yield value


def _in_rows(names: Sequence[Json], rows: Sequence[Json], role: RoleOf) -> Iterator[str]:
    for column, name in enumerate(names):
        if isinstance(name, str) and role(name):
            cells = (cells[column] for row in rows if len(cells := _items(row)) == len(names))
            yield from (cell for cell in cells if _is_credential(name, cell, role) and " " not in cell)


def _items(value: Json) -> Sequence[Json]:
    """Return the items of a list, or of a tuple as a function's result stores it."""
    if isinstance(value, dict) and value.get("$type") == "tuple":
        value = next((part for part in value.values() if isinstance(part, list)), None)
    return value if isinstance(value, list | tuple) else ()


def _parsed(text: str) -> Json:
    """Return the data that a text holds as JSON or as Python's repr, or None."""
    if not text.startswith(("[", "{", "(")) or len(text) > _MAX_LITERAL_LENGTH:
        return None
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        pass
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.literal_eval(text)
    except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        return None


def _same_length(escape: re.Match[str]) -> str:
    character = {"n": "\n", "r": " ", "t": "\t"}.get(escape[0][-1], escape[0][-1])
    return character.rjust(len(escape[0]))


def _is_literal(value: str) -> bool:
    return len(value) >= 4 and not (_REFERENCE(value) or _ORDINARY_WORD(value) or rules.is_filler(value))


def _is_credential(name: str, value: Json, role: RoleOf) -> bool:
    """Return whether a value that is certainly data is a credential, given the name that it has."""
    if not isinstance(value, str):
        return False
    kind = role(name)
    if kind == "named":
        return bool(value)
    if not _is_literal(value):
        return False
    if kind == "secret" or name.lower() == "pwd":
        return not (" " in value and _MENTIONS_NAME(value))  # A label, such as "Enter your password".
    if _VARIABLE_NAME(name) and rules.is_secret_name(name) and not rules.is_setting(name, value):
        is_vague = name.endswith(("KEY", "KEYS"))
        is_mixed = rules.is_distinctive(value) and bool(_HAS_LETTER_AND_DIGIT(value))
        return rules.looks_random(value) or (is_mixed and not is_vague)
    return kind in ("token", "key", "header") and bool(rules.in_value(kind, value, name)) and " " not in value


def _may_be_name(value: str) -> bool:
    """Return whether what follows a secret's name may be a label or the next name in a list of fields."""
    return " " in value or bool(_IS_NAME(value) or _IS_USUAL_NAME(rules.words(value)) or _CODE(value))


def _assignments(text: str, role: RoleOf) -> Iterator[Found]:
    """Yield the credentials in `name=value` and `name: value`, as in .env, YAML, INI and the like."""
    done = 0
    for match in _ASSIGNMENT.finditer(text):
        name, start = match[1], match.end()
        if match.start() < done or not (role(name) or (_VARIABLE_NAME(name) and rules.is_secret_name(name))):
            continue
        before = text[max(match.start() - 200, 0) : match.start()].rpartition("\n")[2]
        is_tight = match[2] == "="
        if quoted := _QUOTED.match(text, start):
            span = quoted.span(2)
            if quoted[2][0] in " ,)+":  # The quote closes a string, as in input("Password: ").
                continue
            if quoted[2].startswith((f"{quoted[1]},", f"{quoted[1]})")):  # It is an empty default.
                continue
        elif before.endswith(("?", "&")):
            continue  # The rule for a URL's query knows where the value ends.
        elif is_tight and (_IN_CONNECTION_STRING(before) or _MORE_SETTINGS(text, start)):
            setting = _UP_TO_SEMICOLON.match(text, start)
            span = setting.span(setting.lastindex or 0) if setting else (start, start)
        else:
            span = start, start + len(_unquoted_literal(text, match, bool(_STARTS_LINE(before))))
        done = span[1]
        if span[1] == start and is_tight and (word := _UNQUOTED.match(text, start)) and len(word[0]) > 200:
            done = word.end()  # Reading a long word again from each "=" in it would take quadratic time.
        if _is_credential(name, value := text[slice(*span)], role):
            yield Found(*span, value)


def _unquoted_literal(text: str, assignment: re.Match[str], starts_line: bool) -> str:
    """Return the unquoted value of an assignment, or nothing if it may be code or prose."""
    name, operator = assignment.groups()
    word = _UNQUOTED.match(text, assignment.end())
    if word is None or _CODE(word[0]):
        return ""
    value, is_whole_line = word[0], starts_line and bool(_ENDS_LINE(text, word.end()))
    if operator == "=" and (_VARIABLE_NAME(name) or name.startswith("-")):
        if is_whole_line and not value.endswith(","):
            return value
        value = value.rstrip(",;).")
        return "" if _IDENTIFIER(value) and _MENTIONS_NAME(value) else value
    if operator == "=" and re.search(r"&[\w.%\[\]-]+=", value):
        return ""  # A form.
    if not is_whole_line or value.endswith((",", ";", ".")):
        value = value.rstrip(",;).")
        is_variable = bool(re.fullmatch(r"[a-z_]\w*", value) and _MENTIONS_NAME(value))
        is_mixed = _HAS_LETTER_AND_DIGIT(value) and rules.is_distinctive(value)
        return value if is_mixed and not is_variable else ""
    if _IDENTIFIER(value) and ":" not in operator:
        is_variable = not value[0].isupper() and bool("_" in value or _MENTIONS_NAME(value))
        return "" if is_variable or value.isupper() or not rules.is_distinctive(value) else value
    return value


def _positions(text: str, role: RoleOf) -> Iterator[Found]:
    for pattern in _POSITIONS:
        for match in pattern.finditer(text):
            group = match.lastgroup or 0
            name, value = match.groupdict().get("name") or "password", match[group]
            # In prose about a flag, the next word is no value.
            is_prose = (
                group == "bare" and match[0].startswith(("-", "set")) and not rules.is_distinctive(value)
            )
            is_word = _IDENTIFIER(value) and (is_prose or value.isupper())
            if not (is_word or (group == "bare" and _CODE(value))) and _is_credential(name, value, role):
                yield Found(*match.span(group), html.unescape(value) if group == "markup" else value)


def _pairs(text: str, role: RoleOf) -> Iterator[Found]:
    """Yield the credentials that follow their names in a quoted pair, or in a row with tabs or bars."""
    for pair in _QUOTED_PAIR.finditer(text):
        if _is_credential(pair[1], pair[2], role) and not _may_be_name(pair[2]):
            yield Found(*pair.span(2), pair[2])
    for row in _ROW.finditer(text) if "|" in text or "\t" in text else ():
        if _is_credential_row(row, role):
            yield Found(*row.span("value"), row["value"])


def _is_credential_row(row: re.Match[str], role: RoleOf) -> bool:
    value = row["value"]
    if not _is_credential(row["name"], value, role):
        return False
    # Only a table's first row names its columns, so a word in a later row of two cells is a value.
    above = row.string[max(row.start() - 200, 0) : row.start()].removesuffix("\n").rpartition("\n")[2]
    is_later_row = row["last"] is not None and ("|" if row["bar"] else "\t") in above
    if is_later_row and value.isalpha():
        return not _IS_USUAL_NAME(rules.words(value))
    return not _may_be_name(value)


def _inputs(text: str, role: RoleOf) -> Iterator[Found]:
    """Yield the credentials that are filled into an HTML form."""
    for tag in _INPUT.finditer(text):
        found = {match[1].lower(): match for match in _ATTRIBUTE.finditer(text, *tag.span())}
        given = {name: match[match.lastindex or 0] for name, match in found.items()}
        kind = given.get("type", "text").lower()
        if "value" in found and kind in ("password", "text", "hidden"):
            name = "password" if kind == "password" else given.get("name", given.get("id", ""))
            if _is_credential(name, given["value"], role):
                yield Found(
                    *found["value"].span(found["value"].lastindex or 0), html.unescape(given["value"])
                )


def _token_lists(text: str, role: RoleOf) -> Iterator[Found]:
    """Yield the credentials in a list of tokens in YAML, TOML or code."""
    for match in _TOKEN_LIST.finditer(text):
        items = re.finditer(r"""[^\s,"'\[\]]+""", match[2]) if role(match[1]) else ()
        for item in items:
            if rules.looks_random(item[0]):
                yield Found(match.start(2) + item.start(), match.start(2) + item.end(), item[0])


def _oracle_logins(text: str) -> Iterator[Found]:
    """Yield the passwords in Oracle's `user/password@database`."""
    for login in _ORACLE_LOGIN.finditer(text) if "@" in text else ():
        before = text[max(login.start() - 100, 0) : login.start()]
        if (login["database"] or _LEADS_TO_ORACLE_LOGIN(before)) and _is_literal(login[1]):
            yield Found(*login.span(1), login[1])


def _tables(text: str, role: RoleOf) -> Iterator[Found]:
    """Yield the credentials in the columns of CSV, and of tables with tabs or bars between their cells."""
    delimiter, names, offset = "", list[str](), 0
    for line in text.split("\n") if "\n" in text else ():
        start, offset = offset, offset + len(line) + 1
        if names and line.strip() and _SEPARATOR_ROW(line):
            continue
        if names and len(cells := _cells(line, delimiter)) == len(names):
            done = 0
            for name, cell in zip(names, cells, strict=True):
                if (position := line.find(cell, done)) < 0:
                    continue
                done = position + len(cell)
                if " " not in cell and not _CODE(cell) and _is_credential(name, cell, role):
                    yield Found(start + position, start + done, cell)
            continue
        delimiter = next((mark for mark in "|\t,;" if mark in line), "")
        names = _cells(_OPENING.sub("", line), delimiter) if delimiter and _MENTIONS_NAME(line) else []
        is_header = all(map(_COLUMN, names)) and (delimiter != "," or (", " not in line and all(names)))
        if not (is_header and any(map(role, names))) or _is_name_and_value(text, start, offset, role):
            names = []


def _is_name_and_value(text: str, start: int, end: int, role: RoleOf) -> bool:
    """Return whether a line that could name a table's columns is one credential beside its name."""
    row = _ROW.search(text, start, end)
    if row is None or row["last"] is None or "--" in text[end : end + 6]:
        return False
    return bool(PLACEHOLDER.fullmatch(row["value"])) or _is_credential_row(row, role)


def _cells(line: str, delimiter: str) -> list[str]:
    try:
        return [cell.strip(" `") for cell in next(csv.reader([line.strip()], delimiter=delimiter))]
    except csv.Error:
        return []
