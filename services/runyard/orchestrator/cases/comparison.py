"""What a test's trials add up to."""

from collections.abc import Callable, Sequence
from statistics import fmean

from runyard.kit.messages import add_usage
from runyard.orchestrator.cases.noise import LEVEL, Tally, p_value, sign_test
from runyard.v1 import cases_pb2 as pb


def _passes(trials: Sequence[pb.Trial]) -> int:
    return sum(not trial.misses for trial in trials)


def _tally(case: pb.CaseResult) -> Tally:
    return Tally(_passes(case.trials), len(case.trials), _passes(case.baseline_trials), len(case.baseline_trials))


def change_in(case: pb.CaseResult, cases: int) -> pb.Change.ValueType:
    """Among many `cases` one is bound to look odd, so the level is shared between them (Bonferroni)."""
    tally = _tally(case)
    if not (tally.trials and tally.baseline_trials):
        return pb.CHANGE_UNSPECIFIED
    gain = tally.passed * tally.baseline_trials - tally.baseline_passed * tally.trials
    if gain >= 0:
        return pb.CHANGE_BETTER if gain else pb.CHANGE_SAME
    broke = not tally.passed and tally.baseline_passed == tally.baseline_trials
    return pb.CHANGE_REGRESSED if broke or p_value([tally]) <= LEVEL / cases else pb.CHANGE_WORSE


def add_up(test: pb.Test, results: Sequence[pb.CaseResult]) -> None:
    """Sets the figures of both sides, and how they compare."""
    _total(test.agent, [trial for case in results for trial in case.trials])
    if test.HasField("baseline"):
        _total(test.baseline, [trial for case in results for trial in case.baseline_trials])
    if paired := [case for case in results if case.change]:
        changes = [case.change for case in paired]
        regressions = changes.count(pb.CHANGE_REGRESSED)
        comparison = pb.Comparison(
            better=changes.count(pb.CHANGE_BETTER),
            worse=changes.count(pb.CHANGE_WORSE) + regressions,
            regressions=regressions,
            passing=_difference(_gaps(paired, lambda trial: not trial.misses), p_value(map(_tally, paired))),
            cost_usd=_by_sign(_gaps(paired, lambda trial: trial.usage.cost_usd)),
            seconds=_by_sign(_gaps(paired, lambda trial: trial.active_seconds)),
        )
        test.comparison.CopyFrom(comparison)


def _total(side: pb.TestSide, trials: Sequence[pb.Trial]) -> None:
    side.CopyFrom(pb.TestSide(reference=side.reference, name=side.name, version=side.version))
    side.trials, side.passed = len(trials), _passes(trials)
    for trial in trials:
        side.active_seconds += trial.active_seconds
        add_usage(side.usage, trial.usage)
        add_usage(side.judge_usage, trial.model_labelled.usage)


def _gaps(paired: Sequence[pb.CaseResult], measure: Callable[[pb.Trial], float]) -> list[float]:
    # Rounded, or two means of the same costs could differ in their last bit.
    return [round(fmean(map(measure, case.trials)) - fmean(map(measure, case.baseline_trials)), 12) for case in paired]


def _difference(gaps: Sequence[float], p: float) -> pb.Difference:
    return pb.Difference(amount=fmean(gaps), p_value=p, within_noise=p > LEVEL)


def _by_sign(gaps: Sequence[float]) -> pb.Difference:
    return _difference(gaps, sign_test(gaps))


def decide(test: pb.Test, results: Sequence[pb.CaseResult]) -> None:
    """Sets the state and the verdict of a test that has been added up."""
    passed, test.verdict = _verdict(test, results)
    test.state = pb.TEST_STATE_PASSED if passed else pb.TEST_STATE_FAILED


def _verdict(test: pb.Test, results: Sequence[pb.CaseResult]) -> tuple[bool, str]:
    if not results:
        return False, "No case was left to test."
    if not test.HasField("baseline"):
        failed = sum(any(trial.misses for trial in case.trials) for case in results)
        return not failed, f"{len(results) - failed} passed, {failed} failed"
    comparison, of = test.comparison, f"of {len(results)} cases"
    if comparison.regressions:
        return False, f"{comparison.regressions} {of} regressed."
    if comparison.passing.amount < 0 and not comparison.passing.within_noise:
        return False, "It passes less often than the baseline, by more than the noise."
    # An outage fails both sides alike, and must not pass for "no worse".
    if unjudged := sum(any(trial.unjudged for trial in (*case.trials, *case.baseline_trials)) for case in results):
        return False, f"The judge gave no score in {unjudged} {of}, so a regression could be hidden."
    if unanswered := sum(all(trial.unanswered for trial in case.trials) for case in results):
        return False, f"The agent gave no answer in {unanswered} {of}."
    if all(trial.unanswered for case in results for trial in case.baseline_trials):
        return False, "The baseline gave no answer at all, so there is nothing to compare with."
    return True, "No case regressed."
