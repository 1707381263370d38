"""A2A's operations on one agent, for one caller, whichever binding they came by."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import dataclass
from typing import Any

from a2a.types import a2a_pb2 as a2a
from a2a.utils import errors
from a2a.utils import task as rules

from runyard.client.view import ENDED
from runyard.gateway.link import HttpLink
from runyard.gateway.protocols.a2a import tasks
from runyard.gateway.protocols.a2a.messages import Incoming
from runyard.kit.errors import NotFound
from runyard.v1 import orchestrator_pb2 as api
from runyard.v1 import run_pb2 as pb

Stream = AsyncGenerator[a2a.StreamResponse, None]

# A list is counted, and sorted by last change, so it covers only the newest runs that match.
MAX_LISTED = 1000
DEFAULT_PAGE_SIZE = 50
_RUN_STATES = {task_state: state for state, task_state in tasks.STATES.items() if state in ENDED}


@dataclass
class Operations:
    link: HttpLink
    base_url: str
    agent: str
    user: str

    async def _export(self, task_id: str) -> api.ExportRunResponse:
        try:
            found = await self.link.log(task_id)
        except NotFound:
            raise errors.TaskNotFoundError from None
        if found.run.agent != self.agent.partition("@")[0]:
            raise errors.TaskNotFoundError
        return found

    async def _status(self, run: pb.Run) -> a2a.TaskStatus:
        return tasks.status_of(self.base_url, run, (await self.link.head_of_queue(run)).waits)

    async def _task(self, found: api.ExportRunResponse, wanted: Any = None) -> a2a.Task:
        task = tasks.task_of(found.run, await self._status(found.run), found.events)
        return rules.apply_history_length(task, wanted)

    async def _receive(self, request: a2a.SendMessageRequest, values: dict[str, Any]) -> pb.Run:
        rules.validate_history_length(request.configuration)
        if request.configuration.HasField("task_push_notification_config"):
            raise errors.PushNotificationNotSupportedError
        message = request.message
        incoming = Incoming(self.agent, message, values["message"])
        if not message.task_id:
            return await incoming.start(self.link)
        found = await self._export(message.task_id)
        if message.context_id not in ("", found.run.conversation_id):
            raise errors.InvalidParamsError("contextId is not that of the task")
        head = await self.link.head_of_queue(found.run)
        if head.id != found.run.id and head.state == pb.RUN_STATE_WAITING:
            found = await self.link.log(head.id)
        await incoming.deliver(self.link, found.run, found.events)
        return await self.link.get(message.task_id)

    async def send(self, request: a2a.SendMessageRequest, values: dict[str, Any]) -> a2a.SendMessageResponse:
        run = await self._receive(request, values)
        if not request.configuration.return_immediately:
            await self.link.wait(run)
        return a2a.SendMessageResponse(task=await self._task(await self._export(run.id), request.configuration))

    async def send_streaming(self, request: a2a.SendMessageRequest, values: dict[str, Any]) -> Stream:
        run = await self._receive(request, values)
        is_under_way = request.message.task_id or run.state in (*ENDED, pb.RUN_STATE_WAITING)
        found = await self._export(run.id) if is_under_way else api.ExportRunResponse(run=run)
        return self._stream(found, await self._task(found, request.configuration), stop_at_rest=True)

    async def subscribe(self, request: a2a.SubscribeToTaskRequest, _: Any) -> Stream:
        if (found := await self._export(request.id)).run.state in ENDED:
            raise errors.UnsupportedOperationError("this task has ended; GetTask gives its result")
        return self._stream(found, await self._task(found), stop_at_rest=False)

    async def _stream(self, found: api.ExportRunResponse, task: a2a.Task, stop_at_rest: bool) -> Stream:
        yield a2a.StreamResponse(task=task)
        if found.run.state not in ENDED:
            seen = found.events[-1].sequence if found.events else 0
            async with aclosing(tasks.updates(self.link, self.base_url, found.run, seen, stop_at_rest)) as updates:
                async for update in updates:
                    yield update

    async def get(self, request: a2a.GetTaskRequest, _: Any) -> a2a.Task:
        rules.validate_history_length(request)
        return await self._task(await self._export(request.id), request)

    async def cancel(self, request: a2a.CancelTaskRequest, _: Any) -> a2a.Task:
        if (await self._export(request.id)).run.state in (pb.RUN_STATE_SUCCEEDED, pb.RUN_STATE_FAILED):
            raise errors.TaskNotCancelableError("this task has ended")
        await self.link.call("CancelRun", api.CancelRunRequest(id=request.id))
        return await self._task(await self._export(request.id))

    async def list_tasks(self, request: a2a.ListTasksRequest, _: Any) -> a2a.ListTasksResponse:
        rules.validate_history_length(request)
        size = request.page_size if request.HasField("page_size") else DEFAULT_PAGE_SIZE
        rules.validate_page_size(size)
        cursor = rules.decode_list_tasks_cursor(request.page_token)
        if request.page_token and cursor is None:
            raise errors.InvalidParamsError("pageToken is not one that a list gave")
        matching = sorted(await self._matching(request), key=lambda task: _position(task).sort_key(), reverse=True)
        rest = [task for task in matching if not cursor or _position(task).sort_key() < cursor.sort_key()]
        listed = a2a.ListTasksResponse(tasks=rest[:size], page_size=size, total_size=len(matching))
        if len(rest) > size:
            listed.next_page_token = rules.encode_list_tasks_cursor(_position(listed.tasks[-1]))
        for task in listed.tasks if request.include_artifacts or request.history_length else ():
            whole = await self._task(await self._export(task.id), request)
            task.artifacts.extend(whole.artifacts if request.include_artifacts else ())
            task.history.extend(whole.history if request.history_length else ())
        return listed

    async def _matching(self, request: a2a.ListTasksRequest) -> list[a2a.Task]:
        asked = api.ListRunsRequest(agent=self.agent.partition("@")[0], user=self.user, page_size=200)
        asked.conversation_id = request.context_id
        asked.state = _RUN_STATES.get(request.status, pb.RUN_STATE_UNSPECIFIED)
        since, matching = request.status_timestamp_after.ToNanoseconds(), []
        for _ in range(MAX_LISTED // asked.page_size):
            page = await self.link.call("ListRuns", asked)
            for run in page.runs:
                status = await self._status(await self.link.get(run.id) if run.state == pb.RUN_STATE_WAITING else run)
                is_recent = status.timestamp.ToNanoseconds() >= since
                if is_recent and request.status in (a2a.TASK_STATE_UNSPECIFIED, status.state):
                    matching.append(a2a.Task(id=run.id, context_id=run.conversation_id, status=status))
            if not page.next_page_token:
                break
            asked.page_token = page.next_page_token
        return matching


def _position(task: a2a.Task) -> rules.ListTasksCursor:
    return rules.ListTasksCursor(task.status.timestamp.ToNanoseconds(), task.id)
