"""`runyard runs list`, `rate` and `stats`."""

from collections.abc import Iterator
from datetime import UTC, datetime
from typing import Annotated, Literal

import typer
from google.protobuf.timestamp_pb2 import Timestamp

from runyard.cli.command import LimitOption, Mistake, Session, UserOption, command, new_group, pairs
from runyard.cli.durations import parse_duration
from runyard.cli.output import cell, report, table, write_json, write_rows
from runyard.cli.terminal import note, write
from runyard.kit.messages import timestamp
from runyard.v1 import orchestrator_pb2 as pb
from runyard.v1.run_pb2 import Rating, Run, RunPurpose, RunState

commands = new_group()

State = Literal["queued", "running", "waiting", "succeeded", "failed", "cancelled"]
Moment = Annotated[
    str, typer.Option(metavar="WHEN", help="Of a run's end: a date, a time, or an age such as 2h or 7d.")
]
INDEXING = "Older runs are still being indexed, so some may be missing."


def _moment(option: str, text: str) -> Timestamp | None:
    """A date alone is the start of that UTC day, as the statistics count. A time with no zone is local."""
    if not text:
        return None
    try:
        if "-" not in text:
            return timestamp((datetime.now(UTC) - parse_duration(text)).timestamp())
        moment = datetime.fromisoformat(text.strip())
        return timestamp((moment if ":" in text else moment.replace(tzinfo=UTC)).timestamp())
    except (ValueError, OverflowError):
        raise Mistake(
            f"{option}: {text[:40]!r} is not a date such as 2026-12-31, a time, or an age such as 2h"
        ) from None


def _named(choice: str | None) -> str:
    return (choice or "unspecified").upper()


@command(commands, "list")
def list_runs(
    session: Session,
    query: Annotated[str, typer.Argument(help="Text in the input, the start of an id, or NAME@3.")] = "",
    agent: Annotated[str, typer.Option(help="NAME, or NAME@3 for one version.")] = "",
    state: State | None = None,
    reason: Annotated[str, typer.Option(help="Why they ended, such as TIME_LIMIT.")] = "",
    rating: Literal["good", "bad"] | None = None,
    label: Annotated[list[str] | None, typer.Option(metavar="KEY=VALUE", help="Repeatable.")] = None,
    trigger: str = "",
    purpose: Literal["ordinary", "replay", "test"] | None = None,
    since: Moment = "",
    until: Moment = "",
    conversation: str = "",
    user: UserOption = "",
    limit: LimitOption = None,
) -> None:
    """List runs, newest first."""
    name, at, version = agent.partition("@")
    if at and not (version.isdecimal() and len(version) < 10):
        raise Mistake("--agent takes NAME, or NAME@3 with a version's number")
    request = pb.ListRunsRequest(
        query=query,
        agent=name,
        agent_version=int(version) if at else None,
        state=RunState.Value(f"RUN_STATE_{_named(state)}"),
        reason=reason,
        rating=Rating.Value(f"RATING_{_named(rating)}"),
        labels=pairs("--label", label),
        trigger=trigger,
        purpose=RunPurpose.Value(f"RUN_PURPOSE_{_named(purpose)}"),
        since=_moment("--since", since),
        until=_moment("--until", until),
        conversation_id=conversation,
        user=user,
    )

    def found() -> Iterator[Run]:
        for number, page in enumerate(session.client.pages(session.client.orchestrator.ListRuns, request)):
            if page.indexing and not number:
                note(INDEXING)
            yield from page.runs

    table(session, found(), "id state error.reason agent user create_time usage.cost_usd input", limit)


@command(commands)
def rate(
    session: Session,
    run_id: str,
    rating: Literal["good", "bad", "none"],
    comment: Annotated[str, typer.Option(help="Why.")] = "",
) -> None:
    """Rate a run that has ended, or take its rating back."""
    run = session.client.rate(run_id, None if rating == "none" else rating, comment)
    report(session, run, f"{run.id}: {cell(run, 'rating') or 'not rated'}")


@command(commands)
def stats(session: Session, agent: str = "", since: Moment = "") -> None:
    """Show how each version has done, and why runs failed. By default, over 30 days."""
    request = pb.GetRunStatsRequest(agent=agent, since=_moment("--since", since))
    found = session.client.call(session.client.orchestrator.GetRunStats, request)
    if found.indexing:
        note(INDEXING)
    if session.json:
        write_json(found)
        return
    rows = [["AGENT", "VERSION", "RUNS", "SUCCEEDED", "GOOD", "BAD", "COST USD", "MEAN TIME"]]
    for each in found.versions:
        count = each.succeeded + each.failed + each.cancelled
        tallies = map(str, (count, f"{each.succeeded / count:.1%}", each.rated_good, each.rated_bad))
        mean = f"{each.active_seconds / count:.1f} s"
        rows.append([each.agent, cell(each, "agent_version"), *tallies, cell(each, "cost_usd"), mean])
    write_rows(rows)
    if found.failures:
        write("\nFailures:")
        table(session, found.failures, "agent agent_version runs reason")
