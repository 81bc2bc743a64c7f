"""Turns the faults that a user names into ones that are aimed at a cassette's exchanges, or refuses them."""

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
from harness.core.mcp import McpRequest, is_protocol
from harness.core.text import clip, count, listed
from harness.core.tools import is_route, selects, short_name
from harness.engine.readings import dialect_of, reading_of
from harness.engine.recovery.injector import Armed
from harness.engine.toolbox import Toolbox
from harness.faults.kind import Aimed, FaultKind, Scene
from harness.faults.kinds import BUILT_IN
from harness.faults.plan import Site
from harness.runner.tools import target_text

_BY_ITS_ENDING = re.compile(r"[A-Z]+ \*(/[^*?=\s]*)")


class Targets:
    """The exchanges of a trunk, as faults name them."""

    def __init__(self, trunk: Sequence[Exchange], toolbox: Toolbox) -> None:
        self._trunk = trunk
        self._toolbox = toolbox
        toolbox.tell_apart(one.request.name for one in trunk if isinstance(one.request, FunctionRequest))
        self._selected: dict[str, list[int]] = {}

    def fault(self, given: object) -> Fault:
        try:
            fault = parse_fault(self._spelled(given) if isinstance(given, Aimed) else given)
        except UsageError as error:
            raise UsageError(f"{error}\n{self.holdings()}") from None
        return replace(fault, target=self.resolved(fault.target))

    def resolved(self, target: str) -> str:
        """A framework's tool object may call itself by another name than its function's."""
        return target if self.selected(target) else self._toolbox.behind(target) or target

    def arm(self, fault: Fault, kinds: dict[str, FaultKind], live: Iterable[str]) -> Armed:
        kind, exchanges = self._kind(fault, kinds), self.selected(fault.target)
        armed = Armed(fault, kind, exchanges)
        if not exchanges and any(fault.target in (name, short_name(name)) for name in live):
            return armed  # It was declared after the recording, so its calls are counted as they come.
        if len(exchanges) < fault.nth:
            there = f"only {count(len(exchanges), 'exchange')}" if exchanges else "no exchange"
            raise self._refusal(fault, f"the cassette has {there} with {clip(fault.target)}")
        exchange = self._trunk[exchanges[fault.nth - 1]]
        if outer := self._skipped_around(exchange):
            remedy = "Aim at that function, or list it as `live`"
            raise self._refusal(
                fault, f"that call is inside {self.name(outer)}, which replay skips. {remedy}"
            )
        if kind.strike(fault.argument, self.scene(exchange)) is None:
            scene = self.scene(exchange)
            fit = [name for name, other in kinds.items() if any(_fits(other, scene))]
            raise self._refusal(
                fault, f"it makes no sense for exchange {exchange.index}. These do: {listed(fit, 30)}"
            )
        return armed

    def sites(self) -> list[Site]:
        sites = []
        for exchange in self._trunk:
            has_reply = exchange.reply is not None and exchange.ending in ("complete", "abandoned")
            if has_reply and not self._skipped_around(exchange) and not is_protocol(exchange.request):
                name = self.name(exchange)
                sites.append(
                    Site(name, bisect_right(self.selected(name), exchange.index), self.scene(exchange))
                )
        return sites

    def selected(self, target: str) -> list[int]:
        if target not in self._selected:
            ending = _BY_ITS_ENDING.fullmatch(target)
            among = self._by_ending.get(ending[1], ()) if ending else self._trunk
            self._selected[target] = [one.index for one in among if selects(target, one.kind, one.request)]
        return self._selected[target]

    @cached_property
    def _by_ending(self) -> dict[str, list[Exchange]]:
        """Every URL of a trunk may be a target of its own, so none can afford to search them all."""
        found = defaultdict(list)
        for one in self._trunk:
            if isinstance(one.request, HttpRequest):
                place = one.request.url.partition("?")[0]
                for slash in re.finditer("/", place):
                    found[place[slash.start() :]].append(one)
        return found

    def name(self, exchange: Exchange) -> str:
        """Without the host, whose port may differ in the next recording."""
        request = exchange.request
        if exchange.kind == "model":
            return "model"
        if isinstance(request, McpRequest):
            return request.name if request.tool in ("model", "tool") else request.tool
        if isinstance(request, FunctionRequest):
            return self._toolbox.matched_name(request.name)
        tool = self._toolbox.declared(exchange.kind, request)
        if tool and is_route(tool.target):
            return tool.target
        path = urlsplit(request.url).path
        return f"{request.method} *{path[:-1] + '*' if path.endswith('+') else path}"

    def scene(self, exchange: Exchange) -> Scene:
        kind, request = exchange.kind, exchange.request
        tool = self._toolbox.declared(kind, request)
        # A sweep is planned before `run` is given its options, so an unknown function may yet be an effect.
        is_effect = self._toolbox.change(kind, request) is not None or (kind == "function" and tool is None)
        raises = tool.raises if tool else None
        return Scene(
            kind, request, exchange.reply, is_effect, raises, dialect_of(kind, request), reading_of(exchange)
        )

    def holdings(self) -> str:
        names = Counter(self.name(one) for one in self._trunk)
        held = [f"{clip(name)} (#1{f'-{times}' * (times > 1)})" for name, times in names.items()]
        return f"The cassette holds: {listed(held, 20) or 'nothing'}."

    def _spelled(self, aimed: Aimed) -> str:
        target, argument = aimed.target, aimed.argument
        if isinstance(target, int | float) or (isinstance(target, str) and target.isdecimal()):
            target, argument = (
                "model" if argument is None else argument,
                target,
            )  # As in status(429, "model").
        name = target if isinstance(target, str) else self._toolbox.matched_name(target_text(target))
        return (
            f"{aimed.name}{'' if argument is None else f':{argument}'}@{name}#{aimed.nth}{'+' * aimed.onward}"
        )

    def _kind(self, fault: Fault, kinds: dict[str, FaultKind]) -> FaultKind:
        kind = kinds.get(fault.name)
        if kind is None:
            raise UsageError(f"{unknown_kind(fault.name, kinds)}\n{self.holdings()}")
        if fault.argument is not None and not kind.accepts(fault.argument):
            takes = f"one of: {', '.join(kind.arguments)}" if kind.arguments else "nothing"
            raise UsageError(
                f"In {clip(str(fault))}, {fault.name} cannot take {clip(fault.argument)}. "
                f"After its colon it takes {takes}.\n{self.holdings()}"
            )
        return kind

    def _skipped_around(self, exchange: Exchange) -> Exchange | None:
        while exchange.parent is not None:
            exchange = self._trunk[exchange.parent]
            if not self._toolbox.is_live(exchange.kind, exchange.request):
                return exchange
        return None

    def _refusal(self, fault: Fault, cause: str) -> CannotFire:
        return CannotFire(f"The fault {clip(str(fault))} can never fire: {cause}.\n{self.holdings()}")


def kinds_with(own: Iterable[FaultKind]) -> dict[str, FaultKind]:
    return {kind.name: kind for kind in (*BUILT_IN, *own)}


def unknown_kind(name: str, kinds: Iterable[str]) -> str:
    close = difflib.get_close_matches(name, kinds, n=1)
    hint = f"Did you mean {close[0]}? " if close else ""
    return f"There is no fault called {clip(repr(name))}. {hint}The faults are: {', '.join(kinds)}."


def _fits(kind: FaultKind, scene: Scene) -> Iterable[bool]:
    return (kind.strike(argument, scene) is not None for argument in kind.swept(scene))
