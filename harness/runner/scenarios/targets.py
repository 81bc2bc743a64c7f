"""Aims the faults that a user names at a cassette's exchanges, and refuses those that could never fire."""

import difflib
import re
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cached_property
from urllib.parse import urlsplit

from harness.core.errors import CannotFire, UsageError
from harness.core.exchange import Exchange, FunctionRequest, HttpRequest
from harness.core.fault import Fault, parse_fault
from harness.core.lazy import lazy_regex
from harness.core.mcp import McpRequest, is_protocol
from harness.core.text import clip, count, listed
from harness.core.tools import is_route, selects, short_name
from harness.engine.model_calls import dialect_of, reading_of
from harness.engine.recovery.injector import ArmedFault
from harness.engine.tool_registry import ToolRegistry
from harness.faults.kind import FaultKind, Scene, UnresolvedFault
from harness.faults.plan import Site
from harness.runner.tools import target_name

_ROUTE_SUFFIX = lazy_regex(r"[A-Z]+ \*(/[^*?=\s]*)")


class Targets:
    """Finds the exchanges of a cassette's trunk by the names that faults use for them."""

    def __init__(self, trunk: Sequence[Exchange], tool_registry: ToolRegistry) -> None:
        self._trunk = trunk
        self._tool_registry = tool_registry
        tool_registry.note_function_names(
            step.request.name for step in trunk if isinstance(step.request, FunctionRequest)
        )
        tool_registry.note_calls_inside_reads(trunk)
        tool_registry.note_commands(trunk)
        self._selected: dict[str, list[int]] = {}

    def parse(self, given: object) -> Fault:
        """Return the fault for a text such as "timeout@refund", or for an object from `harness.faults`."""
        try:
            fault = parse_fault(self._as_text(given) if isinstance(given, UnresolvedFault) else given)
        except UsageError as error:
            raise UsageError(f"{error}\n{self.describe()}") from None
        return replace(fault, target=self.resolve(fault.target))

    def resolve(self, target: str) -> str:
        """Return the name in the cassette. A framework's tool may be named differently from its function."""
        return target if self.selected(target) else self._tool_registry.function_for_alias(target) or target

    def arm(self, fault: Fault, kinds: dict[str, FaultKind], live: Iterable[str]) -> ArmedFault:
        """Return the fault with the exchanges that it applies to, or raise CannotFire."""
        kind, exchanges = self._kind(fault, kinds), self.selected(fault.target)
        armed = ArmedFault(fault, kind, exchanges)
        if not exchanges and any(fault.target in (name, short_name(name)) for name in live):
            return armed  # It was declared after the recording, so its calls are counted as they come.
        if len(exchanges) < fault.nth:
            there = f"only {count(len(exchanges), 'exchange')}" if exchanges else "no exchange"
            raise self._refusal(fault, f"the cassette has {there} with {clip(fault.target)}")
        exchange = self._trunk[exchanges[fault.nth - 1]]
        if outer := self._enclosing_skipped_call(exchange):
            remedy = "Aim at that function, or list it as `live`"
            raise self._refusal(
                fault, f"that call is inside {self.name(outer)}, which replay skips. {remedy}"
            )
        may_fire_later = kind.name == "forget" and exchange.kind == "model"
        if not may_fire_later and kind.strike(fault.argument, self.scene(exchange)) is None:
            scene = self.scene(exchange)
            fit = [name for name, other in kinds.items() if _fits(other, scene)]
            raise self._refusal(
                fault, f"it makes no sense for exchange {exchange.index}. These do: {listed(fit, 30)}"
            )
        return armed

    def sites(self) -> list[Site]:
        """Return the exchanges at which a sweep can inject a fault."""
        sites = []
        for exchange in self._trunk:
            if exchange.index in self.running:
                continue
            has_reply = exchange.reply is not None and exchange.ending in ("complete", "abandoned")
            if has_reply and not self._enclosing_skipped_call(exchange) and not is_protocol(exchange.request):
                name = self.name(exchange)
                sites.append(
                    Site(name, bisect_right(self.selected(name), exchange.index), self.scene(exchange))
                )
        return sites

    def selected(self, target: str) -> list[int]:
        """Return the indexes of the exchanges that this target refers to."""
        if target not in self._selected:
            suffix = _ROUTE_SUFFIX.fullmatch(target)
            candidates = self._by_url_suffix.get(suffix[1], ()) if suffix else self._trunk
            self._selected[target] = [
                step.index
                for step in candidates
                if selects(target, step.kind, step.request)
                and (target != "tool" or step.index not in self.running)
            ]
        return self._selected[target]

    def with_calls_inside(self, exchanges: Iterable[int]) -> set[int]:
        """Return these exchanges, and the calls that the running tools among them make."""
        found = set(exchanges)
        for step in self._trunk if not found.isdisjoint(self.running) else ():
            if step.parent in found and step.parent in self.running:
                found.add(step.index)
        return found

    @cached_property
    def running(self) -> set[int]:
        """The discovered tools that run and make calls. They fail through those calls."""
        return self._tool_registry.running_parents(self._trunk)

    @cached_property
    def _by_url_suffix(self) -> dict[str, list[Exchange]]:
        """An index of the URLs. Each may be a target of its own, so searching them all would be quadratic."""
        found = defaultdict(list)
        for step in self._trunk:
            if isinstance(step.request, HttpRequest):
                place = step.request.url.partition("?")[0]
                for slash in re.finditer("/", place):
                    found[place[slash.start() :]].append(step)
        return found

    def name(self, exchange: Exchange) -> str:
        """Return the exchange's name in a scenario's id. It has no host, since a port may change."""
        request = exchange.request
        if exchange.kind == "model":
            return "model"
        if isinstance(request, McpRequest):
            return request.name if request.tool in ("model", "tool") else request.tool
        if isinstance(request, FunctionRequest):
            return self._tool_registry.matched_name(request.name)
        tool = self._tool_registry.declared(exchange.kind, request)
        if tool and is_route(tool.target):
            return tool.target
        path = urlsplit(request.url).path
        return f"{request.method} *{path[:-1] + '*' if path.endswith('+') else path}"

    def scene(self, exchange: Exchange) -> Scene:
        """Return the exchange as a kind of fault sees it."""
        kind, request = exchange.kind, exchange.request
        tool = self._tool_registry.declared(kind, request)
        # A sweep is planned before `run` is given its options, so an unknown function may yet be an effect.
        is_effect = self._tool_registry.change(kind, request) is not None or (
            kind == "function" and tool is None
        )
        raises = tool.raises if tool else None
        return Scene(
            kind, request, exchange.reply, is_effect, raises, dialect_of(kind, request), reading_of(exchange)
        )

    def describe(self) -> str:
        """Return a sentence that lists the targets, for error messages."""
        held = []
        for name, times in Counter(map(self.name, self._trunk)).items():
            held.append(f"{clip(name)} (#1-{times})" if times > 1 else f"{clip(name)} (#1)")
        return f"The cassette holds: {listed(held, 20) or 'nothing'}."

    def _as_text(self, given: UnresolvedFault) -> str:
        target, argument = given.target, given.argument
        if isinstance(target, int | float) or (isinstance(target, str) and target.isdecimal()):
            # The argument came first, as in status(429, "model").
            target, argument = "model" if argument is None else argument, target
        name = target if isinstance(target, str) else self._tool_registry.matched_name(target_name(target))
        kind = given.name if argument is None else f"{given.name}:{argument}"
        return f"{kind}@{name}#{given.nth}{'+' if given.onward else ''}"

    def _kind(self, fault: Fault, kinds: dict[str, FaultKind]) -> FaultKind:
        kind = kinds.get(fault.name)
        if kind is None:
            raise UsageError(f"{unknown_kind(fault.name, kinds)}\n{self.describe()}")
        if fault.argument is not None and not kind.accepts(fault.argument):
            takes = f"one of: {', '.join(kind.arguments)}" if kind.arguments else "nothing"
            raise UsageError(
                f"In {clip(str(fault))}, {fault.name} cannot take {clip(fault.argument)}. "
                f"After its colon it takes {takes}.\n{self.describe()}"
            )
        return kind

    def _enclosing_skipped_call(self, exchange: Exchange) -> Exchange | None:
        while exchange.parent is not None:
            exchange = self._trunk[exchange.parent]
            if not self._tool_registry.is_live(exchange.kind, exchange.request):
                return exchange
        return None

    def _refusal(self, fault: Fault, cause: str) -> CannotFire:
        return CannotFire(f"The fault {clip(str(fault))} can never fire: {cause}.\n{self.describe()}")


def fault_kinds(own: Iterable[FaultKind]) -> dict[str, FaultKind]:
    """Return the built-in kinds of fault and the user's own, by name."""
    from harness.faults.kinds import BUILT_IN

    return {kind.name: kind for kind in (*BUILT_IN, *own)}


def unknown_kind(name: str, kinds: Iterable[str]) -> str:
    """Return the message for a fault name that does not exist."""
    close = difflib.get_close_matches(name, kinds, n=1)
    hint = f"Did you mean {close[0]}? " if close else ""
    return f"There is no fault called {clip(repr(name))}. {hint}The faults are: {', '.join(kinds)}."


def _fits(kind: FaultKind, scene: Scene) -> bool:
    return any(kind.strike(argument, scene) is not None for argument in kind.swept(scene))
