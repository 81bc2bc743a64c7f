"""Plans a fork: the steps before one are replayed, something is changed, and the run continues live.

Trials use the same edits to the model's requests, and the same checks before anything is paid for.
"""

import json
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from decimal import Decimal
from pathlib import Path
from typing import Any, TypeAlias

from harness.core.cassette import Cassette, Forked
from harness.core.errors import UsageError
from harness.core.exchange import Chunk, Exchange, FunctionRequest, HttpReply, HttpRequest, Reply, header
from harness.core.journal import Entry, Journal, total
from harness.core.text import brief, clip, count, listed
from harness.core.tools import short_name
from harness.core.usage import ToolCall
from harness.engine.edits import Editor, Edits
from harness.engine.forking import ForkConfig
from harness.engine.model_calls import dialect_of, reading_of
from harness.engine.tool_registry import ToolRegistry
from harness.runner.frontend import Frontend
from harness.runner.options import Options
from harness.runner.request import ForkRequest
from harness.runner.scenarios.answers import reply_with
from harness.runner.tools import declare
from harness.runner.vcrpy_tools import with_tool_results
from harness.store import cassettes
from harness.store.lines import display_path
from harness.store.project import cassette_path

CHANGES = ("prompt", "model", "params", "reply", "calls", "result", "recorded_reads")
"""The keyword arguments of `Replay.fork` that are not options."""

ReplyWriter: TypeAlias = Callable[[Entry, Exchange], Reply]


def plan_fork(
    origin: Path,
    at: int,
    to: str | os.PathLike[str],
    given: Mapping[str, Any],
    base_options: Options,
    frontend: Frontend,
    is_callable: bool,
    *,
    is_in_sweep: bool,
) -> tuple[dict[str, Any], ForkRequest]:
    """Check a fork's arguments. Return those that are options of its run, and the fork itself."""
    changes = {name: given[name] for name in CHANGES if name in given}
    run_options = {"record": "all"} | {name: value for name, value in given.items() if name not in CHANGES}
    options = base_options.with_(run_options, "fork")
    if options.faults or is_in_sweep or options.record not in ("all", "missing"):
        raise UsageError(
            'A fork records a run of its own, so it takes no faults, and `record` is "all" or "missing".'
        )
    path = cassette_path(to, frontend.root / options.cassettes, frontend.base)
    if path.resolve() == origin.resolve():
        raise UsageError(
            f"The fork would replace {display_path(origin)}, which it comes from. Give it another name."
        )
    if not origin.exists():
        raise cassettes.missing(origin, frontend.record_command("all"))
    declared = declare(options, functions=is_callable)
    cassette = with_tool_results(cassettes.load(origin, redact=options.redact), declared, options)
    if type(at) is not int or not 0 <= at <= len(cassette.trunk):
        raise UsageError(
            f"There is no step {brief(at, 30)} to fork at: the cassette has "
            f"{count(len(cassette.trunk), 'step')}, numbered from 0. `harness show` lists them."
        )
    edits = parse_edits(changes.get("prompt"), changes.get("model"), changes.get("params"))
    write_reply, descriptions = _replacement_reply(changes, cassette, at)
    config = ForkConfig(at, edits, write_reply, bool(changes.get("recorded_reads")))
    facts = Forked(origin.name, at, (*descriptions, *edits.describe()))
    return run_options, ForkRequest(config, cassette, path, facts)


def parse_edits(prompt: object, model: object, params: object) -> Edits:
    """Validate the changes that are to be made to the model's requests."""
    prompt, params = prompt or {}, params or {}
    if not isinstance(prompt, Mapping) or not all(
        isinstance(old, str) and old and isinstance(new, str) for old, new in prompt.items()
    ):
        raise UsageError('`prompt` takes each old text with its new one, as in {"Be brief": "Be thorough"}.')
    if model is not None and not (isinstance(model, str) and model):
        raise UsageError(f"`model` is a model's name, not {model!r}.")
    if not isinstance(params, Mapping) or not all(isinstance(name, str) and name for name in params):
        raise UsageError('`params` takes names with their values, as in {"temperature": 0.7}.')
    if "stream" in params:
        raise UsageError(
            "`stream` cannot be changed, since the agent could not read the reply. Edit the agent."
        )
    try:
        json.dumps(dict(params), allow_nan=False)
    except (TypeError, ValueError) as error:
        raise UsageError(f"`params` must hold JSON values: {error}.") from None
    return Edits(dict(prompt), model, dict(params))


