"""OrchestratorService."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import aclosing, suppress

from runyard.kit.identity import Caller
from runyard.kit.sql import Database
from runyard.orchestrator.engine.scheduler import Scheduler
from runyard.orchestrator.runs import approvals, statistics
from runyard.orchestrator.runs.intake import Intake
from runyard.orchestrator.runs.queries import RunQueries
from runyard.orchestrator.runs.removal import Removal
from runyard.orchestrator.runs.watching import Hub
from runyard.v1 import orchestrator_pb2 as api
from runyard.v1 import run_pb2 as pb

CANCEL_WAIT_SECONDS = 2


class OrchestratorServicer:
    def __init__(
        self, database: Database, intake: Intake, queries: RunQueries, hub: Hub, scheduler: Scheduler, removal: Removal
    ) -> None:
        self._database, self._intake, self._queries = database, intake, queries
        self._hub, self._scheduler, self._removal = hub, scheduler, removal

    async def CreateRun(self, request: pb.CreateRunRequest, caller: Caller) -> pb.Run:
        return await self._intake.accept(caller, request)

    async def StreamRun(self, request: pb.CreateRunRequest, caller: Caller) -> AsyncIterator[pb.RunEvent]:
        run = await self._intake.accept(caller, request)
        async with aclosing(self._hub.watch(run.id, 0)) as events:
            async for event in events:
                yield event

    async def WatchRun(self, request: api.WatchRunRequest, caller: Caller) -> AsyncIterator[pb.RunEvent]:
        await self._queries.find(caller, request.id)
        self._scheduler.adopt(request.id)
        async with aclosing(self._hub.watch(request.id, request.after_sequence)) as events:
            async for event in events:
                yield event

    async def GetRun(self, request: api.GetRunRequest, caller: Caller) -> pb.Run:
        return await self._queries.whole(await self._queries.find(caller, request.id))

    async def WaitRun(self, request: api.WaitRunRequest, caller: Caller) -> None:
        raise NotImplementedError

    async def SteerRun(self, request: api.SteerRunRequest, caller: Caller) -> None:
        raise NotImplementedError

    async def AnswerWait(self, request: api.AnswerWaitRequest, caller: Caller) -> None:
        raise NotImplementedError

    async def SendEvent(self, request: api.SendEventRequest, caller: Caller) -> None:
        raise NotImplementedError

    async def ListRuns(self, request: api.ListRunsRequest, caller: Caller) -> api.ListRunsResponse:
        return await self._queries.list(caller, request)

    async def CancelRun(self, request: api.CancelRunRequest, caller: Caller) -> pb.Run:
        row = await self._queries.find(caller, request.id)
        if row.ended_at is None:
            await self._removal.cancel(caller, row)
        with suppress(TimeoutError):
            async with asyncio.timeout(CANCEL_WAIT_SECONDS):
                while row.ended_at is None:
                    await asyncio.sleep(0.05)
                    row = await self._queries.find(caller, request.id)
        return await self._queries.whole(row)

    async def ReplayRun(self, request: api.ReplayRunRequest, caller: Caller) -> pb.Run:
        return await self._intake.replay(caller, request)

    async def ExportRun(self, request: api.ExportRunRequest, caller: Caller) -> api.ExportRunResponse:
        return await self._queries.export(caller, request.id)

    async def GetArtifact(self, request: api.GetArtifactRequest, caller: Caller) -> pb.Artifact:
        return await self._queries.artifact(caller, request)

    async def GetRunStats(self, request: api.GetRunStatsRequest, caller: Caller) -> api.GetRunStatsResponse:
        return await statistics.stats(self._database, caller, request)

    async def ListApprovals(self, request: api.ListApprovalsRequest, caller: Caller) -> api.ListApprovalsResponse:
        if request.run_id:
            await self._queries.find(caller, request.run_id, for_review=True)
        return await approvals.list_approvals(self._database, request, caller)

    async def DecideApproval(self, request: api.DecideApprovalRequest, caller: Caller) -> pb.Approval:
        approval = await approvals.decide(self._database, request, caller)
        await self._scheduler.wake(approval.run_id, caller.tenant)
        return approval
