"""Puts the orchestrator together."""

from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial

from runyard.kit.node import Node, Servicers
from runyard.kit.reloading import RELOADED
from runyard.orchestrator.admin import AdminServicer
from runyard.orchestrator.agents.catalog import Catalog
from runyard.orchestrator.agents.offerings import Offerings
from runyard.orchestrator.cases.intake import TestIntake
from runyard.orchestrator.cases.servicer import CaseServicer
from runyard.orchestrator.cases.store import erase_cases, prune_tests
from runyard.orchestrator.cases.tester import LOOK_SECONDS, Tester
from runyard.orchestrator.cases.trials import Trials
from runyard.orchestrator.engine.execution import Engine
from runyard.orchestrator.engine.leases import Leases
from runyard.orchestrator.engine.scheduler import Scheduler
from runyard.orchestrator.runs.answers import Answers
from runyard.orchestrator.runs.approvals import RECHECK_SECONDS, Approvals
from runyard.orchestrator.runs.exporting import Exporter
from runyard.orchestrator.runs.finding.indexer import SWEEP_SECONDS, Indexer
from runyard.orchestrator.runs.intake import Intake
from runyard.orchestrator.runs.metrics import Metrics
from runyard.orchestrator.runs.performance import Performer
from runyard.orchestrator.runs.pinning import Pinner
from runyard.orchestrator.runs.queries import RunQueries
from runyard.orchestrator.runs.removal import Removal
from runyard.orchestrator.runs.servicer import OrchestratorServicer
from runyard.orchestrator.runs.sign_ins import SignIns
from runyard.orchestrator.runs.watching import Hub
from runyard.orchestrator.runs.webhooks import Announcer, Courier
from runyard.orchestrator.steps import rereading
from runyard.orchestrator.steps.tokens import RunTokens
from runyard.orchestrator.steps.turns import deliver_owed_turns
from runyard.orchestrator.steps.waits import KINDS, WAITING_TOOLS
from runyard.orchestrator.triggers.servicer import AgentServicer
from runyard.v1 import admin_pb2, agents_pb2, cases_pb2, orchestrator_pb2


@asynccontextmanager
async def serve(node: Node) -> AsyncIterator[Servicers]:
    settings, lifecycle, database, peers = node.settings, node.lifecycle, node.database, node.peers
    offerings, hub = (
        Offerings(peers, {**WAITING_TOOLS, rereading.TOOL.name: rereading.TOOL}),
        Hub(database, node.bus, lifecycle),
    )
    catalog = Catalog(database, offerings, node.extensions, settings.limits.member_depth)
    indexer = Indexer(database)
    queries = RunQueries(database, indexer)
    announcer, metrics = Announcer(settings.webhooks), Metrics(node.meter, database)
    leases = Leases(database, node.instance, settings.lease_seconds)
    engine = Engine(database, leases, lifecycle, node.tracer, KINDS, announcer.opened)
    tokens = RunTokens(node.keyring)
    performer = Performer(
        engine, peers, settings.limits, offerings.models, catalog.strategies, hub, announcer, metrics, tokens
    )
    scheduler = Scheduler(node, leases, performer.begin)
    pinner = Pinner(catalog, offerings, settings.limits)
    answers = Answers(database, peers, settings.limits, scheduler, tokens)
    sign_ins = SignIns(database, peers, answers, tokens)
    intake = Intake(database, node.bus, lifecycle, settings.limits, pinner, scheduler, queries, sign_ins)
    approvals, removal = Approvals(database, peers, answers, scheduler), Removal(database, peers, scheduler, indexer)

    exporter = Exporter(database, peers, queries)
    runs = OrchestratorServicer(intake, queries, exporter, hub, scheduler, removal, answers, approvals, sign_ins)
    trials = Trials(database, peers, intake, queries, removal, runs.WaitRun)
    tester = Tester(database, lifecycle, trials, node.instance, settings.lease_seconds)
    cases = CaseServicer(database, queries, TestIntake(database, catalog, offerings), tester)

    async def erase_runs(tenant: str, user: str) -> bool:
        # Before, so that no test starts another run from them. After, for a case that was saved in between.
        await erase_cases(database, tenant, user)
        gone = await removal.erase_user(tenant, user)
        await erase_cases(database, tenant, user)
        return gone

    async def drain() -> None:
        await tester.hand_over()
        await scheduler.hand_over()
        hub.close()

    def follow_reload(_: bytes) -> None:
        offerings.forget()
        lifecycle.spawn(approvals.withdraw_stale())

    lifecycle.on_drain.append(drain)
    async with AsyncExitStack() as stack:
        if not node.one_off:
            metrics.observe(scheduler, lifecycle)
            lifecycle.every(5, partial(deliver_owed_turns, database, peers))
            lifecycle.every(SWEEP_SECONDS, indexer.sweep)
            lifecycle.every(RECHECK_SECONDS, approvals.withdraw_stale)
            lifecycle.every(5, sign_ins.recheck)
            lifecycle.every(LOOK_SECONDS, tester.take_up_due)
            await node.bus.listen(RELOADED, follow_reload)
            if days := settings.retention_days:
                lifecycle.every(min(600, days * 86400), partial(removal.prune, days))
                lifecycle.every(min(600, days * 86400), partial(prune_tests, database, days))
            if settings.webhooks:
                courier = Courier(database, lifecycle, settings.webhooks)
                stack.push_async_callback(courier.http.aclose)
                lifecycle.every(0.5, courier.send_due)
        yield {
            orchestrator_pb2.DESCRIPTOR.services_by_name["OrchestratorService"]: runs,
            cases_pb2.DESCRIPTOR.services_by_name["CaseService"]: cases,
            agents_pb2.DESCRIPTOR.services_by_name["AgentService"]: AgentServicer(node, catalog, intake),
            admin_pb2.DESCRIPTOR.services_by_name["AdminService"]: AdminServicer(node, erase_runs),
        }
