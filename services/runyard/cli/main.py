"""The entry point. Only the module of the command being run is imported, so the help is instant."""

import gc
import importlib
import io
import signal
import sys
from typing import Annotated

import runyard.mesh  # noqa: F401  It sets environment defaults that libraries read as they load.

# Each command's module, and its line in the help.
COMMANDS = {
    "run": ("talk", "Run an agent and stream its answer."),
    "chat": ("talk", "Talk with an agent, turn by turn."),
    "serve": ("serve", "Serve the mesh, or some of its services."),
    "demo": ("demo", "Open the console on example agents, documents and runs."),
    "apply": ("agents", "Publish the agents and triggers in YAML files."),
    "agents": ("agents", "Draft, test, publish and roll out agents."),
    "cases": ("cases", "Keep runs as cases for tests, and export them."),
    "tests": ("cases", "List, show, compare and cancel tests of agents."),
    "triggers": ("agents", "List, fire and delete schedules and webhooks."),
    "runs": ("runs", "List, watch, answer, steer, cancel, replay and export runs."),
    "approvals": ("approvals", "List and decide what waits for a person."),
    "ingest": ("documents", "Add files and folders to a collection."),
    "search": ("documents", "Search documents."),
    "collections": ("documents", "List, share, sync and delete collections."),
    "documents": ("documents", "List and delete a collection's documents."),
    "reindex": ("documents", "Rebuild the vector index from the database."),
    "conversations": ("memories", "List, read, rename and delete conversations."),
    "memories": ("memories", "List, search, save and delete long-term memories."),
    "tasks": ("reports", "List the tasks that agents created."),
    "tools": ("reports", "List the tools, with their effects and health."),
    "usage": ("reports", "Show tokens and cost, and the quota left."),
    "audit": ("reports", "Search and export the audit log."),
    "keys": ("access", "Create, list and revoke API keys."),
    "connections": ("connections", "List, make and revoke sign-ins to other systems."),
    "users": ("access", "See who you are, and erase a user."),
    "doctor": ("doctor", "Check every store, peer, provider and tool."),
    "migrate": ("storage", "Bring the database's schema up to date."),
    "backup": ("storage", "Save the embedded data folder to one file."),
    "restore": ("storage", "Make a data folder from a backup."),
    "mark-restored": ("storage", "Say that the database came back from a disk snapshot."),
}


def _show_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"runyard {version('runyard')}")
        sys.exit()


def main(arguments: list[str] | None = None) -> None:
    arguments = sys.argv[1:] if arguments is None else arguments
    words = [word for last, word in zip(["", *arguments], arguments, strict=False) if last != "--config"]
    asked = next((word for word in words if not word.startswith("-") or word == "--help"), "")
    if asked == "serve" and "--help" not in words:
        # Before the imports, which take a while: a reload must not end a server that is starting.
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
    # Imports make much that lives for ever, and runs leave few cycles, so the collector need seldom look.
    gc.set_threshold(50_000, 10, 10)
    import typer

    from runyard.cli.command import ConfigOption, Exit, JsonOption, Session, new_group

    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    app = new_group("Runyard runs LLM agents. A run survives any crash and never repeats a side effect.")

    @app.callback()
    def before(
        context: typer.Context,
        config: ConfigOption = None,
        json: JsonOption = False,
        version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version.")] = False,
    ) -> None:
        context.obj = Session(config, json)

    if asked in COMMANDS:
        try:
            app.add_typer(importlib.import_module(f"runyard.cli.{COMMANDS[asked][0]}").commands)
        except KeyboardInterrupt:
            sys.exit(Exit.INTERRUPTED)
    else:
        for name, (_, summary) in COMMANDS.items():
            app.command(name, help=summary)(lambda: None)
    app(arguments, prog_name="runyard")
