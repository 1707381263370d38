"""Compares a tool as it is today with what a run pinned of it."""

from contextlib import suppress

from runyard.ext import ToolError
from runyard.ext.text import dump_json, parse_json
from runyard.v1 import tool_pb2 as pb
from runyard.v1.message_pb2 import APPROVER_NONE, EFFECT_READ, ToolDefinition


def check_unchanged(today: ToolDefinition, pinned: pb.CallToolRequest, arguments: object, max_depth: int) -> None:
    """A run decides on approval by the definition that it pinned, which the operator may have tightened since."""
    if pinned.address and pinned.address != today.address:
        raise ToolError(f"The call was not sent: the address of {today.name} has changed since it was prepared.")
    had_exemptions = today.approval != APPROVER_NONE and pinned.approval_when and not pinned.approved
    is_stricter = pinned.approval and (
        today.approval > pinned.approval
        or pinned.effect == EFFECT_READ != today.effect
        or (had_exemptions and today.approval_when != pinned.approval_when)
    )
    # What was shown and logged, bound values included, is what goes out.
    if is_stricter or (pinned.prepared and dump_json(arguments, sort_keys=True) != _sorted(pinned, max_depth)):
        raise ToolError(f"The rules for {today.name} have changed since this run began. Only a new run can call it.")


def _sorted(request: pb.CallToolRequest, max_depth: int) -> str:
    """As text, since Python takes 1 and true for equal."""
    with suppress(ValueError):
        return dump_json(parse_json(request.arguments_json, max_depth), sort_keys=True)
    return ""
