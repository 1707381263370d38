"""Whether two agents differ on a set of cases by more than running them again would explain."""

from collections.abc import Iterable
from math import comb
from typing import NamedTuple

LEVEL = 0.05


class Tally(NamedTuple):
    """One case's trials, for the agent and for the baseline."""

    passed: int
    trials: int
    baseline_passed: int
    baseline_trials: int


def p_value(tallies: Iterable[Tally]) -> float:
    """The exact Cochran-Mantel-Haenszel test, with each case as a stratum: twice the smaller tail.

    If the two agents are alike, a case's passes fall to either at random, so the agent's share is hypergeometric, and
    its total is the sum of those. With one trial a side this is the sign test, and with one case it is Fisher's.
    """
    chances, observed = [1.0], 0
    for passed, trials, baseline_passed, baseline_trials in tallies:
        passes = passed + baseline_passed
        least, ways = max(0, passes - baseline_trials), comb(trials + baseline_trials, passes)
        shares = range(least, min(passes, trials) + 1)
        if len(shares) > 1:
            own = [comb(trials, share) * comb(baseline_trials, passes - share) / ways for share in shares]
            chances, observed = _convolved(chances, own), observed + passed - least
    return min(1.0, 2 * sum(chances[: observed + 1]), 2 * sum(chances[observed:]))


def sign_test(differences: Iterable[float]) -> float:
    """For one difference from each case. Ties say nothing."""
    return p_value(Tally(int(each > 0), 1, int(each < 0), 1) for each in differences)


def _convolved(first: list[float], second: list[float]) -> list[float]:
    total = [0.0] * (len(first) + len(second) - 1)
    for shift, weight in enumerate(second):
        for index, chance in enumerate(first, shift):
            total[index] += weight * chance
    return total
