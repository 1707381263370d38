"""OrchestratorService."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import aclosing, suppress

from runyard.kit.identity import Caller
from runyard.orchestrator.engine.scheduler import Scheduler
from runyard.orchestrator.runs.answers import Answers
from runyard.orchestrator.runs.approvals import Approvals
from runyard.orchestrator.runs.exporting import Exporter
from runyard.orchestrator.runs.intake import Intake
from runyard.orchestrator.runs.queries import RunQueries
from runyard.orchestrator.runs.removal import Removal
from runyard.orchestrator.runs.sign_ins import SignIns
from runyard.orchestrator.runs.watching import Hub
from runyard.orchestrator.steps.waits.sign_in import as_others_see
from runyard.v1 import orchestrator_pb2 as api
from runyard.v1 import run_pb2 as pb
from runyard.v1.message_pb2 import WAIT_KIND_SIGN_IN
from runyard.v1.tool_pb2 import Connection, FinishSignInRequest

CANCEL_WAIT_SECONDS = 2
QUEUE_POLL_SECONDS = 0.5


class OrchestratorServicer:
    def __init__(
        self,
        intake: Intake,
        queries: RunQueries,
        exporter: Exporter,
        hub: Hub,
        scheduler: Scheduler,
        removal: Removal,
        answers: Answers,
        approvals: Approvals,
        sign_ins: SignIns,
    ) -> None:
        self._intake, self._queries, self._exporter = intake, queries, exporter
        self._hub, self._scheduler, self._removal = hub, scheduler, removal
        self._answers, self._approvals, self._sign_ins = answers, approvals, sign_ins

    async def CreateRun(self, request: pb.CreateRunRequest, caller: Caller) -> pb.Run:
        return await self._intake.accept(caller, request)

    async def StreamRun(self, request: pb.CreateRunRequest, caller: Caller) -> AsyncIterator[pb.RunEvent]:
        return self._hub.watch((await self._intake.accept(caller, request)).id, 0)

    async def WatchRun(self, request: api.WatchRunRequest, caller: Caller) -> AsyncIterator[pb.RunEvent]:
        is_owner = (await self._queries.find(caller, request.id)).user_id == caller.user
        self._scheduler.adopt(request.id)
        async with aclosing(self._hub.watch(request.id, request.after_sequence)) as events:
            async for event in events:
                yield event if is_owner else as_others_see(event)

    async def GetRun(self, request: api.GetRunRequest, caller: Caller) -> pb.Run:
        return await self._queries.whole(caller, await self._queries.find(caller, request.id))

    async def WaitRun(self, request: api.WaitRunRequest, caller: Caller) -> pb.Run:
        await self._queries.find(caller, request.id)
        self._scheduler.adopt(request.id)
        while True:
            # The position comes first, so that nothing can happen unseen between the look and the watch.
            position = await self._hub.position(request.id)
            row = await self._queries.find(caller, request.id)
            at_rest = row.state == pb.RUN_STATE_WAITING or row.behind
            if row.ended_at is not None or (at_rest and await self._queries.needs_somebody(row)):
                return await self._queries.whole(caller, row)
            with suppress(TimeoutError):
                # The run ahead may come to wait without any event in this one's log.
                async with (
                    asyncio.timeout(QUEUE_POLL_SECONDS if row.behind else None),
                    aclosing(self._hub.watch(row.id, position)) as events,
                ):
                    async for event in events:
                        if event.HasField("run_waiting"):
                            break

    async def SteerRun(self, request: api.SteerRunRequest, caller: Caller) -> pb.Run:
        row = await self._queries.find(caller, request.id)
        await self._intake.check_steerable(row)
        await self._answers.steer(caller, row, request)
        return await self.GetRun(api.GetRunRequest(id=row.id), caller)

    async def AnswerWait(self, request: api.AnswerWaitRequest, caller: Caller) -> pb.Wait:
        wait = await self._answers.answer(caller, request)
        if wait.kind == WAIT_KIND_SIGN_IN and not wait.is_error:
            await self._sign_ins.share(caller, wait.name, request)
        return wait

    async def FinishSignIn(self, request: FinishSignInRequest, caller: Caller) -> Connection:
        return await self._sign_ins.finish(caller, request)

    async def SendEvent(self, request: api.SendEventRequest, caller: Caller) -> api.SendEventResponse:
        await self._answers.send_event(caller, await self._queries.find(caller, request.run_id), request)
        return api.SendEventResponse()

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
        return await self._queries.whole(caller, row)

    async def ReplayRun(self, request: api.ReplayRunRequest, caller: Caller) -> pb.Run:
        return await self._intake.replay(caller, request)

    async def ExportRun(self, request: api.ExportRunRequest, caller: Caller) -> api.ExportRunResponse:
        return await self._exporter.export(caller, request)

    async def GetModelRequest(self, request: api.GetModelRequestRequest, caller: Caller) -> api.ModelRequest:
        return await self._exporter.model_request(caller, request)

    async def RateRun(self, request: api.RateRunRequest, caller: Caller) -> pb.Run:
        await self._queries.rate(caller, request)
        return await self.GetRun(api.GetRunRequest(id=request.id), caller)

    async def GetArtifact(self, request: api.GetArtifactRequest, caller: Caller) -> pb.Artifact:
        return await self._queries.artifact(caller, request)

    async def GetRunStats(self, request: api.GetRunStatsRequest, caller: Caller) -> api.GetRunStatsResponse:
        return await self._queries.stats(caller, request)

    async def ListApprovals(self, request: api.ListApprovalsRequest, caller: Caller) -> api.ListApprovalsResponse:
        if request.run_id:
            await self._queries.find(caller, request.run_id, for_review=True)
        return await self._approvals.list(caller, request)

    async def GetApprovalBackground(
        self, request: api.GetApprovalBackgroundRequest, caller: Caller
    ) -> api.ApprovalBackground:
        return await self._approvals.background(caller, request.id)

    async def DecideApproval(self, request: api.DecideApprovalRequest, caller: Caller) -> pb.Approval:
        return await self._approvals.decide(caller, request)
