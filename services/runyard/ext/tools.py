"""Tools: what a model may ask Runyard to do."""

import asyncio
import contextvars
import inspect
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Generic, Literal, ParamSpec, TypedDict, TypeVar, Unpack, get_type_hints, overload

import docstring_parser
from pydantic import ConfigDict, Field, ValidationError, create_model

from runyard.v1.message_pb2 import Hit

P = ParamSpec("P")
R = TypeVar("R")
EffectName = Literal["read", "idempotent", "write"]
ApproverName = Literal["none", "owner", "reviewer"]

# Runs a function that is not async. The tool service gives its own threads, which callers share fairly.
on_a_thread = contextvars.ContextVar[Callable[[Callable[[], Any]], Awaitable[Any]]](
    "on_a_thread", default=asyncio.to_thread
)


class ToolError(Exception):
    """The call failed and changed nothing. The model reads the message."""


class OutcomeUnknown(Exception):
    """The call may have taken effect. Any exception but ToolError counts as this, with its message withheld."""


@dataclass(frozen=True, kw_only=True)
class ToolContext:
    tenant: str
    user: str
    run_id: str
    # The same for every attempt at one call: use it as the idempotency key.
    call_id: str
    vars: Mapping[str, str]


@dataclass(frozen=True)
class ToolOutput:
    """A result together with what it can be cited from."""

    text: str
    sources: Sequence[Hit] = ()


@dataclass(frozen=True, kw_only=True)
class Tool:
    name: str
    description: str
    input_schema: Mapping[str, Any]
    # Takes checked arguments and a ToolContext. Gives text, a ToolOutput, or anything that can be written as JSON.
    run: Callable[[dict[str, Any], Any], Awaitable[object]]
    effect: EffectName = "write"
    # By default nobody approves a read, and the run's owner approves the rest.
    approval: ApproverName | None = None
    approval_when: str = ""
    timeout_seconds: float | None = None
    # Arguments that Runyard sets to `user`, `tenant` or `vars.NAME`, and hides from the model.
    bind: Mapping[str, str] = field(default_factory=dict)
    # `*` means all.
    tenants: Sequence[str] = ("default",)
    # The argument that holds a URL, which needs no approval if the user or a search gave it, or its host is trusted.
    url_argument: str = ""
    trusted_hosts: Sequence[str] = ()


@dataclass(frozen=True, kw_only=True)
class FunctionTool(Tool, Generic[P, R]):
    """What `@tool` makes. Calling it calls the function, as if it had not been decorated."""

    function: Callable[P, R]

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        return self.function(*args, **kwargs)

    @property
    def __wrapped__(self) -> Callable[P, R]:
        return self.function


class ToolOptions(TypedDict, total=False):
    effect: EffectName
    approval: ApproverName
    approval_when: str
    timeout_seconds: float
    bind: Mapping[str, str]
    tenants: Sequence[str]
    url_argument: str
    trusted_hosts: Sequence[str]


@overload
def tool(function: Callable[P, R], /) -> FunctionTool[P, R]: ...
@overload
def tool(
    *, name: str = "", description: str = "", **options: Unpack[ToolOptions]
) -> Callable[[Callable[P, R]], FunctionTool[P, R]]: ...
def tool(bare: Any = None, /, *, name: str = "", description: str = "", **options: Unpack[ToolOptions]) -> Any:
    """Makes a tool of a function, sync or async, described by its annotations and its docstring.

    A parameter annotated as ToolContext is given the call's context, and is hidden from the model.
    """

    def decorate(function: Callable[..., Any]) -> Tool:
        docstring = docstring_parser.parse(inspect.getdoc(function) or "")
        notes = {parameter.arg_name: parameter.description for parameter in docstring.params}
        hints = get_type_hints(function, include_extras=True)
        fields: dict[str, Any] = {}
        contexts = []
        for key, parameter in inspect.signature(function).parameters.items():
            if key not in hints or parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
                raise TypeError(f"tool {function.__name__}: {key!r} must be a named parameter with a type annotation")
            if ToolContext in getattr(hints[key], "__mro__", ()):
                contexts.append(key)
                continue
            default = ... if parameter.default is parameter.empty else parameter.default
            note: dict[str, Any] = {"description": notes[key]} if key in notes else {}
            # Aliased, since a parameter may be called `json` or `copy`, as pydantic's own methods are.
            fields[f"argument_{key}"] = hints[key], Field(default, alias=key, **note)
        model = create_model(function.__name__, __config__=ConfigDict(extra="forbid"), **fields)

        async def run(arguments: dict[str, Any], context: ToolContext) -> object:
            try:
                typed = {key.removeprefix("argument_"): value for key, value in model.model_validate(arguments)}
            except ValidationError as error:
                problems = (f"{'.'.join(map(str, each['loc']))}: {each['msg']}" for each in error.errors()[:10])
                raise ToolError(f"Bad arguments: {'; '.join(problems)}") from None
            typed |= dict.fromkeys(contexts, context)
            if inspect.iscoroutinefunction(function):
                return await function(**typed)
            return await on_a_thread.get()(partial(function, **typed))

        schema = model.model_json_schema()
        for part in (schema, *schema["properties"].values()):
            part.pop("title", None)
        return FunctionTool(
            function=function,
            name=name or function.__name__,
            description=description or (docstring.description or "").strip(),
            input_schema=schema,
            run=run,
            **options,
        )

    return decorate if bare is None else decorate(bare)
