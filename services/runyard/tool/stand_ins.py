"""Tools for a server that shows its own only to users who have signed in, while none has.

A run pins its tools as it starts, so it needs something to call before it can wait for the sign-in. A tool that the
agent names stands in for itself, with no schema. `NAME.*` gives two, one to list the real tools and one to call them.
A restart locks the server again, so a run that calls a stand-in may have pinned the real tool.
"""

from functools import partial
from typing import Any

from runyard.ext import Tool, ToolError
from runyard.ext.text import dump_json, parse_json, suggest
from runyard.kit.identity import serves
from runyard.tool.calls import Call
from runyard.tool.entries import Entry
from runyard.tool.pins import check_unchanged
from runyard.tool.remote import Toolset
from runyard.v1.message_pb2 import Effect
from runyard.v1.tool_pb2 import CallToolRequest

LIST, CALL = "list_tools", "call_tool"
# The origin of an entry that takes a run at its word, and checks that against the real tool before it sends anything.
DEFERRED = "deferred"
CALL_SCHEMA = {"properties": {"name": {"type": "string"}, "arguments": {"type": "object"}}, "required": ["name"]}


def stand_in(server: Toolset, own_name: str, pinned: CallToolRequest | None = None) -> Entry | None:
    """None if the name needs no stand-in. LIST and CALL stay after a sign-in, for the runs that have pinned them."""
    title, policy = server.name.removesuffix(".*"), server.policy(own_name)
    make, origin = partial(Tool, name=f"{title}.{own_name}"), server.origin
    if not server.surroundings.credentials.is_a_users(server.credential):
        return None
    if own_name == LIST:
        about = f"Lists the tools of {title}, for {title}.{CALL}. The user may be asked to sign in first."
        tool = make(
            description=about, input_schema={}, run=partial(_list, server), effect="read", tenants=policy["tenants"]
        )
    elif own_name == CALL:
        # A condition is written for the real arguments, so here every call needs the approval.
        approval = "owner" if policy["approval_when"] and policy["approval"] != "reviewer" else policy["approval"]
        policy |= {"approval": approval, "approval_when": "", "bind": {}}
        about = f"Calls one of the tools that {title}.{LIST} gave."
        tool = make(description=about, input_schema=CALL_SCHEMA, run=partial(_call_by_name, server), **policy)
    elif server.locked and pinned and pinned.effect:
        policy |= {"effect": Effect.Name(pinned.effect).removeprefix("EFFECT_").lower(), "bind": {}}
        tool = make(description="", input_schema={}, run=partial(_call, server, own_name, pinned=pinned), **policy)
        origin = DEFERRED
    elif server.locked:
        about = f"The {own_name} tool of {title}. If its arguments are wrong, the answer says what it takes."
        tool = make(description=about, input_schema={}, run=partial(_call, server, own_name), **policy)
    else:
        return None
    try:
        return Entry(tool, origin, server.address, server.credential)
    except ValueError:
        return None


async def _real_tools(server: Toolset, call: Call) -> dict[str, Entry]:
    if not server.entries:
        await server.refresh(call.granted)
        server.problem, server.locked = "", False
    entries = server.entries.items()
    return {name.partition(".")[2]: entry for name, entry in entries if serves(entry.tool.tenants, call.tenant)}


async def _list(server: Toolset, arguments: dict[str, Any], call: Call) -> list[dict[str, Any]]:
    shown = {name: entry.definition for name, entry in (await _real_tools(server, call)).items()}
    return [
        {"name": name, "description": each.description, "input_schema": parse_json(each.input_schema_json)}
        for name, each in shown.items()
    ]


async def _call_by_name(server: Toolset, arguments: dict[str, Any], call: Call) -> object:
    return await _call(server, arguments["name"], arguments.get("arguments", {}), call, through=CALL)


async def _call(
    server: Toolset,
    own_name: str,
    arguments: dict[str, Any],
    call: Call,
    through: str = "",
    pinned: CallToolRequest | None = None,
) -> object:
    tools = await _real_tools(server, call)
    if (real := tools.get(own_name)) is None:
        raise ToolError(f"The server has no tool {own_name!r}{suggest(own_name, tools)}")
    outer = stand_in(server, through) if through else None
    if real.definition.effect > call.effect or (outer and real.definition.approval > outer.definition.approval):
        raise ToolError(f"{real.tool.name} has stricter rules than this run knows of. Only a new run can call it.")
    depth = server.surroundings.limits.json_depth
    try:
        prepared = real.prepare(dump_json(arguments), call.caller, call.vars, depth)
    except ToolError as error:
        raise ToolError(f"{error} It takes {real.definition.input_schema_json}") from None
    if pinned:
        check_unchanged(real.definition, pinned, prepared, depth)
    return await real.tool.run(prepared, call)
