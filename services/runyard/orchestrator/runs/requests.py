"""What can be seen to be wrong from a request alone."""

from runyard.kit.errors import InvalidArgument, PermissionDenied
from runyard.kit.identity import Caller
from runyard.kit.messages import MEDIA_TYPES
from runyard.kit.settings import core
from runyard.v1.access_pb2 import ROLE_ADMIN, ROLE_SERVICE
from runyard.v1.message_pb2 import SPEAKER_ASSISTANT, SPEAKER_TOOL, SPEAKER_USER, Attachment
from runyard.v1.run_pb2 import CreateRunRequest

# A history may have this many times the text of one input.
HISTORY_INPUTS = 8
# Thinking and references are Runyard's own, and no caller may put words in their place.
PARTS_OF = {
    SPEAKER_USER: ("text", "attachment"),
    SPEAKER_ASSISTANT: ("text", "tool_call"),
    SPEAKER_TOOL: ("tool_result",),
}


def invalid(reason: str, field: str, message: str) -> InvalidArgument:
    return InvalidArgument(reason, message, fields={field: message})


def not_allowed(field: str, message: str) -> PermissionDenied:
    return PermissionDenied("OPTION_NOT_ALLOWED", message, fields={field: message})


def check_request(request: CreateRunRequest, caller: Caller, limits: core.Limits) -> None:
    texts = {"input": request.input, "instructions": request.instructions}
    schemas = [request.options.output_schema_json, *(tool.input_schema_json for tool in request.caller_tools)]
    texts["caller_tools" if request.caller_tools else "options.output_schema_json"] = "".join(schemas)
    for field, text in (texts | {"options.context.query": request.options.context.query}).items():
        if len(text.encode()) > limits.input_bytes:
            raise invalid("INPUT_TOO_LARGE", field, f"{field} is over {limits.input_bytes} bytes (limits.input_bytes)")
    ends_with_results = bool(request.history) and request.history[-1].speaker == SPEAKER_TOOL
    if not (request.input.strip() or request.attachments or ends_with_results):
        raise invalid("BAD_INPUT", "input", "input is empty")
    attachments = {f"attachments[{index}]": each for index, each in enumerate(request.attachments)}
    attachments |= _check_history(request, limits)
    sizes = {field: len(attachment.data) for field, attachment in attachments.items()}
    if sum(sizes.values()) > limits.attachment_bytes:
        message = f"attachments are over {limits.attachment_bytes} bytes in all (limits.attachment_bytes)"
        raise invalid("INPUT_TOO_LARGE", "attachments", message)
    for field, attachment in attachments.items():
        if attachment.media_type not in MEDIA_TYPES or not sizes[field] or attachment.HasField("stored"):
            message = f"attachment {attachment.name!r} must have data, and be one of {', '.join(MEDIA_TYPES)}"
            raise invalid("BAD_ATTACHMENT", field, message)
    if attachments and request.options.redact_pii:
        message = "redact_pii cannot see into attachments; send their text instead"
        raise invalid("ATTACHMENT_NOT_REDACTABLE", "attachments", message)
    if request.vars and caller.role not in (ROLE_SERVICE, ROLE_ADMIN):
        raise not_allowed("vars", "only a service or admin key may set vars")
    if any(name.startswith("@") for name in request.options.context.collections):
        raise invalid("BAD_REQUEST", "options.context.collections", "names that start with @ are reserved")


def _check_history(request: CreateRunRequest, limits: core.Limits) -> dict[str, Attachment]:
    """Gives its attachments, by field."""
    attachments, size, most = {}, 0, HISTORY_INPUTS * limits.input_bytes
    for index, message in enumerate(request.history):
        for position, part in enumerate(message.parts):
            field = f"history[{index}].parts[{position}]"
            if (kind := part.WhichOneof("kind")) not in PARTS_OF.get(message.speaker, ()):
                raise invalid("BAD_HISTORY", field, f"{field} is a {kind} part, which its speaker cannot have")
            if kind == "attachment":
                attachments[field] = part.attachment
            elif (size := size + part.ByteSize()) > most:
                problem = f"history has over {most} bytes of text ({HISTORY_INPUTS} times limits.input_bytes)"
                raise invalid("INPUT_TOO_LARGE", "history", problem)
    return attachments
