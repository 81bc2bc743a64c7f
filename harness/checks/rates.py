"""Statistics for repeated trials: what the passes so far say about future runs."""

from math import comb, sqrt

_Z = 1.959964  # The z-score for a two-sided 95% interval.


def interval(passed: int, trials: int) -> tuple[float, float]:
    """Return the 95% confidence interval of the pass rate.

    This is the Wilson score interval, which also works for few trials and for a rate of 0 or 1.
    """
    if not trials:
        return 0.0, 1.0
    rate, spread = passed / trials, _Z * _Z / trials
    middle = (rate + spread / 2) / (1 + spread)
    margin = _Z * sqrt(rate * (1 - rate) / trials + spread / (4 * trials)) / (1 + spread)
    low = middle - margin if passed else 0.0
    high = middle + margin if passed < trials else 1.0
    return low, high


def pass_hat(passed: int, trials: int, k: int) -> float:
    """Estimate the chance that k trials all pass. Unlike the pass rate to the power k, it is unbiased."""
    return comb(passed, k) / comb(trials, k)
