"""`runyard apply`, `runyard agents` and `runyard triggers`."""

import difflib
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

import grpc
import typer

from runyard.cli import agent_tests
from runyard.cli.agent_files import AgentFiles, to_yaml
from runyard.cli.case_files import CaseFile
from runyard.cli.command import MAX_INT, Exit, LimitOption, Mistake, Session, command, new_group
from runyard.cli.follow import Follower, exit_code
from runyard.cli.output import every, report, table
from runyard.cli.terminal import note
from runyard.client import RunyardError
from runyard.v1 import agents_pb2 as pb
from runyard.v1.agent_pb2 import Agent
from runyard.v1.cases_pb2 import TEST_STATE_PASSED, StartTestRequest
from runyard.v1.run_pb2 import Run

commands = new_group()
agents = new_group("Draft, test, publish and roll out agents.", commands, "agents")
triggers = new_group("List, fire and delete triggers. `runyard apply` sets them.", commands, "triggers")

FILE_OPTION = typer.Option("--file", "-f", help="A YAML file, a folder of them, or -. Repeatable.")
Files = Annotated[list[Path], FILE_OPTION]
Reference = Annotated[str, typer.Argument(help="NAME, NAME@3 or NAME@draft.")]
Notes = Annotated[str, typer.Option(help="Kept with the new version.")]
Percent = Annotated[int | None, typer.Option(min=0, max=100, help="Roll out to this share of new conversations.")]
Etag = Annotated[str, typer.Option(help="From `agents show`. Refuse if the agent was edited since.")]


@command(commands)
def apply(session: Session, file: Files, notes: Notes = "", percent: Percent = None) -> None:
    """Publish agents and set triggers, all or nothing. An unchanged agent gets no new version."""
    files = AgentFiles(file)
    files.request.MergeFrom(pb.ApplyRequest(notes=notes, percent=percent))
    with _faults_located(files):
        reply = session.client.call(session.client.agents.Apply, files.request)
    lines = []
    for applied in reply.applied:
        name = f"{applied.name}@{applied.version}" if applied.version else applied.name
        lines.append(f"{applied.kind} {name}: {'applied' if applied.changed else 'unchanged'}")
        if applied.HasField("rollout") or (percent is not None and applied.version):
            lines.append(f"  {_sharing(applied.name, applied.rollout, applied.version)}")
        if applied.secret:
            lines.append(f"  Its signing secret, shown this once: {applied.secret}")
    report(session, reply, "\n".join(lines))
    _warn(reply.warnings, files)


def _warn(warnings: Iterable[pb.Problem], files: AgentFiles | None = None) -> None:
    for warning in warnings:
        plain = ": ".join(filter(None, [warning.field, warning.message]))
        for line in files.locate({warning.field: warning.message}) if files else [plain]:
            note(line, "yellow")


@command(agents, "list")
def list_agents(
    session: Session,
    query: Annotated[str, typer.Argument(help="Text in the name or description.")] = "",
    archived: Annotated[bool, typer.Option("--archived", help="Archived ones too.")] = False,
    limit: LimitOption = None,
) -> None:
    """List or search agents."""
    found = every(session, session.client.agents.ListAgents, pb.ListAgentsRequest(query=query, show_archived=archived))
    table(session, found, "name published.version draft builtin archived published.description", limit)


@command(agents)
def show(session: Session, name: Reference) -> None:
    """Print an agent as a file that `apply` reads."""
    entry, agent = _get(session, name)
    state = f"version {agent.version}" if agent.version else "built in" if entry.builtin else "draft"
    comment = f"# {state}, etag {entry.etag}" if entry.etag else f"# {state}"
    report(session, entry, "\n".join([comment, to_yaml(agent).removesuffix("\n")]))


