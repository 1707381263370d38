"""Agents as tools, calls as runs, and runs as results and tasks."""

from contextlib import aclosing
from typing import Any

from runyard.client import RunView, changes
from runyard.client.view import ENDED, for_somebody
from runyard.ext.text import dump_json, parse_json
from runyard.gateway.link import HttpLink
from runyard.gateway.protocols import inputs, notices, progress
from runyard.gateway.protocols.mcp import elicitation
from runyard.v1 import run_pb2 as pb
from runyard.v1.agent_pb2 import Agent
from runyard.v1.message_pb2 import EFFECT_READ
from runyard.v1.orchestrator_pb2 import ListRunsRequest

POLL_MILLISECONDS = 1000
_CONVERSATION = {
    "type": "string",
    "description": "Any id of your choice. Calls that share one are one conversation, which the agent remembers.",
}


def tool_of(agent: Agent) -> dict[str, Any]:
    argument = {"type": "string", "description": "What you want from the agent."}
    if '"$ref"' in agent.input_schema_json:
        # Its references would point elsewhere once it is part of another schema.
        argument["description"] = f"JSON that fits {agent.input_schema_json}"
    elif agent.input_schema_json and (schema := parse_json(agent.input_schema_json)).get("type") == "object":
        argument = schema
    properties = {"input": argument, "conversation_id": _CONVERSATION}
    return {
        "name": agent.name,
        "description": agent.description or f"Asks the agent {agent.name}.",
        "inputSchema": {"type": "object", "properties": properties, "required": ["input"]},
    }


def request_of(params: dict[str, Any]) -> pb.CreateRunRequest:
    arguments = params.get("arguments") or {}
    if unknown := sorted(arguments.keys() - {"input", "conversation_id"}):
        raise inputs.invalid(unknown[0], "there is no such argument; put all that the agent needs in `input`")
    if (value := arguments.get("input")) is None:
        raise inputs.invalid("input", "this argument is required")
    ids: dict[str, Any] = {
        "conversation_id": arguments.get("conversation_id") or "",
        "request_id": (params.get("_meta") or {}).get("runyard/requestId") or "",
    }
    for name, text in ids.items():
        if not isinstance(text, str):
            raise inputs.invalid(name, "this must be a string")
    return pb.CreateRunRequest(agent=params["name"], input=value if isinstance(value, str) else dump_json(value), **ids)


async def start(link: HttpLink, request: pb.CreateRunRequest, can_ask: bool) -> pb.Run:
    """MCP does not mark a retry, so the same call is taken for one wherever a second run could do harm."""
    if request.request_id:
        return await link.create(request)
    request.joining = pb.JOINING_RETRY
    run = await link.create(request)
    if run.state not in ENDED or await _stands(link, run, request.conversation_id, can_ask):
        return run
    request.joining = pb.JOINING_UNFINISHED
    return await link.create(request)


async def _stands(link: HttpLink, run: pb.Run, conversation_id: str, can_ask: bool) -> bool:
    """Whether an ended run wrote, or sent its caller away to wait, and nothing has been said since."""
    if conversation_id:
        latest = await link.call("ListRuns", ListRunsRequest(conversation_id=conversation_id, page_size=1))
        if [each.id for each in latest.runs] != [run.id]:
            return False
    async with aclosing(link.follow(RunView(run))) as replay:
        async for change in replay:
            match change:
                case changes.Logged(event=event) if event.HasField("tool_started"):
                    if event.tool_started.effect != EFFECT_READ:
                        return True
                case changes.WaitOpened(wait=wait) if for_somebody([wait]):
                    if not (can_ask and elicitation.requests_for([wait], ["form"])):
                        return True
    return False


def _result(texts: list[str], is_error: bool) -> dict[str, Any]:
    content = [{"type": "text", "text": text} for text in texts]
    return {"resultType": "complete", "content": content, "isError": is_error}


def refused(problem: str) -> dict[str, Any]:
    return _result([problem], True)


def _about(run: pb.Run, status: str, texts: list[str], is_error: bool) -> dict[str, Any]:
    """Some clients show a model only the structured content, so it has all the text too."""
    about = {"status": status, "output": "\n\n".join(texts), "run_id": run.id, "conversation_id": run.conversation_id}
    return _result(texts, is_error) | {"structuredContent": about}


def ended(run: pb.Run, is_repeat: bool = False) -> dict[str, Any]:
    succeeded = run.state == pb.RUN_STATE_SUCCEEDED
    texts = [run.output] * succeeded + progress.caveats(run)
    if is_repeat:
        texts.append(
            f"This is how the same call ended at {run.end_time.ToJsonString()}. Nothing was repeated. "
            f"To go on or to do it again, say so in other words, with the conversation_id {run.conversation_id}."
        )
    return _about(run, pb.RunState.Name(run.state).removeprefix("RUN_STATE_").lower(), texts, not succeeded)


def waiting(base_url: str, run: pb.Run, waits: list[pb.Wait]) -> dict[str, Any]:
    again = "This has not finished. Once that is settled, make the same call again to get the result."
    return _about(run, "waiting", [f"{notices.waiting(base_url, waits)}\n\n{again}"], False)


def task_of(base_url: str, run: pb.Run, waits: list[pb.Wait], modes: set[str]) -> dict[str, Any]:
    times = [run.create_time, run.end_time, *(wait.create_time for wait in waits)]
    task: dict[str, Any] = {
        "taskId": run.id,
        "status": "working",
        "createdAt": run.create_time.ToJsonString(),
        "lastUpdatedAt": max(times, key=lambda time: time.ToNanoseconds()).ToJsonString(),
        "ttlMs": None,
        "pollIntervalMs": POLL_MILLISECONDS,
    }
    if run.state == pb.RUN_STATE_CANCELLED:
        return task | {"status": "cancelled", "statusMessage": "\n\n".join(progress.caveats(run))}
    if run.state in ENDED:
        return task | {"status": "completed", "result": ended(run)}
    if waits:
        task["statusMessage"] = notices.waiting(base_url, waits)
    elif run.HasField("delay"):
        task["statusMessage"] = progress.delayed(run.delay)
    if requests := elicitation.requests_for(waits, modes):
        task |= {"status": "input_required", "inputRequests": requests}
    return task
