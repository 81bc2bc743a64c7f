"""A tool call in the formats that stream one as a block: opened, filled by deltas, then closed."""

from dataclasses import dataclass, field

from harness.core.exchange import Json
from harness.core.usage import ToolCall
from harness.dialects.values import as_text, string


@dataclass
class CallBlock:
    start: dict[str, Json]
    closed: bool = False
    deltas: list[str] = field(default_factory=list)

    def tool_call(self, id_field: str) -> ToolCall:
        # It opens with an empty input, which stands only if it closes with no deltas.
        arguments = "".join(self.deltas) or (as_text(self.start.get("input", {})) if self.closed else "")
        return ToolCall(string(self.start.get(id_field)), string(self.start.get("name")), arguments)
