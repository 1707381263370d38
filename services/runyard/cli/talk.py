"""`runyard run` and `runyard chat`."""

import importlib
import mimetypes
import os
import sys
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import typer

from runyard.cli.command import (
    MAX_INT,
    MAX_REQUEST_BYTES,
    Exit,
    Mistake,
    Session,
    UserOption,
    bounded,
    command,
    new_group,
    pairs,
    read_text,
)
from runyard.cli.durations import parse_duration
from runyard.cli.follow import LEAVING, Follower, exit_code
from runyard.cli.output import write_json
from runyard.cli.terminal import complain, interactive, note, write
from runyard.client import RunyardError
from runyard.v1.agent_pb2 import ContextOptions, Limits
from runyard.v1.message_pb2 import Attachment
from runyard.v1.run_pb2 import Run, RunOptions

commands = new_group()

Agent = Annotated[str, typer.Option("--agent", "-a", help="NAME[@3|@draft|@drafts]. By default, assistant.")]
Conversation = Annotated[str, typer.Option("--conversation", help="An id of your choice, to start or go on with.")]
Collections = Annotated[list[str] | None, typer.Option("--collection", "-c", help="Search it first. Repeatable.")]
Models = Annotated[list[str] | None, typer.Option("--model", "-m", help="Repeat it for failover.")]
Tools = Annotated[list[str] | None, typer.Option("--tool", "-t", help="Offer only these. Repeatable.")]
Vars = Annotated[list[str] | None, typer.Option("--var", metavar="NAME=VALUE", help="For tools' `bind`.")]
Credentials = Annotated[
    list[str] | None,
    typer.Option("--credential", metavar="NAME=VARIABLE", help="Give tools the token in that environment variable."),
]
UseMemory = Annotated[bool | None, typer.Option("--memory/--no-memory", help="Use long-term memory.")]
RedactPii = Annotated[bool, typer.Option("--redact-pii", help="Keep personal data from the model.")]


@command(commands)
def run(
    session: Session,
    input: Annotated[str, typer.Argument(help="What to ask, or - to read standard input.")],
    agent: Agent = "",
    conversation: Conversation = "",
    collection: Collections = None,
    model: Models = None,
    tool: Tools = None,
    no_tools: Annotated[bool, typer.Option("--no-tools", help="Offer no tool.")] = False,
    attach: Annotated[list[Path] | None, typer.Option(metavar="FILE", help="An image or PDF. Repeatable.")] = None,
    var: Vars = None,
    credential: Credentials = None,
    label: Annotated[list[str] | None, typer.Option(metavar="KEY=VALUE", help="To find it by. Repeatable.")] = None,
    max_steps: Annotated[int | None, typer.Option(min=1, max=MAX_INT, help="Model calls by one agent.")] = None,
    max_tool_calls: Annotated[int | None, typer.Option(min=0, max=MAX_INT, help="Tool calls in all.")] = None,
    max_tokens: Annotated[int | None, typer.Option(min=1, max=MAX_INT, help="Tokens in all.")] = None,
    max_cost: Annotated[float | None, typer.Option(help="In US dollars.")] = None,
    timeout: Annotated[str, typer.Option(help="Such as 30s or 10m, not counting waits.")] = "",
    memory: UseMemory = None,
    redact_pii: RedactPii = False,
    request_id: Annotated[str, typer.Option(help="The same id again gives the same run.")] = "",
    user: UserOption = "",
    stream: Annotated[bool, typer.Option("--stream", help="Stream text even into a pipe.")] = False,
    events: Annotated[bool, typer.Option("--events", help="Print every event as a line of JSON.")] = False,
) -> None:
    """Run an agent: stream its answer, then list its sources. Type a line to steer it. Ctrl-C cancels the run."""
    limits = Limits(
        max_steps=max_steps, max_tool_calls=max_tool_calls, max_total_tokens=max_tokens, max_cost_usd=max_cost
    )
    if timeout:
        try:
            limits.timeout.FromTimedelta(parse_duration(timeout))
        except ValueError as error:
            raise Mistake(f"--timeout: {error}") from None
    context = ContextOptions(collections=collection, use_memory=memory)
    options = RunOptions(
        models=model, tools=tool, no_tools=no_tools, limits=limits, context=context, redact_pii=redact_pii
    )
    input = read_text(input)
    attachments, variables = [_attachment(path) for path in attach or []], pairs("--var", var)
    session.user, tokens = user, _tokens(credential)
    started = session.client.start(
        input,
        agent=agent,
        conversation_id=conversation,
        request_id=request_id,
        options=options,
        attachments=attachments,
        vars=variables,
        credentials=tokens,
        labels=pairs("--label", label),
    )
    ended = see_through(session, Follower(session, stream=stream, events=events, steering=True), started)
    if session.json and not events:
        write_json(ended)
    raise typer.Exit(exit_code(ended))


