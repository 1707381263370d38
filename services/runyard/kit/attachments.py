"""An attachment is stored as its run is accepted, and from then on travels by reference.

So the log, the memory service and the calls between them never copy it. Only a call to a model loads it.
"""

from collections.abc import Iterable
from copy import deepcopy
from typing import TypeVar

from google.protobuf.message import Message as Proto

from runyard.kit import payloads
from runyard.kit.sharing import Owner
from runyard.kit.sql import Database
from runyard.kit.tokens import pages_of
from runyard.v1.message_pb2 import Attachment, Message, StoredData

M = TypeVar("M", bound=Proto)


def attached_to(messages: Iterable[Message]) -> list[Attachment]:
    return [part.attachment for message in messages for part in message.parts if part.HasField("attachment")]


def size_of(attachment: Attachment) -> int:
    return attachment.stored.size or len(attachment.data)


def set_apart(message: M, attachments: Iterable[Attachment]) -> tuple[M, payloads.Packed]:
    """The message with references for the data of these attachments of its own, and packed with that data."""
    referred = {}
    for attachment in attachments:
        reference = payloads.reference_to(data := attachment.data)
        referred[reference] = data
        attachment.stored.CopyFrom(StoredData(reference=reference, size=len(data), pages=pages_of(attachment)))
        attachment.ClearField("data")
    # Protobuf frees a cleared field only with its whole message.
    return deepcopy(message), payloads.pack(message, referred=referred)


async def load(database: Database, owner: Owner, attachments: Iterable[Attachment]) -> None:
    """Gives each its data back. Raises NotFound if that has been deleted."""
    if stored := [each for each in attachments if each.HasField("stored")]:
        found = await payloads.read(database, owner, [each.stored.reference for each in stored])
        for attachment, data in zip(stored, found, strict=True):
            attachment.data = data
            attachment.ClearField("stored")
