"""An OpenAPI description's schemas, as JSON Schema that stands alone and is small enough for a model's request."""

from contextlib import suppress
from typing import Any

from referencing import Registry, Resource
from referencing.exceptions import Unresolvable

from runyard.ext.schemas import compile_schema
from runyard.ext.text import dump_json

# Objects that nest deeper than fits in this are left open, for the server to check.
MAX_SCHEMA_LENGTH = 16_000
MAX_LEVELS = 8
MAX_REFERENCES = 20
# How much of a description is kept, at each level.
DESCRIPTION_LENGTHS = (300, 300, 100)
COPIED = (
    *("type", "enum", "const", "format", "multipleOf", "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"),
    *("minLength", "maxLength", "minItems", "maxItems", "uniqueItems", "minProperties", "maxProperties"),
)

Schema = dict[str, Any]


def shortened(text: object, length: int) -> str:
    words = " ".join(str(text or "")[: 2 * length].split())
    return words if len(words) <= length else f"{words[:length].rpartition(' ')[0]} ..."


class Schemas:
    def __init__(self, document: dict[str, Any]) -> None:
        registry: Registry[Any] = Registry().with_resource("", Resource.opaque(document))
        self._resolver = registry.resolver()
        self._targets: dict[str, Any] = {}
        # By a node's identity, its level and the last level. Beside each is the node, which keeps its identity its own.
        self._converted: dict[tuple[int, int, int], tuple[object, Schema]] = {}

    def resolved(self, node: Any) -> Any:
        """What a node refers to, with its own keys on top. Raises ValueError for a reference to another file."""
        for _ in range(MAX_REFERENCES):
            if not (isinstance(node, dict) and isinstance(reference := node.get("$ref"), str)):
                return node
            if reference not in self._targets:
                try:
                    self._targets[reference] = self._resolver.lookup(reference).contents
                except Unresolvable:
                    where = "points to nothing" if reference.startswith("#") else "is in another file; bundle them"
                    raise ValueError(f"$ref {reference[:200]} {where}") from None
            own = {key: value for key, value in node.items() if key != "$ref"}
            node = self._targets[reference] | own if own else self._targets[reference]
        raise ValueError("its references go round in a circle")

    def of(self, node: Any, level: int = 0) -> Schema:
        """Goes as deep as fits."""
        best = self._convert(node, level, level + 1, ())
        for last in range(level + 2, MAX_LEVELS):
            deeper = self._convert(node, level, last, ())
            if deeper == best or len(dump_json(deeper)) > MAX_SCHEMA_LENGTH:
                break
            best = deeper
        return best

    def _convert(self, node: Any, level: int, last: int, above: tuple[int, ...]) -> Schema:
        """`above` holds what this is a branch or an item of, since a schema may be one of its own."""
        node = self.resolved(given := node)
        if not isinstance(node, dict) or id(given) in above or id(node) in above:
            return {}
        if (key := (id(node), level, last)) not in self._converted:
            self._converted[key] = node, self._converting(node, level, last, (*above, id(given), id(node)))
        return self._converted[key][1]

    def _converting(self, node: Schema, level: int, last: int, above: tuple[int, ...]) -> Schema:
        schema = {keyword: node[keyword] for keyword in COPIED if keyword in node}
        if level < len(DESCRIPTION_LENGTHS) and node.get("description"):
            schema["description"] = shortened(node["description"], DESCRIPTION_LENGTHS[level])
        if node.get("default") not in (None, "", {}):
            schema["default"] = node["default"]
        if "pattern" in node:
            with suppress(ValueError):  # One in another dialect is left to the server.
                compile_schema(dump_json({"pattern": node["pattern"]}))
                schema["pattern"] = node["pattern"]
        for bound, exclusive in (("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")):
            if isinstance(schema.get(exclusive), bool) and schema.pop(exclusive) and bound in schema:
                schema[exclusive] = schema.pop(bound)
        if "items" in node or node.get("type") == "array":
            schema["items"] = {} if "prefixItems" in node else self._convert(node.get("items"), level, last, above)
        if level < last:
            schema |= self._members(node, level, last)
        # Branches that have lost their depths may overlap, so none is asked to be the only one that fits.
        if branches := node.get("oneOf") or node.get("anyOf"):
            schema["anyOf"] = [self._convert(branch, level, last, above) for branch in branches]
        for part in node.get("allOf") or ():
            schema = _merged(schema, self._convert(part, level, last, above))
        return _or_null(schema) if node.get("nullable") is True else schema

    def _members(self, node: Schema, level: int, last: int) -> Schema:
        members: Schema = {}
        declared = {str(name): each for name, each in (node.get("properties") or {}).items()}
        set_by_server = {name for name, each in declared.items() if _is_read_only(self.resolved(each))}
        if declared:
            members["properties"] = {
                name: self._convert(each, level + 1, last, ())
                for name, each in declared.items()
                if name not in set_by_server
            }
        if isinstance(required := node.get("required"), list):
            members["required"] = [name for name in dict.fromkeys(map(str, required)) if name not in set_by_server]
        others = node.get("additionalProperties")
        if others is not None and "patternProperties" not in node:
            members["additionalProperties"] = others is not False and (
                self._convert(others, level + 1, last, ()) or True
            )
        return members


def _is_read_only(node: Any) -> bool:
    return isinstance(node, dict) and node.get("readOnly") is True


def _merged(first: Schema, second: Schema) -> Schema:
    merged = second | first
    if "properties" in first and "properties" in second:
        ours, theirs = first["properties"], second["properties"]
        merged["properties"] = {name: _merged(ours.get(name, {}), theirs.get(name, {})) for name in ours | theirs}
    if "required" in merged:
        merged["required"] = list(dict.fromkeys([*first.get("required", ()), *second.get("required", ())]))
    return merged


def _or_null(schema: Schema) -> Schema:
    """OpenAPI 3.0 says `nullable`."""
    schema = dict(schema)
    if isinstance(schema.get("type"), str):
        schema["type"] = [schema["type"], "null"]
    if "enum" in schema and None not in schema["enum"]:
        schema["enum"] = [*schema["enum"], None]
    if "anyOf" in schema:
        schema["anyOf"] = [*schema["anyOf"], {"type": "null"}]
    return schema