@command(commands)
def chat(
    session: Session,
    agent: Agent = "",
    conversation: Conversation = "",
    collection: Collections = None,
    model: Models = None,
    tool: Tools = None,
    var: Vars = None,
    credential: Credentials = None,
    memory: UseMemory = None,
    redact_pii: RedactPii = False,
    user: UserOption = "",
) -> None:
    """Talk with an agent, one line a turn. Ctrl-C stops an answer; Ctrl-D or /exit leaves."""
    context = ContextOptions(collections=collection, use_memory=memory)
    options = RunOptions(models=model, tools=tool, context=context, redact_pii=redact_pii)
    session.user, variables, tokens = user, pairs("--var", var), _tokens(credential)
    client, follower, worst = session.client, Follower(session, steering=True), Exit.OK
    if interactive():
        with suppress(ImportError):
            importlib.import_module("readline")  # It gives input() editing and history.
        note("A line typed while the agent works reaches it at once. Ctrl-C stops an answer. Ctrl-D or /exit leaves.")
    while worst != Exit.WAITING and (line := _next_line(follower.unsent)) not in (None, *LEAVING):
        if not line:
            continue
        try:
            started = client.start(
                line, agent=agent, conversation_id=conversation, options=options, vars=variables, credentials=tokens
            )
            conversation = started.conversation_id
            ended = see_through(session, follower, started)
        except (KeyboardInterrupt, RunyardError) as error:
            if not (interactive() and conversation):
                raise
            if isinstance(error, RunyardError):
                complain(error.message)
            continue
        if session.json:
            write_json(ended, indent=None)
        if not interactive() or exit_code(ended) == Exit.WAITING:
            worst = max(worst, exit_code(ended))
    if conversation:
        note(f"To go on later, add --conversation {conversation}")
    raise typer.Exit(worst)


def see_through(session: Session, follower: Follower, started: Run) -> Run:
    """Follows a run that this command started, so Ctrl-C cancels it."""
    try:
        return follower.follow(started)
    except KeyboardInterrupt:
        note(f"\nCancelling run {started.id}.", "yellow")
        session.client.cancel(started.id)
        raise


def _next_line(unsent: list[str]) -> str | None:
    if unsent:
        write(f"\n> {unsent[0]}")
        return unsent.pop(0)
    prompted = interactive() and sys.stdout.isatty()
    try:
        return input("\n> " if prompted else "").removeprefix("\ufeff").strip()
    except EOFError:
        if prompted:
            write()
        return None


def _tokens(options: list[str] | None) -> dict[str, str]:
    """From the environment, since others can see a command line. No error quotes it, in case it is a token."""
    tokens = {
        name: os.environ.get(variable, "") for name, _, variable in (each.partition("=") for each in options or [])
    }
    if not all(tokens.values()):
        raise Mistake("--credential takes NAME=VARIABLE: the name of an environment variable that holds the token")
    return tokens


def _attachment(path: Path) -> Attachment:
    with path.open("rb") as file:
        data = bounded(file.read(MAX_REQUEST_BYTES), str(path), "attachment_bytes")
    mimetypes.add_type("image/webp", ".webp")
    return Attachment(name=path.name, media_type=mimetypes.guess_type(path)[0] or "application/octet-stream", data=data)
