"""Puts each argument in its place in an HTTP request, from which it can change nothing else."""

import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import parse_qsl, quote, unquote, urlencode

from uritemplate import URITemplate

from runyard.ext import ToolError
from runyard.ext.schemas import folded
from runyard.ext.text import dump_json

JSON, FORM = "application/json", "application/x-www-form-urlencoded"
DELIMITERS = {"form": ",", "spaceDelimited": " ", "pipeDelimited": "|"}
# They say who is calling, where to, or how to read the request, so no argument may set them.
RESERVED_HEADER = re.compile(
    "accept-encoding|authorization|connection|content-(encoding|length|type)|cookie|expect|forwarded|host"
    "|idempotency-key|proxy-.*|te|traceparent|transfer-encoding|upgrade|x-forwarded-.*|x-(http-)?method(-override)?"
    "|x-(original|rewrite)-url",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Field:
    """How one argument is written in a query, a form or a header. The styles are OpenAPI's, `json` and `indexed`."""

    name: str
    style: str = "deepObject"
    explode: bool = True


@dataclass(frozen=True)
class Request:
    url: str
    headers: dict[str, str]
    body: bytes | None


@dataclass(frozen=True, kw_only=True)
class Route:
    """The mappings are by argument. One that has no place of its own goes in the body, or with none in the query."""

    method: str
    # A URI template, already percent-encoded.
    url: str
    query: Mapping[str, Field] = field(default_factory=dict)
    headers: Mapping[str, Field] = field(default_factory=dict)
    form: Mapping[str, Field] = field(default_factory=dict)
    media_type: str = ""
    # The argument that is the whole body.
    body_argument: str = ""
    needs_body: bool = True
    # What the decoded URLs of all the same server's operations look like.
    routing: Collection[re.Pattern[str]] = ()

    def request(self, arguments: Mapping[str, Any]) -> Request:
        """Raises ToolError if an argument cannot be sent in its place."""
        rest = dict(arguments)
        place, _, fixed = self.url.partition("?")
        in_path, in_query = URITemplate(place), URITemplate(fixed)
        values = {name: _texts(rest.pop(name, None)) for name in {*in_path.variable_names, *in_query.variable_names}}
        url, fixed = self._path(in_path, values), in_query.expand(values)
        headers = {
            each.name.lower(): _header(name, value, each)
            for name, each in self.headers.items()
            if (value := rest.pop(name, None)) is not None
        }
        query = {name: rest.pop(name) for name in list(rest) if name in self.query or not self.media_type}
        added = _encoded(query, self.query, [name for name, _ in parse_qsl(fixed, keep_blank_values=True)])
        body = None
        if self.media_type and (rest or self.needs_body):
            body = self._body(rest.get(self.body_argument) if self.body_argument else rest).encode()
            headers["content-type"] = self.media_type
        return Request("?".join(filter(None, [url, "&".join(filter(None, [fixed, added]))])), headers, body)

    def _path(self, template: URITemplate, values: dict[str, Any]) -> str:
        for name in template.variable_names:
            if not values[name]:
                raise ToolError(f"Bad arguments: {name} is part of the path, so it needs a value.")
        url = template.expand(values)
        if not template.variable_names:
            return url
        # Many servers decode a path before they route it, and then take an encoded slash for a real one.
        plain = unquote(url).replace("\\", "/")
        if any(segment.partition(";")[0] in (".", "..") for segment in plain.split("/")):
            raise ToolError("Bad arguments: `.` and `..` cannot be part of the path.")
        if plain.count("/") > url.count("/") and any(each.fullmatch(plain.rstrip("/")) for each in self.routing):
            raise ToolError("Bad arguments: with a `/` in one of them, the path would be that of another operation.")
        return url

    def _body(self, value: Any) -> str:
        if self.media_type == FORM:
            if not isinstance(value, dict):
                raise ToolError("Bad arguments: the body of a form must be an object.")
            return _encoded(value, self.form, ())
        return dump_json(value) if self.media_type.endswith("json") else _text(value)


def _text(value: Any) -> str:
    if isinstance(value, float) and value.is_integer() and abs(value) < 2**53:
        return str(int(value))
    return value if isinstance(value, str) else dump_json(value)


def _texts(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _text(item) for key, item in value.items()}
    return None if value is None else list(map(_text, value)) if isinstance(value, list) else _text(value)


def _joined(value: Any, delimiter: str) -> str:
    items = [part for pair in value.items() for part in pair] if isinstance(value, dict) else value
    return delimiter.join(map(_text, items)) if isinstance(items, list) else _text(items)


def _header(argument: str, value: Any, header: Field) -> str:
    text = dump_json(value) if header.style == "json" else _joined(value, ",")
    if not (text.isascii() and text.isprintable()):
        raise ToolError(f"Bad arguments: {argument} goes in a header, so it must be one line of ASCII text.")
    return text


def _pairs(name: str, value: Any, how: Field) -> Iterator[tuple[str, str]]:
    if value is None:
        return
    if how.style == "json":
        yield name, dump_json(value)
    elif not (how.explode and isinstance(value, dict | list)):
        yield name, _joined(value, DELIMITERS.get(how.style, ","))
    elif isinstance(value, dict):
        for key, item in value.items():
            yield from _pairs(key if how.style == "form" else f"{name}[{key}]", item, Field(key))
    else:
        for index, item in enumerate(value):
            numbered = how.style == "indexed" or isinstance(item, dict | list)
            yield from _pairs(f"{name}[{index}]" if numbered else name, item, how)


def _encoded(values: Mapping[str, Any], fields: Mapping[str, Field], fixed: Collection[str]) -> str:
    """No argument may speak for the operator or for another argument, however a server reads a name given twice."""

    def root(name: str) -> str:
        return folded(name.partition("[")[0].strip().replace(".", "").replace(" ", ""))

    declared = {root(each.name) for each in fields.values()} | set(map(root, values.keys() - fields.keys()))
    operators, pairs = set(map(root, fixed)), []
    for argument, value in values.items():
        how = fields.get(argument) or Field(argument)
        for name, text in _pairs(how.name, value, how):
            if root(name) in operators or (root(name) != root(how.name) and root(name) in declared):
                raise ToolError(f"Bad arguments: {argument} cannot set {name!r}.")
            pairs.append((name, text))
    return urlencode(pairs, quote_via=quote)
