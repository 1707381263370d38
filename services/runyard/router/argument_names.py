"""Renames the tool arguments that Claude refuses, such as `$filter` or `año`, and gives a call its real names back."""

import hashlib
import re
import unicodedata
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

from runyard.ext.text import dump_json, parse_json

PLAIN_NAME = re.compile(r"[a-zA-Z0-9_.-]{1,64}")
# Keywords whose values are data, and those whose keys are names.
LITERALS = ("const", "default", "enum", "examples")
NAMED_SCHEMAS = ("properties", "patternProperties", "$defs", "definitions", "dependentSchemas")
BRANCHES = ("allOf", "anyOf", "oneOf", "then", "else")


class ArgumentNames:
    """For one tool. Only keys that its schema declares are renamed, never those of free-form data."""

    def __init__(self, schema_json: str) -> None:
        self._real = parse_json(schema_json)
        declared = dict.fromkeys(name for schema in _all_schemas(self._real) for name in schema.get("properties", ()))
        self.plain_names: dict[str, str] = {}
        for name in [name for name in declared if not PLAIN_NAME.fullmatch(name)]:
            unaccented = unicodedata.normalize("NFKD", name).encode("ascii", "ignore").decode()
            plain = re.sub(r"[^a-zA-Z0-9_.-]+", "_", unaccented).strip("_")
            if not PLAIN_NAME.fullmatch(plain) or plain in declared:
                plain = f"{plain[:55]}_{hashlib.sha256(name.encode()).hexdigest()[:8]}"
            self.plain_names[name], declared[plain] = plain, None
        self._real_names = {plain: name for name, plain in self.plain_names.items()}
        self._plain = parse_json(schema_json)
        for schema in list(_all_schemas(self._plain)):
            self._rename_in(schema)
        self.schema_json = dump_json(self._plain)

    def _rename_in(self, schema: dict[str, Any]) -> None:
        names = self.plain_names
        for name, inner in schema.get("properties", {}).items():
            if name in names and isinstance(inner, dict):
                inner.setdefault("title", name)
        if "properties" in schema:
            schema["properties"] = {names.get(name, name): inner for name, inner in schema["properties"].items()}
        if isinstance(schema.get("required"), list):
            schema["required"] = [names.get(name, name) for name in schema["required"]]
        if "$ref" in schema:
            schema["$ref"] = re.sub(r"(?<=/properties/)[^/]+", lambda at: names.get(at[0], at[0]), schema["$ref"])

    def to_plain(self, arguments: dict[str, Any]) -> str:
        return dump_json(_renamed(arguments, [self._real], self._real, self.plain_names))

    def to_real(self, arguments: dict[str, Any]) -> str:
        return dump_json(_renamed(arguments, [self._plain], self._plain, self._real_names))


@lru_cache(maxsize=2048)
def argument_names(schema_json: str) -> ArgumentNames | None:
    """None if every name is plain already."""
    names = ArgumentNames(schema_json or "{}")
    return names if names.plain_names else None


def _all_schemas(schema: Any) -> Iterator[dict[str, Any]]:
    if isinstance(schema, list):
        for inner in schema:
            yield from _all_schemas(inner)
    elif isinstance(schema, dict):
        # Under a keyword that JSON Schema does not know, anything may stand.
        if isinstance(schema.get("properties", {}), dict) and isinstance(schema.get("$ref", ""), str):
            yield schema
        for keyword, inner in schema.items():
            if keyword in NAMED_SCHEMAS and isinstance(inner, dict):
                yield from _all_schemas(list(inner.values()))
            elif keyword not in LITERALS:
                yield from _all_schemas(inner)


def _applying(schemas: list[Any], root: Any) -> list[dict[str, Any]]:
    """These schemas, with their branches and whatever they refer to."""
    found: dict[int, dict[str, Any]] = {}
    waiting = list(schemas)
    while waiting:
        if isinstance(schema := waiting.pop(), list):
            waiting += schema
        elif isinstance(schema, dict) and id(schema) not in found:
            found[id(schema)] = schema
            waiting += [schema.get(keyword) for keyword in BRANCHES]
            if "$ref" in schema:
                target = root
                for key in schema["$ref"].split("/")[1:]:
                    target = target.get(key) if isinstance(target, dict) else None
                waiting.append(target)
    return list(found.values())


def _renamed(value: Any, schemas: list[Any], root: Any, names: dict[str, str]) -> Any:
    if not isinstance(value, dict | list) or not (schemas := _applying(schemas, root)):
        return value
    if isinstance(value, list):
        items = [schema.get(keyword) for schema in schemas for keyword in ("items", "prefixItems")]
        return [_renamed(item, items, root, names) for item in value]
    others = [schema.get("additionalProperties") for schema in schemas]
    renamed = {}
    for key, item in value.items():
        declared = [schema["properties"][key] for schema in schemas if key in schema.get("properties", ())]
        name = names[key] if declared and key in names and names[key] not in value else key
        renamed[name] = _renamed(item, declared or others, root, names)
    return renamed
