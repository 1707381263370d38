"""Embeddings from an OpenAI-style API or from Bedrock, cached."""

import asyncio
import hashlib
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any
from urllib.parse import quote

import numpy as np
from cachetools import TTLCache

from runyard.ext import Endpoint, Fault
from runyard.kit.errors import FailedPrecondition, InvalidArgument, RunyardError, Unavailable, suggest
from runyard.kit.identity import Caller
from runyard.kit.node import Node
from runyard.kit.settings.core import MIB
from runyard.router.endpoints import endpoints
from runyard.router.pii import Redactor
from runyard.v1.router_pb2 import Embedding, EmbedResponse

CACHE_BYTES, CACHE_SECONDS = 16 * MIB, 3600
# The SDKs back off and honour Retry-After. An embedding is safe to ask for twice.
RETRIES = 3
REQUESTS_AT_ONCE = 8


def open_hosted(node: Node) -> "HostedModel":
    provider, known = node.settings.embedding.model.partition("/")[0], endpoints(node.settings)
    if provider not in known:
        problem = f"embedding.model names the provider {provider!r}, which is not set up{suggest(provider, known)}"
        raise FailedPrecondition("UNKNOWN_PROVIDER", f"{problem}; a model from the hub starts with `local/`")
    kinds = {"openai-chat": OpenAiModel, "openai-responses": OpenAiModel, "bedrock": TitanModel}
    if (api := known[provider].api) not in kinds:
        raise FailedPrecondition("NO_EMBEDDINGS", f"embedding.model names {provider!r}, but {api} has no embeddings")
    return kinds[api](node, known[provider])


class HostedModel(ABC):
    texts_per_request: int

    def __init__(self, node: Node, endpoint: Endpoint) -> None:
        self._node, self._name = node, node.settings.embedding.model
        self._model, self._dimensions = self._name.partition("/")[2], node.settings.embedding.dimensions
        self._client = self._connect(endpoint).with_options(max_retries=RETRIES)
        self._cache: TTLCache[bytes, np.ndarray] = TTLCache(CACHE_BYTES, CACHE_SECONDS, getsizeof=lambda v: v.nbytes)
        self._slots = asyncio.Semaphore(REQUESTS_AT_ONCE)

    @abstractmethod
    def _connect(self, endpoint: Endpoint) -> Any: ...

    @abstractmethod
    async def _request(self, texts: Sequence[str]) -> tuple[list[Any], int]:
        """The vectors, and the tokens charged."""

    async def embed(self, texts: Sequence[str], caller: Caller, redact_pii: bool) -> EmbedResponse:
        if redact_pii:
            redactor = Redactor(self._node.tokens.key("pii"), caller)
            texts = await asyncio.to_thread(list, map(redactor.redact, texts))
        # By user, or a quick answer would tell what somebody else has stored.
        keys = {text: hashlib.sha256(repr((caller.tenant, caller.user, text)).encode()).digest() for text in texts}
        vectors = {text: vector for text, key in keys.items() if (vector := self._cache.get(key)) is not None}
        missing, size = [text for text in keys if text not in vectors], self.texts_per_request
        response = EmbedResponse(model=self._name)

        async def fetch(batch: list[str]) -> None:
            found, tokens = await self._checked(batch)
            response.usage.input_tokens += tokens
            for text, vector in zip(batch, found, strict=True):
                vectors[text] = self._cache[keys[text]] = vector.copy()

        try:
            async with asyncio.TaskGroup() as requests:
                for first in range(0, len(missing), size):
                    requests.create_task(fetch(missing[first : first + size]))
        except* RunyardError as failures:
            raise failures.exceptions[0] from None
        response.embeddings.extend(Embedding(values=vectors[text].tolist()) for text in texts)
        return response

    async def _checked(self, texts: list[str]) -> tuple[np.ndarray, int]:
        """Unit vectors, whatever the server's habits."""
        try:
            async with self._slots:
                found, tokens = await self._request(texts)
            vectors = np.array(found, np.float64)
            lengths = np.linalg.norm(vectors, axis=1, keepdims=True)
            if lengths.shape != (len(texts), 1) or not (np.isfinite(lengths) & (lengths > 0)).all():
                raise ValueError
            return (vectors / lengths).astype(np.float32), min(max(int(tokens), 0), 2**31)
        # The two SDKs share no base class for their errors.
        except Exception as error:
            raise self._failure(error) from error

    def _failure(self, error: Exception) -> RunyardError:
        """The provider's own words are left out of a refused key, which they may quote."""
        status, model = getattr(error, "status_code", None), f"the embedding model {self._name}"
        if status in (401, 403):
            return FailedPrecondition(Fault.BAD_KEY.value, f"{model}: its provider rejected the key")
        if status == 404:
            return FailedPrecondition(Fault.NOT_FOUND.value, f"{model}: its provider does not know it")
        if status in (400, 413, 422):
            return InvalidArgument(Fault.REJECTED.value, f"{model} rejected the request: {error}")
        cause = f"answered {status}" if status else f"gave no usable vectors ({type(error).__name__})"
        return Unavailable(Fault.UNAVAILABLE.value, f"{model} {cause}")

    async def close(self) -> None:
        await self._client.close()


class OpenAiModel(HostedModel):
    texts_per_request = 64

    def _connect(self, endpoint: Endpoint) -> Any:
        from runyard.router.providers.openai import openai_client

        return openai_client(endpoint)

    async def _request(self, texts: Sequence[str]) -> tuple[list[Any], int]:
        # Not every compatible server knows base64, which the SDK would ask for.
        body = {"model": self._model, "input": texts, "encoding_format": "float"}
        body |= {"dimensions": self._dimensions} if self._dimensions else {}
        reply = await self._client.post("/embeddings", body=body, cast_to=object)
        ordered = sorted(reply["data"], key=lambda item: item.get("index") or 0)
        return [item["embedding"] for item in ordered], (reply.get("usage") or {}).get("prompt_tokens") or 0


class TitanModel(HostedModel):
    texts_per_request = 1

    def _connect(self, endpoint: Endpoint) -> Any:
        from runyard.router.providers.anthropic import bedrock_client

        return bedrock_client(endpoint)

    async def _request(self, texts: Sequence[str]) -> tuple[list[Any], int]:
        body = {"inputText": texts[0], **({"dimensions": self._dimensions} if self._dimensions else {})}
        reply = await self._client.post(f"/model/{quote(self._model, safe=':')}/invoke", body=body, cast_to=object)
        return [reply["embedding"]], reply.get("inputTextTokenCount") or 0
