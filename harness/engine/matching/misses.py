"""What to tell someone whose run does not match its cassette."""

import re
from collections.abc import Sequence

from harness.core.exchange import Exchange, FunctionRequest, HttpRequest, Kind, Request
from harness.core.mcp import McpRequest
from harness.core.text import brief, clip, count
from harness.core.tools import short_name
from harness.engine.matching.differences import Difference
from harness.engine.matching.keys import Keyer, Shape
from harness.engine.matching.matcher import Nearest, Sent
from harness.engine.matching.volatile import Rules
from harness.engine.tool_registry import Toolbox, address

_DOWNLOAD = re.compile(r"\.tiktoken|tokenizer|/encodings/|/resolve/|vocab\.|model_prices|nltk_data")
_SHOWN = 3
_NO_BODY = (
    'The recorded request has no body. If a vcrpy filter took it out, only match="relaxed" can serve it, '
    "as stale evidence."
)


def describe_call(kind: Kind, request: Request) -> str:
    if isinstance(request, FunctionRequest):
        arguments = ", ".join(f"{name}={brief(value, 40)}" for name, value in request.arguments.items())
        return clip(f"{short_name(request.name)}({arguments})", 140)
    return ("model call " if kind == "model" else "") + clip(f"{request.method} {request.url}", 140)


def drift(nearest: Nearest) -> list[str]:
    if not nearest.differences:
        return [nearest.conflict or "its tool calls and results are paired differently"]
    lines = [f"at {one.place}: {one.show()}" for one in nearest.differences[:_SHOWN]]
    more = len(nearest.differences) - _SHOWN
    return lines + ([f"and in {count(more, 'more place')}"] if more > 0 else [])


def explain_miss(index: int, sent: Sent, nearest: Nearest | None, was_served: bool) -> str:
    lines = [f"Miss at step {index}: the cassette has no answer to {describe_call(sent.kind, sent.request)}"]
    if nearest is None or _is_download(sent.request):
        return "\n".join([*lines, *_unknown_target(sent)])
    place = f"exchange {nearest.exchange.index}"
    if was_served and not nearest.differences and not nearest.conflict:
        lines.append(f"It repeats {place}, which was served already: one call more than was recorded.")
    else:
        lines.append(f"The nearest is {place}{', served already' * was_served} ([-recorded-]{{+sent+}}):")
        lines += [f"  {line}" for line in drift(nearest)]
        if _lacks_body(nearest.exchange.request) and not _lacks_body(sent.request):
            lines.append(_NO_BODY)
        elif nearest.differences:
            lines.append(_advice(sent.kind, nearest.differences[0]))
    return "\n".join(lines)


def _lacks_body(request: Request) -> bool:
    return isinstance(request, HttpRequest) and request.form == "none"


def _advice(kind: Kind, difference: Difference) -> str:
    """Making a tool's amount volatile would let any amount pass, so only what looks volatile is advised."""
    lead = "If that value changes from run to run, list it under `volatile`"
    rule = next((name for name in ("uuid", "date", "timestamp") if _explains(name, difference)), None)
    if rule:
        return f'{lead}: "{rule}" covers it.'
    if kind == "model":
        return f"{lead}."
    if kind == "mcp" and difference.part == "route":
        return "The MCP server or the tool is another than in the recording. Check that this is meant."
    return "The tool is now asked for something else. Check that the agent is right to ask for that."


def _explains(rule: str, difference: Difference) -> bool:
    values = difference.recorded, difference.sent
    if not all(isinstance(value, str) for value in values):
        return False
    keyer, found = Keyer(Rules([rule]), Toolbox()), Shape(False)
    was, now = (keyer.shape(value, None, found) for value in values)
    # Ten digits may as well be an amount or an account.
    return bool(was == now) and all(slot.kind != "epoch" for slot in found.slots)


def explain_left_over(exchanges: Sequence[Exchange], made: int) -> str:
    lead = (
        "Left over: the agent"
        if made
        else "No traffic: the agent made no call that the harness could see, so it"
    )
    lines = [f"{lead} never asked for {count(len(exchanges), 'recorded exchange')}."]
    lines += [f"  exchange {one.index}: {describe_call(one.kind, one.request)}" for one in exchanges[:_SHOWN]]
    if len(exchanges) > _SHOWN:
        lines.append(f"  and {len(exchanges) - _SHOWN} more")
    if any(_is_download(one.request) for one in exchanges):
        lines.append("A download that only a cold cache makes belongs under `live`.")
    return "\n".join(lines)


def _is_download(request: Request) -> bool:
    return (
        not isinstance(request, FunctionRequest)
        and request.method != "POST"
        and bool(_DOWNLOAD.search(request.url))
    )


def _unknown_target(sent: Sent) -> list[str]:
    if isinstance(sent.request, McpRequest):
        return [f"The cassette holds no such call to the MCP server {clip(sent.request.server)}."]
    if isinstance(sent.request, FunctionRequest):
        return ["The cassette holds no call of this function."]
    if sent.kind == "model":
        return ["The cassette holds no model call."]
    host = clip(address(sent.request.url)[0])
    if _is_download(sent.request):
        return [
            "This looks like a download that only a cold cache makes, such as a tokenizer's.",
            "Warm the cache before the run (for tiktoken, keep TIKTOKEN_CACHE_DIR), "
            f"or list {host} under `live`.",
        ]
    return [
        f"The cassette holds no call to {host}.",
        "If it is telemetry, list the host under `ignore`. If it is a download for a cold cache, warm the "
        "cache first or list the host under `live`.",
    ]
