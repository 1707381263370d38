"""`runyard runs`."""

import difflib
import json
from typing import Annotated

import typer

from runyard.cli import finding
from runyard.cli.command import (
    Mistake,
    Session,
    WatchOption,
    command,
    json_argument,
    new_group,
    read_text,
)
from runyard.cli.follow import Follower, carry_on, exit_code, source
from runyard.cli.narration import describe, wait_card
from runyard.cli.output import cell, heading, report, write_json, write_rows
from runyard.cli.talk import see_through
from runyard.cli.terminal import note, write
from runyard.v1 import orchestrator_pb2 as pb
from runyard.v1.run_pb2 import Run

commands = new_group()
runs = new_group("Find, rate, watch, answer, steer, cancel, replay and export runs.", commands, "runs")
runs.registered_commands += finding.commands.registered_commands

Data = Annotated[str | None, typer.Option(metavar="JSON", help="Any JSON, or - to read it from standard input.")]
RequestId = Annotated[str, typer.Option(help="The same id again changes nothing.")]
FACTS = (
    "id state error.reason error.message agent agent_version user conversation_id waiting_behind replay_of model "
    "create_time active_time usage.input_tokens usage.output_tokens usage.cost_usd failovers takeovers divergences "
    "delay.cause.message delay.retry_time artifacts trigger started_by labels rating rating_comment trace_id"
)


@command(runs)
def show(session: Session, run_id: str) -> None:
    """Show a run: its facts, steps, answer and sources."""
    if session.json:
        write_json(session.client.get(run_id))
        return
    export = _export(session, run_id)
    _write_facts(export.run)
    write(f"\nInput:\n{export.run.input}")
    sources = [f"[{number}] {source(hit)}" for number, hit in enumerate(export.run.citations, 1)]
    cards = [wait_card(wait) for wait in export.run.waits]
    sections = {"Steps": _steps(export), "Waits": cards, "Output": [export.run.output], "Sources": sources}
    for title, lines in sections.items():
        if any(lines):
            write("\n".join([f"\n{title}:", *lines]))


@command(runs)
def watch(
    session: Session,
    run_id: str,
    after: Annotated[int, typer.Option(min=0, max=2**62, help="Start after this sequence number.")] = 0,
) -> None:
    """Follow a run until it ends or waits. Ctrl-C leaves it running. With --json, one event a line."""
    raise typer.Exit(exit_code(Follower(session, events=session.json).follow(session.client.get(run_id), after)))


@command(runs)
def waits(
    session: Session,
    run_id: str,
    quiet: Annotated[bool, typer.Option("--quiet", "-q", help="Only their ids, one a line.")] = False,
) -> None:
    """Show what a run waits for, oldest first."""
    found = list(session.client.get(run_id).waits)
    if found or session.json:
        report(session, found, "\n".join(wait.id for wait in found) if quiet else "\n\n".join(map(wait_card, found)))
    elif not quiet:
        note("The run waits for nothing.")


@command(runs)
def answer(
    session: Session,
    wait_id: str,
    text: Annotated[str | None, typer.Argument(help="Text, or - to read standard input, as for a token.")] = None,
    data: Data = None,
    decline: Annotated[bool, typer.Option("--decline", help="Give no answer. TEXT may say why.")] = False,
    watch: WatchOption = False,
) -> None:
    """Answer a question, a caller's tool or a sign-in."""
    if (text is not None and data is not None) or (text is None and data is None and not decline):
        raise Mistake("give the answer once: as TEXT, or with --data")
    value = json_argument("--data", read_text(data)) if data is not None else text and read_text(text).rstrip("\r\n")
    wait = session.client.answer(wait_id, value, is_error=decline)
    report(session, wait, f"{wait.id}: {'declined' if decline else 'answered'}")
    carry_on(session, watch, wait.run_id, after_wait=wait.id)


@command(runs)
def steer(
    session: Session,
    run_id: str,
    input: Annotated[str, typer.Argument(help="The message, or - to read standard input.")],
    request_id: RequestId = "",
    watch: WatchOption = False,
) -> None:
    """Give a message to a run that is working or waiting."""
    input, seen = read_text(input), _seen_so_far(session, run_id, watch)
    report(session, session.client.steer(run_id, input, request_id=request_id), f"{run_id}: has the message")
    carry_on(session, watch, run_id, after_sequence=seen)


@command(runs)
def send(
    session: Session, run_id: str, name: str, data: Data = None, request_id: RequestId = "", watch: WatchOption = False
) -> None:
    """Send a run an event. One that comes before its wait is kept for it."""
    value = None if data is None else json_argument("--data", read_text(data))
    seen = _seen_so_far(session, run_id, watch)
    session.client.send_event(run_id, name, value, request_id=request_id)
    report(session, {}, f"{run_id}: has the event {name}")
    carry_on(session, watch, run_id, after_sequence=seen)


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
    request_id: RequestId = "",
) -> None:
    """Run the same input again. Tools answer from the recording, and no write goes out."""
    request = pb.ReplayRunRequest(id=run_id, agent=agent, live_tools=live_tools, request_id=request_id)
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
    """Print a run as JSON, with its events, its attachments and, for an admin, its model requests."""
    write_json(session.client.call(session.client.orchestrator.ExportRun, pb.ExportRunRequest(id=run_id)))


@command(runs)
def request(
    session: Session,
    run_id: str,
    step: Annotated[str, typer.Argument(help="A model step's key. By default, the last.")] = "",
) -> None:
    """Print what a model was sent. For admins."""
    if not step:
        steps = [event.step for event in _export(session, run_id).events if event.HasField("model_started")]
        if not steps:
            raise Mistake("the run has made no model call")
        step = steps[-1]
        note(f"Model steps: {' '.join(dict.fromkeys(steps))}")
    asked = pb.GetModelRequestRequest(run_id=run_id, step=step)
    shown = session.client.call(session.client.orchestrator.GetModelRequest, asked)
    note(f"Step {shown.step}, to {shown.model}. {shown.note}".strip())
    report(session, shown, json.dumps(json.loads(shown.request_json), indent=2, ensure_ascii=False))


@command(runs)
def artifact(session: Session, run_id: str, name: str) -> None:
    """Print something that a run left, such as its report."""
    found = session.client.call(
        session.client.orchestrator.GetArtifact, pb.GetArtifactRequest(run_id=run_id, name=name)
    )
    report(session, found, found.text)


def _seen_so_far(session: Session, run_id: str, watch: bool) -> int:
    return len(_export(session, run_id).events) if watch or session.one_off else 0


def _export(session: Session, run_id: str) -> pb.ExportRunResponse:
    request = pb.ExportRunRequest(id=run_id, without_model_requests=True, without_attachments=True)
    return session.client.call(session.client.orchestrator.ExportRun, request)


def _steps(export: pb.ExportRunResponse) -> list[str]:
    return [line for event in export.events for line in describe(event).splitlines()]


def _write_facts(*shown: Run) -> None:
    rows = [[heading(path), *(cell(run, path) for run in shown)] for path in FACTS.split()]
    write_rows([row for row in rows if set(row[1:]) - {"", "0"}])
