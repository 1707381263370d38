"""The model router's RPCs."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager, suppress
from functools import partial

from runyard.ext import ProviderError
from runyard.kit.children import IDLE_SECONDS
from runyard.kit.errors import Outage
from runyard.kit.identity import Caller
from runyard.kit.messages import timestamp
from runyard.kit.node import Node, Servicers, log_if_a_bug
from runyard.kit.reloading import Generation, reloadable
from runyard.kit.settings import Settings
from runyard.kit.sharing import offload
from runyard.kit.sql import Database
from runyard.router.attached import Attached
from runyard.router.attempt import STOPPED, Shared
from runyard.router.breakers import Breakers
from runyard.router.embedding import Embedder, Hosted
from runyard.router.failover import Failover
from runyard.router.holds import Holds
from runyard.router.metrics import Metrics
from runyard.router.models import Models
from runyard.router.outbox import Outbox
from runyard.router.portable import check_schemas
from runyard.router.prepared import Prepared
from runyard.router.quotas import Quotas
from runyard.router.redaction import Redaction
from runyard.router.showing import show
from runyard.router.usage import erase_usage, list_usage
from runyard.v1 import router_pb2 as api
from runyard.v1.message_pb2 import Usage

# A stopping router ends its calls this long before gRPC would cut them, so that each can say what it spent.
LAST_WORD_SECONDS = 1


class Calls:
    """The model calls in flight, whichever settings they began with."""

    def __init__(self) -> None:
        self.open: set[asyncio.Task[None]] = set()
        self.stopped = False

    async def stop_within(self, seconds: float) -> None:
        asyncio.get_running_loop().call_later(seconds - min(LAST_WORD_SECONDS, seconds / 2), self._stop)

    def _stop(self) -> None:
        self.stopped = True
        for work in self.open:
            work.cancel()


class Router:
    def __init__(self, shared: Shared, calls: Calls, embedder: Embedder, hosted: Hosted, database: Database) -> None:
        self._shared, self._calls, self._database = shared, calls, database
        self.Embed, self.Rerank = partial(embedder.embed, hosted), embedder.Rerank

    async def Generate(self, request: api.GenerateRequest, caller: Caller) -> AsyncIterator[api.GenerateResponse]:
        models = await self._shared.models.resolve(request.models or ["default"], caller)
        check_schemas(request)
        if self._calls.stopped:
            raise Outage(STOPPED.reason, STOPPED.message)
        outbox = Outbox()
        work = asyncio.create_task(Failover(self._shared, request, caller, outbox).run(models))
        work.add_done_callback(lambda _: outbox.send(None))
        work.add_done_callback(log_if_a_bug)
        self._calls.open.add(work)
        try:
            async for event in outbox:
                yield event
            if work.cancelled():
                raise Outage(STOPPED.reason, STOPPED.message)
            work.result()
        finally:
            self._calls.open.discard(work)
            if not work.done():  # The caller has left. The attempt still settles what it spent.
                work.cancel()
                await asyncio.gather(work, return_exceptions=True)
            del work  # Its error's traceback holds this frame, and that cycle would keep the request in memory.

    async def EstimateCall(self, request: api.GenerateRequest, caller: Caller) -> Usage:
        models = await self._shared.models.resolve(request.models or ["default"], caller)
        check_schemas(request)
        request, _ = await self._shared.redaction.of_request(request, caller)
        most = Usage(estimated=True, unpriced=any(model.tariff is None for model in models))
        for model in models:
            with suppress(ProviderError):  # A model that cannot take the request spends nothing on it.
                worst = Prepared(await self._shared.models.as_served(model), request, limited=True).worst_case()
                most.input_tokens = max(most.input_tokens, worst.input_tokens)
                most.output_tokens = max(most.output_tokens, worst.output_tokens)
                most.cost_usd = max(most.cost_usd, worst.cost_usd)
        return most

    async def ShowRequest(self, request: api.ShowRequestRequest, caller: Caller) -> api.ShowRequestResponse:
        return await show(self._shared, request, caller)

    async def RestoreArguments(
        self, request: api.RestoreArgumentsRequest, caller: Caller
    ) -> api.RestoreArgumentsResponse:
        _, redactor = await self._shared.redaction.of_texts(request.texts, caller)
        return api.RestoreArgumentsResponse(arguments_json=await offload(redactor.restore, request.arguments_json))

    async def ListModels(self, request: api.ListModelsRequest, caller: Caller) -> api.ListModelsResponse:
        aliases = self._shared.models.aliases
        resolved = await self._shared.models.resolve(request.models or list(aliases), caller)
        models = [await self._shared.models.as_served(model) for model in resolved]
        rests = {name: rest for name, rest in (await self._shared.breakers.rests(models)).items() if rest.in_force}
        return api.ListModelsResponse(
            models=[
                api.ModelStatus(
                    name=model.name,
                    api=model.endpoint.api,
                    aliases=[alias for alias, names in aliases.items() if model.name in names],
                    priced=model.tariff is not None,
                    context_window=model.window,
                    output_reserve=model.output_reserve(),
                    resting_until=timestamp(rest.until) if (rest := rests.get(model.name)) else None,
                    resting_reason=rest.reason if rest else "",
                )
                for model in models
            ]
        )

    async def GetUsage(self, request: api.GetUsageRequest, caller: Caller) -> api.GetUsageResponse:
        response = await list_usage(self._database, request, caller)
        response.quotas.extend(await self._shared.quotas.report(caller))
        return response

    async def EraseUsage(self, request: api.EraseUsageRequest, caller: Caller) -> api.EraseUsageResponse:
        await self._database.transact(partial(erase_usage, caller=caller, user=caller.subject(request.user)))
        return api.EraseUsageResponse()


@asynccontextmanager
async def serve(node: Node) -> AsyncIterator[Servicers]:
    database, lifecycle = node.database, node.lifecycle
    holds = Holds(database, lifecycle, node.settings.lease_seconds)
    await holds.start(alone=node.alone)
    breakers, metrics, calls = Breakers(node.bus, node.meter), Metrics(node.meter), Calls()
    embedder, redaction = Embedder(node.settings, node.tracer), Redaction(node.keyring)
    attached = Attached(database, node.settings.limits.attachment_bytes_in_flight)
    lifecycle.every(IDLE_SECONDS, redaction.rest)
    lifecycle.on_drain.append(partial(calls.stop_within, node.settings.drain_seconds))

    async def build(settings: Settings, generation: Generation) -> Router:
        shared = Shared(
            models=Models(settings, node.extensions, lifecycle, generation),
            breakers=breakers,
            holds=holds,
            quotas=Quotas(database, holds, settings.quotas),
            metrics=metrics,
            tracer=node.tracer,
            redaction=redaction,
            attached=attached,
            retries=settings.model_retries,
        )
        hosted = generation.part(Hosted.made_from(settings), partial(Hosted, settings, database, redaction, breakers))
        return Router(shared, calls, embedder, hosted, database)

    async with aclosing(redaction), reloadable(build, node.settings, lifecycle) as router:
        yield {api.DESCRIPTOR.services_by_name["ModelRouterService"]: router}
