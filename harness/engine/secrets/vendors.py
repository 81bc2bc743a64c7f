"""Recognises the keys and tokens whose format says what they are."""

import re
import string
from collections.abc import Iterator

from harness.core.lazy import lazy_regex

_FORMATS = r"""
      sk-(?:ant|proj|svcacct|admin|or|lf|test|live)-[\w-]{12,}+
    | sk-(?=[\w-]{0,80}?(?:[A-Za-z0-9]{16}|[A-Za-z]\d+[A-Za-z]))[\w-]{16,}+
    | AIza[\w-]{30,}+ | ya29\.[\w-]{20,}+(?>(?:\.[\w-]{20,}+)*) | GOCSPX-[\w-]{20,}+
    | (?:AKIA|ASIA)[A-Z0-9]{16}(?![\w+/=]) | ABSK[A-Za-z0-9+/]{60,200}+=*+(?![\w+/])
    | bedrock-api-key-[A-Za-z0-9+/]{40,}+=*+
    | gh[pousr]_[A-Za-z0-9]{30,}+ | github_pat_\w{30,}+ | gl(?:pat|rt|dt|ptt|cbt|oas|ft|agent)-[\w-]{20,}+
    | (?:xox[abeprs]|xapp|xoxc)-\d[A-Za-z0-9-]{10,}+
    | [sr]k_(?:live|test|prod)_[A-Za-z0-9]{16,}+ | whsec_[A-Za-z0-9+/]{24,}+=*+
    | (?:hf_|gsk_|xai-|pplx-|r8_|npm_|ntn_|secret_|lin_api_|sbp_|e2b_|csk-|nfp_|rpa_|phx_)[A-Za-z0-9]{30,}+
    | tvly-(?:dev-|prod-)?[A-Za-z0-9]{24,}+
    | (?:lsv2_(?:pt|sk)_|pcsk_|glsa_|tgp_v1_|jina_)\w{30,}+ | (?:nvapi-|pypi-AgE|figd_|ATATT3)[\w=-]{40,}+
    | eyJ[\w-]{10,}+\.e[wy][\w-]{4,}+\.[\w-]*+
    # Shopify, DigitalOcean, Databricks, Pulumi, RubyGems, Sentry, Firecrawl, Brevo
    | (?:shp(?:at|ca|pa|ss)_|do[opr]_v1_|dapi|pul-|rubygems_|sntryu_|fc-)[0-9a-f]{32,64}+(?!\w)
    | (?:xkeysib|PMAK)-[0-9a-f]{24,}+-[A-Za-z0-9]{16,}+
    # Twilio, Mailchimp, Airtable, HubSpot
    | SK[0-9a-f]{32}(?![\w-]) | [0-9a-f]{32}-us\d\d?(?![\w-]) | pat[A-Za-z0-9]{14}\.[0-9a-f]{64}
    | pat-(?:na|eu)\d-[0-9a-f-]{36}
    # Docker Hub, Square, PlanetScale, Tailscale, Supabase, New Relic, Artifactory, age
    | (?:dckr_pat_|sq0(?:atp|csp)-|pscale_(?:tkn|pw)_|tskey-(?:auth|api|client)-|sb_secret_)[\w-]{22,}+
    | NRAK-[A-Z0-9]{27} | AKCp[A-Za-z0-9]{60,}+ | AGE-SECRET-KEY-1[A-Z0-9]{50,}+
    # Grafana, Sentry, 1Password
    | (?:glc_|sntrys_|ops_)eyJ[\w+/=-]{30,}+
    # SendGrid, Vault, Doppler, Mapbox, Discord
    | SG\.[\w-]{16,}+\.[\w-]{16,}+ | hv[sbr]\.[\w-]{24,}+ | dp\.(?:pt|st|sa|ct)\.[A-Za-z0-9]{40,}+
    | sk\.eyJ[\w-]{20,}+\.[\w-]{16,}+ | [MNO][DTjz][\w-]{22,25}+\.[\w-]{6}\.[\w-]{27,40}+(?![\w.-])
    # Telegram, after the bot's number
    | (?<=\d{6}:)AA[\w-]{30,36}+(?![\w-])
"""
_SHAPE = lazy_regex(rf"[-_]{{0,2}}({_FORMATS})", re.VERBOSE | re.ASCII)
_DOTTED_PREFIX = lazy_regex(r"(?:ya29|(?<![A-Za-z0-9]{2})(?:SG|hv[sbr]|dp\.\w\w|sk))\.\Z")
_PREFIX = lazy_regex(
    r"AKIA|ASIA|AIza|ya29\.|SG\.|hv[sbr]\.|[A-Za-z][A-Za-z0-9]{1,7}[-_]"
    r"(?:(?:ant|proj|svcacct|admin|or|live|test|prod|pat|api|api\d\d|v1)[-_]){0,2}"
)
_RUN_TABLE = bytes(97 if chr(n) in string.ascii_letters + string.digits + "_-" else 32 for n in range(256))
_RUN = b"a" * 16
_ESCAPE_TAIL = lazy_regex(r"\\(?:u[0-9a-fA-F]{4}|[bfnrt])|%[0-9a-fA-F]{2}")


def has_key_shape(value: str) -> bool:
    """Return whether the whole value has the format of a well-known kind of API key or token."""
    return bool(_SHAPE.fullmatch(value))


def key_prefix(value: str) -> str | None:
    """Return the public beginning of a well-known kind of key, such as `sk-proj-`, or None."""
    prefix = _PREFIX.match(value) if has_key_shape(value) else None
    return prefix[0] if prefix else None


def long_words(text: str, ascii_text: bytes) -> Iterator[int]:
    """Yield where each word of 16 characters or more begins. `ascii_text` has one byte for each character.

    Keys and base64 are looked for only there, which is fast and avoids false matches inside other base64.
    """
    runs = ascii_text.translate(_RUN_TABLE) + b" "
    position = runs.find(_RUN)
    while position >= 0:
        escape = _ESCAPE_TAIL.match(text, position - 1) if position else None
        yield escape.end() if escape else position
        position = runs.find(_RUN, runs.find(b" ", position))


def key_at(text: str, start: int) -> re.Match[str] | None:
    """Return the well-known kind of key that begins with the long word at `start`. Group 1 is the key."""
    if text[start - 1 : start] == "." and (prefix := _DOTTED_PREFIX.search(text, max(start - 6, 0), start)):
        return _SHAPE.match(text, prefix.start()) or _SHAPE.match(text, start)
    return _SHAPE.match(text, start)
