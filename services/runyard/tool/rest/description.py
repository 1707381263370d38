"""Reads an OpenAPI description. Each operation is read apart, so that a flaw in one costs only that one."""

import json
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any
from urllib.parse import quote, unquote

import yaml
from openapi_pydantic import Encoding, Parameter, Server
from pydantic import ValidationError

from runyard.ext.schemas import folded
from runyard.tool.rest.requests import FORM, JSON, RESERVED_HEADER, Field, Route
from runyard.tool.rest.schemas import Schema, Schemas, shortened

METHODS = ("get", "head", "post", "put", "patch", "delete", "options")
VARIABLE = re.compile(r"\{([^{}]+)\}")
# Those that can be sent, the most wanted first.
MEDIA_TYPES = [
    re.compile(pattern)
    for pattern in (JSON, r"application/merge-patch\+json", r".*[+/]json", r"(application|\*)/\*", FORM, "text/.*")
]
PATH_OPERATORS = {"label": ".", "matrix": ";"}
MAX_DESCRIPTION_LENGTH = 1000
BODY = "body"


class _Loader(getattr(yaml, "CSafeLoader", yaml.SafeLoader)):  # type: ignore[misc]
    """OpenAPI's YAML has only JSON's kinds of value: `no`, `12:30` and `2024-01-01` are text.

    This is PyYAML because it parses in C, and a large API's description has several megabytes.
    """

    yaml_implicit_resolvers: dict[str, Any] = {}  # noqa: RUF012


for _tag, _pattern in {
    "null": "~|null|Null|NULL|",
    "bool": "true|True|TRUE|false|False|FALSE",
    "int": "-?(0|[1-9][0-9]*)",
    "float": r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][-+]?[0-9]+)?",
    "merge": "<<",
}.items():
    _Loader.add_implicit_resolver(f"tag:yaml.org,2002:{_tag}", re.compile(f"({_pattern})$"), None)


def _document(data: bytes) -> dict[str, Any]:
    try:
        try:
            document = json.loads(data)
        except ValueError:
            document = yaml.load(data, _Loader)
    except (yaml.YAMLError, RecursionError) as error:
        raise ValueError(f"the description is neither JSON nor YAML: {shortened(error, 300)}") from None
    if isinstance(document, dict) and "swagger" in document:
        raise ValueError("the description is Swagger 2; convert it to OpenAPI 3.0 or 3.1")
    if not (isinstance(document, dict) and str(document.get("openapi")).startswith("3.")):
        raise ValueError("this is no OpenAPI 3 description: it lacks `openapi: 3.x`")
    if not isinstance(document.get("paths"), dict):
        raise ValueError("the description has no `paths`")
    return document


@dataclass(frozen=True)
class Operation:
    name: str
    method: str
    path: str
    # The operation and its path item, as they are written.
    node: Any
    item: Any


