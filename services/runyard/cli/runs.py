"""`runyard runs` and `runyard approvals`."""

import difflib
import itertools
from collections.abc import Callable
from typing import Annotated, Literal

import typer

from runyard.cli.command import Exit, LimitOption, Session, UserOption, command, new_group
from runyard.cli.follow import Follower, card, describe, exit_code, source
from runyard.cli.output import DEFAULT_ROWS, cell, every, heading, report, table, write_json, write_rows
from runyard.cli.talk import see_through
from runyard.cli.terminal import note, write
from runyard.client import RunyardError
from runyard.client.calls import DecisionName
from runyard.v1 import orchestrator_pb2 as pb
from runyard.v1.run_pb2 import Approval, Run, RunState

commands = new_group()
runs = new_group("List, watch, cancel, replay and export runs.", commands, "runs")
approvals = new_group("List and decide what waits for a person.", commands, "approvals")

State = Literal["queued", "running", "waiting", "succeeded", "failed", "cancelled"]
FACTS = (
    "id state error.reason error.message agent agent_version user conversation_id waiting_behind replay_of model "
    "create_time active_time usage.input_tokens usage.output_tokens usage.cost_usd failovers takeovers divergences "
    "artifacts trace_id"
)


@command(runs, "list")
def list_runs(
    session: Session,
    query: Annotated[str, typer.Argument(help="Text in the input, or the start of an id.")] = "",
    agent: str = "",
    state: State | None = None,
    conversation: str = "",
    user: UserOption = "",
    limit: LimitOption = None,
) -> None:
    """List runs, newest first."""
    request = pb.ListRunsRequest(query=query, agent=agent, conversation_id=conversation, user=user)
    if state:
        request.state = RunState.Value(f"RUN_STATE_{state.upper()}")
    found = every(session, session.client.orchestrator.ListRuns, request)
    table(session, found, "id state agent user create_time usage.cost_usd input", limit)


@command(runs)
def show(session: Session, run_id: str) -> None:
    """Show a run: its facts, steps, answer and sources."""
    if session.json:
        write_json(_get(session, run_id))
        return
    export = _export(session, run_id)
    _write_facts(export.run)
    write(f"\nInput:\n{export.run.input}")
    sources = [f"[{number}] {source(hit)}" for number, hit in enumerate(export.run.citations, 1)]
    for title, lines in {"Steps": _steps(export), "Output": [export.run.output], "Sources": sources}.items():
        if any(lines):
            write("\n".join([f"\n{title}:", *lines]))


@command(runs)
def watch(
    session: Session,
    run_id: str,
    after: Annotated[int, typer.Option(min=0, max=2**62, help="Start after this sequence number.")] = 0,
) -> None:
    """Follow a run until it ends or waits. Ctrl-C leaves it running. With --json, one event a line."""
    raise typer.Exit(exit_code(Follower(session, events=session.json).follow(_get(session, run_id), after)))


@command(runs)
def cancel(session: Session, run_id: str) -> None:
    """Cancel a run. A write in flight is first left to end."""
    run = session.client.cancel(run_id)
    if session.one_off:
        run = session.client.wait(run_id)
    report(session, run, f"{run.id}: {cell(run, 'state')}")


@command(runs)
def replay(
    session: Session,
    run_id: str,
    agent: Annotated[str, typer.Option(help="NAME[@3|@draft|@drafts]. By default, the run's version.")] = "",
    live_tools: Annotated[bool, typer.Option("--live-tools", help="Call tools for real, with approvals.")] = False,
) -> None:
    """Run the same input again. Tools answer from the recording, and no write goes out."""
    request = pb.ReplayRunRequest(id=run_id, agent=agent, live_tools=live_tools)
    run = see_through(session, Follower(session), session.client.call(session.client.orchestrator.ReplayRun, request))
    if session.json:
        write_json(run)
    else:
        note(f"Writes held back: {run.divergences}. See: runyard runs compare {run_id} {run.id}")
    raise typer.Exit(exit_code(run))


