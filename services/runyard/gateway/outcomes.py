"""A run as the REST routes answer with it: its answer, its failure, or what it waits for."""

from contextlib import aclosing, suppress
from typing import Any

from google.protobuf.json_format import MessageToDict
from starlette.responses import Response

from runyard.client import RunView, changes
from runyard.client.following import Link
from runyard.ext.text import parse_json
from runyard.gateway import shapes
from runyard.kit.errors import Outage
from runyard.v1 import run_pb2 as pb
from runyard.v1.message_pb2 import WAIT_KIND_APPROVAL, WaitKind


async def once_settled(link: Link, run: pb.Run, with_steps: bool) -> Response:
    """Waits until the run ends or needs somebody, or it can no longer be waited for."""
    try:
        return await as_it_stands(link, await link.wait(run), with_steps)
    except Outage:
        return _unfinished(run, [], "queued" if run.waiting_behind else "running")


async def as_it_stands(link: Link, run: pb.Run, with_steps: bool) -> Response:
    if run.state == pb.RUN_STATE_SUCCEEDED:
        return _answered(run, await _about(link, run, with_steps)).as_response()
    if run.state in (pb.RUN_STATE_FAILED, pb.RUN_STATE_CANCELLED):
        status, failure = failure_of_run(run)
        return failure.as_response(status)
    head = await link.head_of_queue(run)
    return _unfinished(run, list(head.waits), _lower(pb.RunState.Name(run.state), "RUN_STATE_"))


def _lower(name: str, prefix: str) -> Any:
    return name.removeprefix(prefix).lower()


def _value(text: str) -> Any:
    with suppress(ValueError):
        return parse_json(text)
    return text or None


def shape_of_wait(wait: pb.Wait) -> shapes.Wait:
    return shapes.Wait(
        id=wait.id,
        run_id=wait.run_id,
        kind=_lower(WaitKind.Name(wait.kind), "WAIT_KIND_"),
        name=wait.name or None,
        prompt=wait.prompt or None,
        arguments=_value(wait.arguments_json),
        answer_schema=_value(wait.schema_json),
        url=wait.url or None,
        expires_at=wait.expire_time.ToJsonString() if wait.HasField("expire_time") else None,
        approval=MessageToDict(wait.approval) or None,
    )


def _shape_of_delay(delay: pb.Delay) -> shapes.Delay:
    cause = delay.cause
    return shapes.Delay(reason=cause.reason, message=cause.message, retry_at=delay.retry_time.ToJsonString())


def _unfinished(run: pb.Run, waits: list[pb.Wait], status: Any) -> Response:
    unfinished = shapes.Unfinished(
        conversation_id=run.conversation_id,
        run_id=run.id,
        status=status,
        approval_ids=[wait.id for wait in waits if wait.kind == WAIT_KIND_APPROVAL],
        waits=[shape_of_wait(wait) for wait in waits],
        delay=_shape_of_delay(run.delay) if run.HasField("delay") else None,
    )
    return unfinished.as_response(202, {"location": f"/api/v1/runs/{run.id}/events"})


def failure_of_run(run: pb.Run) -> tuple[int, shapes.Failure]:
    """With its HTTP status, for a run that failed or was cancelled."""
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
    return status, shapes.Failure(
        code=code, reason=reason, message=message, conversation_id=run.conversation_id, run_id=run.id
    )


async def _about(link: Link, run: pb.Run, with_steps: bool) -> shapes.AnswerMetadata:
    tools: dict[str, None] = {}
    seen: list[tuple[str, str]] = []
    if with_steps or any(each.tool_calls for each in run.activity):
        async with aclosing(link.follow(RunView(run))) as replay:
            async for change in replay:
                match change:
                    case changes.CallStarted(tool=tool, sent=True):
                        tools[tool] = None
                    case changes.CallFinished(outcome=outcome):
                        seen.append((outcome.tool, outcome.result))
                    case changes.StepFinished(reply=reply) if reply and reply.text:
                        seen.append(("model", reply.text))
                    case changes.Logged(event=event) if event.HasField("plan"):
                        seen.append(("plan", "\n".join(step.description for step in event.plan.steps)))
    steps = (shapes.IntermediateStep(step=n, action=did, observation=saw) for n, (did, saw) in enumerate(seen, 1))
    return shapes.AnswerMetadata(
        agent_used=run.agent,
        tools_called=list(tools),
        intermediate_steps=list(steps) if with_steps else None,
        truncated=run.truncated or None,
    )


def _answered(run: pb.Run, about: shapes.AnswerMetadata) -> shapes.Answered:
    return shapes.Answered(
        conversation_id=run.conversation_id,
        run_id=run.id,
        message=shapes.Answer(id=run.id, content=run.output, created_at=run.end_time.ToJsonString(), metadata=about),
        metadata=shapes.RunMetadata(
            model_used=run.model,
            tokens_used=shapes.Tokens(input=run.usage.input_tokens, output=run.usage.output_tokens),
            estimated_cost=run.usage.cost_usd,
            unpriced=run.usage.unpriced or None,
            agent_activity=[
                shapes.Activity(agent=each.agent, steps=each.steps, tool_calls=sum(each.tool_calls.values()))
                for each in run.activity
            ],
            execution_time=run.active_time.ToMilliseconds(),
        ),
    )
