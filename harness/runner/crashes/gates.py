"""A delivery's gates cannot travel to a fork, so it keeps copies. Only its own calls open them."""

from dataclasses import replace
from typing import Any

from harness.core.exchange import Delivery
from harness.runner.crashes.line import Line
from harness.taps.mcp.conversation import Gate, gate, release


class Originals:
    """In the test's process."""

    def __init__(self) -> None:
        self._gates: list[Gate] = []

    def numbered(self, delivery: Delivery | None) -> Delivery | None:
        if delivery is None or not delivery.gates:
            return delivery
        numbers: Any = tuple((at, len(self._gates) + n) for n, (at, _) in enumerate(delivery.gates))
        self._gates += [one for _, one in delivery.gates]
        return replace(delivery, gates=numbers)

    def opened(self, numbers: list[int]) -> list[int]:
        return [number for number in numbers if self._gates[number].done()]


class Copies:
    """In the fork."""

    def __init__(self, line: Line) -> None:
        self._line = line
        self._shut: dict[Any, Gate] = {}

    def restored(self, delivery: Delivery | None) -> Delivery | None:
        if delivery is not None and delivery.gates:
            gates = tuple((at, self._shut.setdefault(number, gate())) for at, number in delivery.gates)
            delivery = replace(delivery, gates=gates)
        self.catch_up()
        return delivery

    def catch_up(self) -> None:
        for number in (self._shut and self._line.ask("gates.opened", list(self._shut))) or ():
            if copy := self._shut.pop(number, None):
                release(copy)
