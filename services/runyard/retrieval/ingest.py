"""The ways in which documents come to be indexed: an upload, a source, or a rebuild."""

import asyncio
import hashlib
import json
import logging
import tempfile
import time
from collections.abc import AsyncIterable, AsyncIterator
from contextlib import suppress
from functools import partial

from opentelemetry.metrics import Meter
from sqlalchemy import Connection, func, select, true, tuple_

from runyard.ext import Source, SourceDocument
from runyard.ext.text import clean, dump_json
from runyard.kit.audit import audit
from runyard.kit.errors import FailedPrecondition, InvalidArgument, NotFound, ResourceExhausted
from runyard.kit.identity import Caller
from runyard.kit.rpc.handlers import violations_of
from runyard.kit.settings.core import MIB
from runyard.kit.sql import Database, Record, restored_at
from runyard.retrieval import formats
from runyard.retrieval.collections import RESERVED, Place, document_of
from runyard.retrieval.parser import Parser, check_name, refusal
from runyard.retrieval.revisions import Revisions, Superseded, chunk_id
from runyard.retrieval.tables import chunks, collections, documents
from runyard.retrieval.vectors import Vectors
from runyard.v1.message_pb2 import Error, Hit
from runyard.v1.retrieval_pb2 import DocumentHeader, IngestDocumentResponse, IngestProgress, SyncSourceRequest

log = logging.getLogger(__name__)

REINDEX_AT_ONCE, CHECK_AT_ONCE = 8, 500
_OWNER = collections.c.tenant, collections.c.user_id, collections.c.name.label("collection")
OWNED_DOCUMENTS = select(documents, *_OWNER).where(documents.c.collection_id == collections.c.id)


async def whole(data: bytes) -> AsyncIterator[bytes]:
    yield data


