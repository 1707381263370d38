"""A tool as the service holds it: its definition, and the check and binding of its arguments."""

import re
from collections.abc import Callable, Collection, Mapping
from typing import Any

from pydantic import SecretStr

from runyard.ext import Tool, ToolError
from runyard.ext.conditions import compile_expression
from runyard.ext.schemas import compile_schema, describe, fitted, folded, schema_problems
from runyard.ext.text import clean, dump_json, parse_json
from runyard.kit.identity import Caller
from runyard.kit.settings.tool import ToolPolicy
from runyard.v1.message_pb2 import Approver, Effect, ToolDefinition

NAME = re.compile(r"[\w./-]{1,200}")
STRING_OR_LAST_COMMA = re.compile(r'("(?:[^"\\]|\\.)*+"?)|,\s*+(?=[]}])', re.DOTALL)
ESCAPES = str.maketrans({"\n": r"\n", "\r": r"\r", "\t": r"\t"})
BINDING = re.compile(r"user|tenant|vars\..+")


def policy_of(settings: ToolPolicy, **options: Any) -> dict[str, Any]:
    """The settings that are also fields of a Tool."""
    return settings.model_dump(include=set(ToolPolicy.model_fields), **options)


def revealed(headers: Mapping[str, SecretStr]) -> dict[str, str]:
    return {name.lower(): secret.get_secret_value() for name, secret in headers.items()}


def check_policy(policy: Tool | ToolPolicy) -> None:
    for argument, source in policy.bind.items():
        if not BINDING.fullmatch(source):
            raise ValueError(f"bind.{argument} is {source!r}, but must be user, tenant or vars.NAME")
    if policy.approval_when:
        try:
            compile_expression(policy.approval_when)
        except ValueError as error:
            raise ValueError(f"approval_when is not CEL: {error}") from None


class Entry:
    def __init__(
        self,
        tool: Tool,
        origin: str,
        address: str = "",
        credential: str = "",
        check: Callable[[dict[str, Any]], object] | None = None,
    ) -> None:
        """Raises ValueError, with the cause, if the tool cannot be offered to a model.

        `check` raises ToolError for arguments that meet the schema but cannot be sent, so that nobody is asked first.
        """
        if not NAME.fullmatch(tool.name):
            raise ValueError("a name has up to 200 letters, digits and `_-./`")
        if isinstance(tool.tenants, str):
            raise ValueError("tenants must be a list")
        check_policy(tool)
        self.tool, self.origin, self.credential = tool, origin, credential
        self._check = check
        try:
            schema = dump_json({"type": "object", **tool.input_schema})
            if origin != "builtin":  # Runyard's own are known to be good, and compile at their first call.
                compile_schema(schema)
        except (TypeError, ValueError) as error:
            raise ValueError(f"input_schema: {error}") from None
        if tool.input_schema.get("type", "object") != "object":
            raise ValueError("input_schema: its type must be object")
        self.definition = ToolDefinition(
            name=tool.name,
            description=clean(tool.description),
            input_schema_json=dump_json(_without(parse_json(schema), tool.bind)) if tool.bind else schema,
            effect=Effect.Value(f"EFFECT_{tool.effect.upper()}"),
            approval=Approver.Value(f"APPROVER_{_approver(tool).upper()}"),
            approval_when=tool.approval_when,
            url_argument=tool.url_argument,
            trusted_hosts=tool.trusted_hosts,
            builtin=origin == "builtin",
            address=address,
            credential=credential,
        )

    def prepare(self, text: str, caller: Caller, variables: Mapping[str, str], max_depth: int) -> dict[str, Any]:
        """The arguments as they will go out. Raises ToolError with what to tell the model."""
        try:
            arguments = _parsed(text, max_depth)
            if isinstance(arguments, str) and arguments.lstrip().startswith("{"):
                arguments = _parsed(arguments, max_depth)
        except ValueError as error:
            raise ToolError(f"The arguments for {self.tool.name} are not valid JSON: {error}") from None
        if not isinstance(arguments, dict | None):
            raise ToolError(f"The arguments for {self.tool.name} must be a JSON object.")
        # Twice, since fitting may bring a bound name out of a wrapper.
        arguments = self._unbound(fitted(self.definition.input_schema_json, self._unbound(arguments or {})))
        if self.tool.approval_when:
            # Or the condition could see a small `amount` while the receiver acts on a large `Amount`.
            for key in arguments:
                if (meant := self._lookalike(key, self.tool.input_schema.get("properties", ()))) not in (None, key):
                    raise ToolError(f"Bad arguments for {self.tool.name}: write {key!r} as {meant!r}.")
        if problems := schema_problems(self.definition.input_schema_json, arguments):
            raise ToolError(f"Bad arguments for {self.tool.name}: {describe(problems)}")
        arguments |= {key: self._bound_value(key, caller, variables) for key in self.tool.bind}
        if self._check:
            self._check(arguments)
        return arguments

    def _unbound(self, arguments: dict[str, Any]) -> dict[str, Any]:
        return {key: value for key, value in arguments.items() if not self._lookalike(key, self.tool.bind)}

    def _lookalike(self, key: str, names: Collection[str]) -> str | None:
        """Which of the names a receiver may take the key for: many read `customerId` as `customer_id`."""
        if key in self.tool.input_schema.get("properties", ()):
            return key if key in names else None
        return next((name for name in names if folded(name) == folded(key)), None)

    def _bound_value(self, key: str, caller: Caller, variables: Mapping[str, str]) -> object:
        source = self.tool.bind[key]
        known = {"user": caller.reader.user, "tenant": caller.tenant}
        value = known[source] if source in known else variables.get(source.removeprefix("vars."))
        if value is None:
            raise ToolError(f"{self.tool.name} needs {source}, which this run was not given.")
        declared = self.tool.input_schema.get("properties", {}).get(key)
        kind = declared.get("type") if isinstance(declared, dict) else None
        if kind not in ("integer", "number", "boolean"):
            return value
        try:
            if not schema_problems(dump_json({"type": kind}), typed := parse_json(value)):
                return typed
        except ValueError:
            pass
        raise ToolError(f"{self.tool.name} needs {source} to be of type {kind}.")


def _approver(tool: Tool) -> str:
    if tool.approval_when and tool.approval in (None, "none"):
        return "owner"
    return tool.approval or ("none" if tool.effect == "read" else "owner")


def _parsed(text: str, max_depth: int) -> Any:
    """JSON, or what has only one reading as JSON: in a fence, with a last comma, or with line breaks in a string."""
    try:
        return parse_json(text.strip() or "null", max_depth)
    except ValueError:
        bare = text.strip().removeprefix("```json").strip("`")
        return parse_json(STRING_OR_LAST_COMMA.sub(lambda found: (found[1] or "").translate(ESCAPES), bare), max_depth)


def _without(schema: Any, hidden: Mapping[str, str]) -> Any:
    """The schema less some of its own properties. Objects inside it are left as they are."""
    if isinstance(schema, dict):
        if "properties" in schema:
            schema["properties"] = {key: value for key, value in schema["properties"].items() if key not in hidden}
        if "required" in schema:
            schema["required"] = [key for key in schema["required"] if key not in hidden]
        for keyword in ("allOf", "anyOf", "oneOf"):
            for branch in schema.get(keyword, ()):
                _without(branch, hidden)
    return schema
