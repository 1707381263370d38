"""Redacts all that a request holds. Each text is searched once, and a long one in a child process."""

import hashlib
import importlib
import os
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from cachetools import TTLCache
from google.protobuf.message import Message

from runyard.kit.children import ChildDied, Children
from runyard.kit.errors import InvalidArgument, Outage
from runyard.kit.identity import Caller
from runyard.kit.sealing import Keyring
from runyard.kit.settings.core import KIB, MIB
from runyard.kit.sharing import offload
from runyard.v1.message_pb2 import Part
from runyard.v1.router_pb2 import GenerateRequest

# Its libraries are large, so it is loaded on first use.
if TYPE_CHECKING:
    from runyard.router.pii import Form, Redacted, Redactor

# Text that is dense with numbers takes five seconds for each MiB.
MOST_ON_A_THREAD, MOST_IN_ONE_TURN = 16 * KIB, 64 * KIB
# Every step of a run sends again all that the last one did.
CACHE_BYTES, CACHE_SECONDS, ENTRY_BYTES = 64 * MIB, 600, 400


class Redaction:
    def __init__(self, keyring: Keyring) -> None:
        self._keyring = keyring
        self._children = Children(min(max(1, (os.cpu_count() or 1) // 2), 4))
        self._done: TTLCache[bytes, Redacted] = TTLCache(
            CACHE_BYTES, CACHE_SECONDS, getsizeof=lambda done: ENTRY_BYTES + len(done.text) + len(done.values_json)
        )

    async def of_request(self, original: GenerateRequest, caller: Caller) -> tuple[GenerateRequest, "Redactor | None"]:
        if not original.redact_pii:
            return original, None
        request = GenerateRequest()
        request.CopyFrom(original)
        places = list(_places(request))
        texts, redactor = await self._redact([(form, getattr(at, field)) for at, field, form in places], caller)
        for (at, field, _), text in zip(places, texts, strict=True):
            setattr(at, field, text)
        return request, redactor

    async def of_texts(self, texts: Sequence[str], caller: Caller) -> tuple[list[str], "Redactor"]:
        return await self._redact([("text", text) for text in texts], caller)

    async def _redact(self, texts: Sequence[tuple["Form", str]], caller: Caller) -> tuple[list[str], "Redactor"]:
        key, *others = self._keyring.placeholder_keys
        pii = await offload(importlib.import_module, "runyard.router.pii")
        redactor: Redactor = pii.Redactor(key, caller, others)
        # By user, or a quick answer would tell what somebody else has sent.
        digests = [hashlib.sha256(redactor.identity + f"{form} {text}".encode()).digest() for form, text in texts]
        missing, done = dict(zip(digests, texts, strict=True)), dict[bytes, "Redacted"]()

        def recall(wanted: Sequence[bytes]) -> list[bytes]:
            done.update((digest, known) for digest in wanted if (known := self._done.get(digest)))
            return [digest for digest in wanted if digest not in done]

        for size, batch in _batches({digest: len(missing[digest][1]) for digest in recall(list(missing))}):
            if size <= MOST_ON_A_THREAD:
                results = await offload(redactor.each, [missing[digest] for digest in batch])
            else:
                async with self._children.turn() as child:
                    batch = recall(batch)  # Another call may have done some meanwhile.
                    try:
                        results = await child.call(redactor.each, [missing[digest] for digest in batch])
                    except ChildDied:
                        raise Outage("REDACTION_FAILED", "the process that redacts text ended; try again") from None
            for digest, result in zip(batch, results, strict=True):
                done[digest] = result
                if self._done.getsizeof(result) <= CACHE_BYTES:
                    self._done[digest] = result
        redactor.learn(done[digest] for digest in missing)
        return [done[digest].text for digest in digests], redactor

    async def rest(self) -> None:
        self._done.expire()
        await self._children.rest()

    async def aclose(self) -> None:
        await self._children.close()


def _batches(sizes: dict[bytes, int]) -> Iterator[tuple[int, list[bytes]]]:
    total, batch = 0, list[bytes]()
    for digest, size in sizes.items():
        batch.append(digest)
        if (total := total + size) >= MOST_IN_ONE_TURN:
            yield total, batch
            total, batch = 0, []
    if batch:
        yield total, batch


def _places(request: GenerateRequest) -> Iterator[tuple[Message, str, "Form"]]:
    """The fields to redact. What cannot be redacted is taken out on the way."""
    for index, message in enumerate(request.messages):
        earlier = index < request.history_length
        for position, part in reversed(list(enumerate(message.parts))):
            # Signed thinking cannot be edited, and an earlier run may have had no redaction.
            if earlier and part.HasField("thinking"):
                del message.parts[position]
            else:
                yield from _places_in(part, earlier)
    yield request, "instructions", "text"
    yield request, "output_schema_json", "schema"
    for tool in request.tools:
        yield tool, "description", "text"
        yield tool, "input_schema_json", "schema"


def _places_in(part: Part, earlier: bool) -> Iterator[tuple[Message, str, "Form"]]:
    match part.WhichOneof("kind"):
        case "text":
            yield part, "text", "text"
        case "reference":
            yield part.reference, "source", "text"
            yield part.reference, "text", "text"
        case "tool_call":
            yield part.tool_call, "arguments_json", "json"
        case "tool_result":
            yield part.tool_result, "result", "text"
        case "attachment" if earlier:
            part.text = "[An attachment is not shown.]"
        case "attachment":
            raise InvalidArgument(
                "ATTACHMENT_NOT_REDACTABLE", "redact_pii cannot see into attachments; send their text instead"
            )
