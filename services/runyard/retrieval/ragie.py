"""Ragie, a hosted retrieval service. Each tenant is a partition."""

import asyncio
import hashlib
import re
from typing import TYPE_CHECKING, Any

from runyard.ext.text import clean, parse_json
from runyard.kit.settings import retrieval
from runyard.v1.message_pb2 import Hit
from runyard.v1.retrieval_pb2 import SearchRequest

if TYPE_CHECKING:
    import httpx2


class RagieFailed(Exception):
    """Its message is the cause."""


def partition_of(tenant: str) -> str:
    """Ragie's names are lower case. Any other tenant gets a hash, in a form that no plain name is given."""
    if re.fullmatch("[a-z0-9][a-z0-9_-]*", tenant):
        return tenant
    return f"_{hashlib.sha256(tenant.encode()).hexdigest()[:32]}"


def _open_client() -> "httpx2.AsyncClient":
    import httpx2

    return httpx2.AsyncClient(timeout=None)


class Ragie:
    def __init__(self, settings: retrieval.Ragie | None) -> None:
        self._settings = settings
        self.collections = settings.collections if settings else {}
        self._client = _open_client() if settings else None

    async def search(self, collection: str, request: SearchRequest, tenant: str) -> list[Hit]:
        import httpx2

        settings, client = self._settings, self._client
        assert settings and client
        if request.redact_pii:
            raise RagieFailed("redact_pii keeps the query from it")
        body: dict[str, Any] = {"query": request.query, "top_k": request.limit, "partition": partition_of(tenant)}
        # Joined, not merged, so that a caller's filter can only narrow the operator's.
        if pairs := [*self.collections[collection].items(), *request.filter.items()]:
            body["filter"] = {"$and": [{key: {"$eq": value}} for key, value in pairs]}
        headers = {"Authorization": f"Bearer {settings.api_key.get_secret_value()}"}
        try:
            async with asyncio.timeout(settings.timeout_seconds):
                reply = await client.post(f"{settings.base_url.rstrip('/')}/retrievals", json=body, headers=headers)
            if not reply.is_success:
                raise RagieFailed(f"it answered {reply.status_code}")
            return [_hit(collection, chunk) for chunk in parse_json(reply.text)["scored_chunks"]]
        except (TimeoutError, httpx2.HTTPError):
            raise RagieFailed("it cannot be reached") from None
        except (ValueError, TypeError, KeyError, AttributeError, OverflowError):
            raise RagieFailed("its answer cannot be read") from None

    async def close(self) -> None:
        if self._client:
            await self._client.aclose()


def _hit(collection: str, chunk: dict[str, Any]) -> Hit:
    return Hit(
        collection=collection,
        document=clean(chunk["document_name"]),
        text=clean(chunk["text"]),
        score=chunk["score"],
        page=(chunk.get("metadata") or {}).get("start_page") or 0,
        metadata={clean(key): clean(str(value)) for key, value in (chunk.get("document_metadata") or {}).items()},
    )
