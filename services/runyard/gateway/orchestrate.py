"""POST /api/v1/orchestrate: one request, one run, one answer."""

import asyncio
import time
from collections.abc import Mapping
from contextlib import aclosing

from starlette.requests import Request
from starlette.responses import Response

from runyard.gateway import bodies, shapes
from runyard.gateway.upstream import METHODS, Upstream
from runyard.kit.errors import Outage
from runyard.kit.ids import new_id
from runyard.v1 import run_pb2 as pb
from runyard.v1.agent_pb2 import ContextOptions, Limits
from runyard.v1.orchestrator_pb2 import ListApprovalsRequest, ListRunsRequest, WatchRunRequest

AGENT = "adaptive"
# How long a request waits for an orchestrator to come back.
OUTAGE_SECONDS = 10
# How often a run that has not started is checked for being stuck behind a person.
QUEUE_CHECK_SECONDS = 1


async def orchestrate(upstream: Upstream, request: Request) -> Response:
    bodies.check_content_type(request, "application/json")
    await bodies.check_credential(request, upstream)
    data = await bodies.read_body(request, upstream.settings.http.max_body_bytes, "http.max_body_bytes")
    asked = await bodies.from_json(data, upstream.settings.limits.json_depth, shapes.Orchestrate.parse)
    watch = _Watch(upstream, request.headers)
    await watch.until_settled(_run_request(asked, request.headers.get("idempotency-key") or new_id("request")))
    run = watch.run
    if run.state == pb.RUN_STATE_SUCCEEDED:
        return _answered(run, watch.events, asked.options.response.include_intermediate_steps).as_response()
    if run.state in (pb.RUN_STATE_FAILED, pb.RUN_STATE_CANCELLED):
        return _failed(run)
    unfinished = shapes.Unfinished(
        conversation_id=run.conversation_id,
        run_id=run.id,
        status="queued" if not watch.events else "waiting" if watch.approval_ids else "running",
        approval_ids=watch.approval_ids,
    )
    return unfinished.as_response(202, {"location": f"/api/v1/runs/{run.id}/events"})


def _run_request(asked: shapes.Orchestrate, request_id: str) -> pb.CreateRunRequest:
    options, context = asked.options, asked.options.context
    agents = options.agents.allowed_agents or [AGENT]
    return pb.CreateRunRequest(
        agent=AGENT if AGENT in agents else agents[0],
        input=asked.input.content,
        conversation_id=asked.conversation_id or "",
        request_id=request_id,
        options=pb.RunOptions(
            models=_models(options.models),
            tools=options.tools.allowed_tools,
            no_tools=options.tools.allowed_tools == [],
            serial_tools=not options.execution.parallel_tool_execution,
            limits=Limits(max_steps=options.execution.max_steps, max_tool_calls=options.tools.max_tool_calls),
            context=ContextOptions(
                history_window=context.history_window if context.include_history else 0,
                use_memory=context.use_memory,
                collections=["*"] if context.use_rag else [],
                query=context.rag_query or "",
            ),
            redact_pii=options.security.enable_pii_filtering,
        ),
    )


def _models(options: shapes.ModelOptions) -> list[str]:
    first, provider = options.preferred_model, options.preferred_provider
    if provider and not (first or "").startswith(f"{provider}/"):
        first = f"{provider}/{first or '*'}"
    return [first or "default", *options.fallback_models] if first or options.fallback_models else []