@command(agents)
def draft(
    session: Session,
    file: Files,
    etag: Etag = "",
    replace: Annotated[bool, typer.Option("--replace", help="Overwrite a draft, whoever wrote it.")] = False,
) -> None:
    """Save an agent as a draft, which only NAME@draft runs."""
    files = AgentFiles(file)
    if len(files.request.agents) != 1 or files.request.triggers:
        raise Mistake("a draft is one agent; use `runyard apply` for several, or for triggers")
    [agent] = files.request.agents
    if not etag:
        current = _find(session, agent.name)
        if current.HasField("draft") and current.draft != agent and not replace:
            raise Mistake(f"{agent.name} has a draft, which may be someone else's; add --etag or --replace")
        etag = current.etag
    with _faults_located(files):
        entry = session.client.call(session.client.agents.SaveDraft, pb.SaveDraftRequest(agent=agent, etag=etag))
    report(session, entry, f"Saved {entry.name}@draft, etag {entry.etag}")


@command(agents)
def validate(
    session: Session,
    name: Annotated[str, typer.Argument(help="NAME, NAME@3 or NAME@draft, if no file is given.")] = "",
    file: Annotated[list[Path] | None, FILE_OPTION] = None,
) -> None:
    """Check agents as publishing would, and change nothing."""
    if bool(name) == bool(file):
        raise Mistake("name an agent, or give -f FILE")
    if file:
        files = AgentFiles(file)
        files.request.validate_only = True
        with _faults_located(files):
            _warn(session.client.call(session.client.agents.Apply, files.request).warnings, files)
    else:
        request = pb.ValidateAgentRequest(agent=_get(session, name)[1])
        reply = session.client.call(session.client.agents.ValidateAgent, request)
        _warn(reply.warnings)
        if problems := reply.problems:
            raise Mistake(*(f"{name}: {problem.field}: {problem.message}" for problem in problems))
    report(session, {"problems": []}, "No problem found.")


@command(agents)
def publish(session: Session, name: str, notes: Notes = "", etag: Etag = "", percent: Percent = None) -> None:
    """Publish an agent's draft as its next version."""
    request = pb.PublishAgentRequest(name=name, notes=notes, etag=etag or _find(session, name).etag, percent=percent)
    version = session.client.call(session.client.agents.PublishAgent, request)
    report(session, version, f"Published {name}@{version.agent.version}")
    if percent is not None:
        note(_sharing(name, _find(session, name).rollout, version.agent.version))
    _warn(version.warnings)


@command(agents, "delete-draft")
def delete_draft(session: Session, name: str, etag: Etag = "") -> None:
    """Drop an agent's draft. Its published versions stay."""
    request = pb.DeleteDraftRequest(name=name, etag=etag or _find(session, name).etag)
    report(session, session.client.call(session.client.agents.DeleteDraft, request), f"Deleted {name}@draft")


@command(agents)
def archive(
    session: Session, name: str, restore: Annotated[bool, typer.Option("--restore", help="Bring it back.")] = False
) -> None:
    """Stop new runs of an agent, and keep its history."""
    entry = session.client.call(session.client.agents.ArchiveAgent, pb.ArchiveAgentRequest(name=name, restore=restore))
    report(session, entry, f"{'Restored' if restore else 'Archived'} {name}")
    _warn(entry.warnings)


@command(agents)
def duplicate(session: Session, name: Reference, new_name: str) -> None:
    """Copy an agent into a new agent's draft."""
    request = pb.DuplicateAgentRequest(name=name, new_name=new_name)
    report(session, session.client.call(session.client.agents.DuplicateAgent, request), f"Saved {new_name}@draft")


@command(agents)
def history(session: Session, name: str, limit: LimitOption = None) -> None:
    """List an agent's versions, newest first."""
    found = every(session, session.client.agents.ListAgentVersions, pb.ListAgentVersionsRequest(name=name))
    table(session, found, "agent.version create_time author notes", limit)


