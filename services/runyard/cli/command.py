"""What every command shares: `--config`, `--json`, a session, and one way to fail."""

import inspect
import sys
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from enum import IntEnum
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from runyard.cli.terminal import complain

if TYPE_CHECKING:
    from runyard.client import Client
    from runyard.kit.settings import Settings

MAX_INT = 2**31 - 1
# gRPC's limit on a message. The server's own limits are lower, and it names them.
MAX_REQUEST_BYTES = 64 * 2**20
ConfigOption = Annotated[Path | None, typer.Option("--config", metavar="FILE", help="By default, runyard.yaml.")]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON.")]
UserOption = Annotated[str, typer.Option("--user", help="Whose, for an admin or service key.")]
LimitOption = Annotated[int | None, typer.Option(min=1, max=MAX_INT, help="By default 50, or all with --json.")]
WatchOption = Annotated[bool, typer.Option("--watch", help="Then follow the run, and exit as it does.")]
YesOption = Annotated[bool, typer.Option("--yes", "-y", help="Do not ask first.")]


class Exit(IntEnum):
    OK = 0
    FAILED = 1
    MISTAKE = 2
    WAITING = 3
    UNREACHABLE = 4
    INTERRUPTED = 130


class Mistake(Exception):
    """The user can put this right. Each argument is one line of the message."""


@dataclass
class Session:
    config: Path | None = None
    json: bool = False
    # Whom the key acts for. Set it before the client is first used.
    user: str = ""
    # Set once the client turns out to talk to a mesh that ends with this command.
    one_off: bool = False
    cleanup: ExitStack = field(default_factory=ExitStack)

    @cached_property
    def settings(self) -> "Settings":
        from runyard.kit.settings import load_settings

        return load_settings(self.config)

    @cached_property
    def client(self) -> "Client":
        from runyard.cli.connect import connect

        return self.cleanup.enter_context(connect(self))


def new_group(summary: str = "", parent: typer.Typer | None = None, name: str = "") -> typer.Typer:
    group = typer.Typer(
        help=summary or None,
        add_completion=False,
        no_args_is_help=True,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
        context_settings={"max_content_width": 110},
    )
    if parent:
        parent.add_typer(group, name=name)

        @group.callback(invoke_without_command=True, no_args_is_help=False)
        def list_by_default(context: typer.Context, config: ConfigOption = None, json: JsonOption = False) -> None:
            session = _session(context, config, json)
            if context.invoked_subcommand is None:
                first = group.registered_commands[0]
                if first.name != "list" or not first.callback:
                    context.fail("Missing command.")
                _guarded(inspect.unwrap(first.callback), session, {})

    return group


def command(group: typer.Typer, name: str | None = None) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Registers a function whose first parameter is the session, and gives it the shared options."""

    def register(function: Callable[..., None]) -> Callable[..., None]:
        def invoke(context: typer.Context, config: ConfigOption = None, json: JsonOption = False, **own: Any) -> None:
            _guarded(function, _session(context, config, json), own)

        context, *shared, _ = inspect.signature(invoke).parameters.values()
        _, *own = inspect.signature(function).parameters.values()
        parameters = [parameter.replace(kind=parameter.KEYWORD_ONLY) for parameter in (context, *own, *shared)]
        vars(invoke).update(__signature__=inspect.Signature(parameters), __wrapped__=function)
        invoke.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        group.command(name or function.__name__, help=function.__doc__)(invoke)
        return function

    return register


def _session(context: typer.Context, config: Path | None, json: bool) -> Session:
    session: Session = context.obj
    session.config, session.json = config or session.config, json or session.json
    return session


def _guarded(function: Callable[..., None], session: Session, arguments: dict[str, Any]) -> None:
    try:
        with session.cleanup:
            function(session, **arguments)
    except Exception as error:
        if not (explained := explain(error)):
            raise
        code, lines = explained
        for line in lines:
            complain(line)
        raise typer.Exit(code) from None


def explain(error: Exception) -> tuple[Exit, list[str]] | None:
    """The exit code and message for any failure that is not a bug."""
    import grpc

    from runyard.client import RunyardError
    from runyard.kit.errors import Outage, StartupError

    match error:
        case grpc.RpcError():
            return explain(RunyardError.from_rpc(error))
        case RunyardError():
            faults = [f"{path}: {fault}" for path, fault in error.fields.items() if fault not in error.message]
            untold = error.retry_after and "retry in" not in error.message
            retry = f" Try again in {error.retry_after:.0f} s." if untold else ""
            mistaken = error.code in (grpc.StatusCode.INVALID_ARGUMENT, grpc.StatusCode.NOT_FOUND)
            code = Exit.UNREACHABLE if error.is_outage else Exit.MISTAKE if mistaken else Exit.FAILED
            return code, [f"{error.message} ({error.reason}){retry}", *faults]
        case Outage():
            return Exit.UNREACHABLE, [error.message]
        case Mistake() | StartupError():
            return Exit.MISTAKE, list(error.args)
        case UnicodeError():
            return Exit.MISTAKE, ["an argument or the input is not UTF-8 text"]
        case OSError() if not isinstance(error, BrokenPipeError):
            return Exit.MISTAKE, [f"{error.filename}: {error.strerror}" if error.filename else str(error)]
    return None


def json_argument(what: str, text: str) -> Any:
    from runyard.ext.text import parse_json

    try:
        return parse_json(text)
    except ValueError as error:
        raise Mistake(f"{what} must be JSON: {error}") from None


def read_text(argument: str) -> str:
    """The argument, or standard input if it is `-`."""
    if argument != "-":
        return argument
    return bounded(sys.stdin.buffer.read(MAX_REQUEST_BYTES), "the input", "input_bytes").decode("utf-8-sig")


def bounded(data: bytes, what: str, setting: str) -> bytes:
    if len(data) == MAX_REQUEST_BYTES:
        raise Mistake(f"{what} is {MAX_REQUEST_BYTES >> 20} MiB or more, far above limits.{setting}")
    return data


def pairs(option: str, values: list[str] | None) -> dict[str, str]:
    for value in values or []:
        if "=" not in value[1:]:
            raise Mistake(f"{option} takes NAME=VALUE, not {value!r}")
    return dict(value.split("=", 1) for value in values or [])
