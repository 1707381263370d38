"""One HTTP request as a tool."""

import re
from collections.abc import Mapping
from functools import partial
from typing import Any

from runyard.ext import Tool
from runyard.kit.settings.tool import HttpTool
from runyard.tool.addresses import url_address
from runyard.tool.entries import Entry, policy_of
from runyard.tool.remote import Remote, Surroundings
from runyard.tool.rest.requests import FORM, JSON, RESERVED_HEADER, Field, Route
from runyard.tool.rest.sender import Sender, check_connection

IN_QUERY = re.compile(r"\{[?&]([^}]*)\}")
IN_PLACE = re.compile(r"\{([\w.-]+)\}")
READS = ("GET", "HEAD")


def _route(settings: HttpTool) -> Route:
    for header in settings.header_arguments.values():
        if RESERVED_HEADER.fullmatch(header) or header.lower() in map(str.lower, settings.headers):
            raise ValueError(f"header_arguments: no argument may set the header {header}")
    listed = [name.rstrip("*") for names in IN_QUERY.findall(settings.url) for name in names.split(",")]
    body = settings.body or ("none" if settings.method in (*READS, "DELETE") else "json")
    return Route(
        method=settings.method,
        url=IN_QUERY.sub("", settings.url),
        query={name: Field(name) for name in (*settings.query, *listed)},
        headers={name: Field(header) for name, header in settings.header_arguments.items()},
        media_type={"json": JSON, "form": FORM, "none": ""}[body],
    )


def _schema(settings: HttpTool) -> Mapping[str, Any]:
    """With the URL's arguments, where the operator has left them out."""
    schema, declared = settings.input_schema, settings.input_schema.get("properties", {})
    missing = [name for name in dict.fromkeys(IN_PLACE.findall(settings.url)) if name not in declared]
    if not missing:
        return schema
    properties = {**declared, **{name: {"type": "string"} for name in missing}}
    return schema | {"properties": properties, "required": list(dict.fromkeys([*schema.get("required", ()), *missing]))}


class HttpRemote(Remote):
    origin = "http"
    learns = False

    def __init__(self, surroundings: Surroundings, settings: HttpTool) -> None:
        super().__init__(surroundings, settings)
        self._route = route = _route(settings)
        self._sender = Sender(settings, surroundings.limits.tool_result_bytes)
        policy = policy_of(settings)
        if route.method in READS and "effect" not in settings.model_fields_set:
            policy["effect"] = "read"
        tool = Tool(
            name=settings.name,
            description=settings.description,
            input_schema=_schema(settings),
            run=partial(self._sender.send, route, self.connect_seconds(settings.timeout_seconds)),
            **policy,
        )
        address = f"{route.method} {url_address(route.url)}"
        self.entries = {tool.name: Entry(tool, self.origin, address, self.credential, route.request)}

    async def refresh(self, granted: Mapping[str, str]) -> None:
        await check_connection(self._route.url)

    async def aclose(self) -> None:
        await super().aclose()
        await self._sender.aclose()
