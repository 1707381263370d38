"""The router's Embed and Rerank. Models and SDKs load on first use, off the event loop."""

import asyncio
import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Generic, TypeVar

from runyard.kit.errors import InvalidArgument
from runyard.kit.identity import Caller
from runyard.kit.settings import Settings
from runyard.kit.sharing import Threads
from runyard.kit.sql import Database
from runyard.kit.telemetry import Tracer
from runyard.router.breakers import Breakers
from runyard.router.redaction import Redaction
from runyard.v1.router_pb2 import Embedding, EmbedRequest, EmbedResponse, RerankRequest, RerankResponse

if TYPE_CHECKING:
    from runyard.router.embedding.cross_encoder import CrossEncoder
    from runyard.router.embedding.encoder import Encoder
    from runyard.router.embedding.hosted import HostedModel

T = TypeVar("T")
# The rest of a longer text is not read.
MAX_CHARACTERS = 8000
MAX_THREADS = 8


class _Lazy(Generic[T]):
    """Loads once, however many wait or give up. A failed load is tried again by the next caller."""

    def __init__(self, load: Callable[[], T]) -> None:
        self._load = load
        self._loading: asyncio.Future[T] | None = None

    @property
    def loaded(self) -> T | None:
        loading = self._loading
        return loading.result() if loading and loading.done() and not loading.exception() else None

    async def get(self) -> T:
        if self._loading is None or (self._loading.done() and self._loading.exception()):
            self._loading = asyncio.get_running_loop().run_in_executor(None, self._load)
        return await asyncio.shield(self._loading)


class Hosted(_Lazy["HostedModel"]):
    """The embedding model at its provider, if it is not a local one."""

    def __init__(self, settings: Settings, database: Database, redaction: Redaction, breakers: Breakers) -> None:
        def load() -> "HostedModel":
            from runyard.router.embedding.hosted import open_hosted

            return open_hosted(settings, database, redaction, breakers)

        super().__init__(load)

    @staticmethod
    def made_from(settings: Settings) -> object:
        name = settings.embedding.model
        return "embedding", settings.providers.get(name.partition("/")[0]), settings.prices.get(name)

    async def aclose(self) -> None:
        if model := self.loaded:
            await model.close()


class Embedder:
    def __init__(self, settings: Settings, tracer: Tracer) -> None:
        self._settings, self._tracer = settings, tracer
        self._encoder = _Lazy(self._load_encoder)
        self._cross_encoder = _Lazy(self._load_cross_encoder)
        # Queries have threads of their own, so that a user's search never waits behind that user's ingest.
        count = min(os.cpu_count() or 1, MAX_THREADS)
        self._query_threads, self._threads = Threads(count, "embed-query"), Threads(count, "embed")

    async def embed(self, hosted: Hosted, request: EmbedRequest, caller: Caller) -> EmbedResponse:
        settings = self._settings.embedding
        if not all(text.strip() for text in request.texts):
            raise InvalidArgument("EMPTY_TEXT", "a blank text cannot be embedded")
        prefix = settings.query_prefix if request.query else settings.passage_prefix
        texts = [prefix + text[:MAX_CHARACTERS] for text in request.texts]
        attributes = {"gen_ai.operation.name": "embeddings", "gen_ai.request.model": settings.model}
        with self._tracer.span(f"embeddings {settings.model}", attributes) as span:
            if settings.model.startswith("local/"):
                response = await self._embed_here(texts, self._query_threads if request.query else self._threads)
            else:
                response = await (await hosted.get()).embed(texts, caller, request.redact_pii, request.query)
            span.set_attribute("gen_ai.usage.input_tokens", response.usage.input_tokens)
        if settings.passage_prefix:
            response.model += f" after {settings.passage_prefix!r}"
        return response

    async def _embed_here(self, texts: list[str], threads: Threads) -> EmbedResponse:
        encoder = await self._encoder.get()
        results = await asyncio.gather(*(threads.run(encoder.embed, text) for text in texts))
        response = EmbedResponse(
            model=f"{self._settings.embedding.model}@{encoder.fingerprint}",
            embeddings=[Embedding(values=vector) for vector, _ in results],
        )
        response.usage.input_tokens = sum(tokens for _, tokens in results)
        return response

    async def Rerank(self, request: RerankRequest, caller: Caller) -> RerankResponse:
        model, query = await self._cross_encoder.get(), request.query[:MAX_CHARACTERS]
        scores = [await self._query_threads.run(model.score, query, text[:MAX_CHARACTERS]) for text in request.texts]
        return RerankResponse(scores=scores)

    def _load_encoder(self) -> "Encoder":
        from runyard.router.embedding.encoder import Encoder

        return Encoder(self._settings.embedding.model.removeprefix("local/"))

    def _load_cross_encoder(self) -> "CrossEncoder":
        from runyard.router.embedding.cross_encoder import CrossEncoder

        return CrossEncoder(self._settings.reranking.model.removeprefix("local/"))
