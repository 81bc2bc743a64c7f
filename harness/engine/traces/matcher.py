"""The matcher for a cassette that was imported from a trace."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from datetime import datetime
from itertools import islice

from harness.core.cassette import Cassette
from harness.core.exchange import Exchange, FunctionRequest, HttpRequest, Json
from harness.core.plain import plain
from harness.core.tools import TRACED_PREFIX
from harness.core.trace import ModelCall, ToolRun, TracedRequest
from harness.dialects.traced.exchanges import from_exchange
from harness.dialects.values import parse
from harness.engine.matching.bindings import Conflict
from harness.engine.matching.differences import Differ
from harness.engine.matching.keys import Document, Key, KeyBuilder
from harness.engine.matching.matcher import ExchangeFilter, Matcher, Nearest, SentRequest, dummy_values
from harness.engine.matching.volatile import Rules
from harness.engine.model_calls import dialect_of
from harness.engine.tool_registry import ToolRegistry
from harness.engine.traces.comparison import call_key, read_live, sounds_like_error, views
from harness.engine.traces.tools import argument_views

_MAX_CANDIDATES = 50
_MAX_DIFFERENCES = 20


class TraceMatcher(Matcher):
    """Matches a traced exchange on what the trace holds, and any other, such as a branch's, as usual."""

    def __init__(
        self,
        cassette: Cassette,
        rules: Rules,
        tool_registry: ToolRegistry,
        today: KeyBuilder,
        started_at: datetime | None = None,
    ) -> None:
        super().__init__(cassette, rules, tool_registry, today, started_at)
        steps = ((exchange, from_exchange(exchange)) for exchange in self.exchanges)
        self._traced = {exchange.index: (exchange, step) for exchange, step in steps if step is not None}
        self._with_secrets = [step for step in self._with_secrets if step.index not in self._traced]
        self._positions = {exchange.index: position for position, exchange in enumerate(self.exchanges)}
        self._errors = _tool_errors([step for _, step in self._traced.values()])
        calls = [step for _, step in self._traced.values() if isinstance(step, ModelCall)]
        self._knows_reply_ids = all(call.reply.id for call in calls if call.reply)
        self.has_unseen_runs = False
        """Whether some tool runs were forgotten because nothing intercepts their tools."""
        self._live: tuple[HttpRequest, TracedRequest] | None = None

    def take(
        self, sent: SentRequest, allowed: ExchangeFilter | None = None, *, may_rebind: bool = False
    ) -> Exchange | None:
        for exchange in self._candidates(sent):
            is_open = exchange.index not in self.served and (allowed is None or allowed(exchange))
            if is_open and self._bind(exchange, sent, may_rebind=may_rebind):
                self.serve(exchange)
                return exchange
        return super().take(sent, _without(self._traced, allowed), may_rebind=may_rebind)

    def take_again(self, sent: SentRequest, allowed: ExchangeFilter) -> Exchange | None:
        tried = [step for step in self._candidates(sent) if step.index in self._bound_by and allowed(step)]
        tried.sort(key=lambda exchange: (exchange.index in self.served, -exchange.index))
        for release_first in (False, True):
            for exchange in tried:
                if self._bind(exchange, sent, release_first=release_first):
                    self.serve(exchange)
                    return exchange
        return super().take_again(sent, _without(self._traced, allowed))

    def take_with_dummies(
        self, sent: SentRequest, allowed: ExchangeFilter | None = None
    ) -> tuple[Exchange, dict[str, str]] | None:
        unserved = (step for step in self._candidates(sent) if step.index not in self.served)
        for nearest in self._ranked(sent, filter(allowed, unserved)):
            dummies = [dummy_values(diff.recorded, diff.sent) for diff in nearest.differences]
            if dummies and all(dummies):
                self.serve(nearest.exchange)
                return nearest.exchange, {name: value for values in dummies for name, value in values.items()}
        return super().take_with_dummies(sent, allowed)

    def bind_despite(self, nearest: Nearest, sent: SentRequest) -> bool:
        return nearest.exchange.index in self._traced or super().bind_despite(nearest, sent)

    def forget_runs_without_calls(self, intercepted: Collection[str]) -> None:
        """Drop the unused tool runs that no call could have matched. Use this once the agent has ended.

        Those are the runs of tools that nothing intercepts, and those that the agent may have refused before
        it reached the tool. The model requests have checked their results.
        """

        def is_excused(exchange: Exchange) -> bool:
            _, run = self._traced.get(exchange.index, (None, None))
            if not isinstance(run, ToolRun) or exchange.index in self.served | self._bound_by.keys():
                return False
            is_intercepted = run.name in intercepted or self._registry.has_declared_function(run.name)
            self.has_unseen_runs |= not is_intercepted
            return not is_intercepted or run.error is not None or sounds_like_error(_text_of(run.result))

        self.exchanges = [exchange for exchange in self.exchanges if not is_excused(exchange)]
        self._positions = {exchange.index: position for position, exchange in enumerate(self.exchanges)}

    def _candidates(self, sent: SentRequest) -> Iterator[Exchange]:
        """Yield the traced exchanges that are of the same kind as the request, or of the same tool."""
        dialect = dialect_of(sent.kind, sent.request)
        for exchange, step in self._traced.values():
            if isinstance(step, ModelCall):
                if dialect is not None and dialect.writable:
                    yield exchange
            elif sent.kind == "function" and self._may_be_behind(sent, step.name):
                yield exchange

    def _may_be_behind(self, sent: SentRequest, tool: str) -> bool:
        """Return whether a function may be the one behind a traced tool, which the trace does not name."""
        assert isinstance(sent.request, FunctionRequest)
        return self._registry.covers(sent.request.name, "function", FunctionRequest(TRACED_PREFIX + tool, {}))

    def _documents(self, exchange: Exchange, sent: SentRequest) -> tuple[Document, Document]:
        step, request = self._traced[exchange.index][1], sent.request
        if isinstance(step, ModelCall):
            assert isinstance(request, HttpRequest)
            if self._live is None or self._live[0] is not request:
                self._live = request, read_live(request)
            old, new = views(step.request, self._live[1], self._errors)
            if not self._knows_reply_ids:
                old.pop("previous_response_id", None)
                new.pop("previous_response_id", None)
        else:
            assert isinstance(request, FunctionRequest)
            tool = self._registry.declared(sent.kind, request)
            old, new = argument_views(step.arguments, request, (*tool.skip, tool.key or "") if tool else ())
        return Document("", None, old), self._today.as_recorded(Document("", None, new))

    def _keys_of(self, sent: SentRequest, old: Document, new: Document) -> tuple[Key, Key]:
        return self._recorded.key_of(sent.kind, old), self._today.key_of(sent.kind, new)

    def _bind(
        self, exchange: Exchange, sent: SentRequest, *, release_first: bool = False, may_rebind: bool = False
    ) -> bool:
        if exchange.index not in self._traced:
            return super()._bind(exchange, sent, release_first=release_first, may_rebind=may_rebind)
        old, new = self._keys_of(sent, *self._documents(exchange, sent))
        if old.digest != new.digest:
            return False
        # The digest and the hash stay, since they say in which queues the exchange waits.
        queued = self._keys[exchange.index]
        self._keys[exchange.index] = old._replace(digest=queued.digest, slots_hash=queued.slots_hash)
        if not super()._bind(
            exchange, sent._replace(key=new), release_first=release_first, may_rebind=may_rebind
        ):
            return False
        if sent.kind == "function" and exchange.index in self._positions:
            # The checks compare effects with the clean run's, which need the function's own arguments.
            self.exchanges[self._positions[exchange.index]] = replace(exchange, request=sent.request)
        return True

    def _ranked(self, sent: SentRequest, exchanges: Iterable[Exchange]) -> list[Nearest]:
        exchanges = list(exchanges)
        comparable = {exchange.index: exchange for exchange in self._candidates(sent)}
        traced = [comparable[exchange.index] for exchange in exchanges if exchange.index in comparable]
        differ = Differ(self._recorded, self._today, sent.kind == "model")
        ranked = super()._ranked(sent, (step for step in exchanges if step.index not in self._traced))
        for exchange in traced[:_MAX_CANDIDATES]:
            old, new = self._documents(exchange, sent)
            differences = list(islice(differ.between(old, new), _MAX_DIFFERENCES))
            conflict = None
            try:
                if not differences:
                    self._bindings.propose(*self._keys_of(sent, old, new), sent.at)
            except Conflict as error:
                conflict = str(error)
            ranked.append(Nearest(exchange, differences, conflict))
        return sorted(ranked, key=lambda nearest: len(nearest.differences))


def _without(indexes: Collection[int], allowed: ExchangeFilter | None) -> ExchangeFilter:
    return lambda exchange: exchange.index not in indexes and (allowed is None or allowed(exchange))


def _text_of(result: Json) -> Json:
    return result.get("text", plain(result)) if isinstance(result, dict) else result


def _tool_errors(steps: Sequence[ModelCall | ToolRun]) -> dict[str, list[str]]:
    """Return the message of each failed run, by the model's call. A run may have its function's name."""
    errors = defaultdict(list)
    asked: list[tuple[str, Json]] = []
    for step in steps:
        if isinstance(step, ModelCall):
            calls = step.reply.tool_calls if step.reply else ()
            asked = [(call.name, parse(call.arguments or "{}", otherwise=call.arguments)) for call in calls]
        elif step.error is not None:
            names = {name for name, arguments in asked if arguments == step.arguments}
            for name in {step.name} if step.name in names else names:
                errors[call_key(name, step.arguments)].append(step.error)
    return errors