class Ingest:
    def __init__(
        self, database: Database, parser: Parser, revisions: Revisions, vectors: Vectors, meter: Meter, max_bytes: int
    ) -> None:
        self._database, self._parser, self._revisions, self._vectors = database, parser, revisions, vectors
        self._max_bytes = max_bytes
        self._mended_restore: float | None = None
        self._indexed = meter.create_counter("runyard.retrieval.chunks", description="Chunks ingested.")

    async def upload(
        self, caller: Caller, header: DocumentHeader, data: AsyncIterable[bytes]
    ) -> IngestDocumentResponse:
        place, name = Place.of(caller, header.user, header.collection), header.name
        # A service keeps the text of its own collection elsewhere too, and has nobody to pass a refusal to.
        unasked: formats.Secrets = "mask" if place.name.startswith(RESERVED) else "refuse"
        secrets: formats.Secrets = "keep" if header.allow_secrets else unasked
        check_name(name, secrets)
        digest, metadata_json = hashlib.sha256(), dump_json(dict(header.metadata), sort_keys=True)
        with tempfile.SpooledTemporaryFile(MIB) as content:
            async for piece in data:
                if content.tell() + len(piece) > self._max_bytes:
                    limit = f"{self._max_bytes} bytes (limits.document_bytes)"
                    raise refusal(name, "DOCUMENT_TOO_LARGE", f"it is larger than {limit}")
                digest.update(piece)
                try:
                    content.write(piece)
                except OSError as error:
                    raise ResourceExhausted("NO_SPACE", f"{name}: it cannot be held: {error.strerror}") from None
            size, old = content.tell(), await self._revisions.current(place, name)
            same = old if old and (old.sha256, old.metadata_json) == (digest.hexdigest(), metadata_json) else None
            reading = f"{formats.EDITION} {secrets}"
            if same and same.reading == reading:
                return IngestDocumentResponse(document=document_of(place.name, same))
            passages, notices = await self._parser.parse(name, content, size, secrets)
        if same and passages == await self._passages(same):
            await self._database.execute(
                documents.update().where(documents.c.revision == same.revision).values(reading=reading)
            )
            return IngestDocumentResponse(document=document_of(place.name, same))
        facts = {
            "sha256": digest.hexdigest(),
            "size_bytes": size,
            "metadata_json": metadata_json,
            "redact_pii": header.redact_pii,
            "updated_at": time.time(),
            "reading": reading,
        }

        response = IngestDocumentResponse(changed=True, notices=notices)

        def record(connection: Connection, replaced: Record | None) -> None:
            response.replaced = replaced is not None
            place.audit(connection, caller, "document.replace" if replaced else "document.add", document=name)

        row = await self._revisions.write(place, header, passages, facts, record)
        self._indexed.add(len(passages))
        response.document.CopyFrom(document_of(place.name, row))
        return response

    async def sync(self, caller: Caller, source: Source, request: SyncSourceRequest) -> AsyncIterator[IngestProgress]:
        place = Place.of(caller, "", request.collection)
        seen: set[str] = set()
        async for header, data in _read_source(source, place):
            seen.add(header.name)
            header.allow_secrets = request.allow_secrets
            progress = IngestProgress(document=header.name, done=len(seen))
            try:
                if problems := violations_of(header):
                    raise refusal(header.name, "BAD_REQUEST", "; ".join(map(": ".join, problems.items())))
                progress.notices.extend((await self.upload(caller, header, whole(data))).notices)
            except InvalidArgument as error:
                progress.error.CopyFrom(Error(reason=error.reason, message=error.message))
            yield progress
        held = select(documents.c.name, documents.c.metadata_json).where(documents.c.collection_id == place.id)
        for name, metadata_json in await self._database.fetch(held) if request.prune else ():
            if name not in seen and json.loads(metadata_json).get("source") == source.name:
                with suppress(NotFound):
                    await self._revisions.delete_document(caller, place, name)

    async def reindex(self, caller: Caller) -> AsyncIterator[IngestProgress]:
        """Embeds every document again from its stored chunks. Searches go on meanwhile, if the model is the same."""
        scope = true() if caller.root else collections.c.tenant == caller.tenant
        listed = OWNED_DOCUMENTS.where(scope)
        total = (await self._database.fetch(select(func.count()).select_from(listed.subquery())))[0][0]
        await self._database.transact(lambda connection: audit(connection, caller, "index.rebuild", caller.tenant))
        key, last, done = (documents.c.collection_id, documents.c.name), ("", ""), 0
        page = listed.order_by(*key).limit(REINDEX_AT_ONCE)
        while rows := await self._database.fetch(page.where(tuple_(*key) > last)):
            for row, error in zip(rows, await asyncio.gather(*map(self._rebuild, rows)), strict=True):
                last, done = (row.collection_id, row.name), done + 1
                yield IngestProgress(
                    document=f"{row.collection}/{row.name}", done=done, total=max(done, total), error=error
                )
        await self._revisions.sweep()
        await self._vectors.drop_unused()

    async def mend_after_restore(self) -> None:
        """Restored SQL brings back documents whose vectors an outside index has since dropped."""
        if (restore := await self._database.transact(restored_at)) == self._mended_restore:
            return
        store, last = await self._vectors.store(), ""
        page = OWNED_DOCUMENTS.order_by(documents.c.revision).limit(CHECK_AT_ONCE)
        while rows := await self._database.fetch(page.where(documents.c.revision > last)):
            for index in {row.index_name for row in rows}:
                firsts = {chunk_id(row.revision, 0): row for row in rows if row.index_name == index}
                for lost in await store.lacks(index, list(firsts)) if await store.exists(index) else firsts:
                    await self._rebuild(firsts[lost])
            last = rows[-1].revision
        self._mended_restore = restore

    async def _passages(self, document: Record) -> list[Hit]:
        stored = select(chunks.c.hit).where(chunks.c.revision == document.revision).order_by(chunks.c.id)
        return [Hit.FromString(chunk.hit) for chunk in await self._database.fetch(stored)]

    async def _rebuild(self, row: Record) -> Error | None:
        passages = await self._passages(row)
        header = DocumentHeader(name=row.name, metadata=json.loads(row.metadata_json), redact_pii=row.redact_pii)
        facts = {column.name: row._mapping[column] for column in documents.c}
        place = Place(row.tenant, row.user_id, row.collection)
        try:
            with suppress(Superseded):
                await self._revisions.write(place, header, passages, facts, partial(_require_unchanged, row))
        except InvalidArgument as error:
            return Error(reason=error.reason, message=error.message)
        return None


def _require_unchanged(expected: Record, _: Connection, found: Record | None) -> None:
    if found is None or found.revision != expected.revision:
        raise Superseded(expected.name)


async def _read_source(source: Source, place: Place) -> AsyncIterator[tuple[DocumentHeader, bytes]]:
    def as_upload(document: SourceDocument) -> tuple[DocumentHeader, bytes]:
        metadata, content = {**document.metadata, "source": source.name}, document.content
        header = DocumentHeader(collection=place.name, name=clean(document.name), metadata=metadata)
        return header, clean(content).encode() if isinstance(content, str) else bytes(content)

    try:
        async for document in source.documents(place.tenant):
            yield as_upload(document)
    except Exception as error:
        # Its message may hold the operator's credentials.
        log.exception("a source failed", extra={"source": source.name})
        cause = f"{type(error).__name__}, which the server's log has; nothing was pruned"
        raise FailedPrecondition("SOURCE_FAILED", f"the source {source.name!r} failed with {cause}") from None
