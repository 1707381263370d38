"""Reads what a protocol's caller sends."""

import base64
import mimetypes
from contextlib import suppress
from typing import Any, TypeVar
from urllib.parse import unquote_to_bytes

import pybase64
from pydantic import BaseModel, ValidationError

from runyard.gateway.shapes import bad_request
from runyard.kit.errors import InvalidArgument
from runyard.kit.messages import MEDIA_TYPES
from runyard.v1.message_pb2 import Part

M = TypeVar("M", bound=BaseModel)


def invalid(field: str, problem: str, reason: str = "BAD_REQUEST") -> InvalidArgument:
    return InvalidArgument(reason, f"{field}: {problem}", fields={field: problem})


def unsupported(field: str, problem: str = "Runyard cannot honour this; leave it out") -> InvalidArgument:
    return invalid(field, problem, "UNSUPPORTED_PARAMETER")


def validated(model: type[M], values: Any) -> M:
    try:
        return model.model_validate(values)
    except ValidationError as error:
        raise bad_request(error) from None


def file_part(field: str, data: bytes, media_type: str, name: str = "") -> Part:
    """An image or PDF as an attachment, and a text file as text."""
    media_type = media_type.partition(";")[0].strip().lower().replace("image/jpg", "image/jpeg")
    if media_type in ("", "application/octet-stream"):
        media_type = mimetypes.guess_type(name)[0] or media_type
    if media_type in MEDIA_TYPES:
        part = Part()
        part.attachment.name, part.attachment.media_type, part.attachment.data = name, media_type, data
        return part
    if not (media_type.startswith("text/") or media_type == "application/json"):
        raise unsupported(field, f"a file must be text or one of {', '.join(MEDIA_TYPES)}, not {media_type!r}")
    try:
        return Part(text=f"The file {name or 'attached'}:\n{data.decode('utf-8-sig')}")
    except UnicodeDecodeError:
        raise invalid(field, "a text file must be UTF-8") from None


def _decoded(text: str) -> bytes:
    with suppress(ValueError):  # Most is well formed, and this way is many times quicker.
        return pybase64.b64decode(text, validate=True)
    return base64.b64decode("".join(text.split()).rstrip("=") + "==", altchars="-_")


def encoded_part(field: str, text: str, media_type: str = "", name: str = "") -> Part:
    """From a data URL or bare base64. No other URL is fetched, or a caller could reach what the gateway can."""
    if text[:5].lower() == "data:":
        head, _, text = text.partition(",")
        media_type = head[5:] or media_type
        if not head.lower().endswith(";base64"):
            return file_part(field, unquote_to_bytes(text), media_type, name)
    elif ":" in text:
        raise unsupported(field, "Runyard fetches no URL for a caller; send the content, as base64 or a data: URL")
    try:
        data = _decoded(text)
    except ValueError:
        raise invalid(field, "this is not base64") from None
    return file_part(field, data, media_type, name)
