"""What the request builders have in common."""

import json
import re
from typing import Any, TypeAlias

import orjson
import pybase64

from runyard.v1.message_pb2 import Attachment, ModelSettings, ToolDefinition, ToolResult
from runyard.v1.router_pb2 import GenerateRequest

Json: TypeAlias = dict[str, Any]

PDF = "application/pdf"
OPENAI_REASONING_MODEL = re.compile(r"gpt-[5-9]|o\d")


def base64_of(attachment: Attachment, prefix: str = "") -> orjson.Fragment:
    """A finished JSON string, since megabytes that need no escaping need not be decoded and scanned either."""
    return orjson.Fragment(b"".join([orjson.dumps(prefix)[:-1], pybase64.b64encode(attachment.data), b'"']))


def data_url(attachment: Attachment) -> orjson.Fragment:
    return base64_of(attachment, f"data:{attachment.media_type};base64,")


def pdf_file(attachment: Attachment) -> Json:
    return {"filename": attachment.name or "document.pdf", "file_data": data_url(attachment)}


def result_text(result: ToolResult) -> str:
    """For the APIs that have no flag for a failed call."""
    return f"Error: {result.result}" if result.is_error else result.result


def function_of(tool: ToolDefinition, schema_field: str = "parameters") -> Json:
    return given(name=tool.name, description=tool.description) | {schema_field: orjson.Fragment(tool.input_schema_json)}


def openai_temperature(model: str, settings: ModelSettings) -> float | None:
    """OpenAI's reasoning models refuse one."""
    return (
        settings.temperature if settings.HasField("temperature") and not OPENAI_REASONING_MODEL.match(model) else None
    )


def openai_schema(request: GenerateRequest) -> Json | None:
    """OpenAI takes only an object's schema. Strict mode would make optional fields required."""
    if not request.output_schema_json or json.loads(request.output_schema_json).get("type") != "object":
        return None
    return {"name": "answer", "schema": orjson.Fragment(request.output_schema_json), "strict": False}


def instructions_for(request: GenerateRequest, schema_sent: bool) -> str:
    """Asks in words for an output schema that the API cannot be given."""
    if schema_sent or not request.output_schema_json:
        return request.instructions
    wish = f"Give your final answer as JSON alone, fitting this JSON Schema:\n{request.output_schema_json}"
    return f"{request.instructions}\n\n{wish}".lstrip()


def given(**fields: object) -> Json:
    """The fields that have a value."""
    return {name: value for name, value in fields.items() if value not in (None, "", [], {})}