@command(runs)
def compare(session: Session, first_id: str, second_id: str) -> None:
    """Show two runs side by side, then how their steps and outputs differ."""
    first, second = _export(session, first_id), _export(session, second_id)
    if session.json:
        write_json([first, second])
        return
    _write_facts(first.run, second.run)
    for event in (*first.events, *second.events):
        if event.tool_finished.replayed:  # Where a result came from is no difference between them.
            event.tool_finished.replayed = False
    before, after = (_steps(export) + export.run.output.splitlines() for export in (first, second))
    difference = list(difflib.unified_diff(before, after, first_id, second_id, lineterm=""))
    write("\n".join(["", *(difference or ["Their steps and outputs are the same."])]))


@command(runs)
def export(session: Session, run_id: str) -> None:
    """Print a run and all its events as JSON."""
    write_json(_export(session, run_id))


@command(runs)
def artifact(session: Session, run_id: str, name: str) -> None:
    """Print something that a run left, such as its report."""
    found = session.client.call(
        session.client.orchestrator.GetArtifact, pb.GetArtifactRequest(run_id=run_id, name=name)
    )
    report(session, found, found.text)


def _get(session: Session, run_id: str) -> Run:
    return session.client.call(session.client.orchestrator.GetRun, pb.GetRunRequest(id=run_id))


def _export(session: Session, run_id: str) -> pb.ExportRunResponse:
    return session.client.call(session.client.orchestrator.ExportRun, pb.ExportRunRequest(id=run_id))


def _steps(export: pb.ExportRunResponse) -> list[str]:
    return [line for event in export.events for line in describe(event).splitlines()]


def _write_facts(*shown: Run) -> None:
    rows = [[heading(path), *(cell(run, path) for run in shown)] for path in FACTS.split()]
    write_rows([row for row in rows if set(row[1:]) - {"", "0"}])


@command(approvals, "list")
def list_approvals(
    session: Session,
    run: Annotated[str, typer.Option(help="Only this run's.")] = "",
    decided_too: Annotated[bool, typer.Option("--all", help="Decided ones too.")] = False,
    quiet: Annotated[bool, typer.Option("--quiet", "-q", help="Only their ids, one a line.")] = False,
    limit: LimitOption = None,
) -> None:
    """Show what waits, newest first, with the exact arguments."""
    request = pb.ListApprovalsRequest(run_id=run, pending_only=not decided_too)
    found = every(session, session.client.orchestrator.ListApprovals, request)
    if quiet:
        for approval in itertools.islice(found, limit):
            write(approval.id)
        return
    if decided_too or session.json:
        table(session, found, "id run_id kind tool decision decided_by create_time arguments_json", limit)
        return
    shown = itertools.islice(found, limit or DEFAULT_ROWS)
    cards = [f"{card(approval)}\n  run: {approval.run_id}, for {approval.user}" for approval in shown]
    if cards:
        write("\n\n".join(cards))
    if not cards or next(found, None):
        note("More wait; use --limit or --json." if cards else "Nothing waits for a person.")


def _follow_decision(session: Session, approval: Approval) -> Exit:
    try:
        return exit_code(Follower(session).follow(Run(id=approval.run_id), after_decision=approval.id))
    except RunyardError as error:
        if error.reason != "RUN_NOT_FOUND":
            raise
        note("The decision is recorded. Only a run's owner or an admin can watch it.")
        return Exit.OK


def _deciding(decision: DecisionName, summary: str) -> Callable[..., None]:
    def decide(
        session: Session,
        approval_id: str,
        note: Annotated[str, typer.Option(help="Kept with the decision.")] = "",
        watch: Annotated[bool, typer.Option("--watch", help="Then follow the run, and exit as it does.")] = False,
    ) -> None:
        approval = session.client.decide(approval_id, decision, note=note)
        report(session, approval, f"{approval.id}: {cell(approval, 'decision')}")
        # With no server, the run goes on only while this command does.
        if watch or session.one_off:
            code = _follow_decision(session, approval)
            raise typer.Exit(code if watch else Exit.OK)

    decide.__doc__ = summary
    return decide


command(approvals, "approve")(_deciding("approve", "Run the call, or run it again."))
command(approvals, "skip")(_deciding("skip", "Do not run the call. The model gets the note."))
command(approvals, "reject")(_deciding("reject", "End the run, cancelled."))
command(approvals, "done")(_deciding("already_done", "Say that the call took effect. The note is its result."))
