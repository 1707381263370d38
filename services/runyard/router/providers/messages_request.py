"""Builds a request for Anthropic's Messages API."""

import json
from functools import lru_cache
from itertools import groupby
from typing import Any

import orjson
from anthropic import transform_schema

from runyard.router.providers.content import PDF, Base64, Json, function_of, given, instructions_for
from runyard.v1.message_pb2 import SPEAKER_ASSISTANT, Part
from runyard.v1.router_pb2 import GenerateRequest

# The API insists on a cap, and thinking counts toward it.
DEFAULT_MAX_TOKENS = 16_384
CACHED = {"type": "ephemeral"}


def messages_body(model: str, request: GenerateRequest) -> Json:
    """Sends no temperature, which this API refuses, and no `thinking`, so that a turn without it is always valid."""
    schema = _strict_schema(request.output_schema_json) if request.output_schema_json else None
    instructions = instructions_for(request, schema is not None)
    sides = groupby(request.messages, lambda message: "assistant" if message.speaker == SPEAKER_ASSISTANT else "user")
    return given(
        model=model,
        # One cache mark covers the tools and instructions, which all conversations share, and one the rest.
        system=instructions.strip() and [{"type": "text", "text": instructions, "cache_control": CACHED}],
        cache_control=CACHED,
        messages=[
            {"role": role, "content": [_block(part) for message in messages for part in message.parts]}
            for role, messages in sides
        ],
        tools=[function_of(tool, "input_schema") for tool in request.tools],
        output_config=given(
            effort=request.settings.effort, format=schema and {"type": "json_schema", "schema": schema}
        ),
        max_tokens=request.settings.max_output_tokens or DEFAULT_MAX_TOKENS,
        stream=True,
    )


def _block(part: Part) -> Json:
    match part.WhichOneof("kind"):
        case "thinking":
            return dict(orjson.loads(part.thinking.payload_json))
        case "tool_call":
            call = part.tool_call
            return {"type": "tool_use", "id": call.id, "name": call.tool, "input": orjson.Fragment(call.arguments_json)}
        case "tool_result":
            result = part.tool_result
            content = result.result if result.result.strip() else "(empty)"
            return {
                "type": "tool_result",
                "tool_use_id": result.call_id,
                "content": content,
                "is_error": result.is_error,
            }
        case "attachment":
            source = {"type": "base64", "media_type": part.attachment.media_type, "data": Base64(part.attachment)}
            return {"type": "document" if part.attachment.media_type == PDF else "image", "source": source}
    return {"type": "text", "text": part.text}


@lru_cache(maxsize=256)
def _strict_schema(schema_json: str) -> orjson.Fragment | None:
    """The schema as the API takes it, if that leaves the model free to give the answers that it allows."""
    schema = json.loads(schema_json)
    try:
        # A definition that refers to another may be recursive, which the API refuses.
        if '"$ref"' in json.dumps(schema.get("$defs")) or _is_narrowed(schema):
            return None
        return orjson.Fragment(json.dumps(transform_schema(schema)))
    except (ValueError, TypeError):
        return None


def _is_narrowed(schema: Any) -> bool:
    """The SDK closes every object to its listed properties, and keeps no target of a `$ref` but `$defs`."""
    if isinstance(schema, list):
        return any(map(_is_narrowed, schema))
    if not isinstance(schema, dict):
        return False
    if "allOf" in schema or not str(schema.get("$ref", "#/$defs/")).startswith("#/$defs/"):
        return True
    kind, listed = schema.get("type"), schema.get("properties")
    if kind == "object" or (isinstance(kind, list) and "object" in kind):
        unlisted = schema.get("additionalProperties", False) is not False or "patternProperties" in schema
        if unlisted or not listed or any(name not in listed for name in schema.get("required", ())):
            return True
    return _is_narrowed(list(schema.values()))