def check_config(config: ForkConfig, cassette: Cassette, tool_registry: ToolRegistry) -> None:
    """Refuse a fork or a trial that cannot work, before anything is paid for."""
    trunk = cassette.trunk
    undeclared = {
        clip(short_name(step.request.name))
        for step in trunk
        if isinstance(step.request, FunctionRequest)
        and step.kind == "function"
        and step.parent is None
        and tool_registry.declared(step.kind, step.request) is None
    }
    if undeclared:
        raise UsageError(
            f"The cassette holds calls of {listed(sorted(undeclared))}, which would really run, unseen. "
            "Declare each in `reads` or `effects`, as for the recording."
        )
    if config.at < len(trunk) and (
        outer := _outermost_skipped_call(trunk[config.at], cassette, tool_registry)
    ):
        raise UsageError(
            f"Step {config.at} was made inside step {outer.index}, a declared function, which is replayed "
            f"whole. Fork at step {outer.index}."
        )
    editor = Editor(config.edits)
    for step in trunk[config.at :]:
        if config.edits and step.kind == "model" and isinstance(step.request, HttpRequest):
            editor.apply(step.kind, step.request, step.request.url, step.request.body)
            if header(step.request.headers, "x-amz-date"):
                raise UsageError(
                    f"The request of step {step.index} is signed, so its provider would refuse an edit. "
                    "Make the change in the agent instead."
                )
    if unused := editor.unused():
        raise UsageError(
            f"From step {config.at} on, {unused}. `harness show --at {config.at}` shows what the model saw."
        )


def final_facts(facts: Forked, journal: Journal) -> Forked:
    """Return what the new cassette's header says about a fork that has ended."""
    assert journal.ended is not None
    return replace(
        facts,
        status=journal.ended.status,
        billed=journal.billed,
        saved=saved_by(journal),
        made_up=tuple(entry.index for entry in journal.entries if entry.evidence == "stand-in"),
    )


def saved_by(journal: Journal) -> Decimal | None:
    """Return what the steps that were not live would have cost."""
    return total(entry.cost for entry in journal.entries if entry.evidence != "live")


def _outermost_skipped_call(
    exchange: Exchange, cassette: Cassette, tool_registry: ToolRegistry
) -> Exchange | None:
    outermost = None
    while exchange.parent is not None:
        exchange = cassette.trunk[exchange.parent]
        if tool_registry.is_skipped(exchange.kind, exchange.request):
            outermost = exchange
    return outermost


def _replacement_reply(
    changes: Mapping[str, Any], cassette: Cassette, at: int
) -> tuple[ReplyWriter | None, list[str]]:
    """Return what writes the new reply of step `at`, if it gets one, and a description of that reply."""
    replaces_turn = changes.get("reply") is not None or bool(changes.get("calls"))
    if not replaces_turn and "result" not in changes:
        return None, []
    if at == len(cassette.trunk):
        raise UsageError(f"Step {at} is past the last one, so it has no reply to replace.")
    step = cassette.trunk[at]
    if step.kind != "model" and replaces_turn:
        raise UsageError(f"Step {at} is a tool's call. Change it with `result`, or fork at a model call.")
    if step.kind == "model" and "result" in changes:
        raise UsageError(f"Step {at} is a model call. Change it with `reply`, or fork at a tool's call.")
    if replaces_turn:
        return _model_reply(changes.get("reply") or "", changes.get("calls") or (), step)
    value = changes["result"]
    try:
        reply = reply_with(value, step.request)
    except (TypeError, ValueError) as error:
        raise UsageError(f"`result` cannot be used: {error}.") from None
    if isinstance(value, str) and isinstance(step.reply, HttpReply):
        # A page or a text is sent as it is, with the content type of the recorded reply.
        content_type = tuple(pair for pair in step.reply.headers if pair[0] == "content-type")
        reply = HttpReply(200, content_type, (Chunk(0.0, value.encode(errors="replace")),))
    return lambda entry, recorded: reply, [f"result {brief(value, 200)}"]


def _model_reply(text: object, calls: Sequence[Any], step: Exchange) -> tuple[ReplyWriter, list[str]]:
    dialect, reading = dialect_of(step.kind, step.request), reading_of(step)
    if dialect is None or reading is None or not dialect.writable:
        raise UsageError(f"No reply can be written in the format of step {step.index}. Fork at a chat call.")
    try:
        tool_calls = [
            ToolCall(f"call_fork{step.index:04}{number:02}", str(name), json.dumps(dict(arguments)))
            for number, (name, arguments) in enumerate(calls)
        ]
    except (TypeError, ValueError):
        raise UsageError(
            '`calls` holds each tool\'s name with its arguments, as in [("refund", {"order_id": "A3"})].'
        ) from None
    if not isinstance(text, str):
        raise UsageError(f"`reply` is the text that the model is to say, not a {type(text).__name__}.")

    def write(entry: Entry, recorded: Exchange) -> Reply:
        assert isinstance(entry.request, HttpRequest)
        return dialect.write(
            entry.request,
            text=text,
            tool_calls=tool_calls,
            finish="tool_calls" if tool_calls else "stop",
            usage=reading.usage,
        )

    descriptions = [f"call {clip(call.name)}({clip(call.arguments, 200)})" for call in tool_calls]
    if text or not tool_calls:
        descriptions.insert(0, f"reply {brief(text, 200)}")
    return write, descriptions
