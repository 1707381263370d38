"""Plain functions as the tools that a caller answers."""

import inspect
import json
import types
import typing
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Annotated, Any, Literal

from runyard.v1.message_pb2 import WAIT_KIND_CALLER_TOOL
from runyard.v1.run_pb2 import CallerTool, Wait

# A `CallerTool` is offered as it stands, and its calls are left for the program to answer.
CallerTools = Sequence[Callable[..., Any] | CallerTool]

_TYPES = {str: "string", int: "integer", float: "number", bool: "boolean", type(None): "null"}


class Functions:
    def __init__(self, tools: CallerTools) -> None:
        self.definitions = [tool if isinstance(tool, CallerTool) else _definition(tool) for tool in tools]
        named = zip(self.definitions, tools, strict=True)
        self._by_name = {definition.name: tool for definition, tool in named if callable(tool)}
        self._taken: set[str] = set()

    def __bool__(self) -> bool:
        return bool(self._by_name)

    def take(self, waits: Iterable[Wait]) -> Wait | None:
        """The first call that one of the functions can answer. None is given out twice."""
        for wait in waits:
            if wait.kind == WAIT_KIND_CALLER_TOOL and wait.name in self._by_name and wait.id not in self._taken:
                self._taken.add(wait.id)
                return wait
        return None

    def bind(self, wait: Wait) -> tuple[Callable[..., Any], dict[str, Any]]:
        function = self._by_name[wait.name]
        own = {name: wait for name, (hint, _) in _parameters(function).items() if hint is Wait}
        return function, json.loads(wait.arguments_json or "{}") | own


def result_json(result: object) -> str:
    """It never fails for a value's type: the function has run, and the model must hear so."""
    try:
        return json.dumps(result, default=str, allow_nan=False)
    except (TypeError, ValueError):
        return json.dumps(repr(result))


def _parameters(function: Callable[..., Any]) -> dict[str, tuple[Any, bool]]:
    """Each one's annotation, and whether it is required."""
    found = {}
    for name, parameter in inspect.signature(function, eval_str=True).parameters.items():
        if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
            raise TypeError(f"{name!r} must be a named parameter")
        hint = Any if parameter.annotation is parameter.empty else parameter.annotation
        found[name] = hint, parameter.default is parameter.empty
    return found


def _definition(function: Callable[..., Any]) -> CallerTool:
    name = getattr(function, "__name__", "")
    if not name.isidentifier():
        raise TypeError(f"a caller tool is a named function or a CallerTool, not {function!r}")
    try:
        schema = _object({key: value for key, value in _parameters(function).items() if value[0] is not Wait})
    except TypeError as error:
        raise TypeError(f"caller tool {name}: {error}") from None
    return CallerTool(name=name, description=inspect.getdoc(function) or "", input_schema_json=json.dumps(schema))


def _object(fields: Mapping[str, tuple[Any, bool]]) -> dict[str, Any]:
    return {
        "type": "object",
        "properties": {name: _schema(hint) for name, (hint, _) in fields.items()},
        "required": [name for name, (_, required) in fields.items() if required],
        "additionalProperties": False,
    }


def _schema(hint: Any) -> dict[str, Any]:
    """Only types that JSON has, so that arguments need no converting, and the client no library for it."""
    origin, inner = typing.get_origin(hint) or hint, typing.get_args(hint)
    if hint is Any:
        return {}
    if origin in _TYPES:
        return {"type": _TYPES[origin]}
    if origin is Annotated:
        return _schema(inner[0]) | {"description": note for note in inner[1:] if isinstance(note, str)}  # noqa: B035
    if origin is Literal:
        return {"enum": list(inner)}
    if origin in (typing.Union, types.UnionType):
        return {"anyOf": [_schema(each) for each in inner]}
    if origin in (typing.Required, typing.NotRequired):
        return _schema(inner[0])
    if origin in (list, Sequence):
        return {"type": "array", "items": _schema(inner[0] if inner else Any)}
    if origin in (dict, Mapping):
        return {"type": "object", "additionalProperties": _schema(inner[1]) if inner else True}
    if typing.is_typeddict(hint):
        hints = typing.get_type_hints(hint, include_extras=True)
        return _object({name: (each, name in hint.__required_keys__) for name, each in hints.items()})
    raise TypeError(f"{hint!r} is not a type that JSON has; use str, int, float, bool, list, dict or a TypedDict")