class _Watch:
    """Follows a run until it ends, it needs a person, or it can no longer be followed."""

    def __init__(self, upstream: Upstream, headers: Mapping[str, str]) -> None:
        self._upstream, self._headers = upstream, headers
        self._heard_at = time.monotonic()
        self.run = pb.Run()
        self.events: list[pb.RunEvent] = []
        self.approval_ids: list[str] = []

    async def until_settled(self, request: pb.CreateRunRequest) -> None:
        while True:
            try:
                if not self.run.id:
                    self.run = await self._upstream.call("OrchestratorService/CreateRun", request, self._headers)
                return await self._follow()
            except Outage:
                if self._upstream.draining.done() or time.monotonic() - self._heard_at > OUTAGE_SECONDS:
                    if self.run.id:
                        return None
                    raise
            await asyncio.sleep(0.2)

    async def _follow(self) -> None:
        request = WatchRunRequest(id=self.run.id, after_sequence=len(self.events)).SerializeToString()
        method = METHODS["OrchestratorService/WatchRun"]
        replies = self._upstream.stream(method, request, self._headers, quiet_seconds=QUEUE_CHECK_SECONDS, patient=True)
        async with aclosing(replies):
            async for reply in replies:
                self._heard_at = time.monotonic()
                event = pb.RunEvent.FromString(reply)
                if event.sequence:
                    self.events.append(event)
                if event.HasField("run_finished"):
                    self.run = event.run_finished.run
                elif event.HasField("run_waiting"):
                    # The event may be an old one, whose approvals have been decided since.
                    pending = await self._pending(self.run.id)
                    self.approval_ids = [each for each in event.run_waiting.approval_ids if each in pending]
                elif not self.events:
                    self.approval_ids = await self._holding_up()
                if self.approval_ids:
                    return

    async def _pending(self, run_id: str) -> list[str]:
        request = ListApprovalsRequest(run_id=run_id, pending_only=True, page_size=1000)
        reply = await self._upstream.call("OrchestratorService/ListApprovals", request, self._headers)
        return [approval.id for approval in reply.approvals]

    async def _holding_up(self) -> list[str]:
        """The approvals that the head of this run's queue waits for."""
        request = ListRunsRequest(conversation_id=self.run.conversation_id, state=pb.RUN_STATE_WAITING, page_size=1)
        reply = await self._upstream.call("OrchestratorService/ListRuns", request, self._headers)
        return await self._pending(reply.runs[0].id) if reply.runs and reply.runs[0].id != self.run.id else []


def _failed(run: pb.Run) -> Response:
    reason = run.error.reason or "CANCELLED"
    if run.state == pb.RUN_STATE_CANCELLED:
        status, code = 409, "aborted"
    elif reason == "QUOTA_EXCEEDED":
        status, code = 429, "resource_exhausted"
    elif reason.startswith("PROVIDER_") or reason in ("MODEL_REJECTED_REQUEST", "MODEL_NOT_FOUND"):
        status, code = 502, "unavailable"
    else:
        status, code = 422, "failed_precondition"
    message = run.error.message or "the run was cancelled"
    failure = shapes.Failure(
        code=code, reason=reason, message=message, conversation_id=run.conversation_id, run_id=run.id
    )
    return failure.as_response(status)


def _steps(events: list[pb.RunEvent]) -> list[shapes.IntermediateStep]:
    seen = []
    for event in events:
        if event.HasField("plan"):
            seen.append(("plan", "\n".join(step.description for step in event.plan.steps)))
        elif event.HasField("tool_finished"):
            seen.append((event.tool_finished.tool, event.tool_finished.result))
        elif event.HasField("model_finished") and event.model_finished.text:
            seen.append(("model", event.model_finished.text))
    return [
        shapes.IntermediateStep(step=number, action=action, observation=observation)
        for number, (action, observation) in enumerate(seen, 1)
    ]


def _answered(run: pb.Run, events: list[pb.RunEvent], with_steps: bool) -> shapes.Answered:
    tools = [event.tool_started.tool for event in events if event.HasField("tool_started")]
    about = shapes.AnswerMetadata(
        agent_used=run.agent,
        tools_called=list(dict.fromkeys(tools)),
        intermediate_steps=_steps(events) if with_steps else None,
        truncated=run.truncated or None,
    )
    return shapes.Answered(
        conversation_id=run.conversation_id,
        run_id=run.id,
        message=shapes.Answer(id=run.id, content=run.output, created_at=run.end_time.ToJsonString(), metadata=about),
        metadata=shapes.RunMetadata(
            model_used=run.model,
            tokens_used=shapes.Tokens(input=run.usage.input_tokens, output=run.usage.output_tokens),
            estimated_cost=run.usage.cost_usd,
            agent_activity=[
                shapes.Activity(agent=each.agent, steps=each.steps, tool_calls=sum(each.tool_calls.values()))
                for each in run.activity
            ],
            execution_time=run.active_time.ToMilliseconds(),
        ),
    )
