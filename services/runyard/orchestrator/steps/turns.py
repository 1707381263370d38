"""Gives a run's turn to the memory service, once, however the run ends and even if that service is down."""

import asyncio
import logging

from sqlalchemy import Connection, Executable, bindparam, delete, select

from runyard.kit import payloads
from runyard.kit.errors import InvalidArgument, Outage, ResourceExhausted, RunyardError
from runyard.kit.identity import Caller
from runyard.kit.retry import patiently
from runyard.kit.rpc.peers import Peers
from runyard.kit.sql import Database, Record, upsert
from runyard.orchestrator.engine.leases import conversation_of
from runyard.orchestrator.engine.log import Rider
from runyard.orchestrator.engine.waits import owner_of, stored
from runyard.orchestrator.steps.tables import pending_turns
from runyard.v1.access_pb2 import ROLE_MEMBER
from runyard.v1.memory_pb2 import AppendTurnRequest

log = logging.getLogger(__name__)

# After this a run finishes anyway, and its turn waits in a table.
PATIENCE_SECONDS = 5

_OWED = select(pending_turns).order_by(pending_turns.c.turn)
_OWED_IN_CONVERSATION = _OWED.where(
    *(column == bindparam(column.name) for column in pending_turns.c["tenant", "user_id", "conversation_id"])
)


async def append_turn(database: Database, peers: Peers, run: Record, request: AppendTurnRequest) -> Rider | None:
    """If the memory service is down, gives the write that keeps the turn, to commit with the run's end."""

    def keep(connection: Connection) -> None:
        values = {"run_id": run.id, "turn": run.turn, "packed_request": stored(connection, run, request)}
        connection.execute(upsert(pending_turns).on_conflict_do_nothing(), conversation_of(run) | values)

    try:
        # An exchange that is remembered may first have to load the embedding model.
        async with asyncio.timeout(PATIENCE_SECONDS * (12 if request.remember else 1)):
            await deliver_earlier_turns(database, peers, run)
            await patiently(lambda: _send(peers, run, request))
    except TimeoutError:
        return keep
    return None


async def _send(peers: Peers, row: Record, request: AppendTurnRequest) -> None:
    try:
        await peers.call(Caller(row.tenant, row.user_id, ROLE_MEMBER, row.user_id), peers.memory.AppendTurn, request)
    except (InvalidArgument, ResourceExhausted) as error:
        log.error("a run's turn can never be stored: %s", error.message, extra={"run": request.turn.run_id})
    except RunyardError as error:
        raise Outage("PEER_UNAVAILABLE", error.message) from error


async def _deliver(database: Database, peers: Peers, owed: Executable, parameters: dict[str, str] | None) -> None:
    for turn in await database.fetch(owed, parameters):
        await _send(
            peers, turn, *await payloads.unpack(database, owner_of(turn), AppendTurnRequest, [turn.packed_request])
        )
        await database.execute(delete(pending_turns).where(pending_turns.c.run_id == turn.run_id))


async def deliver_earlier_turns(database: Database, peers: Peers, run: Record) -> None:
    """A conversation must be whole before a run reads it or adds to it."""
    if run.turn > 1:
        await patiently(lambda: _deliver(database, peers, _OWED_IN_CONVERSATION, conversation_of(run)))


async def deliver_owed_turns(database: Database, peers: Peers) -> None:
    await _deliver(database, peers, _OWED.limit(200), None)
