"""Reading and rating runs, within what the caller may see."""

from sqlalchemy import bindparam, case, select

from runyard.kit.errors import NotFound
from runyard.kit.identity import Caller
from runyard.kit.sql import Database, Record
from runyard.orchestrator.engine import waits
from runyard.orchestrator.engine.leases import EARLIER, FIRST_UNFINISHED, UNFINISHED_BEFORE, conversation_of
from runyard.orchestrator.engine.log import read_last_event, read_log, read_spec
from runyard.orchestrator.engine.tables import runs
from runyard.orchestrator.engine.tables import waits as wait_rows
from runyard.orchestrator.runs.figures import Figures
from runyard.orchestrator.runs.finding import ratings, statistics
from runyard.orchestrator.runs.finding.indexer import Indexer
from runyard.orchestrator.runs.finding.search import Search
from runyard.orchestrator.steps.waits import KINDS
from runyard.v1 import orchestrator_pb2 as api
from runyard.v1 import run_pb2 as pb

_PREVIOUS = UNFINISHED_BEFORE.order_by(EARLIER.c.turn.desc()).limit(1)
_RUNS = select(runs, case((runs.c.state == pb.RUN_STATE_QUEUED, _PREVIOUS.scalar_subquery())).label("behind"))
_BY_ID = _RUNS.where(runs.c.id == bindparam("run"), runs.c.tenant == bindparam("of_tenant"))
_OPEN_WAITS = select(wait_rows).where(wait_rows.c.run_id == bindparam("run"), waits.OPEN)


def _is_own(row: Record, caller: Caller) -> bool:
    """A replay or a test of somebody else's run shows their data, so having started it is not enough."""
    return row.user_id == caller.user and row.copied_from in (None, caller.user)


class RunQueries:
    def __init__(self, database: Database, indexer: Indexer) -> None:
        self._database, self._indexer, self._figures = database, indexer, Figures(database)

    async def _brief(self, row: Record) -> pb.Run:
        run = pb.Run.FromString(row.brief)
        run.state, run.waiting_behind = row.state, getattr(row, "behind", None) or ""
        run.purpose = run.purpose or pb.RUN_PURPOSE_ORDINARY  # Release 0.1.0 set none.
        await self._figures.bring_up_to_date(run, row)
        return run

    async def find(self, caller: Caller, run_id: str, *, for_review: bool = False) -> Record:
        row = await self._database.fetch_one(_BY_ID, {"run": run_id, "of_tenant": caller.tenant})
        if row is None or not (_is_own(row, caller) or (caller.reviews if for_review else caller.is_admin)):
            raise NotFound("RUN_NOT_FOUND", f"no run {run_id!r}")
        return row

    async def whole(self, caller: Caller, row: Record) -> pb.Run:
        run = await self._brief(row)
        if row.ended_at is None:
            rows = await self._database.fetch(_OPEN_WAITS, {"run": row.id})
            theirs = [each for each in rows if KINDS[each.kind].may_answer(each, caller)]
            found = await waits.read(self._database, theirs)
            run.waits.extend(sorted(found, key=lambda wait: wait.create_time.ToNanoseconds()))
        if row.abridged and row.ended_at is None:
            run.input = (await read_spec(self._database, row)).request.input
        elif row.abridged and (last := await read_last_event(self._database, row)):
            ended = last.run_finished.run
            run.input, run.output = ended.input, ended.output
            run.citations.extend(ended.citations)
        return run

    async def needs_somebody(self, row: Record) -> bool:
        """Whether the run, or the one that its conversation is held up by, has parked for somebody's answer."""
        first = await self._database.fetch_one(FIRST_UNFINISHED, conversation_of(row))
        if first is None or first.state != pb.RUN_STATE_WAITING:
            return False
        return any(
            KINDS[each.kind].needs_somebody for each in await self._database.fetch(_OPEN_WAITS, {"run": first.id})
        )

    async def list(self, caller: Caller, request: api.ListRunsRequest) -> api.ListRunsResponse:
        search = Search(self._database, caller, request)
        indexing = search.needs_index and not await self._indexer.catch_up(caller.tenant)
        rows, token = await search.page(_RUNS)
        found = [await self._brief(row) for row in rows]
        return api.ListRunsResponse(runs=found, next_page_token=token, indexing=indexing)

    async def stats(self, caller: Caller, request: api.GetRunStatsRequest) -> api.GetRunStatsResponse:
        caught_up = await self._indexer.catch_up(caller.tenant)
        response = await statistics.stats(self._database, caller, request)
        response.indexing = not caught_up
        return response

    async def rate(self, caller: Caller, request: api.RateRunRequest) -> None:
        await ratings.rate(self._database, self._indexer, caller, await self.find(caller, request.id), request)

    async def artifact(self, caller: Caller, request: api.GetArtifactRequest) -> pb.Artifact:
        log = read_log(self._database, await self.find(caller, request.run_id))
        versions = [entry.event.artifact async for entry in log if entry.event.artifact.name == request.name]
        if not versions:
            raise NotFound("ARTIFACT_NOT_FOUND", f"the run has no artifact {request.name!r}")
        return versions[-1]
