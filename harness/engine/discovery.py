"""Keeps track of the tools that a run discovers, and reconciles them with those that the model asks for.

A tool that the user did not declare as a function is *discovered*: a finder in the agent's process intercepts
the function behind it. A recording watches what each call does, and stores a `DiscoveredTool` in the
cassette's header.

- A tool that reached outside its process is answered from the cassette in a replay.
- Any other tool runs in a replay, and is blocked if it then reaches outside.
- A tool that ran with nothing intercepting it fails the replay, before the agent gets the reply that asks for
  it.

A cassette of format 1, or from vcrpy, has no exchanges for undeclared tools. Its replay runs them with the
same block, and does not journal them.
"""

import threading
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import replace

from harness.core.cassette import Cassette
from harness.core.events import Answered, Attempted, Event, Struck, ToolsFound
from harness.core.exchange import FunctionRequest, HttpRequest, Json
from harness.core.journal import Entry, Journal
from harness.core.plain import plain
from harness.core.text import clip
from harness.core.tool_search import FoundTool, WantedTool
from harness.core.tools import DiscoveredTool, Handling, short_name
from harness.core.usage import ToolCall
from harness.dialects.histories import forces_tool_call
from harness.dialects.values import mapping, parse
from harness.engine.model_calls import calls_in, conversation_of
from harness.engine.recorded_tools import recorded_tools
from harness.engine.renames import are_opposed
from harness.engine.tool_registry import ToolRegistry
from harness.engine.unseen_tools import unseen_tools

_Finder = Callable[[Sequence[WantedTool]], Sequence[FoundTool]]

_TOOL_FIELDS = ("tools", "toolConfig", "functions")
"""The fields in which a request's body can offer tools."""
_RECORD_AGAIN = " Then record again."
_NEVER_WATCHED = "was never watched in a recording"
_NOT_REPEATABLE = "read the clock or a random number"


