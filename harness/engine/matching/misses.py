"""Writes the messages that tell a user why a run does not match its cassette."""

from collections.abc import Sequence

from harness.core.exchange import Exchange, FunctionRequest, HttpRequest, Kind, Request
from harness.core.lazy import lazy_regex
from harness.core.mcp import McpRequest
from harness.core.text import brief, clip, count
from harness.core.tools import short_name
from harness.engine.matching.causes import cause_of, volatile_rule
from harness.engine.matching.differences import Difference
from harness.engine.matching.matcher import Nearest, SentRequest
from harness.engine.tool_registry import SERVER_SETUP, address

_DOWNLOAD_URL = lazy_regex(r"\.tiktoken|tokenizer|/encodings/|/resolve/|vocab\.|model_prices|nltk_data")
_MAX_SHOWN = 3
_NO_BODY_ADVICE = (
    'The recorded request has no body. If a vcrpy filter removed it, use match="relaxed" to replay the '
    "exchange anyway. Its evidence is then reported as stale."
)


def describe_call(kind: Kind, request: Request) -> str:
    """Return a short description of a call, such as `refund(cents=12)` or `GET https://example.com/`."""
    if isinstance(request, FunctionRequest):
        given = (
            pair for pair in request.arguments.items() if pair[0] not in ("self", "$content", "$function")
        )
        arguments = ", ".join(f"{name}={brief(value, 40)}" for name, value in given)
        return clip(f"{short_name(request.name)}({arguments})", 140)
    description = clip(f"{request.method} {request.url}", 140)
    return f"model call {description}" if kind == "model" else description


def describe_differences(nearest: Nearest) -> list[str]:
    """Describe the first few differences from the nearest exchange. The list is never empty."""
    if not nearest.differences:
        return [nearest.conflict or "its tool calls and results are paired differently"]
    lines = [f"at {difference.place}: {difference.show()}" for difference in nearest.differences[:_MAX_SHOWN]]
    hidden = len(nearest.differences) - _MAX_SHOWN
    if hidden > 0:
        lines.append(f"and in {count(hidden, 'more place')}")
    return lines


def explain_miss(index: int, sent: SentRequest, nearest: Nearest | None, was_served: bool) -> str:
    """Return the message for a request that matched nothing. `was_served` refers to the nearest exchange."""
    lines = [f"Miss at step {index}: the cassette has no answer to {describe_call(sent.kind, sent.request)}"]
    if nearest is None or _is_download(sent.request):
        return "\n".join([*lines, *_explain_unknown_target(sent)])
    exchange = f"exchange {nearest.exchange.index}"
    if was_served and not nearest.differences and not nearest.conflict:
        lines.append(
            f"This request repeats {exchange}, which was already replayed. "
            "The agent made the call more often than in the recording."
        )
        return "\n".join(lines)
    if was_served:
        exchange += ", which was already replayed"
    lines.append(f"The closest recorded request is {exchange}. Differences, as [-recorded-]{{+sent+}}:")
    lines += [f"  {line}" for line in describe_differences(nearest)]
    if _lacks_body(nearest.exchange.request) and not _lacks_body(sent.request):
        lines.append(_NO_BODY_ADVICE)
    elif nearest.differences:
        remedy = cause_of(sent.kind, sent.request, nearest.differences).remedy
        if sent.kind != "model" or remedy == "volatile":  # The run's mode gives the command for the others.
            lines.append(_advice(sent.kind, nearest.differences[0]))
    return "\n".join(lines)


def explain_left_over(exchanges: Sequence[Exchange], calls_made: int) -> str:
    """Return the message for recorded exchanges that the agent never asked for."""
    unused = count(len(exchanges), "recorded exchange")
    if calls_made:
        lines = [f"Left over: the agent never asked for {unused}."]
    else:
        lines = [
            f"No traffic: the agent made no call that the harness could see, so it never asked for {unused}."
        ]
    for exchange in exchanges[:_MAX_SHOWN]:
        lines.append(f"  exchange {exchange.index}: {describe_call(exchange.kind, exchange.request)}")
    if len(exchanges) > _MAX_SHOWN:
        lines.append(f"  and {len(exchanges) - _MAX_SHOWN} more")
    if any(_is_download(exchange.request) for exchange in exchanges):
        lines.append("If a download happens only with a cold cache, list its host under `live`.")
    return "\n".join(lines)


def _advice(kind: Kind, difference: Difference) -> str:
    """Return the next step for a difference.

    For a tool call, `volatile` is suggested only if the value looks volatile. Making an amount volatile, for
    example, would let any amount pass.
    """
    suggestion = "If that value changes from run to run, list it under `volatile`"
    if rule := volatile_rule(difference):
        return f'{suggestion}: "{rule}" covers it.'
    if kind == "function" and difference.path == ("$function",):
        return "Another function is behind this tool than in the recording. Check that it is the right one."
    if difference.part == "headers":
        rule = f"header:{clip(str(difference.path[0]), 40)}"
        return (
            "A header can choose the operation, the account or the bytes, so check that the new request is "
            f'right. If this header makes no difference to the reply, add "{rule}" to `volatile`.'
        )
    if kind == "function" and difference.path[:1] == ("self",):
        skipped = clip(".".join(map(str, ("self", *difference.path[2:3]))), 60)
        return (
            "The method was called on another object than in the recording. Check that it is the right one. "
            f"If the difference does not matter, declare the tool with skip=[{skipped!r}] and record again."
        )
    if kind == "mcp" and difference.path[:1] == (SERVER_SETUP,):
        return f"The MCP server is set up differently than in the recording. {suggestion}."
    if kind == "model":
        return f"{suggestion}."
    if kind == "mcp" and difference.part == "route":
        return "The agent called a different MCP server or tool than in the recording. Check that it should."
    return (
        "The agent sent this tool a different request than in the recording. Check that the new one is right."
    )


def _explain_unknown_target(sent: SentRequest) -> list[str]:
    """Return the lines that explain a miss with no comparable exchange in the cassette."""
    if isinstance(sent.request, McpRequest):
        return [f"The cassette contains no such call to the MCP server {clip(sent.request.server)}."]
    if isinstance(sent.request, FunctionRequest):
        return ["The cassette contains no calls to this function."]
    if sent.kind == "model":
        return ["The cassette contains no model calls."]
    host = clip(address(sent.request.url)[0])
    if _is_download(sent.request):
        return [
            "This looks like a download that happens only with a cold cache, such as a tokenizer file.",
            "Warm the cache before the run (for tiktoken, keep TIKTOKEN_CACHE_DIR between runs), "
            f"or list {host} under `live`.",
        ]
    return [
        f"The cassette contains no calls to {host}.",
        "If this is telemetry, list the host under `ignore`. If it is a download that happens only with a "
        "cold cache, warm the cache first or list the host under `live`.",
    ]


def _lacks_body(request: Request) -> bool:
    return isinstance(request, HttpRequest) and request.form == "none"


def _is_download(request: Request) -> bool:
    return (
        not isinstance(request, FunctionRequest)
        and request.method != "POST"
        and bool(_DOWNLOAD_URL.search(request.url))
    )
