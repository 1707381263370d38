"""Announces waits that need somebody, and finished runs.

A delivery is stored with its event, and retried until it lands.
"""

import asyncio
import logging
import time
from collections.abc import Sequence
from datetime import UTC, datetime

from google.protobuf.json_format import MessageToDict
from sqlalchemy import Connection, delete, select, update

from runyard.ext.text import dump_json
from runyard.kit.identity import serves
from runyard.kit.ids import derived_id
from runyard.kit.node import Lifecycle
from runyard.kit.settings.core import Event, Webhook
from runyard.kit.signatures import sign_webhook
from runyard.kit.sql import Database, Record, now, upsert
from runyard.orchestrator.runs.tables import webhook_deliveries as deliveries
from runyard.orchestrator.steps.waits import KINDS
from runyard.v1.run_pb2 import RUN_PURPOSE_TEST, Approval, Run, Wait

log = logging.getLogger(__name__)

TIMEOUT_SECONDS = 10
AT_ONCE = 50
# Waits double from a second to an hour, so these span about a day and a half.
MAX_ATTEMPTS = 48
LONGEST_WAIT_SECONDS = 3600


def _receiver(webhook: Webhook) -> str:
    return derived_id("hook", webhook.url)


class Announcer:
    def __init__(self, webhooks: Sequence[Webhook]) -> None:
        self._webhooks = webhooks

    def opened(self, connection: Connection, run: Record, wait: Wait) -> None:
        if wait.HasField("approval"):
            self._announce(connection, run, "approval.pending", wait.approval)
        elif KINDS[wait.kind].needs_somebody:
            self._announce(connection, run, "wait.pending", wait)

    def finished(self, connection: Connection, row: Record, run: Run) -> None:
        """A test makes up to thousands of runs, and none is news to whoever acts on finished work."""
        if run.purpose != RUN_PURPOSE_TEST:
            self._announce(connection, row, "run.finished", run)

    def _announce(self, connection: Connection, run: Record, event: Event, subject: Approval | Wait | Run) -> None:
        for webhook in self._webhooks:
            if event in webhook.events and serves(webhook.tenants, run.tenant):
                fields = MessageToDict(subject, preserving_proto_field_name=True)
                data = {"tenant": run.tenant, "user": run.user_id, event.partition(".")[0]: fields}
                body = dump_json({"type": event, "timestamp": datetime.now(UTC).isoformat(), "data": data}).encode()
                delivery = upsert(deliveries).values(id=derived_id("msg", subject.id, webhook.url), run_id=run.id)
                delivery = delivery.values(receiver=_receiver(webhook), body=body, attempts=0, due_at=now())
                connection.execute(delivery.on_conflict_do_nothing())


class Courier:
    def __init__(self, database: Database, lifecycle: Lifecycle, webhooks: Sequence[Webhook]) -> None:
        import httpx2

        self._database, self._lifecycle = database, lifecycle
        self._webhooks = {_receiver(webhook): webhook for webhook in webhooks}
        self.http = httpx2.AsyncClient(timeout=None)
        self._failures = (httpx2.HTTPError, httpx2.InvalidURL, TimeoutError)
        self._sending: set[asyncio.Task[None]] = set()

    async def send_due(self) -> None:
        """A slow receiver holds up only its own deliveries."""
        for receiver, webhook in self._webhooks.items():
            busy = sum(task.get_name() == receiver for task in self._sending)
            due = select(deliveries.c.id).where(deliveries.c.receiver == receiver, deliveries.c.due_at <= now())
            ids = [
                row.id for row in await self._database.fetch(due.order_by(deliveries.c.due_at).limit(AT_ONCE - busy))
            ]
            # Pushing the time on is the claim: a replica that dies leaves the delivery due again.
            claim = update(deliveries).where(deliveries.c.id.in_(ids), deliveries.c.due_at <= now())
            claim = claim.values(due_at=now() + TIMEOUT_SECONDS + 2, attempts=deliveries.c.attempts + 1)
            for delivery in await self._database.execute(claim.returning(deliveries)) if ids else ():
                task = self._lifecycle.spawn(self._deliver(webhook, delivery))
                task.set_name(receiver)
                self._sending.add(task)
                task.add_done_callback(self._sending.discard)

    async def _deliver(self, webhook: Webhook, delivery: Record) -> None:
        problem = await self._post(webhook, delivery)
        this = deliveries.c.id == delivery.id
        if problem and delivery.attempts < MAX_ATTEMPTS:
            log.warning("a webhook delivery failed and will be retried: %s", problem, extra={"run": delivery.run_id})
            wait = min(2 ** (delivery.attempts - 1), LONGEST_WAIT_SECONDS)
            await self._database.execute(update(deliveries).where(this).values(due_at=now() + wait))
            return
        if problem:
            log.error("a webhook delivery failed for the last time: %s", problem, extra={"run": delivery.run_id})
        await self._database.execute(delete(deliveries).where(this))

    async def _post(self, webhook: Webhook, delivery: Record) -> str | None:
        sent_at = str(int(time.time()))
        headers = {
            "content-type": "application/json",
            "webhook-id": delivery.id,
            "webhook-timestamp": sent_at,
            "webhook-signature": sign_webhook(webhook.secret.get_secret_value(), delivery.id, sent_at, delivery.body),
        }
        try:
            async with (
                asyncio.timeout(TIMEOUT_SECONDS),
                self.http.stream("POST", webhook.url, content=delivery.body, headers=headers) as response,
            ):
                return None if response.is_success else f"HTTP {response.status_code}"
        except self._failures as error:
            return type(error).__name__
