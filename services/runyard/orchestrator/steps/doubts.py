"""After an unknown outcome, the same write in that conversation needs a person and keeps its key."""

from sqlalchemy import bindparam, delete, select

from runyard.ext.writes import canonical
from runyard.kit.ids import derived_id
from runyard.kit.retry import patiently
from runyard.kit.sql import Database, Record, upsert
from runyard.orchestrator.engine.log import Rider
from runyard.orchestrator.steps.tables import doubts

_FIND = select(doubts).where(doubts.c.id == bindparam("doubt"))


def _id(run: Record, tool: str, arguments_json: str) -> str:
    return derived_id("doubt", run.tenant, run.user_id, run.conversation_id, tool, canonical(arguments_json))


async def find(database: Database, run: Record, tool: str, arguments_json: str) -> Record | None:
    return await patiently(lambda: database.fetch_one(_FIND, {"doubt": _id(run, tool, arguments_json)}))


def raised(run: Record, tool: str, arguments_json: str, call_id: str, attempt: int) -> Rider:
    values = {"run_id": run.id, "call_id": call_id, "attempt": attempt}
    insert = upsert(doubts).values(id=_id(run, tool, arguments_json), **values)
    return lambda connection: connection.execute(insert.on_conflict_do_update(index_elements=["id"], set_=values))


def settled(run: Record, tool: str, arguments_json: str) -> Rider:
    return lambda connection: connection.execute(delete(doubts).where(doubts.c.id == _id(run, tool, arguments_json)))
