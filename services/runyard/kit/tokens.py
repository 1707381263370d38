"""Counts tokens without a tokenizer, since each model has its own and many are not published."""

import re

from runyard.kit.messages import BYTES_PER_TOKEN
from runyard.v1.message_pb2 import Attachment, Message
from runyard.v1.router_pb2 import GenerateRequest

# OpenAI's Responses API refuses a lower cap.
MIN_OUTPUT_TOKENS = 16
# What a chat template puts around a message, a part or a tool.
FRAMING_TOKENS = 8
# For an image or a PDF page.
TYPICAL_PICTURE_TOKENS, MOST_PICTURE_TOKENS = 1600, 6000
PDF_PAGE = re.compile(rb"/Type\s*/Page\b")
LEAST_PDF_PAGE_BYTES = 2000


def estimate_message(message: Message) -> int:
    others = [part for part in message.parts if not part.HasField("attachment")]
    pictures = len(message.parts) - len(others)
    # To measure a picture's bytes is to copy them.
    size = sum(part.ByteSize() for part in others) if pictures else message.ByteSize()
    return size // BYTES_PER_TOKEN + FRAMING_TOKENS + TYPICAL_PICTURE_TOKENS * pictures


def estimate_input(request: GenerateRequest) -> int:
    return _head_bytes(request) // BYTES_PER_TOKEN + sum(map(estimate_message, request.messages))


def most_input(request: GenerateRequest) -> int:
    """An upper bound, but for whatever a provider adds to the prompt by itself."""
    tokens = _head_bytes(request) + FRAMING_TOKENS * (2 + len(request.tools))
    for part in (part for message in request.messages for part in message.parts):
        is_picture = part.HasField("attachment")
        tokens += FRAMING_TOKENS + (MOST_PICTURE_TOKENS * pages_of(part.attachment) if is_picture else part.ByteSize())
    return tokens


def _head_bytes(request: GenerateRequest) -> int:
    texts = request.instructions + request.output_schema_json
    return len(texts.encode()) + sum(tool.ByteSize() for tool in request.tools)


def pages_of(attachment: Attachment) -> int:
    if attachment.HasField("stored") or attachment.media_type.startswith("image/"):
        return attachment.stored.pages or 1
    # A PDF may compress its list of pages.
    return len(PDF_PAGE.findall(attachment.data)) or 1 + len(attachment.data) // LEAST_PDF_PAGE_BYTES
