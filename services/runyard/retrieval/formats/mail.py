"""An email, under its subject, as a mail program shows it."""

import codecs
import email.policy
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from runyard.retrieval.chunks import Section
from runyard.retrieval.formats import File, Unreadable
from runyard.retrieval.formats.html import markdown_of
from runyard.retrieval.formats.text import decode

SHOWN_HEADERS = ("Subject", "From", "To", "Cc", "Date")


def read_mail(file: File) -> list[Section]:
    message = email.message_from_bytes(file.data.removeprefix(codecs.BOM_UTF8).lstrip(), policy=email.policy.default)
    if not any(name in message for name in SHOWN_HEADERS):
        raise Unreadable("CORRUPT_DOCUMENT", "it is not an email: it starts with no Subject, From, To or Date")
    return [Section("\n\n".join(_message(message, file)), str(message.get("Subject", "")).strip())]


def _message(message: Any, file: File) -> Iterator[str]:
    yield "\n".join(f"{name}: {message[name]}" for name in SHOWN_HEADERS if name in message)
    yield from _body(message, file)


def _body(part: Any, file: File) -> Iterator[str]:
    kind = part.get_content_type()
    if kind == "message/rfc822":
        yield from _message(part.get_content(), file)
    elif kind == "multipart/alternative":
        # The same words in several forms, of which a reader sees the richest.
        forms = [each for each in part.iter_parts() if each.get_body(("html", "plain")) is not None]
        for form in sorted(forms, key=lambda each: each.get_body(("html",)) is None)[:1]:
            yield from _body(form, file)
    elif part.is_multipart():
        for inner in part.iter_parts():
            yield from _body(inner, file)
    elif kind in ("text/plain", "text/html") and not part.is_attachment():
        text = _text(part, file)
        yield (markdown_of(text, file) if kind == "text/html" else text).strip()
    elif name := part.get_filename():
        file.left_out("its attachments, which can be ingested as files")
        yield f"[attachment: {name}]"


def _text(part: Any, file: File) -> str:
    if part.get_content_charset("us-ascii") == "us-ascii":
        return decode(replace(file, data=part.get_payload(decode=True)))
    return str(part.get_content()).replace("\r\n", "\n")
