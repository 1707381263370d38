"""The routes under /api/v1."""

import re
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import aclosing
from functools import partial

from starlette.requests import Request
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.routing import Route

from runyard.gateway import bodies, openapi, runs, shapes
from runyard.gateway.errors import failure_of
from runyard.gateway.orchestrate import orchestrate
from runyard.gateway.protojson import to_json
from runyard.gateway.upstream import METHODS, Upstream
from runyard.kit.errors import InvalidArgument, RunyardError
from runyard.v1.agents_pb2 import FireTriggerRequest
from runyard.v1.memory_pb2 import ConversationAnalytics, GetConversationAnalyticsRequest
from runyard.v1.orchestrator_pb2 import GetRunRequest, WatchRunRequest
from runyard.v1.run_pb2 import RunEvent


def routes(upstream: Upstream) -> list[Route]:
    # Callers choose conversation ids and tenant names, which may hold a slash.
    return [
        Route("/api/v1/orchestrate", partial(orchestrate, upstream), methods=["POST"]),
        Route("/api/v1/conversations/{id:path}/analytics", partial(_analytics, upstream)),
        Route("/api/v1/runs/{id}", partial(runs.get, upstream)),
        Route("/api/v1/runs/{id}/wait", partial(runs.wait, upstream)),
        Route("/api/v1/runs/{id}/events", partial(_events, upstream)),
        Route("/api/v1/runs/{id}/events", partial(runs.send_event, upstream), methods=["POST"]),
        Route("/api/v1/runs/{id}/steer", partial(runs.steer, upstream), methods=["POST"]),
        Route("/api/v1/waits/{id}/answer", partial(runs.answer, upstream), methods=["POST"]),
        Route("/api/v1/triggers/{tenant:path}/{name}", partial(_fire, upstream), methods=["POST"]),
        *(
            Route(path, lambda _: JSONResponse(openapi.document()))
            for path in ("/api/v1/openapi.json", "/openapi.json")
        ),
    ]


async def _analytics(upstream: Upstream, request: Request) -> Response:
    asked = GetConversationAnalyticsRequest(id=request.path_params["id"], user=request.query_params.get("user", ""))
    found: ConversationAnalytics = await upstream.call("MemoryService/GetConversationAnalytics", asked, request.headers)
    analytics = shapes.Analytics(
        conversation_id=found.conversation_id,
        total_messages=found.message_count,
        average_response_time=found.average_response_time.ToMicroseconds() / 1000,
        tool_usage=sum((Counter(dict(each.tool_calls)) for each in found.activity), Counter()),
        total_tokens_used=found.usage.input_tokens + found.usage.output_tokens,
        estimated_total_cost=found.usage.cost_usd,
        unpriced=found.usage.unpriced or None,
        agent_activity={
            each.agent: shapes.AgentTotals(
                invocations=each.invocations, average_steps=each.steps / max(each.invocations, 1)
            )
            for each in found.activity
        },
    )
    return analytics.as_response()


async def _events(upstream: Upstream, request: Request) -> Response:
    query = request.query_params
    cursor = request.headers.get("last-event-id") or query.get("afterSequence") or query.get("after_sequence") or "0"
    if not re.fullmatch("[0-9]{1,18}", cursor):
        name = "Last-Event-ID" if request.headers.get("last-event-id") else "afterSequence"
        raise InvalidArgument(
            "BAD_REQUEST", f"{name} must be a sequence number", fields={name: "not a sequence number"}
        )
    # Once the stream has begun, a refusal can no longer be the response's status.
    run = await upstream.call(
        "OrchestratorService/GetRun", GetRunRequest(id=request.path_params["id"]), request.headers
    )
    watch = WatchRunRequest(id=run.id, after_sequence=int(cursor)).SerializeToString()

    async def frames() -> AsyncIterator[bytes]:
        try:
            method = METHODS["OrchestratorService/WatchRun"]
            async with aclosing(upstream.stream(method, watch, request.headers)) as replies:
                async for reply in replies:
                    yield _frame(RunEvent.FromString(reply)) if reply else b": keepalive\n\n"
        except RunyardError as error:
            yield f"event: error\ndata: {failure_of(error).text()}\n\n".encode()

    return StreamingResponse(frames(), media_type="text/event-stream")


def _frame(event: RunEvent) -> bytes:
    # Live text has no id, which leaves a client's cursor at the last stored event.
    cursor = f"id: {event.sequence}\n" if event.sequence else ""
    return f"{cursor}event: {event.WhichOneof('kind')}\ndata: ".encode() + to_json(event) + b"\n\n"


async def _fire(upstream: Upstream, request: Request) -> Response:
    firing = FireTriggerRequest(
        tenant=request.path_params["tenant"],
        name=request.path_params["name"],
        webhook_id=request.headers.get("webhook-id", ""),
        timestamp=request.headers.get("webhook-timestamp", ""),
        signature=request.headers.get("webhook-signature", ""),
        body=await bodies.read_body(request, upstream.settings.limits.input_bytes, "limits.input_bytes"),
    )
    fired = await upstream.call("AgentService/FireTrigger", firing, {})
    return shapes.Fired(run_id=fired.run_id or None).as_response(202)
