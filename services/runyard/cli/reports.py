"""`runyard tasks`, `tools`, `usage` and `audit`."""

from datetime import datetime
from typing import Annotated

import typer

from runyard.cli.command import LimitOption, Session, UserOption, command, new_group
from runyard.cli.output import cell, every, table, write_json, write_rows
from runyard.cli.terminal import one_line, write
from runyard.v1 import admin_pb2, router_pb2, tool_pb2

commands = new_group()
Day = Annotated[str, typer.Option(metavar="YYYY-MM-DD", help="In UTC, and included.")]
Moment = Annotated[
    datetime | None,
    typer.Option(formats=["%Y-%m-%d", "%Y-%m-%dT%H:%M:%S", "%Y-%m-%dT%H:%M:%S%z"], metavar="TIME", help="ISO 8601."),
]


@command(commands)
def tasks(session: Session, user: UserOption = "", limit: LimitOption = None) -> None:
    """List the tasks that agents made with `task_create`."""
    found = every(session, session.client.tool.ListTasks, tool_pb2.ListTasksRequest(user=user))
    table(session, found, "id user run_id create_time title", limit)


@command(commands)
def tools(session: Session) -> None:
    """List the tools, with their effects and health."""
    reply = session.client.call(session.client.tool.ListTools, tool_pb2.ListToolsRequest(with_status=True))
    if session.json:
        write_json(reply)
        return
    problems = {status.name: status.problem for status in reply.statuses if not status.healthy}
    rows = [["NAME", "EFFECT", "APPROVAL", "HEALTHY", "DESCRIPTION"]]
    for tool in reply.tools:
        health, text = "no" if tool.name in problems else "yes", problems.pop(tool.name, tool.description)
        rows.append([tool.name, cell(tool, "effect"), cell(tool, "approval"), health, one_line(text, 70)])
    write_rows([*rows, *([name, "", "", "no", one_line(problem, 70)] for name, problem in problems.items())])


@command(commands)
def usage(
    session: Session, first_day: Day = "", last_day: Day = "", user: UserOption = "", limit: LimitOption = None
) -> None:
    """Show calls, tokens and cost by day, user, agent and model. By default, for the last 30 days."""
    request = router_pb2.GetUsageRequest(first_day=first_day, last_day=last_day, user=user)
    pages = list(session.client.pages(session.client.router.GetUsage, request))
    totals, quotas = [total for page in pages for total in page.totals], list(pages[0].quotas)
    if session.json:
        write_json({"totals": totals[:limit], "quotas": quotas})
        return
    table(session, totals, "day user agent model calls usage.input_tokens usage.output_tokens usage.cost_usd", limit)
    known = sum(total.usage.cost_usd for total in totals)
    cost = f"${known:.4f}"
    if any(total.usage.unpriced for total in totals):
        cost = f"at least {cost}" if known else "cost unknown"
    write(f"\nIn all: {sum(total.calls for total in totals)} calls, {cost}")
    for quota in quotas:
        write(f"{quota.name}: {cell(quota, 'used')} of {cell(quota, 'limit')} used today")


@command(commands)
def audit(
    session: Session,
    query: Annotated[str, typer.Argument(help="Text in the actor, action, target or details.")] = "",
    actor: str = "",
    action: Annotated[str, typer.Option(help="Matches the start, such as `agent.`.")] = "",
    since: Moment = None,
    until: Moment = None,
    limit: LimitOption = None,
) -> None:
    """Search the audit log, newest first. With --json, export all that matches. A time with no zone is local."""
    request = admin_pb2.ListAuditEventsRequest(query=query, actor=actor, action=action)
    for bound, moment in ((request.since, since), (request.until, until)):
        if moment:
            bound.FromDatetime(moment.astimezone())
    found = every(session, session.client.admin.ListAuditEvents, request)
    table(session, found, "time actor action target details_json", limit)
