"""A to-do list that agents add to."""

import time
from typing import Annotated

from pydantic import Field
from sqlalchemy import select

from runyard.ext import Tool, ToolContext, tool
from runyard.kit.identity import Caller
from runyard.kit.ids import derived_id
from runyard.kit.messages import timestamp
from runyard.kit.retry import patiently
from runyard.kit.sql import Database, column_text, upsert
from runyard.kit.sql.paging import fetch_page
from runyard.tool.tables import tasks
from runyard.v1.tool_pb2 import ListTasksRequest, ListTasksResponse, Task

_INSERT = upsert(tasks).on_conflict_do_nothing()


def task_tool(database: Database) -> Tool:
    @tool(effect="write", tenants=["*"])
    async def task_create(
        call: ToolContext,
        title: Annotated[str, Field(min_length=1, max_length=500)],
        description: Annotated[str, Field(max_length=10_000)] = "",
    ) -> dict[str, str]:
        """Adds a task to the user's task list."""
        task_id = derived_id("task", call.tenant, call.call_id)
        row = {
            "id": task_id,
            "tenant": call.tenant,
            "user_id": call.user,
            "run_id": call.run_id,
            "title": column_text(title),
            "description": column_text(description),
            "created_at": time.time(),
        }
        await patiently(lambda: database.execute(_INSERT, row))
        return {"id": task_id, "title": title}

    return task_create


async def list_tasks(database: Database, request: ListTasksRequest, caller: Caller) -> ListTasksResponse:
    query = select(tasks).where(tasks.c.tenant == caller.tenant)
    if request.user or not caller.is_admin:
        query = query.where(tasks.c.user_id == caller.subject(request.user))
    rows, token = await fetch_page(database, query, [tasks.c.created_at, tasks.c.id], request, descending=True)
    found = (
        Task(
            id=row.id,
            user=row.user_id,
            title=row.title,
            description=row.description,
            run_id=row.run_id,
            create_time=timestamp(row.created_at),
        )
        for row in rows
    )
    return ListTasksResponse(tasks=found, next_page_token=token)
