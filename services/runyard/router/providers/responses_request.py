"""Builds a request for OpenAI's Responses API. OpenAI stores nothing, so its reasoning is sent back each time."""

from collections.abc import Iterator

import orjson

from runyard.kit.tokens import MIN_OUTPUT_TOKENS
from runyard.router.providers.content import (
    PDF,
    Json,
    data_url,
    function_of,
    given,
    instructions_for,
    openai_schema,
    openai_temperature,
    pdf_file,
    result_text,
)
from runyard.v1.message_pb2 import SPEAKER_ASSISTANT, SPEAKER_TOOL, Message, Part
from runyard.v1.router_pb2 import GenerateRequest


def responses_body(model: str, request: GenerateRequest) -> Json:
    schema, settings = openai_schema(request), request.settings
    return given(
        model=model,
        instructions=instructions_for(request, schema is not None),
        input=[item for message in request.messages for item in _items(message)],
        tools=[{"type": "function", **function_of(tool), "strict": False} for tool in request.tools],
        text=schema and {"format": {"type": "json_schema", **schema}},
        temperature=openai_temperature(model, settings),
        reasoning=given(effort=settings.effort),
        max_output_tokens=max(settings.max_output_tokens, MIN_OUTPUT_TOKENS) if settings.max_output_tokens else None,
        store=False,
        stream=True,
    )


def _items(message: Message) -> Iterator[Json]:
    if message.speaker == SPEAKER_TOOL:
        for result in (part.tool_result for part in message.parts):
            yield {"type": "function_call_output", "call_id": result.call_id, "output": result_text(result)}
    elif message.speaker == SPEAKER_ASSISTANT:
        yield from _output_items(message)
    else:
        yield {"role": "user", "content": [_user_content(part) for part in message.parts]}


def _output_items(message: Message) -> Iterator[Json]:
    """A thinking part holds a reasoning item, or the id and phase of the part after it."""
    labels: Json = {}
    for part in message.parts:
        if part.HasField("thinking"):
            labels = orjson.loads(part.thinking.payload_json)
            if labels.get("type") != "reasoning":
                continue
            yield labels
        elif part.HasField("tool_call"):
            call = part.tool_call
            yield labels | {
                "type": "function_call",
                "call_id": call.id,
                "name": call.tool,
                "arguments": call.arguments_json,
            }
        elif "id" in labels:
            content = [{"type": "output_text", "text": part.text, "annotations": []}]
            yield labels | {"type": "message", "role": "assistant", "status": "completed", "content": content}
        else:
            yield labels | {"role": "assistant", "content": part.text}
        labels = {}


def _user_content(part: Part) -> Json:
    if not part.HasField("attachment"):
        return {"type": "input_text", "text": part.text}
    if part.attachment.media_type == PDF:
        return {"type": "input_file", **pdf_file(part.attachment)}
    return {"type": "input_image", "image_url": data_url(part.attachment), "detail": "auto"}
