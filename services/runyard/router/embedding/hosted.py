"""Embeddings from an OpenAI-style API or from Bedrock, cached."""

import asyncio
import hashlib
import json
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any
from urllib.parse import quote

import numpy as np
from cachetools import TTLCache

from runyard.ext import Endpoint, Fault, ProviderError
from runyard.ext.text import suggest
from runyard.kit.errors import FailedPrecondition, InvalidArgument, RunyardError, Unavailable
from runyard.kit.identity import Caller
from runyard.kit.settings import Settings
from runyard.kit.settings.core import MIB
from runyard.kit.sharing import Gate
from runyard.kit.sql import Database
from runyard.router.breakers import PASSING, Breakers, Call, wait_after
from runyard.router.endpoints import account_of, endpoints
from runyard.router.prices import Tariff, look_up
from runyard.router.providers.faults import classify, unreachable
from runyard.router.redaction import Redaction
from runyard.router.usage import ADD_USAGE, usage_row
from runyard.v1.message_pb2 import Usage
from runyard.v1.router_pb2 import Embedding, EmbedResponse

CACHE_BYTES, CACHE_SECONDS = 16 * MIB, 3600
# An embedding is safe to ask for twice. A run can come back to a search, but an upload would have to be sent again.
QUERY_PAUSES, PASSAGE_PAUSES = (0.25,), (0.5, 1, 2)
LONGEST_QUERY_WAIT_SECONDS = 1
REQUESTS_AT_ONCE = 8


def open_hosted(settings: Settings, database: Database, redaction: Redaction, breakers: Breakers) -> "HostedModel":
    provider, known = settings.embedding.model.partition("/")[0], endpoints(settings)
    if provider not in known:
        problem = f"embedding.model names the provider {provider!r}, which is not set up{suggest(provider, known)}"
        raise FailedPrecondition("UNKNOWN_PROVIDER", f"{problem}; a model from the hub starts with `local/`")
    kinds = {"openai-chat": OpenAiModel, "openai-responses": OpenAiModel, "bedrock": TitanModel}
    if (api := known[provider].api) not in kinds:
        raise FailedPrecondition("NO_EMBEDDINGS", f"embedding.model names {provider!r}, but {api} has no embeddings")
    return kinds[api](known[provider], settings, database, redaction, breakers)