class Description:
    def __init__(self, data: bytes) -> None:
        """Raises ValueError with the cause."""
        self._document = _document(data)
        self._schemas = Schemas(self._document)

    @property
    def server_url(self) -> str:
        try:
            server = Server.model_validate((self._document.get("servers") or [{"url": "/"}])[0])
        except (ValidationError, LookupError, TypeError):
            raise ValueError("the description's `servers` cannot be read; set base_url") from None
        defaults = {name: variable.default for name, variable in (server.variables or {}).items()}
        return VARIABLE.sub(lambda found: defaults.get(found[1], found[0]), server.url)

    def operations(self) -> Iterator[Operation]:
        for path, written in self._document["paths"].items():
            try:
                item = self._schemas.resolved(written)
            except ValueError:
                yield Operation(_name(None, str(path)), "", str(path), written, {})  # Reading it gives the reason.
                continue
            for method in METHODS if isinstance(item, dict) and not str(path).startswith("x-") else ():
                if (node := item.get(method)) is not None:
                    given = node.get("operationId") if isinstance(node, dict) else None
                    yield Operation(_name(given, f"{method} {path}"), method.upper(), str(path), node, item)

    def routing(self, base_url: str) -> dict[str, re.Pattern[str]]:
        """For each path, what the URLs that lead to it look like."""
        return {
            path: re.compile("[^/]+".join(map(re.escape, VARIABLE.split(unquote(base_url) + path.rstrip("/"))[::2])))
            for path in map(str, self._document["paths"])
        }

    def read(self, operation: Operation, base_url: str, fixed: Collection[str]) -> tuple[str, Schema, Route]:
        """Its description, arguments and route, or ValueError. `fixed` holds the names that the operator has set."""
        try:
            return self._read(operation, base_url, fixed)
        except ValidationError as error:
            problem = error.errors()[0]
            raise ValueError(f"{error.title} {'.'.join(map(str, problem['loc']))}: {problem['msg']}") from None
        except (AttributeError, LookupError, TypeError, RecursionError) as error:
            raise ValueError(f"it is not valid OpenAPI ({type(error).__name__}: {shortened(error, 200)})") from None

    def _read(self, operation: Operation, base_url: str, fixed: Collection[str]) -> tuple[str, Schema, Route]:
        node = self._schemas.resolved(operation.node)
        servers = node.get("servers") or operation.item.get("servers")
        if servers and servers[0]["url"] not in [each["url"] for each in self._document.get("servers") or servers]:
            raise ValueError(f"it goes to another server, {servers[0]['url']}")
        if not operation.path.startswith("/"):
            raise ValueError("its path does not start with /")
        parameters = {}
        for written in map(
            self._schemas.resolved, [*operation.item.get("parameters", ()), *node.get("parameters", ())]
        ):
            about = {
                key: value for key, value in written.items() if key in ("name", "in", "required", "style", "explode")
            }
            parameter = Parameter.model_validate(about)
            parameters[parameter.param_in.value, parameter.name] = parameter, written
        schema, route = self._with_parameters(operation, list(parameters.values()), fixed)
        if operation.method not in ("GET", "HEAD") and node.get("requestBody"):
            route = self._with_body(self._schemas.resolved(node["requestBody"]), schema, route)
        said = [node.get("summary"), "Deprecated." if node.get("deprecated") else "", node.get("description")]
        text = "\n".join(dict.fromkeys(shortened(each, MAX_DESCRIPTION_LENGTH) for each in said if each))
        base, mark, query = base_url.partition("?")
        url = f"{base.rstrip('/')}{route.url}{'&' if query and '?' in route.url else mark}{query}"
        return text or f"{operation.method} {operation.path}", schema, replace(route, url=url)

    def _with_parameters(
        self, operation: Operation, parameters: Sequence[tuple[Parameter, Any]], fixed: Collection[str]
    ) -> tuple[Schema, Route]:
        in_path = VARIABLE.findall(path := operation.path.partition("#")[0])
        if odd := [name for name in in_path if not re.fullmatch(r"\w[\w.-]*", name)]:
            raise ValueError(f"{odd[0]!r} cannot name a part of a path")
        properties: Schema = {name: {"type": "string"} for name in in_path}
        required, expressions = list(properties), {name: f"{{{name}}}" for name in in_path}
        fields: dict[str, dict[str, Field]] = {"query": {}, "header": {}}
        for parameter, written in parameters:
            name, place = parameter.name, parameter.param_in.value
            if place == "cookie" and parameter.required and "cookie" not in fixed:
                raise ValueError(f"it needs the cookie {name}")
            if place == "header" and not re.fullmatch(r"[\w.-]+", name, re.ASCII):
                raise ValueError(f"{name!r} cannot name a header")
            is_ours = name.lower() in fixed or (place == "header" and RESERVED_HEADER.fullmatch(name))
            if (name not in in_path) if place == "path" else (place == "cookie" or is_ours):
                continue
            content = next(iter((written.get("content") or {}).values()), None)
            style = "json" if content else parameter.style or "form"
            if place == "path":
                expressions[name] = f"{{{PATH_OPERATORS.get(style, '')}{name}{'*' if parameter.explode else ''}}}"
                argument = name
            else:
                argument = f"{place}_{name}" if name in properties else name
                fields[place][argument] = _field(name, style, parameter.explode)
                required += [argument] if parameter.required else []
            properties[argument] = self._schemas.of((content or written).get("schema"), level=1)
            if written.get("description"):
                properties[argument] = properties[argument] | {"description": shortened(written["description"], 300)}
        parts = VARIABLE.split(path)
        url = "".join(expressions[part] if at % 2 else quote(part, "/%:@!$&'()*+,;=?") for at, part in enumerate(parts))
        schema = {"type": "object", "properties": properties, "required": required, "additionalProperties": False}
        return schema, Route(method=operation.method, url=url, query=fields["query"], headers=fields["header"])

    def _with_body(self, body: Any, schema: Schema, route: Route) -> Route:
        """Adds the body's fields to the schema, or where they cannot stand beside the rest, the whole of it."""
        offered = {name.partition(";")[0].strip().lower(): each or {} for name, each in body["content"].items()}
        media_type = next((name for pattern in MEDIA_TYPES for name in offered if pattern.fullmatch(name)), None)
        if media_type is None:
            raise ValueError(f"its body is {' or '.join(offered) or 'of no type'}, not JSON, a form or text")
        media, required = offered[media_type], bool(body.get("required"))
        media_type = JSON if media_type.endswith("*") and media_type != "text/*" else media_type.replace("*", "plain")
        is_text = media_type != FORM and not media_type.endswith("json")
        inner: Schema = {"type": "string"} if is_text else self._schemas.of(media.get("schema"))
        fields: Schema = inner.get("properties", {})
        encodings = {name: Encoding.model_validate(each) for name, each in (media.get("encoding") or {}).items()}
        form = {name: _field(name, each.style, each.explode) for name, each in encodings.items() if each.style}
        route = replace(route, media_type=media_type, needs_body=required, form=form)
        is_plain = fields and "anyOf" not in inner and not inner.get("additionalProperties")
        if is_plain and set(map(folded, fields)).isdisjoint(map(folded, schema["properties"])):
            schema["properties"] |= fields
            # A body that needs some field is seldom meant to be left out, though descriptions often allow it.
            schema["required"] += [name for name in inner.get("required", ()) if name in fields]
            return route
        argument = f"request_{BODY}" if BODY in schema["properties"] else BODY
        schema["properties"][argument] = inner
        schema["required"] += [argument] if required else []
        return replace(route, body_argument=argument)


def _field(name: str, style: str | None, explode: bool | None) -> Field:
    if style == "deepObject":
        return Field(name, "indexed")
    return Field(name, style or "form", style == "form" if explode is None else explode)


def _name(operation_id: object, place: str) -> str:
    """An operation with no id is named after its method and path, as in `get_orders_id`."""
    return re.sub(r"[^\w./-]+", "_", str(operation_id or place.replace("/", " "))).strip("_")