@command(agents)
def rollback(
    session: Session, name: str, version: Annotated[int, typer.Argument(min=1, max=MAX_INT)], notes: Notes = ""
) -> None:
    """Publish an earlier version again, as the newest."""
    request = pb.RollBackAgentRequest(name=name, version=version, notes=notes)
    newest = session.client.call(session.client.agents.RollBackAgent, request)
    outcome = "Nothing changed: the newest is" if newest.unchanged else "Published"
    report(session, newest, f"{outcome} {name}@{newest.agent.version}, the same as {name}@{version}")
    _warn(newest.warnings)


@command(agents)
def diff(session: Session, before: Reference, after: Reference) -> None:
    """Compare two versions, field by field."""
    reply = session.client.call(session.client.agents.DiffAgents, pb.DiffAgentsRequest(before=before, after=after))
    lines = []
    for change in reply.changes:
        changed = difflib.unified_diff(change.before.splitlines(), change.after.splitlines(), lineterm="")
        lines += [f"{change.field}:", *(f"  {line}" for line in list(changed)[3:])]
    report(session, reply, "\n".join(lines) or "They are the same.")


@command(agents)
def test(
    session: Session,
    names: Annotated[list[str], typer.Argument(help="NAME, NAME@3 or NAME@draft.")],
    cases: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="JSON Lines, or -. By default, the agent's examples and kept cases."),
    ] = None,
    baseline: Annotated[str, typer.Option(metavar="AGENT", help="Compare with this agent or version.")] = "",
    junit: Annotated[
        Path | None, typer.Option(metavar="FILE", dir_okay=False, help="Write a JUnit report here.")
    ] = None,
    repeats: Annotated[int, typer.Option(min=1, max=100, help="Runs of each case.")] = 1,
    parallel: Annotated[int, typer.Option(min=1, max=64, help="Runs at a time.")] = 4,
    judge_model: Annotated[str, typer.Option(help="By default the alias `judge`, or else `default`.")] = "",
) -> None:
    """Run agents on cases with writes held back. Exits with 1 on any miss or, with a baseline, on a regression."""
    file, outcomes = CaseFile(cases) if cases else None, []
    request = StartTestRequest(
        cases=file.cases if file else [], repeats=repeats, parallel=parallel, judge_model=judge_model
    )
    request.baseline = baseline and _runnable(session, baseline)
    for name in names:
        request.agent = _runnable(session, name)
        try:
            ended = agent_tests.run_test(session, request)
        except RunyardError as error:
            if file and any(path.startswith("cases[") for path in error.fields):
                raise Mistake(*file.locate(error.fields)) from None
            raise
        outcomes.append(agent_tests.outcome_of(session, name, ended, lines=file.lines if file else ()))
        agent_tests.show(session, outcomes[-1])
    if session.json:
        agent_tests.write_results(outcomes)
    if junit:
        agent_tests.write_junit(junit, outcomes)
    raise typer.Exit(Exit.OK if all(each.test.state == TEST_STATE_PASSED for each in outcomes) else Exit.FAILED)


@command(agents)
def rollout(
    session: Session,
    name: str,
    percent: Annotated[int | None, typer.Option(min=0, max=100, help="The share of new conversations.")] = None,
    finish: Annotated[bool, typer.Option("--finish", help="Give the new version to every conversation.")] = False,
    undo: Annotated[bool, typer.Option("--undo", help="Give the stable version to every conversation.")] = False,
    etag: Etag = "",
) -> None:
    """Show, change or end the rollout that `apply --percent` began."""
    client, given = session.client, {"percent": percent, "finish": finish or None, "undo": undo or None}
    action: dict[str, Any] = {field: value for field, value in given.items() if value is not None}
    if len(action) > 1:
        raise Mistake("give one of --percent, --finish and --undo")
    if action:
        request = pb.RollOutAgentRequest(name=name, etag=etag, **action)
        entry = client.call(client.agents.RollOutAgent, request)
    else:
        entry = client.call(client.agents.GetAgent, pb.GetAgentRequest(name=name))
    report(session, entry, _sharing(entry.name, entry.rollout, entry.published.version))


