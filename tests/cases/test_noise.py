import itertools
from math import comb

import pytest

from runyard.orchestrator.cases.comparison import add_up, change_in, decide
from runyard.orchestrator.cases.noise import LEVEL, Tally, p_value, sign_test
from runyard.v1 import cases_pb2 as pb


def test_known_values():
    assert sign_test([1] * 6 + [0] * 50) == pytest.approx(2 / 64)
    assert sign_test([-1] * 9 + [1]) == pytest.approx(22 / 1024)
    assert sign_test([]) == sign_test([1, -1]) == 1
    # Fisher's lady, who told four cups from four.
    assert p_value([Tally(4, 4, 0, 4)]) == pytest.approx(2 / 70)


@pytest.mark.parametrize("rates", [(0.5, 0.5, 0.5), (0.1, 0.6, 0.9), (1, 0.3, 0.3)])
def test_agents_that_are_alike_are_seldom_told_apart(rates):
    """Sums the chance of every outcome that would be called a difference, with 4 trials against 3."""

    def chance(passes, trials, rate):
        return comb(trials, passes) * rate**passes * (1 - rate) ** (trials - passes)

    false_alarms = 0
    for outcome in itertools.product(itertools.product(range(5), range(4)), repeat=len(rates)):
        if p_value(Tally(own, 4, other, 3) for own, other in outcome) <= LEVEL:
            likelihood = 1
            for (own, other), rate in zip(outcome, rates, strict=True):
                likelihood *= chance(own, 4, rate) * chance(other, 3, rate)
            false_alarms += likelihood
    assert 0 < false_alarms <= LEVEL


def trials(marks):
    flags = {"+": {}, "-": {}, "?": {"unjudged": True}, "!": {"unanswered": True}}
    return [pb.Trial(misses=[] if mark == "+" else ["missed"], **flags[mark]) for mark in marks]


@pytest.mark.parametrize(
    ("cases", "passes", "said"),
    [
        (["+ +", "- -", "+ -"], True, "No case regressed"),
        (["- +", "+ -", "+ -"], False, "1 of 3 cases regressed"),
        (["++- +++"], True, "No case regressed"),
        (["++-------- ++++++++++"], False, "1 of 1 cases regressed"),
        (["+- ++"] * 6, False, "by more than the noise"),
        (["? ?"], False, "judge gave no score"),
        (["! !"], False, "agent gave no answer"),
        (["- !"], False, "baseline gave no answer"),
    ],
)
def test_the_verdict_against_a_baseline(cases, passes, said):
    test, results = pb.Test(baseline={}), []
    for own, other in map(str.split, cases):
        results.append(result := pb.CaseResult(trials=trials(own), baseline_trials=trials(other)))
        result.change = change_in(result, len(cases))
    add_up(test, results)
    decide(test, results)
    assert (test.state == pb.TEST_STATE_PASSED) == passes and said in test.verdict
