"""What a set of trials came to."""

from collections import Counter
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any, Literal

from harness.checks import rates
from harness.core.errors import UsageError
from harness.core.text import clip, count, dollars

_SHOWN_K = (1, 2, 3, 5, 10)
_CAUSES = 5


@dataclass(frozen=True)
class Trial:
    verdict: Literal["pass", "fail", "inconclusive"]
    reason: str
    run_ids: tuple[str, ...]


@dataclass(frozen=True, kw_only=True)
class Trials:
    """What `Replay.trials` returns. An inconclusive trial counts as one that did not pass."""

    n: int
    """How many were asked for."""
    min_pass_rate: float
    results: tuple[Trial, ...]
    billed: Decimal | None
    _stopped: str | None = field(repr=False)
    """Why there are fewer results than that."""

    @property
    def passed(self) -> int:
        return sum(one.verdict == "pass" for one in self.results)

    @property
    def pass_rate(self) -> float | None:
        return self.passed / len(self.results) if self.results else None

    @property
    def interval(self) -> tuple[float, float]:
        """Of the pass rate, at 95%."""
        return rates.interval(self.passed, len(self.results))

    def pass_hat(self, k: int) -> float:
        """pass^k: the chance that k runs in a row all pass."""
        if not 1 <= k <= len(self.results):
            raise UsageError(f"pass^{k} needs a k from 1 to the number of trials, {len(self.results)}.")
        return rates.pass_hat(self.passed, len(self.results), k)

    @property
    def complaint(self) -> str | None:
        """Why the gate fails, if it does."""
        if len(self.results) < self.n:
            return f"Only {len(self.results)} of {count(self.n, 'trial')} could be judged. {self._stopped}"
        if self.passed < self.min_pass_rate * self.n - 1e-9:
            rate = f"{self.passed} of {self.n}"
            return f"The pass rate, {rate}, is under the minimum of {100 * self.min_pass_rate:g}%."
        return None

    def __str__(self) -> str:
        return "\n".join(self._lines())

    def _lines(self) -> list[str]:
        size, (low, high) = len(self.results), self.interval
        if not size:
            return [f"No trial was judged; billed {dollars(self.billed)}"]
        unsure = sum(one.verdict == "inconclusive" for one in self.results)
        ks = sorted({k for k in (*_SHOWN_K, size) if k <= size})
        causes = Counter((one.verdict, _gist(one.reason)) for one in self.results if one.verdict != "pass")
        return [
            f"{self.passed} of {count(size, 'trial')} passed{f', {unsure} inconclusive' * bool(unsure)}: "
            f"{self.passed / size:.0%} (95% interval {low:.0%} to {high:.0%}); billed {dollars(self.billed)}",
            ", ".join(f"pass^{k} {self.pass_hat(k):.2f}" for k in ks),
            *(f"  {times} x {verdict}: {cause}" for (verdict, cause), times in causes.most_common(_CAUSES)),
        ]

    def _as_json(self) -> dict[str, Any]:
        return {
            "n": self.n,
            "judged": len(self.results),
            "passed": self.passed,
            "pass_rate": self.pass_rate,
            "interval": list(self.interval),
            "pass_hat": {str(k): self.pass_hat(k) for k in range(1, len(self.results) + 1)},
            "min_pass_rate": self.min_pass_rate,
            "billed_usd": None if self.billed is None else float(self.billed),
            "complaint": self.complaint,
            "results": [{**vars(one), "run_ids": list(one.run_ids)} for one in self.results],
        }


def _gist(reason: str) -> str:
    lines = [line.strip() for line in reason.splitlines() if not line.startswith("(evidence")]
    return clip(" ".join(lines[:3]), 300)
