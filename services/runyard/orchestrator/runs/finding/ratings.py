"""What people think of a run's answer."""

from sqlalchemy import Connection, select, update

from runyard.kit.audit import audit
from runyard.kit.errors import FailedPrecondition, InvalidArgument
from runyard.kit.identity import Caller
from runyard.kit.sql import Database, Record
from runyard.orchestrator.engine.tables import runs
from runyard.orchestrator.runs.finding import statistics
from runyard.orchestrator.runs.finding.indexer import Indexer
from runyard.orchestrator.runs.finding.terms import refile, terms_of
from runyard.v1.orchestrator_pb2 import RateRunRequest
from runyard.v1.run_pb2 import Rating, Run


async def rate(database: Database, indexer: Indexer, caller: Caller, row: Record, request: RateRunRequest) -> None:
    if request.comment and not request.rating:
        raise InvalidArgument("BAD_REQUEST", "a comment needs a rating", fields={"rating": "missing"})
    if row.ended_at is None:
        raise FailedPrecondition("RUN_UNFINISHED", "a run can be rated once it has ended")

    def work(connection: Connection) -> None:
        this = runs.c.id == row.id
        if (brief := connection.scalar(select(runs.c.brief).where(this).with_for_update(key_share=True))) is None:
            return
        before, after = Run.FromString(brief), Run.FromString(brief)
        after.rating, after.rating_comment = request.rating, request.comment
        after.rated_by = caller.user if request.rating else ""
        if after != before:
            connection.execute(update(runs).where(this).values(brief=after.SerializeToString()))
            refile(connection, [(row.id, terms_of(row, before, ended=True), terms_of(row, after, ended=True))])
            statistics.count(connection, [(row, before, -1), (row, after, 1)])
            audit(connection, caller, "run.rate", row.id, rating=Rating.Name(request.rating))

    await indexer.settle([row.id])
    await database.transact(work)
