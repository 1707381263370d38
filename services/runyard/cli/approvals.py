"""`runyard approvals`."""

import itertools
from collections.abc import Callable
from typing import Annotated

import typer

from runyard.cli.command import LimitOption, Session, WatchOption, command, json_argument, new_group, read_text
from runyard.cli.follow import carry_on
from runyard.cli.narration import card
from runyard.cli.output import DEFAULT_ROWS, cell, every, report, table
from runyard.cli.terminal import note, write
from runyard.client import RunyardError
from runyard.client.calls import DecisionName
from runyard.v1 import orchestrator_pb2 as pb
from runyard.v1.run_pb2 import DECISION_APPROVE, Approval

commands = new_group()
approvals = new_group("List and decide what waits for a person.", commands, "approvals")

Note = Annotated[str, typer.Option(help="Kept with the decision, and told to the model.")]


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


@command(approvals)
def approve(
    session: Session,
    approval_id: str,
    arguments: Annotated[
        str | None, typer.Option(metavar="JSON", help="Send these in place of those shown. - reads standard input.")
    ] = None,
    note: Note = "",
    watch: WatchOption = False,
) -> None:
    """Run the call, or run it again."""
    request = pb.DecideApprovalRequest(id=approval_id, decision=DECISION_APPROVE, note=note)
    if arguments is not None:
        # Empty text would mean no edit, and approve the call as it was.
        request.arguments_json = read_text(arguments)
        json_argument("--arguments", request.arguments_json)
    _report(session, session.client.call(session.client.orchestrator.DecideApproval, request), watch)


def _report(session: Session, approval: Approval, watch: bool) -> None:
    report(session, approval, f"{approval.id}: {cell(approval, 'decision')}")
    try:
        carry_on(session, watch, approval.run_id, after_wait=approval.id)
    except RunyardError as error:
        if error.reason != "RUN_NOT_FOUND":
            raise
        note("The decision is recorded. Only a run's owner or an admin can watch it.")


def _deciding(decision: DecisionName, summary: str) -> Callable[..., None]:
    def decide(session: Session, approval_id: str, note: Note = "", watch: WatchOption = False) -> None:
        _report(session, session.client.decide(approval_id, decision, note=note), watch)

    decide.__doc__ = summary
    return decide


command(approvals, "skip")(_deciding("skip", "Do not run the call. The model gets the note."))
command(approvals, "reject")(_deciding("reject", "End the run, cancelled."))
command(approvals, "done")(_deciding("already_done", "Say that the call took effect. The note is its result."))
