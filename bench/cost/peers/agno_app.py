"""Agno's AgentOS on PostgreSQL, with its durable queue if DURABLE is set."""

import os

from agno.agent import Agent
from agno.db.postgres import AsyncPostgresDb
from agno.job_queue import QueueConfig
from agno.models.openai import OpenAIChat
from agno.os import AgentOS

from bench.cost.load import INSTRUCTIONS
from bench.cost.peers.tools import calculator

durable = bool(os.environ["DURABLE"])
database = AsyncPostgresDb(db_url=os.environ["DATABASE_URL"].replace("postgresql:", "postgresql+psycopg_async:"))
agent = Agent(
    id="bench",
    model=OpenAIChat(id="scripted"),
    instructions=INSTRUCTIONS,
    tools=[calculator],
    db=database,
    checkpoint="tool-batch" if durable else None,
    telemetry=False,
)
queue = QueueConfig(durable=True, max_attempts=2) if durable else None
app = AgentOS(agents=[agent], db=database, queue=queue, telemetry=False).get_app()
