"""Follows a test on the server, and shows its results to a person, a program or a CI server."""

import re
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from xml.etree import ElementTree

from runyard.cli.command import Session
from runyard.cli.output import cell, every, write_json, write_rows
from runyard.cli.terminal import inert, note, write
from runyard.v1 import cases_pb2 as pb

PROGRESS_SECONDS = 2
CHANGES = {pb.CHANGE_BETTER: "better", pb.CHANGE_WORSE: "worse", pb.CHANGE_REGRESSED: "worse, a regression"}


@dataclass
class Outcome:
    # As the user named the agent.
    agent: str
    test: pb.Test
    results: list[pb.CaseResult]


def run_test(session: Session, request: pb.StartTestRequest) -> pb.Test:
    client = session.client
    test = client.call(client.cases.StartTest, request)
    pause, shown, shown_at = 0.02, 0, time.monotonic()
    try:
        note(f"{test.id}: 0 of {test.trials} runs")
        while test.state == pb.TEST_STATE_RUNNING:
            if test.trials_done > shown and time.monotonic() - shown_at > PROGRESS_SECONDS:
                note(f"{test.id}: {test.trials_done} of {test.trials} runs")
                shown, shown_at = test.trials_done, time.monotonic()
            time.sleep(pause := min(1.5 * pause, 0.5))
            test = client.call(client.cases.GetTest, pb.GetTestRequest(id=test.id))
    except KeyboardInterrupt:
        client.call(client.cases.CancelTest, pb.CancelTestRequest(id=test.id))
        raise
    return test


def outcome_of(session: Session, agent: str, test: pb.Test, *, against: str = "", lines: Sequence[int] = ()) -> Outcome:
    """`lines` are those of the cases in their file."""
    request = pb.ListCaseResultsRequest(id=test.id, against=against)
    results = list(every(session, session.client.cases.ListCaseResults, request))
    for case in results:
        case.name = case.name or (f"line {lines[case.position]}" if lines else f"example {case.position + 1}")
    return Outcome(agent, test, results)


def _telling(case: pb.CaseResult) -> pb.Trial:
    """The trial that stands for a case: its first miss, if it has one."""
    unrun = pb.Trial(misses=["it has not been run"])
    return next((trial for trial in case.trials if trial.misses), case.trials[0] if case.trials else unrun)


def _passing(trials: Sequence[pb.Trial]) -> str:
    return f"{sum(not trial.misses for trial in trials)} of {len(trials)}"


def _details(case: pb.CaseResult) -> list[str]:
    lines = list(dict.fromkeys(miss for trial in (*case.trials, _telling(case)) for miss in trial.misses))
    if scores := [str(trial.model_labelled.score) for trial in case.trials if trial.model_labelled.score]:
        lines.append(f"model-labelled score, out of 5: {', '.join(scores)}")
    if change := CHANGES.get(case.change):
        lines.append(f"{change}: passed {_passing(case.trials)}, and the baseline {_passing(case.baseline_trials)}")
    elif len(case.trials) > 1:
        lines.append(f"passed {_passing(case.trials)}")
    return lines


def show(session: Session, outcome: Outcome) -> None:
    test = outcome.test
    if not session.json:
        for case in outcome.results:
            trial = _telling(case)
            heading = f"{'FAIL' if trial.misses else 'ok  '} {outcome.agent}: {case.name}  {trial.run_id}"
            write("\n  ".join(line.replace("\n", " ") for line in (heading, *_details(case))))
        if test.HasField("comparison"):
            _show_comparison(test)
    note(test.verdict or f"{test.trials_done} of {test.trials} runs so far")


def _show_comparison(test: pb.Test) -> None:
    comparison, rows = test.comparison, [["", "PASSED", "COST USD", "SECONDS"]]
    for title, side in (("agent", test.agent), ("baseline", test.baseline)):
        name = f"{side.name}@{side.version}" if side.version else side.reference
        figures = [f"{side.passed} of {side.trials}", cell(side, "usage.cost_usd"), f"{side.active_seconds:.1f}"]
        rows.append([f"{title} {name}", *figures])
    write()
    write_rows(rows)
    write(f"\nCases: {comparison.better} better, {comparison.worse} worse")
    unpriced = test.agent.usage.unpriced or test.baseline.usage.unpriced
    for title, difference, amount in (
        ("Passing", comparison.passing, f"{100 * comparison.passing.amount:+.0f} points"),
        ("Cost", comparison.cost_usd, "" if unpriced else f"{comparison.cost_usd.amount:+.6f} USD a run"),
        ("Time", comparison.seconds, f"{comparison.seconds.amount:+.2f} s a run"),
    ):
        noise = f"{'within' if difference.within_noise else 'beyond'} the noise (p = {difference.p_value:.2g})"
        write(f"{title}: {amount}, {noise}" if amount else f"{title}: unknown, because a model has no price")


def write_results(outcomes: Sequence[Outcome]) -> None:
    write_json(
        [
            {
                "agent": outcome.agent,
                "example": case.name,
                "run_id": _telling(case).run_id,
                "misses": list(_telling(case).misses),
                "test_id": outcome.test.id,
                "change": cell(case, "change"),
                "trials": list(case.trials),
                "baseline_trials": list(case.baseline_trials),
            }
            for outcome in outcomes
            for case in outcome.results
        ]
    )


def _xml(text: str) -> str:
    return re.sub("[\ufffe\uffff]", "\ufffd", inert(text))


def write_junit(path: Path, outcomes: Sequence[Outcome]) -> None:
    """One test case for each case, however often it was repeated."""
    root, failures = ElementTree.Element("testsuites"), 0
    for outcome in outcomes:
        failed = sum(bool(_telling(case).misses) for case in outcome.results)
        failures += failed
        suite = ElementTree.SubElement(root, "testsuite", name=outcome.agent, id=outcome.test.id, errors="0")
        suite.attrib.update(tests=str(len(outcome.results)), failures=str(failed))
        suite.set("time", f"{outcome.test.agent.active_seconds:.3f}")
        for case in outcome.results:
            trial, seconds = _telling(case), sum(each.active_seconds for each in case.trials)
            element = ElementTree.SubElement(suite, "testcase", name=_xml(case.name), classname=outcome.agent)
            element.set("time", f"{seconds:.3f}")
            details = _xml("\n".join([*_details(case), trial.run_id]))
            if trial.misses:
                ElementTree.SubElement(element, "failure", message=_xml(trial.misses[0])).text = details
            else:
                ElementTree.SubElement(element, "system-out").text = details
    root.attrib.update(tests=str(sum(len(each.results) for each in outcomes)), failures=str(failures), errors="0")
    ElementTree.indent(root)
    path.parent.mkdir(parents=True, exist_ok=True)
    ElementTree.ElementTree(root).write(path, "utf-8", xml_declaration=True)
