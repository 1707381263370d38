"""One `tools/call` or task request, from its run's start to the messages that the client gets."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from dataclasses import dataclass
from typing import Any

from mcp_types import ElicitResult

from runyard.client import RunView, changes
from runyard.client.view import ENDED
from runyard.gateway.link import HttpLink
from runyard.gateway.protocols import inputs, progress
from runyard.gateway.protocols.mcp import elicitation, tools
from runyard.kit.errors import InvalidArgument, NotFound
from runyard.v1.message_pb2 import WAIT_KIND_SIGN_IN
from runyard.v1.orchestrator_pb2 import CancelRunRequest
from runyard.v1.run_pb2 import Run, Wait

# A call that has not ended by then becomes a task, for a client that takes tasks.
TASK_AFTER_SECONDS = 1


@dataclass
class Client:
    link: HttpLink
    base_url: str
    # Of elicitation.
    modes: set[str]
    # A client of 2026-07-28 is asked in a call's result. An earlier one is asked on the call's stream.
    is_modern: bool
    takes_tasks: bool

    async def waits(self, run: Run) -> list[Wait]:
        return list((await self.link.head_of_queue(run)).waits)

    async def task(self, run: Run) -> dict[str, Any]:
        return tools.task_of(self.base_url, run, await self.waits(run), self.modes)

    async def cancel(self, run_id: str) -> None:
        await self.link.call("CancelRun", CancelRunRequest(id=run_id))

    async def respond(self, run: Run, responses: dict[str, Any]) -> dict[str, str]:
        """Answers the open waits that `responses` names, and gives each action. A dismissed wait stays open."""
        actions: dict[str, str] = {}
        for wait in await self.waits(run) if responses else []:
            if wait.id in responses and elicitation.requests_for([wait], ("form", "url")):
                result = inputs.validated(ElicitResult, responses[wait.id])
                actions[wait.id] = result.action
                if result.action != "cancel":
                    await elicitation.answer(self.link, wait, result)
        return actions


class Call:
    def __init__(self, client: Client, params: dict[str, Any], run: Run, actions: dict[str, str]) -> None:
        self.run, self._client, self._actions = run, client, actions
        self._token = (params.get("_meta") or {}).get("progressToken")
        self._is_repeat = run.state in ENDED and not params.get("requestState")

    @classmethod
    async def begin(cls, client: Client, params: dict[str, Any]) -> "Call":
        """`requestState` is a run's id. It needs no signature, since the orchestrator checks it against the caller."""
        if state := params.get("requestState"):
            run = await client.link.get(state)
            if run.agent != params["name"].partition("@")[0]:
                raise NotFound("RUN_NOT_FOUND", f"requestState is not that of a call to {params['name']!r}")
        else:
            run = await tools.start(client.link, tools.request_of(params), can_ask="form" in client.modes)
        return cls(client, params, run, await client.respond(run, params.get("inputResponses") or {}))

    async def messages(self) -> AsyncGenerator[dict[str, Any], None]:
        """Notifications and requests, and last the result, which has no `method`."""
        client, loop = self._client, asyncio.get_running_loop()
        if self.run.state in ENDED:
            yield tools.ended(self.run, self._is_repeat)
            return
        view, reported = RunView(self.run), 0
        deadline = loop.time() + TASK_AFTER_SECONDS if client.takes_tasks else None
        async with aclosing(client.link.follow(view)) as stream:
            while change := await _next(stream, deadline):
                if isinstance(change, changes.Finished):
                    yield tools.ended(change.run)
                    return
                if isinstance(change, changes.AtRest):
                    for message in self._at_rest(change):
                        yield message
                        if "method" not in message:
                            return
                elif self._token is not None and view.sequence > reported and (news := progress.describe(change)):
                    reported = view.sequence
                    params = {"progressToken": self._token, "progress": reported, "message": news}
                    yield {"method": "notifications/progress", "params": params}
        yield tools.task_of(client.base_url, self.run, [], set()) | {"resultType": "task"}

    def _at_rest(self, rest: changes.AtRest) -> list[dict[str, Any]]:
        """With no result among these, the call goes on following the run."""
        client, waits = self._client, list(rest.waits)
        requests = elicitation.requests_for((wait for wait in waits if wait.id not in self._actions), client.modes)
        if requests and client.is_modern:
            return [{"resultType": "input_required", "inputRequests": requests, "requestState": self.run.id}]
        # A queued run hears of the waits ahead of it only once, so it cannot stay for their answers.
        if not rest.behind:
            self._actions |= dict.fromkeys(requests, "accept")
            if any(self._actions.get(wait.id) == "accept" for wait in waits):
                return [_as_request(wait, requests[wait.id]) for wait in waits if wait.id in requests]
        return [] if client.takes_tasks else [tools.waiting(client.base_url, self.run, waits)]


async def _next(stream: AsyncGenerator[changes.Change, None], deadline: float | None) -> changes.Change | None:
    with suppress(TimeoutError):
        async with asyncio.timeout_at(deadline):
            return await anext(stream)
    return None


def _as_request(wait: Wait, request: dict[str, Any]) -> dict[str, Any]:
    """Its id names the wait, so the response may reach any replica."""
    if wait.kind == WAIT_KIND_SIGN_IN:
        request["params"]["elicitationId"] = wait.id
    return request | {"id": f"{wait.run_id} {wait.id}"}


async def hear_response(client: Client, message: dict[str, Any]) -> None:
    """An earlier client's response to `_as_request`. Its call waits for the run, so an unusable one has to decline."""
    run_id, _, wait_id = str(message["id"]).partition(" ")
    with suppress(NotFound):
        run = await client.link.get(run_id)
        with suppress(InvalidArgument):
            if (await client.respond(run, {wait_id: message.get("result")})).get(wait_id) != "cancel":
                return
        await client.respond(run, {wait_id: {"action": "decline"}})