class ToolDiscovery:
    """The `ToolPort` of one run. Any thread may use it."""

    def __init__(
        self,
        registry: ToolRegistry,
        stored: Sequence[DiscoveredTool],
        cassette: Cassette | None,
        mcp_names: Callable[[], Collection[str]],
        *,
        is_recording: bool,
        live_hosts: Collection[str],
    ) -> None:
        """`stored` holds the tools that the cassette and its drafts know, as `stored_tools` returns them."""
        self._registry = registry
        self._cassette = cassette
        self._recorded = recorded_tools(cassette)
        self.on_reached: Callable[[int, dict[str, Json]], None] = lambda step, report: None
        """Takes a tap's report of the files and hosts that a step reached."""
        self._mcp_names = mcp_names
        self._is_recording = is_recording
        self._live_hosts = live_hosts
        self.journals_calls = is_recording or cassette is None or cassette.header.tools is not None
        """False if the cassette has no exchanges for discovered tools."""
        self._is_from_trace = cassette is not None and cassette.header.trace is not None
        self._dispatched: set[str] = set()
        """The texts that a dispatcher was given, among which are the names of the tools that it ran."""
        self._is_forced = False
        """Whether the latest offer forces a tool call, which is a way to get structured output."""
        self._lock = threading.RLock()
        self._finders: list[_Finder] = []
        self._constant_finders: list[_Finder] = []
        """Those of the finders that are called at every model call."""
        self._stored = {short_name(tool.function): tool for tool in stored}
        self._stored_names = {tool.name for tool in self._stored.values()}
        self._wanted: dict[str, WantedTool] = {}
        self._has_searched = False
        self._offer: Json = None
        self._offered: dict[str, Json] = {}
        """The schema of each tool that any request has offered."""
        self._unoffered: set[str] = set()
        """The tools that the model has asked for although no request offered them."""
        self._guarded: set[str] = set()
        """The tools whose function has been called without being journalled."""
        self._found: dict[str, list[FoundTool]] = {}
        """By the name that the model sees."""
        self._tools: dict[str, DiscoveredTool] = {}
        """The discovered tools whose calls are journalled, by function."""
        self._unrepeatable: set[str] = set()
        self._requested: list[ToolCall] = []
        self._awaited: list[ToolCall] = []
        """The model's requests for tools whose results it has yet to get."""

    def add_finder(self, finder: _Finder, *, at_every_call: bool = False) -> None:
        with self._lock:
            self._finders.append(finder)
            if at_every_call:
                self._constant_finders.append(finder)
            wanted, has_searched = list(self._wanted.values()), self._has_searched
        if has_searched:
            self.add_found(finder(wanted))

    def remove_finder(self, finder: _Finder) -> None:
        with self._lock:
            for finders in (self._finders, self._constant_finders):
                if finder in finders:
                    finders.remove(finder)

    def known_functions(self) -> dict[str, list[str]]:
        with self._lock:
            known = {name: [tool.function for tool in tools] for name, tools in self._found.items()}
            for stored in self._stored.values():
                known.setdefault(stored.name, []).append(stored.function)
            return known

    def add_found(self, tools: Sequence[FoundTool]) -> None:
        with self._lock:
            new = [tool for tool in dict.fromkeys(tools) if tool not in self._found.get(tool.name, ())]
            for tool in new:
                self._found.setdefault(tool.name, []).append(tool)
            for tool in new:
                if tool.kind == "declared":
                    self._registry.add_alias(tool.name, tool.function)
                elif tool.kind == "name" or (
                    tool.kind == "signature" and short_name(tool.function) in self._stored
                ):
                    self._register(tool)

    def handling(self, function: str, arguments: dict[str, Json]) -> Handling:
        with self._lock:
            found = [tool for tools in self._found.values() for tool in tools if tool.function == function]
            if found and all(tool.kind == "dispatcher" for tool in found):
                names = [name for name in arguments.values() if isinstance(name, str)]
                self._dispatched.update(names)
                return "ignore" if any(map(self._registry.is_listed_live, names)) else "guard"
            if function not in self._tools:
                # A function that merely has the right parameters is the tool once it gets the model's
                # arguments.
                found = [
                    tool for tool in found if tool.kind == "name" or self._was_requested(tool, arguments)
                ]
                if not found:
                    return "ignore"
                self._register(found[0])
            is_live = any(self._registry.is_listed_live(name) for name in (function, found[0].name))
            if not self._is_journalled(self._tools[function]):
                self._guarded.add(found[0].name)
                return "ignore" if is_live else "guard"
            if is_live:
                return "allow"
            return "block" if self._registry.reruns(function) and not self._may_touch(function) else "observe"

    def touched(self, function: str, what: str) -> None:
        with self._lock:
            # Two processes may know one tool by different modules, and a replay matches on the short name.
            for name, tool in self._tools.items():
                if short_name(name) == short_name(function) and tool.touches is None:
                    self._tools[name] = replace(tool, touches=what)

    def reached(self, step: int, report: dict[str, Json]) -> None:
        self.on_reached(step, report)

    def excuse(self, running: Iterable[str], what: str | None) -> bool:
        """Return whether one of these running functions may reach outside, and note that it did `what`.

        The kernel sees which process makes a call but not which tool, so all of them count as having done it.
        """
        allowed = [name for name in running if self._may_touch(name) or self._registry.is_listed_live(name)]
        if what is not None:
            for function in allowed:
                self.touched(function, what)
        return bool(allowed)

    def used_clock_or_random(self, function: str) -> None:
        self._unrepeatable.add(function)

    def unresolved_request(self) -> str | None:
        if self._is_recording:
            return None
        with self._lock:
            names = (call.name for call in self._awaited)
            known = (name for name in names if name in self._offered or name in self._wanted)
            return next((name for name in known if not self._is_accounted_for(name)), None)

    def follow(self, event: Event) -> None:
        """Note which tools the model asks for. The session calls this with every event."""
        if isinstance(event, Attempted) and event.kind == "model":
            self._awaited = [call for call in self._awaited if self._is_still_running(call, event)]
        elif isinstance(event, Answered | Struck) and event.reading and event.reading.tool_calls:
            self._requested += event.reading.tool_calls
            self._awaited += event.reading.tool_calls

    def before_reply(self, entry: Entry) -> str | None:
        """Find the tools of a model call that was just opened. Return why the run must end, if it must."""
        wanted = self._newly_wanted(entry)
        for finder in list(self._constant_finders if wanted is None else self._finders):
            self.add_found(finder(wanted or ()))
        if self._is_recording:
            # A refresh must not repeat what a tool did unseen in the recording.
            unseen = self._offered if self._registry.refuses_new_effects else ()
            doubtful = [
                name for name in list(unseen) if self._is_from_trace or self._recorded.ran_unseen(name)
            ]
            return next(filter(None, map(self._why_unseen, doubtful)), None)
        # A live reply is streamed to the agent as it comes, so it may ask for any tool.
        names: Iterable[str]
        if entry.answer is not None:
            calls = entry.reading.tool_calls if entry.reading else ()
            self._find_unoffered(calls)
            names = [call.name for call in calls]
        else:
            trunk = self._cassette.trunk if self._cassette else ()
            self._find_unoffered(call for step in trunk for call in calls_in(step))
            names = {*self._offered, *self._unoffered}
        return next(filter(None, map(self._why_unseen, list(names))), None)

    def summary(self, at: float, journal: Journal) -> ToolsFound | None:
        """Return the event that says what the run discovered, or None if there is nothing to say."""
        with self._lock:
            entries = journal.entries
            parents = {entry.parent for entry in entries}
            calls: dict[str, list[Entry]] = {function: [] for function in self._tools}
            for entry in entries if calls else ():
                if isinstance(entry.request, FunctionRequest) and entry.request.name in calls:
                    calls[entry.request.name].append(entry)
            tools = []
            for function, tool in self._tools.items():
                if tool.name in self._dispatched and not any(calls.values()):
                    continue  # The agent's dispatcher used none of these functions, so they are another's.
                makes_calls = tool.makes_calls or any(entry.index in parents for entry in calls[function])
                # A tool that makes calls reads the clock for its timeouts, and random numbers for its
                # retries.
                if tool.touches is None and function in self._unrepeatable and not makes_calls:
                    tool = replace(tool, touches=_NOT_REPEATABLE)
                if tool.touches is None and not self._registry.reruns(function):
                    tool = replace(tool, touches=_NEVER_WATCHED)
                if self._is_journalled(tool) and (calls[function] or not self._ran_other_code(tool, journal)):
                    tools.append(replace(tool, makes_calls=makes_calls))
            unseen = self._unseen_in(journal) if self._is_recording else ()
            if not tools and not unseen:
                return None
            if not self._is_recording:
                return ToolsFound(at, tuple(tools))
            unlisted = tuple(tool.name for tool in tools if not self._registry.is_listed(tool))
            return ToolsFound(at, tuple(tools), self._not_effects(journal, tools), unseen, unlisted)

    def knows(self, name: str) -> bool:
        """Return whether a request has offered a tool of this name, or one has been discovered."""
        with self._lock:
            return name in self._offered or name in self._found or name in map(short_name, self._tools)

    def _may_touch(self, function: str) -> bool:
        """Return whether a running tool may reach outside, as it may in a recording or if it is a read."""
        if not self._registry.refuses_new_effects:
            return self._is_recording
        tool = self._registry.declared("function", FunctionRequest(function, {}))
        return tool is not None and tool.role == "read"

    def _newly_wanted(self, entry: Entry) -> list[WantedTool] | None:
        """Return the tools to look for in a request with a new offer, or None if no search is needed."""
        assert isinstance(entry.request, HttpRequest)
        body = mapping(entry.request.body)
        offer = [body[field] for field in _TOOL_FIELDS if body.get(field)]
        with self._lock:
            if offer and offer == self._offer:
                return None
            self._offer = offer
            schemas = conversation_of(entry.kind, entry.request).tools if offer else {}
            self._is_forced = self._is_from_trace and forces_tool_call(body)
            self._offered |= schemas
            wanted = [
                self._describe(name, schema) for name, schema in schemas.items() if self._needs_search(name)
            ]
            if schemas and not wanted:
                return None
            self._wanted |= {tool.name: tool for tool in wanted}
            self._has_searched = True
            return wanted

    def _find_unoffered(self, calls: Iterable[ToolCall]) -> None:
        """Look for tools that only the provider knew of, as with a stored prompt. Recordings miss them."""
        with self._lock:
            known = self._offered.keys() | self._unoffered
            new = {call.name: call for call in calls if call.name not in known}
            if not new:
                return
            self._unoffered.update(new)
            wanted = [
                self._describe(name, {"properties": parse(call.arguments)})
                for name, call in new.items()
                if self._needs_search(name)
                and (name in self._stored_names or self._recorded.ran_unseen(name))
            ]
            self._wanted |= {tool.name: tool for tool in wanted}
        for finder in list(self._finders) if wanted else ():
            self.add_found(finder(wanted))

    def _is_still_running(self, call: ToolCall, event: Attempted) -> bool:
        """Return whether the recording has this call's result, but in a later request than this one."""
        if self._is_recording or not self._cassette or not call.id or self._is_accounted_for(call.name):
            return False
        requests = (step.request for step in self._cassette.trunk if step.kind == "model")
        return call.id not in repr(event.request) and any(call.id in repr(later) for later in requests)

    def _was_bypassed(self, name: str) -> bool:
        """Return whether the recording's model asked for a tool whose function was never reached."""
        return (
            self.journals_calls
            and name not in self._guarded
            and name not in self._recorded.called
            and self._is_found_as("name", name)
            and name in self._recorded.requested
        )

    def _ran_other_code(self, tool: DiscoveredTool, journal: Journal) -> bool:
        """Return whether the tool's result came from recorded calls that its function did not make."""
        if not self._was_bypassed(tool.name) or self._recorded.ran_unseen(tool.name):
            return False
        readings = (entry.reading for entry in journal.model_calls[:-1] if entry.reading)
        return any(call.name == tool.name for reading in readings for call in reading.tool_calls)

    def _is_journalled(self, tool: DiscoveredTool) -> bool:
        """Return whether the cassette has exchanges for this tool, or would have had it been called."""
        is_recordable = self.journals_calls and tool.name not in self._unoffered
        return is_recordable or short_name(tool.function) in self._stored

    def _needs_search(self, name: str) -> bool:
        if self._is_mcp(name):
            return False
        if self._is_recording:
            return True
        if self.journals_calls and self._registry.is_listed_live(name) and self._recorded.ran_unseen(name):
            return False  # It may run, and the recording found no function for it.
        if not self._registry.has_declared_function(name):
            return True
        # The agent may run a different function from the declared one, and then the recording shows it.
        return name in self._stored_names or self._recorded.ran_unseen(name)

    def _is_found_as(self, kind: str, name: str) -> bool:
        return any(tool.kind == kind for tool in self._found.get(name, ()))

    def _is_intercepted(self, name: str) -> bool:
        """Return whether a function of this name is intercepted, whether or not the agent ever calls it."""
        return self._is_found_as("name", name) or self._registry.has_declared_function(name)

    def _describe(self, name: str, schema: Json) -> WantedTool:
        required = mapping(schema).get("required")
        return WantedTool(
            name,
            tuple(mapping(mapping(schema).get("properties"))),
            tuple(map(str, required)) if isinstance(required, list) else (),
            self._registry.skipped_arguments(name),
            self._is_from_trace and not self._registry.is_listed_live(name),
        )

    def _register(self, found: FoundTool) -> None:
        if found.function in self._tools:
            return
        stored = self._stored.get(short_name(found.function))
        if stored is None and (stored := self._former_self(found)):
            self._registry.note_rename(stored.function, found.function)
            renamed = replace(stored, function=found.function)
            self._registry.add_discovered(renamed, reruns=self._registry.reruns(stored.function))
        namesakes = (
            tool for name, tool in self._tools.items() if short_name(name) == short_name(found.function)
        )
        tool = DiscoveredTool(found.name, found.function, next((tool.touches for tool in namesakes), None))
        if stored is not None:
            tool = replace(stored, name=found.name, function=found.function)
        self._tools[found.function] = tool
        if stored is None:
            # With no recording of it, a replay cannot know that it is harmless, so a call of it is a miss.
            self._registry.add_discovered(tool, reruns=self._is_recording)

    def _former_self(self, found: FoundTool) -> DiscoveredTool | None:
        """Return the recorded tool of this name if its function is gone, and this one can be it renamed."""
        name = short_name(found.function).rpartition(".")[2]
        if name != found.name and name in self._offered:
            return None
        present = {short_name(tool.function) for tool in self._found.get(found.name, ())}
        stored = [tool for tool in self._stored.values() if tool.name == found.name]
        if len(stored) != 1 or short_name(stored[0].function) in present:
            return None
        return None if are_opposed(stored[0].function, found.function) else stored[0]

    def _was_requested(self, tool: FoundTool, arguments: dict[str, Json]) -> bool:
        given = plain(arguments)
        for call in self._requested:
            requested = mapping(parse(call.arguments)) if call.name == tool.name else {}
            if requested and all(name in given and given[name] == value for name, value in requested.items()):
                return True
        return False

    def _is_mcp(self, name: str) -> bool:
        """Return whether an MCP server has this tool. Clients often put the server's name in front."""
        return any(
            name == tool or (tool not in self._offered and name.endswith((f"_{tool}", f"-{tool}")))
            for tool in self._mcp_names()
        )

    def _is_accounted_for(self, name: str) -> bool:
        """Return whether it is known which code answers the model's calls of this tool."""
        found = [] if self._was_bypassed(name) else self._found.get(name, [])
        found = [tool for tool in found if tool.kind != "dispatcher"]
        return (
            any(tool.kind != "signature" or self._did_the_work(tool) for tool in found)
            or (self._registry.has_declared_function(name) and not self._recorded.ran_unseen(name))
            or self._registry.is_listed_live(name)
            or self._is_mcp(name)
        )

    def _did_the_work(self, lookalike: FoundTool) -> bool:
        """Return whether a function did more than compute. If not, it may only validate the arguments."""
        tool = self._tools.get(lookalike.function)
        return tool is not None and (tool.touches is not None or tool.makes_calls)

    def _why_unseen(self, name: str) -> str | None:
        """Return the message that ends a run in which this tool would really run, or None if it would not."""
        if self._cassette is None or self._registry.is_listed_live(name):
            return None
        if self._is_from_trace:
            return self._why_unanswerable_from_trace(name)
        found = [tool for tool in self._found.get(name, ()) if tool.kind in ("name", "signature")]
        if name in self._stored_names:
            if found or self._registry.has_declared_function(name):
                return None
            cause = "the function that it was recorded from cannot be found"
        elif self._may_run_in_worker(name):
            cause = "the function that was found for it was never called in the recording"
        elif self._is_intercepted(name) or (found and not self.journals_calls):
            return None
        elif not self._recorded.ran_unseen(name) or self._is_found_as("schema", name):
            return None  # It only describes the output, or the calls that it made were recorded.
        elif found:
            cause = "no function with its parameters was given the model's arguments in the recording"
        else:
            cause = "the harness cannot find a function behind it"
        return (
            f"The model asks for the tool {clip(name)}, but {cause}, so it would really run. The run was "
            f"ended before the agent got that reply. {unseen_advice(name)}"
        )

    def _may_run_in_worker(self, name: str) -> bool:
        """Return whether the recording's result of this tool may have come through a queue that is `live`.

        Its function was never reached. Without a live host, the agent has most likely refused the call.
        """
        has_live_host = any(host not in self._offered for host in self._live_hosts)
        if not has_live_host or name not in self._offered:
            return False
        return self._was_bypassed(name) and self._recorded.ran_unseen(name)

    def _why_unanswerable_from_trace(self, name: str) -> str | None:
        """Do the same as `_why_unseen` for a trace, in which any tool may be an effect."""
        if self._found.get(name) or self._registry.has_declared_function(name) or self._is_mcp(name):
            return None
        if self._offered and name not in self._offered:
            return None  # The model has invented it.
        has_result = name in self._recorded.called or self._recorded.ran_unseen(name)
        if not has_result and (self._is_forced or name not in self._recorded.requested):
            return None
        return (
            f"The model asks for the tool {clip(name)}, but the harness cannot find a function behind it, so "
            "it would really run instead of being answered from the trace. The run was ended before the "
            f"agent got that reply. {unseen_advice(name).replace(_RECORD_AGAIN, '')}"
        )

    def _unseen_in(self, journal: Journal) -> tuple[str, ...]:
        intercepted = {entry.target.rpartition(".")[2] for entry in journal.entries if entry.kind != "model"}
        candidates = {call.name for call in self._requested if call.name in self._offered} - intercepted
        if not candidates or any(entry.answer is None for entry in journal.entries):
            return ()
        names = unseen_tools([entry.as_exchange() for entry in journal.entries])
        return tuple(
            name
            for name in names
            if not self._is_accounted_for(name) and not self._is_intercepted(name)
            if not (self._is_from_trace and self._found.get(name))
        )

    def _not_effects(self, journal: Journal, tools: Sequence[DiscoveredTool]) -> tuple[int, ...]:
        """Return the steps that a recording counted as effects before it knew what their tools do."""
        by_function = {tool.function: tool for tool in tools}
        covered: set[int] = set()
        steps = []
        for entry in journal.entries:
            request = entry.request
            tool = by_function.get(request.name) if isinstance(request, FunctionRequest) else None
            if entry.parent in covered:
                covered.add(entry.index)
                steps.append(entry.index)
            elif tool is not None and not self._registry.is_listed_live(tool.name):
                declared = self._registry.declared(entry.kind, request)
                if tool.touches is not None or (declared is not None and declared.role == "read"):
                    covered.add(entry.index)
                elif self._registry.is_represented_by_its_calls(tool):
                    steps.append(entry.index)
        return tuple(step for step in steps if journal.entries[step].call.change)


def unseen_advice(name: str) -> str:
    """Return what a user can do about a tool that nothing intercepts."""
    return (
        "Put its code in a function with the same name or the same parameters, or pass that function in "
        "`reads` or `effects`. In Node, define it with the Vercel AI SDK or @openai/agents, or serve it over "
        f'MCP.{_RECORD_AGAIN} If it is harmless, list it under `live`: live=["{clip(name)}"].'
    )
