"""Puts the orchestrator together."""

from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial

from runyard.kit.node import Node, Servicers
from runyard.orchestrator.admin import AdminServicer
from runyard.orchestrator.agents.catalog import Catalog
from runyard.orchestrator.agents.offerings import Offerings
from runyard.orchestrator.agents.servicer import AgentServicer
from runyard.orchestrator.engine.scheduler import Scheduler
from runyard.orchestrator.runs import conversation
from runyard.orchestrator.runs.execution import Execution
from runyard.orchestrator.runs.intake import Intake
from runyard.orchestrator.runs.metrics import Metrics
from runyard.orchestrator.runs.pinning import Pinner
from runyard.orchestrator.runs.queries import RunQueries
from runyard.orchestrator.runs.removal import Removal
from runyard.orchestrator.runs.servicer import OrchestratorServicer
from runyard.orchestrator.runs.watching import Hub
from runyard.orchestrator.runs.webhooks import Courier
from runyard.v1 import admin_pb2, agents_pb2, orchestrator_pb2


@asynccontextmanager
async def serve(node: Node) -> AsyncIterator[Servicers]:
    settings, lifecycle = node.settings, node.lifecycle
    offerings, hub, metrics, queries = Offerings(node.peers), Hub(node), Metrics(node), RunQueries(node.database)
    catalog = Catalog(node, offerings)
    scheduler = Scheduler(node, partial(Execution, node, hub, catalog.strategies, metrics))
    intake = Intake(node, Pinner(catalog, offerings, settings.limits), scheduler, queries)
    removal = Removal(node, scheduler)

    async def drain() -> None:
        await scheduler.hand_over()
        hub.close()

    lifecycle.on_drain.append(drain)
    async with AsyncExitStack() as stack:
        if not node.one_off:
            metrics.observe(scheduler.held)
            lifecycle.every(5, partial(conversation.deliver_owed_turns, node))
            if days := settings.retention_days:
                lifecycle.every(min(600, days * 86400), partial(removal.prune, days))
            if settings.webhooks:
                courier = Courier(node)
                stack.push_async_callback(courier.http.aclose)
                lifecycle.every(0.5, courier.send_due)
        yield {
            orchestrator_pb2.DESCRIPTOR.services_by_name["OrchestratorService"]: OrchestratorServicer(
                node.database, intake, queries, hub, scheduler, removal
            ),
            agents_pb2.DESCRIPTOR.services_by_name["AgentService"]: AgentServicer(node, catalog, intake),
            admin_pb2.DESCRIPTOR.services_by_name["AdminService"]: AdminServicer(node, removal.erase_user),
        }
