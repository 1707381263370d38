"""The ways in which a call can end."""

from collections.abc import Callable
from typing import Literal

from pydantic_core import to_jsonable_python

from runyard.ext import ToolOutput
from runyard.ext.text import clean, dump_json
from runyard.v1.tool_pb2 import CallToolResponse


def succeeded(value: object, shown: Callable[[str], str]) -> CallToolResponse:
    if isinstance(value, ToolOutput):
        return CallToolResponse(result=shown(value.text), sources=value.sources)
    if not isinstance(value, str):
        value = dump_json(to_jsonable_python(value, fallback=str, bytes_mode="base64", inf_nan_mode="null"))
    return CallToolResponse(result=shown(value))


def failed(message: str) -> CallToolResponse:
    return CallToolResponse(result=clean(message), is_error=True)


def unknown(seen: str) -> CallToolResponse:
    return CallToolResponse(result=clean(seen), outcome_unknown=True)


def still_unknown(failure: CallToolResponse) -> CallToolResponse:
    """A failure says nothing of an earlier try, which may have landed."""
    response = unknown(f"An earlier try may have taken effect. The latest failed: {failure.result}")
    if failure.HasField("need"):
        response.need.CopyFrom(failure.need)
    return response


def outcome(response: CallToolResponse) -> Literal["succeeded", "failed", "in_need", "unknown"]:
    if response.outcome_unknown:
        return "unknown"
    return "in_need" if response.HasField("need") else "failed" if response.is_error else "succeeded"
