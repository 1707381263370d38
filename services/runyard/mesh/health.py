"""What a process tells probes and peers of its health."""

import asyncio
import logging
from typing import Any

from grpc_health.v1 import health, health_pb2

from runyard.kit.errors import Outage
from runyard.kit.sql import Database
from runyard.kit.sql.readiness import check_ready

log = logging.getLogger(__name__)

# The health service's name for "the event loop answers", whatever the stores do.
LIVENESS = "liveness"
PATIENCE_SECONDS = 10


class Health:
    """Ready while this process's own database can take new work. Peers never count."""

    def __init__(self) -> None:
        module: Any = health
        self.servicer = module.aio.HealthServicer()
        self.names = [""]
        self.database: Database | None = None
        self.ready = self.stopping = False

    async def set(self, ready: bool) -> None:
        self.ready = ready and not self.stopping
        status = health_pb2.HealthCheckResponse
        await self.servicer.set(LIVENESS, status.SERVING)
        for name in self.names:
            await self.servicer.set(name, status.SERVING if self.ready else status.NOT_SERVING)

    async def check(self) -> None:
        try:
            async with asyncio.timeout(PATIENCE_SECONDS):
                if self.database:
                    await check_ready(self.database)
        except (Outage, TimeoutError) as error:
            if self.ready:
                log.warning("not ready: %s", str(error) or "the database does not answer")
            await self.set(False)
        else:
            await self.set(True)
