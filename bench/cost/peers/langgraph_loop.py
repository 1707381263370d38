"""LangGraph as a library, with checkpoints in PostgreSQL."""

import asyncio
import os
import uuid

from langgraph.checkpoint.postgres.aio import AsyncPostgresSaver
from psycopg.rows import dict_row
from psycopg_pool import AsyncConnectionPool

from bench.cost.load import take_orders
from bench.cost.peers.graph import graph


async def stream(text):
    config = {"configurable": {"thread_id": str(uuid.uuid4())}}
    async for message, _ in graph.astream({"messages": [("user", text)]}, config, stream_mode="messages"):
        if message.type == "AIMessageChunk":
            yield message.content


async def main():
    options = {"autocommit": True, "prepare_threshold": 0, "row_factory": dict_row}
    async with AsyncConnectionPool(os.environ["DATABASE_URL"], min_size=10, kwargs=options, open=False) as pool:
        graph.checkpointer = AsyncPostgresSaver(pool)
        await graph.checkpointer.setup()
        await take_orders(stream)


asyncio.run(main())
