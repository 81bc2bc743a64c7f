"""What a number of passes out of a number of trials says about the next ones."""

from math import comb, sqrt

_Z = 1.959964  # 95%, two-sided.


def interval(passed: int, trials: int) -> tuple[float, float]:
    """Wilson's, which holds for few trials and for a rate of 0 or 1."""
    if not trials:
        return 0.0, 1.0
    rate, spread = passed / trials, _Z * _Z / trials
    middle = (rate + spread / 2) / (1 + spread)
    half = _Z * sqrt(rate * (1 - rate) / trials + spread / (4 * trials)) / (1 + spread)
    return (middle - half if passed else 0.0), (middle + half if passed < trials else 1.0)


def pass_hat(passed: int, trials: int, k: int) -> float:
    """The chance that k trials all pass. Unlike the rate to the power of k, this estimate is unbiased."""
    return comb(passed, k) / comb(trials, k)
