"""Placeholders for values that may be a credential, but may just as well name the target of a call.

An object's `key` or a device's `token` looks like an API key, so it is not stored. Its placeholder is a short
digest of the value instead of a number, which lets a replay tell one such value from another.
"""

from hashlib import blake2b

from harness.core.lazy import lazy_regex
from harness.engine.secrets import rules, vendors

_ID_PLACEHOLDER = lazy_regex(r"__SECRET_ID_[0-9a-f]{8}__")
_HAS_SHAPE = lazy_regex(r"__SECRET_[0-9]+_[A-Z]").match
_NAMES_AN_ID = lazy_regex(r"^(?!x_)(?:\w+_)?(?:key|tokens?|code)$").match
_NAME_BEFORE_VALUE = lazy_regex(r"""([\w-]+)\\*["']?\s*[:=]\s*\\*["']?\Z""").search
_MAX_NAME_LENGTH = 60


def id_placeholder(value: str) -> str:
    """Return the placeholder of a value. The digest is far too short to give the value away."""
    digest = blake2b(value.encode(errors="surrogatepass"), digest_size=4, person=b"harness id")
    return f"__SECRET_ID_{digest.hexdigest()}__"


def is_id_placeholder(text: str) -> bool:
    """Return whether the text is a placeholder that `id_placeholder` made."""
    return bool(_ID_PLACEHOLDER.fullmatch(text))


def came_from_reply(placeholder: str) -> bool:
    """Return whether a placeholder names its secret's shape, as those of secrets that a reply gave do."""
    return bool(_HAS_SHAPE(placeholder))


def may_be_id(name: str, value: str) -> bool:
    """Return whether a value that is redacted under this name may be an id, and not a credential."""
    if not rules.is_distinctive(value) or vendors.has_key_shape(value):
        return False
    return rules.role_of(name) in ("key", "token", "query") and bool(_NAMES_AN_ID(rules.words(name)))


def name_before(text: str, start: int) -> str:
    """Return the name of the field or parameter whose value begins at `start`, or "" if there is none."""
    found = _NAME_BEFORE_VALUE(text[max(start - _MAX_NAME_LENGTH, 0) : start])
    return found[1] if found else ""
