"""The source of a replay that accepts changed requests, so that an update can store them.

The recorded reply stays. The evidence stays `recorded` if the model would not read the change, or if a tool
call only gains a header. A change to the messages, tools, model or sampling settings, or any other change to
a read, makes it `stale`. Any other change to an effect is refused. The requests of recorded branches are not
updated.
"""

from dataclasses import replace

from harness.core.exchange import Json
from harness.engine.matching.causes import cause_of
from harness.engine.matching.matcher import Matcher, SentRequest
from harness.engine.matching.misses import describe_call, describe_differences
from harness.engine.secrets.scrubber import Scrubber
from harness.engine.sources import Found, Live, Miss, ReplaySource, recorded_answer
from harness.engine.tool_registry import ToolRegistry


class AcceptingSource(ReplaySource):
    """Serves the nearest exchange where none matches, unless that would accept a changed effect."""

    def __init__(self, matcher: Matcher, scrubber: Scrubber, registry: ToolRegistry) -> None:
        super().__init__(matcher, scrubber, relaxed=False)
        self._registry = registry
        self.requests: list[dict[str, Json]] = []
        """The changes to store, in the form of `Accepted.requests`."""

    def find(self, index: int, sent: SentRequest, is_live: bool) -> Found | Live | Miss:
        """Return the matching exchange, or else the nearest one, whose request is then to be replaced."""
        answer = super().find(index, sent, is_live)
        if not isinstance(answer, Miss) or not (nearest := self._matcher.nearest_relaxed(sent)):
            return answer
        if not nearest.differences:
            return answer  # The same content with its values paired differently would never match strictly.
        exchange, drift = nearest.exchange, "; ".join(describe_differences(nearest))
        is_harmless = self._matcher.bind_despite(nearest, sent)
        is_effect = any(self._registry.change(sent.kind, call.request) for call in (sent, exchange))
        if is_effect and not is_harmless:
            return Miss(
                f"Miss at step {index}: {describe_call(sent.kind, sent.request)} is an effect that has "
                f"changed, and an update never accepts that.\n  {drift}\n"
                "Check that the new request is right.",
                replace(cause_of(sent.kind, sent.request, nearest.differences), remedy="check"),
            )
        self._matcher.serve(exchange)
        stale = exchange.stale if is_harmless else drift
        change = {
            "index": exchange.index,
            "fields": self._matcher.changed_fields(nearest, sent),
            "stale": stale,
        }
        if is_effect:
            change["effect"] = f"{describe_call(sent.kind, sent.request)} {drift}"
        self.requests.append(change)
        found = recorded_answer(self._matcher, exchange)
        return replace(found, evidence="stale", drift=stale) if stale else found