def _sharing(name: str, rollout: pb.Rollout, newest: int = 0) -> str:
    if not rollout.stable_version:
        return f"Every conversation gets {name}@{newest}." if newest else f"{name} has no published version."
    return (
        f"{rollout.percent}% of new conversations get {name}@{rollout.version}, and the rest "
        f"{name}@{rollout.stable_version}. Each keeps its own until `agents rollout {name} --finish` or `--undo`."
    )


@command(triggers, "list")
def list_triggers(session: Session, limit: LimitOption = None) -> None:
    """List schedules and webhooks."""
    found = every(session, session.client.agents.ListTriggers, pb.ListTriggersRequest())
    when = "trigger.schedule.cron trigger.schedule.timezone trigger.webhook next_time"
    table(session, found, f"trigger.name trigger.agent {when} last_run_id last_problem", limit)


@command(triggers)
def fire(
    session: Session,
    name: str,
    body: Annotated[str, typer.Option(help="Stands for a webhook's body.")] = "",
    watch: Annotated[bool, typer.Option("--watch", help="Then follow the run, and exit as it does.")] = False,
) -> None:
    """Start a trigger's run now, as its user. Its schedule does not move."""
    request = pb.RunTriggerRequest(name=name, body=body)
    reply = session.client.call(session.client.agents.RunTrigger, request)
    if not reply.run_id:
        raise Mistake(f"{name} was skipped, because its last run is unfinished")
    report(session, reply, reply.run_id)
    # With no server, the run goes on only while this command does.
    if watch or session.one_off:
        run = Follower(session).follow(Run(id=reply.run_id))
        raise typer.Exit(exit_code(run) if watch else Exit.OK)


@command(triggers)
def renew(session: Session, name: str) -> None:
    """Give a webhook a new signing secret, and print it. The old one stops working at once."""
    applied = session.client.call(session.client.agents.RenewTriggerSecret, pb.RenewTriggerSecretRequest(name=name))
    report(session, applied, applied.secret)


@command(triggers)
def delete(session: Session, name: str) -> None:
    """Delete a trigger. Runs that it started go on."""
    reply = session.client.call(session.client.agents.DeleteTrigger, pb.DeleteTriggerRequest(name=name))
    report(session, reply, f"Deleted {name}")


def _get(session: Session, reference: str) -> tuple[pb.AgentEntry, Agent]:
    name = re.sub("@drafts?$", "", reference)
    entry = session.client.call(session.client.agents.GetAgent, pb.GetAgentRequest(name=name))
    wants_draft = reference.endswith("@draft") or (name != reference and entry.HasField("draft"))
    if not wants_draft and entry.HasField("published"):
        return entry, entry.published
    if not entry.HasField("draft"):
        raise Mistake(f"{name} has no draft")
    return entry, entry.draft


def _runnable(session: Session, reference: str) -> str:
    """The bare name of an agent that has only a draft means that draft."""
    if "@" in reference:
        return reference
    entry, _ = _get(session, reference)
    return reference if entry.HasField("published") else f"{reference}@draft"


def _find(session: Session, name: str) -> pb.AgentEntry:
    """An empty entry if there is no such agent."""
    try:
        return session.client.call(session.client.agents.GetAgent, pb.GetAgentRequest(name=name))
    except RunyardError as error:
        if error.code not in (grpc.StatusCode.NOT_FOUND, grpc.StatusCode.INVALID_ARGUMENT):
            raise
        return pb.AgentEntry()


@contextmanager
def _faults_located(files: AgentFiles) -> Iterator[None]:
    try:
        yield
    except RunyardError as error:
        if not error.fields:
            raise
        faults = {re.sub(r"^agent\b", "agents[0]", path): fault for path, fault in error.fields.items()}
        raise Mistake(*files.locate(faults)) from None
