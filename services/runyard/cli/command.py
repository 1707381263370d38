"""What every command shares: `--config`, `--json`, a session, and one way to fail."""

import inspect
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from enum import IntEnum
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

if TYPE_CHECKING:
    from runyard.kit.settings import Settings

ConfigOption = Annotated[Path | None, typer.Option("--config", metavar="FILE", help="By default, runyard.yaml.")]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON.")]


class Exit(IntEnum):
    OK = 0
    FAILED = 1
    MISTAKE = 2
    WAITING = 3
    UNREACHABLE = 4
    INTERRUPTED = 130


@dataclass
class Session:
    config: Path | None = None
    json: bool = False
    cleanup: ExitStack = field(default_factory=ExitStack)

    @cached_property
    def settings(self) -> "Settings":
        from runyard.kit.settings import load_settings

        return load_settings(self.config)


def new_group(summary: str = "") -> typer.Typer:
    return typer.Typer(
        help=summary or None,
        add_completion=False,
        no_args_is_help=True,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
        context_settings={"max_content_width": 110},
    )


def command(group: typer.Typer, name: str | None = None) -> Callable[[Callable[..., None]], Callable[..., None]]:
    def register(function: Callable[..., None]) -> Callable[..., None]:
        def invoke(context: typer.Context, config: ConfigOption = None, json: JsonOption = False, **own: Any) -> None:
            from runyard.kit.errors import StartupError

            session: Session = context.obj
            session.config, session.json = config or session.config, json or session.json
            try:
                with session.cleanup:
                    function(session, **own)
            except StartupError as error:
                typer.echo(f"error: {error}", err=True)
                raise typer.Exit(Exit.MISTAKE) from None

        context, *shared, _ = inspect.signature(invoke).parameters.values()
        _, *own = inspect.signature(function).parameters.values()
        parameters = [parameter.replace(kind=parameter.KEYWORD_ONLY) for parameter in (context, *own, *shared)]
        invoke.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        invoke.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        group.command(name or function.__name__, help=function.__doc__)(invoke)
        return function

    return register
