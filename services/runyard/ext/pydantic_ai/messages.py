"""Translates messages between pydantic-ai and Runyard. What only Runyard reads rides along unchanged."""

import base64
from collections.abc import Iterator, Sequence

from pydantic_ai import messages as theirs
from pydantic_ai.exceptions import UserError

from runyard.ext.text import clean
from runyard.v1 import message_pb2 as ours

SYSTEM = "runyard"


def user_content(message: ours.Message) -> str | list[theirs.UserContent]:
    content: list[theirs.UserContent] = []
    for part in message.parts:
        if part.HasField("attachment"):
            file = part.attachment
            content.append(
                theirs.BinaryContent(file.data, media_type=file.media_type, vendor_metadata={SYSTEM: file.name})
            )
        elif part.HasField("reference"):
            content.append(theirs.TextContent(part.reference.text, metadata=part.reference))
        else:
            content.append(part.text)
    return content[0] if len(content) == 1 and isinstance(content[0], str) else content


def response_parts(message: ours.Message) -> list[theirs.ModelResponsePart]:
    parts: list[theirs.ModelResponsePart] = []
    for part in message.parts:
        if part.HasField("tool_call"):
            parts.append(theirs.ToolCallPart(part.tool_call.tool, part.tool_call.arguments_json, part.tool_call.id))
        elif part.HasField("thinking"):
            signature = base64.b64encode(part.thinking.SerializeToString()).decode()
            parts.append(theirs.ThinkingPart("", signature=signature, provider_name=SYSTEM))
        elif part.text:
            parts.append(theirs.TextPart(part.text))
    return parts


def from_runyard(message: ours.Message) -> theirs.ModelMessage:
    if message.speaker == ours.SPEAKER_ASSISTANT:
        return theirs.ModelResponse(response_parts(message), provider_name=SYSTEM)
    if message.speaker == ours.SPEAKER_USER:
        return theirs.ModelRequest([theirs.UserPromptPart(user_content(message))])
    results = (part.tool_result for part in message.parts)
    return theirs.ModelRequest(
        [
            theirs.ToolReturnPart(r.tool, r.result, r.call_id, outcome="failed" if r.is_error else "success")
            for r in results
        ]
    )


def to_runyard(messages: Sequence[theirs.ModelMessage]) -> tuple[list[str], list[ours.Message]]:
    """The system prompts, and the rest."""
    system: list[str] = []
    said: list[ours.Message] = []
    for message in messages:
        if isinstance(message, theirs.ModelResponse):
            if parts := list(_assistant_parts(message)):
                said.append(ours.Message(speaker=ours.SPEAKER_ASSISTANT, parts=parts))
            continue
        results, prompts = [], []
        for part in message.parts:
            if isinstance(part, theirs.SystemPromptPart):
                system.append(clean(part.content))
            elif isinstance(part, theirs.UserPromptPart):
                prompts.append([part.content] if isinstance(part.content, str) else part.content)
            elif isinstance(part, theirs.ToolReturnPart):
                text, files = part.model_response_str_and_user_content(wrap_if_error=False)
                result = ours.ToolResult(call_id=part.tool_call_id, tool=part.tool_name, result=clean(text))
                result.is_error = part.outcome != "success"
                results.append(ours.Part(tool_result=result))
                prompts += [files] if files else []
            else:
                raise UserError(f"Runyard cannot send a {type(part).__name__} to a model")
        said += [ours.Message(speaker=ours.SPEAKER_TOOL, parts=results)] if results else []
        said += [ours.Message(speaker=ours.SPEAKER_USER, parts=_user_parts(prompt)) for prompt in prompts]
    return system, said


def _assistant_parts(response: theirs.ModelResponse) -> Iterator[ours.Part]:
    for part in response.parts:
        if isinstance(part, theirs.TextPart):
            yield ours.Part(text=clean(part.content))
        elif isinstance(part, theirs.ToolCallPart):
            arguments = part.args if isinstance(part.args, str) else part.args_as_json_str()
            yield ours.Part(
                tool_call=ours.ToolCall(id=part.tool_call_id, tool=part.tool_name, arguments_json=arguments)
            )
        elif isinstance(part, theirs.ThinkingPart) and part.provider_name == SYSTEM and part.signature:
            yield ours.Part(thinking=ours.Thinking.FromString(base64.b64decode(part.signature)))


def _user_parts(content: Sequence[theirs.UserContent]) -> Iterator[ours.Part]:
    for item in content:
        if isinstance(item, theirs.TextContent) and isinstance(found := item.metadata, ours.Reference):
            yield ours.Part(reference=ours.Reference(label=found.label, source=found.source, text=clean(item.content)))
        elif isinstance(item, str | theirs.TextContent):
            yield ours.Part(text=clean(item if isinstance(item, str) else item.content))
        elif isinstance(item, theirs.BinaryContent):
            name = (item.vendor_metadata or {}).get(SYSTEM, "")
            yield ours.Part(attachment=ours.Attachment(name=name, media_type=item.media_type, data=item.data))
        elif not isinstance(item, theirs.CachePoint):
            raise UserError(f"Runyard cannot send a {type(item).__name__} to a model; give text or BinaryContent")
