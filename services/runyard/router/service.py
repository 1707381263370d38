"""The model router's RPCs."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from functools import partial

from runyard.ext import ProviderError
from runyard.kit.identity import Caller
from runyard.kit.messages import timestamp
from runyard.kit.node import Node, Servicers
from runyard.router.attempt import Shared
from runyard.router.breakers import Breakers
from runyard.router.embedding import Embedder
from runyard.router.failover import Failover
from runyard.router.metrics import Metrics
from runyard.router.models import Models
from runyard.router.outbox import Outbox
from runyard.router.portable import check_schemas
from runyard.router.prepared import Prepared, redacted
from runyard.router.quotas import Quotas
from runyard.router.usage import erase_usage, list_usage
from runyard.v1 import router_pb2 as api
from runyard.v1.message_pb2 import Usage


class Router:
    def __init__(self, shared: Shared, embedder: Embedder) -> None:
        self._shared = shared
        self.Embed, self.Rerank = embedder.Embed, embedder.Rerank

    async def Generate(self, request: api.GenerateRequest, caller: Caller) -> AsyncIterator[api.GenerateResponse]:
        models = await self._shared.catalog.resolve(request.models or ["default"], caller)
        check_schemas(request)
        outbox = Outbox()
        work = asyncio.create_task(Failover(self._shared, request, caller, outbox).run(models))
        work.add_done_callback(lambda _: outbox.send(None))
        try:
            async for event in outbox:
                yield event
            work.result()
        finally:
            if work.cancel():  # The caller has left. The attempt still settles what it spent.
                await asyncio.gather(work, return_exceptions=True)

    async def EstimateCall(self, request: api.GenerateRequest, caller: Caller) -> Usage:
        models = await self._shared.catalog.resolve(request.models or ["default"], caller)
        check_schemas(request)
        request, _ = await redacted(self._shared.node, request, caller)
        most = Usage(estimated=True)
        for model in models:
            with suppress(ProviderError):  # A model that cannot take the request spends nothing on it.
                worst = Prepared(model, request, limited=True).worst_case()
                most.input_tokens = max(most.input_tokens, worst.input_tokens)
                most.output_tokens = max(most.output_tokens, worst.output_tokens)
                most.cost_usd = max(most.cost_usd, worst.cost_usd)
        return most

    async def RestoreArguments(
        self, request: api.RestoreArgumentsRequest, caller: Caller
    ) -> api.RestoreArgumentsResponse:
        def restore() -> str:
            from runyard.router.pii import Redactor

            redactor = Redactor(self._shared.node.tokens.key("pii"), caller)
            for text in request.texts:
                redactor.redact(text)
            return redactor.restore(request.arguments_json)

        return api.RestoreArgumentsResponse(arguments_json=await asyncio.to_thread(restore))

    async def ListModels(self, request: api.ListModelsRequest, caller: Caller) -> api.ListModelsResponse:
        catalog = self._shared.catalog
        models = await catalog.resolve(request.models or list(catalog.aliases), caller)
        rests = await self._shared.breakers.rests(models)
        return api.ListModelsResponse(
            models=[
                api.ModelStatus(
                    name=model.name,
                    api=model.endpoint.api,
                    aliases=[alias for alias, names in catalog.aliases.items() if model.name in names],
                    priced=model.tariff is not None,
                    context_window=model.window,
                    resting_until=timestamp(rest.until) if (rest := rests.get(model.name)) else None,
                    resting_reason=rest.reason if rest else "",
                )
                for model in models
            ]
        )

    async def GetUsage(self, request: api.GetUsageRequest, caller: Caller) -> api.GetUsageResponse:
        response = await list_usage(self._shared.node.database, request, caller)
        response.quotas.extend(await self._shared.quotas.report(caller))
        return response

    async def EraseUsage(self, request: api.EraseUsageRequest, caller: Caller) -> api.EraseUsageResponse:
        await self._shared.node.database.transact(
            partial(erase_usage, caller=caller, user=caller.subject(request.user))
        )
        return api.EraseUsageResponse()


@asynccontextmanager
async def serve(node: Node) -> AsyncIterator[Servicers]:
    shared = Shared(node, Models(node), Breakers(node), Quotas(node), Metrics(node.meter))
    await shared.quotas.start()
    embedder = Embedder(node)
    try:
        yield {api.DESCRIPTOR.services_by_name["ModelRouterService"]: Router(shared, embedder)}
    finally:
        await embedder.close()
        await shared.catalog.close()
