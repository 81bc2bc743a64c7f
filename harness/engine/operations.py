"""Recognises what a POST does, for protocols that send every operation as a POST.

A read really runs when a cassette is refreshed, so a request counts as one only if its protocol says so.
"""

import re

from harness.core.exchange import FunctionRequest, HttpRequest, Json, Request, header
from harness.core.lazy import lazy_regex
from harness.dialects.values import mapping, string

_GRAPHQL_FIELDS = frozenset({"query", "variables", "operationName", "extensions"})
_GRAPHQL_TEXT = lazy_regex(r'"""(?s:.*?)"""|"(?:[^"\\\n]|\\.)*"|#[^\n\r]*')
_GRAPHQL_QUERY = lazy_regex(r"\s*(?:(?:query|fragment)\b[^{]*)?\{\s*[A-Za-z_.]")
_AWS_READ = lazy_regex(r"(?:Batch|Transact)?(?:Get|Describe|List|Query|Scan|Search|Lookup)(?![a-z])")
_AWS_IDEMPOTENT = lazy_regex(r"DynamoDB_\d+\.(?:PutItem|DeleteItem|BatchWriteItem)")
_SEARCH_ROUTE = lazy_regex(r"/_(?:search|msearch|count|mget)$")
_TOKEN_GRANT = lazy_regex(r"client_credentials|refresh_token|password|urn:ietf:params:oauth:grant-type:.+")
_KEY_HEADERS = ("idempotency-key", "x-idempotency-key", "paypal-request-id")
_KEY_FIELD = lazy_regex(r"(?i:idempotency[-_]?(?:key|token))|Client(?:Request)?Token")


def is_read_operation(request: HttpRequest) -> bool:
    """Return whether a POST is a GraphQL query, an AWS read, an Elasticsearch search or an OAuth log-in."""
    body = request.body
    operations = body if isinstance(body, list) else [body]
    return (
        (bool(operations) and all(map(_is_graphql_query, operations)))
        or _AWS_READ.match(_aws_operation(request)) is not None
        or _SEARCH_ROUTE.search(request.url.partition("?")[0]) is not None
        or _TOKEN_GRANT.fullmatch(string(mapping(body).get("grant_type"))) is not None
    )


def is_idempotent_operation(request: HttpRequest) -> bool:
    """Return whether a POST replaces or deletes a whole item, as a PUT or a DELETE does."""
    return _AWS_IDEMPOTENT.fullmatch(header(request.headers, "x-amz-target") or "") is not None


def conventional_key(request: Request) -> str | None:
    """Return the idempotency key from a header, a body field or an argument that has a usual name for one."""
    if isinstance(request, FunctionRequest):
        fields = request.arguments
    else:
        for name in _KEY_HEADERS:
            if key := header(request.headers, name):
                return key
        fields = mapping(request.body)
    keys = (value for name, value in fields.items() if is_key_field(name))
    return next((str(key) for key in keys if key not in (None, "")), None)


def is_key_field(name: str) -> bool:
    """Return whether a body field or an argument has a usual name for an idempotency key."""
    return _KEY_FIELD.fullmatch(name) is not None


def _is_graphql_query(operation: Json) -> bool:
    fields = mapping(operation)
    if not fields.keys() <= _GRAPHQL_FIELDS:
        return False
    document = _GRAPHQL_TEXT.sub('""', string(fields.get("query"))).lstrip('" \t\r\n')
    return _GRAPHQL_QUERY.match(document) is not None and not re.search(r"\bmutation\b", document)


def _aws_operation(request: HttpRequest) -> str:
    """Return the operation of a request in AWS's JSON protocol or its query protocol, or else ""."""
    if target := header(request.headers, "x-amz-target"):
        return target.rpartition(".")[2]
    fields = mapping(request.body)
    return string(fields.get("Action")) if request.form == "form" and "Version" in fields else ""
