"""Builds a request for OpenAI's Chat Completions, and for the many servers that copy it."""

import re
from collections.abc import Iterator

import orjson

from runyard.router.providers.content import (
    OPENAI_REASONING_MODEL,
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

# Gemini refuses a call with no signature, and documents this one for calls that another model made.
UNSIGNED_CALL = {"google": {"thought_signature": "skip_thought_signature_validator"}}
OPENAI_HOSTED_MODEL = re.compile(r"gpt-(?!oss)")
# As DeepSeek's own API names them. Other hosts of its open models refuse `reasoning_content`.
DEEPSEEK_MODEL = re.compile(r"deepseek-(chat|reasoner|flash|pro|v[4-9])")
OPENROUTER_CLAUDE = re.compile(r"~?anthropic/")


def chat_body(model: str, request: GenerateRequest) -> Json:
    # On vLLM and Ollama a response format binds every token, so no tool could be called.
    schema = openai_schema(request) if not request.tools or OPENAI_HOSTED_MODEL.match(model) else None
    instructions = instructions_for(request, schema is not None)
    messages: list[Json] = [{"role": "system", "content": instructions}] if instructions else []
    for message in request.messages:
        messages += _messages(model, message)
    if request.tools and DEEPSEEK_MODEL.match(model):
        # It refuses a turn without the field, even one that another model wrote.
        messages = [{"reasoning_content": ""} | turn if turn["role"] == "assistant" else turn for turn in messages]
    # Ollama ignores the newer name, and OpenAI's reasoning models refuse the older.
    cap = "max_completion_tokens" if OPENAI_REASONING_MODEL.match(model) else "max_tokens"
    return given(
        model=model,
        messages=messages,
        tools=[{"type": "function", "function": function_of(tool)} for tool in request.tools],
        response_format=schema and {"type": "json_schema", "json_schema": schema},
        temperature=openai_temperature(model, request.settings),
        reasoning_effort=request.settings.effort,
        cache_control={"type": "ephemeral"} if OPENROUTER_CLAUDE.match(model) else None,
        stream=True,
        stream_options={"include_usage": True},
        **{cap: request.settings.max_output_tokens or None},
    )


def _messages(model: str, message: Message) -> Iterator[Json]:
    if message.speaker == SPEAKER_TOOL:
        for part in message.parts:
            yield {"role": "tool", "tool_call_id": part.tool_result.call_id, "content": result_text(part.tool_result)}
    elif message.speaker == SPEAKER_ASSISTANT:
        yield _assistant(model, message)
    elif any(part.HasField("attachment") for part in message.parts):
        yield {"role": "user", "content": [_user_content(part) for part in message.parts]}
    else:
        yield {"role": "user", "content": "\n\n".join(part.text for part in message.parts)}


def _assistant(model: str, message: Message) -> Json:
    echoed: Json = {}
    texts, calls = [], []
    for part in message.parts:
        if part.HasField("thinking"):
            echoed |= orjson.loads(part.thinking.payload_json)
        elif part.HasField("tool_call"):
            function = {"name": part.tool_call.tool, "arguments": part.tool_call.arguments_json}
            calls.append({"id": part.tool_call.id, "type": "function", "function": function})
        else:
            texts.append(part.text)
    signatures = echoed.pop("extra_content", None) or ([UNSIGNED_CALL] if model.startswith("gemini") else [])
    for call, signature in zip(calls, signatures, strict=False):
        call |= given(extra_content=signature)
    return {**echoed, "role": "assistant", "content": "".join(texts) or None, **given(tool_calls=calls)}


def _user_content(part: Part) -> Json:
    if not part.HasField("attachment"):
        return {"type": "text", "text": part.text}
    if part.attachment.media_type == PDF:
        return {"type": "file", "file": pdf_file(part.attachment)}
    return {"type": "image_url", "image_url": {"url": data_url(part.attachment)}}