class HostedModel(ABC):
    texts_per_request: int

    def __init__(
        self, endpoint: Endpoint, settings: Settings, database: Database, redaction: Redaction, breakers: Breakers
    ) -> None:
        self.endpoint, self.account, self._breakers = endpoint, account_of(endpoint), breakers
        self.name = self.label = settings.embedding.model
        self._database, self._redaction = database, redaction
        self._model, self._dimensions = self.name.partition("/")[2], settings.embedding.dimensions
        self._client = self._connect(endpoint)
        self._cache: TTLCache[bytes, np.ndarray] = TTLCache(CACHE_BYTES, CACHE_SECONDS, getsizeof=lambda v: v.nbytes)
        price = settings.prices.get(self.name)
        self._tariff = Tariff({0: price}) if price else look_up(self._model, endpoint.name, endpoint.base_url)[0]
        self._slots = Gate(REQUESTS_AT_ONCE)

    @abstractmethod
    def _connect(self, endpoint: Endpoint) -> Any: ...

    @abstractmethod
    async def _request(self, texts: Sequence[str]) -> tuple[list[Any], int]:
        """The vectors, and the tokens charged."""

    async def embed(self, texts: Sequence[str], caller: Caller, redact_pii: bool, query: bool) -> EmbedResponse:
        if redact_pii:
            texts, _ = await self._redaction.of_texts(texts, caller)
        # By user, or a quick answer would tell what somebody else has stored.
        keys = {text: hashlib.sha256(repr((caller.tenant, caller.user, text)).encode()).digest() for text in texts}
        vectors = {text: vector for text, key in keys.items() if (vector := self._cache.get(key)) is not None}
        missing, size = [text for text in keys if text not in vectors], self.texts_per_request
        response = EmbedResponse(model=self.name)

        async def fetch(batch: list[str]) -> None:
            found, tokens = await self._despite_blips(batch, Call.of(caller, keys[batch[0]].hex()), query)
            response.usage.input_tokens += tokens
            for text, vector in zip(batch, found, strict=True):
                vectors[text] = self._cache[keys[text]] = vector.copy()

        try:
            async with asyncio.TaskGroup() as requests:
                for first in range(0, len(missing), size):
                    requests.create_task(fetch(missing[first : first + size]))
        except* RunyardError as failures:
            raise failures.exceptions[0] from None
        finally:
            await self._charge(response.usage, caller)
        response.embeddings.extend(Embedding(values=vectors[text].tolist()) for text in texts)
        return response

    async def _charge(self, usage: Usage, caller: Caller) -> None:
        """It adds to the user's totals, but is no model call."""
        if usage.input_tokens:
            usage.cost_usd, usage.unpriced = self._tariff.cost(usage) if self._tariff else 0, self._tariff is None
            await self._database.execute(ADD_USAGE, usage_row(caller, "", self.name, 0, usage))

    async def _despite_blips(self, texts: list[str], call: Call, query: bool) -> tuple[np.ndarray, int]:
        """While the model rests, only a probe of the searches is sent."""
        breakers, pauses = self._breakers, list(QUERY_PAUSES if query else PASSAGE_PAUSES)
        while True:
            rest = (await breakers.rests([self])).get(self.name)
            if (
                query
                and rest
                and Fault(rest.reason) in PASSING
                and (wait := await breakers.probe(self, rest, needed=True))
            ):
                raise self._failure(rest.as_error(call), wait)
            try:
                found = await self._checked(texts)
            except ProviderError as error:
                if error.fault in PASSING:
                    await breakers.failed(self, error, call)
                wait = wait_after(error)
                if error.fault not in PASSING or not pauses or (query and (rest or wait > LONGEST_QUERY_WAIT_SECONDS)):
                    raise self._failure(error, wait) from None
                await asyncio.sleep(max(wait, pauses.pop(0)))
            else:
                await breakers.answered(self)
                return found

    async def _checked(self, texts: list[str]) -> tuple[np.ndarray, int]:
        """Unit vectors, whatever the server's habits."""
        try:
            with await self._slots.enter():
                found, tokens = await self._request(texts)
            vectors = np.array(found, np.float64)
            lengths = np.linalg.norm(vectors, axis=1, keepdims=True)
            if lengths.shape != (len(texts), 1) or not (np.isfinite(lengths) & (lengths > 0)).all():
                raise ValueError
            return (vectors / lengths).astype(np.float32), min(max(int(tokens), 0), 2**31)
        # The two SDKs share no base class for their errors.
        except Exception as error:
            if (failure := _provider_error(error)) is None:
                message = f"the embedding model {self.name} gave no usable vectors ({type(error).__name__})"
                raise Unavailable(Fault.UNAVAILABLE.value, message) from error
            raise failure from error

    def _failure(self, error: ProviderError, wait: float) -> RunyardError:
        message = f"the embedding model {self.name} failed: {error}"
        if error.fault in PASSING:
            return Unavailable(error.reason, message, retry_after=self._breakers.turn_to_return(self, wait))
        # Any other fault is the operator's to fix.
        return (InvalidArgument if error.fault is Fault.TOO_LONG else FailedPrecondition)(error.reason, message)

    async def close(self) -> None:
        await self._client.close()


def _provider_error(error: Any) -> ProviderError | None:
    if hasattr(error, "status_code"):
        return classify(error.status_code, error.body, error.response.headers)
    return unreachable(error) if hasattr(error, "request") else None


class OpenAiModel(HostedModel):
    texts_per_request = 64

    def _connect(self, endpoint: Endpoint) -> Any:
        from runyard.router.providers.openai import openai_client

        return openai_client(endpoint)

    async def _request(self, texts: Sequence[str]) -> tuple[list[Any], int]:
        # Not every compatible server knows base64, which the SDK would ask for.
        body: dict[str, Any] = {"model": self._model, "input": texts, "encoding_format": "float"}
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
        # As bytes, or the SDK would add a field of Anthropic's, which Titan refuses.
        path = f"/model/{quote(self._model, safe=':')}/invoke"
        reply = await self._client.post(path, content=json.dumps(body).encode(), cast_to=object)
        return [reply["embedding"]], reply.get("inputTextTokenCount") or 0
