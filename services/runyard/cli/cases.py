"""`runyard cases` and `runyard tests`."""

from pathlib import Path
from typing import Annotated

import typer

from runyard.cli import agent_tests
from runyard.cli.case_files import to_line
from runyard.cli.command import LimitOption, Mistake, Session, command, new_group
from runyard.cli.output import every, report, table
from runyard.cli.terminal import note, write
from runyard.v1 import cases_pb2 as pb
from runyard.v1.agent_pb2 import Example

commands = new_group()
cases = new_group("Keep runs as cases for tests, and export them.", commands, "cases")
tests = new_group("List, show, compare and cancel tests. `runyard agents test` starts them.", commands, "tests")

OfAgent = Annotated[str, typer.Argument(help="Only this agent's.")]


@command(cases, "list")
def list_cases(session: Session, agent: OfAgent = "", limit: LimitOption = None) -> None:
    """List the kept cases."""
    found = every(session, session.client.cases.ListCases, pb.ListCasesRequest(agent=agent))
    table(session, found, "id agent example.name user example.input", limit)


@command(cases)
def add(
    session: Session,
    run_id: str,
    name: Annotated[str, typer.Option(help="By default, the run's id.")] = "",
    contains: Annotated[list[str] | None, typer.Option(help="Text that the output must hold. Repeatable.")] = None,
    tool: Annotated[list[str] | None, typer.Option(help="A tool that must be called. Repeatable.")] = None,
    check: Annotated[list[str] | None, typer.Option(help="A CEL condition that must hold. Repeatable.")] = None,
    judge: Annotated[str, typer.Option(help="What a good answer is like, for a model to score by.")] = "",
) -> None:
    """Keep a run as a case, with its history and tool results. Adding it again replaces its checks."""
    example = Example(name=name, contains=contains, tools_called=tool, checks=check, judge=judge)
    case = session.client.call(session.client.cases.SaveCase, pb.SaveCaseRequest(run_id=run_id, example=example))
    report(session, case, f"Kept {case.id} for {case.agent}")
    if not (contains or tool or check or judge):
        note(
            "It has no check, so any answer passes. Add it again with --contains, --tool, --check or --judge.", "yellow"
        )


@command(cases)
def export(session: Session, agent: str) -> None:
    """Print an agent's kept cases as a file for `agents test --cases`. Erasure cannot reach that copy."""
    client = session.client
    if not (listed := list(every(session, client.cases.ListCases, pb.ListCasesRequest(agent=agent)))):
        raise Mistake(f"no cases are kept for {agent}; `runyard cases add RUN_ID` keeps one")
    for brief in listed:
        case = client.call(client.cases.GetCase, pb.GetCaseRequest(id=brief.id))
        write(to_line(case.example))
        if case.left_out:
            note(f"{case.example.name}: a file cannot hold its {', '.join(case.left_out)}", "yellow")


@command(cases)
def delete(session: Session, id: str) -> None:
    """Delete a kept case. Tests that ran it keep their results."""
    report(session, session.client.call(session.client.cases.DeleteCase, pb.DeleteCaseRequest(id=id)), f"Deleted {id}")


@command(tests, "list")
def list_tests(session: Session, agent: OfAgent = "", limit: LimitOption = None) -> None:
    """List tests, newest first."""
    found = every(session, session.client.cases.ListTests, pb.ListTestsRequest(agent=agent))
    table(session, found, "id create_time agent.name agent.version state verdict", limit)


@command(tests)
def show(
    session: Session,
    id: str,
    against: Annotated[str, typer.Option(metavar="ID", help="Another test, as the baseline.")] = "",
    junit: Annotated[Path | None, typer.Option(dir_okay=False, help="Write a JUnit report here.")] = None,
) -> None:
    """Show a test's results."""
    test = session.client.call(session.client.cases.GetTest, pb.GetTestRequest(id=id, against=against))
    outcome = agent_tests.outcome_of(session, test.agent.reference, test, against=against)
    if session.json:
        report(session, {"test": test, "results": outcome.results}, "")
    agent_tests.show(session, outcome)
    if junit:
        agent_tests.write_junit(junit, [outcome])


@command(tests)
def cancel(session: Session, id: str) -> None:
    """Stop a test. The results so far stay."""
    test = session.client.call(session.client.cases.CancelTest, pb.CancelTestRequest(id=id))
    report(session, test, test.verdict)
