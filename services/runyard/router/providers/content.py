"""What the request builders have in common."""

import json
import math
import re
from collections.abc import Iterator
from typing import Any, NamedTuple, TypeAlias

import orjson
import pybase64

from runyard.v1.message_pb2 import Attachment, ModelSettings, ToolDefinition, ToolResult
from runyard.v1.router_pb2 import GenerateRequest

Json: TypeAlias = dict[str, Any]

# Base64 takes three bytes at a time.
PIECE_BYTES = 3 * 2**16
PDF = "application/pdf"
OPENAI_REASONING_MODEL = re.compile(r"gpt-[5-9]|o\d")


class Base64(NamedTuple):
    """In a body, it stands for a JSON string."""

    attachment: Attachment
    prefix: str = ""


class Content:
    """A body as JSON. Attachments are encoded only as it is read, in pieces, which saves three copies of each."""

    def __init__(self, body: Json) -> None:
        self._files: list[bytes] = []
        # JSON has no NUL of its own.
        self._between = orjson.dumps(body, default=self._leave_gap).split(b"\0")
        self.size = sum(map(len, self._between)) + sum(4 * math.ceil(len(file) / 3) for file in self._files)

    def _leave_gap(self, encoded: Base64) -> orjson.Fragment:
        self._files.append(encoded.attachment.data)
        return orjson.Fragment(orjson.dumps(encoded.prefix)[:-1] + b'\0"')

    @property
    def is_one_piece(self) -> bool:
        return len(self._between) == 1

    def __iter__(self) -> Iterator[bytes]:
        """It can be read once, and lets go of each file as it is done."""
        for text in self._between:
            yield text
            file = self._files.pop(0) if self._files else b""
            for start in range(0, len(file), PIECE_BYTES):
                yield pybase64.b64encode(file[start : start + PIECE_BYTES])

    def whole(self) -> bytes:
        return b"".join(self)


def data_url(attachment: Attachment) -> Base64:
    return Base64(attachment, f"data:{attachment.media_type};base64,")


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
