"""Reading runs, within what the caller may see."""

from sqlalchemy import ColumnElement, bindparam, case, func, or_, select

from runyard.kit.errors import NotFound
from runyard.kit.identity import Caller
from runyard.kit.sql import Database, Record
from runyard.kit.sql.paging import fetch_page
from runyard.orchestrator.engine import waits
from runyard.orchestrator.engine.leases import EARLIER, FIRST_UNFINISHED, UNFINISHED_BEFORE, conversation_of
from runyard.orchestrator.engine.log import read_last_event, read_log, read_spec
from runyard.orchestrator.engine.tables import runs
from runyard.orchestrator.engine.tables import waits as wait_rows
from runyard.orchestrator.runs.figures import Figures
from runyard.orchestrator.steps.waits import KINDS
from runyard.orchestrator.steps.waits.sign_in import as_others_see
from runyard.v1 import orchestrator_pb2 as api
from runyard.v1 import run_pb2 as pb

_PREVIOUS = UNFINISHED_BEFORE.order_by(EARLIER.c.turn.desc()).limit(1)
_RUNS = select(runs, case((runs.c.state == pb.RUN_STATE_QUEUED, _PREVIOUS.scalar_subquery())).label("behind"))
_BY_ID = _RUNS.where(runs.c.id == bindparam("run"), runs.c.tenant == bindparam("of_tenant"))
_OPEN_WAITS = select(wait_rows).where(wait_rows.c.run_id == bindparam("run"), waits.OPEN)


def _is_own(row: Record, caller: Caller) -> bool:
    """A replay or a test of somebody else's run shows their data, so having started it is not enough."""
    return row.user_id == caller.user and row.copied_from in (None, caller.user)


def _owned(caller: Caller, user: str = "") -> ColumnElement[bool]:
    """The caller's own runs. For an admin: the named user's, or the whole tenant's."""
    of_tenant = runs.c.tenant == caller.tenant
    if not caller.is_admin:
        of_tenant &= func.coalesce(runs.c.copied_from, caller.user) == caller.user
    return of_tenant if caller.is_admin and not user else of_tenant & (runs.c.user_id == caller.subject(user))


class RunQueries:
    def __init__(self, database: Database) -> None:
        self._database, self._figures = database, Figures(database)

    async def _brief(self, row: Record) -> pb.Run:
        run = pb.Run.FromString(row.brief)
        run.state, run.waiting_behind = row.state, getattr(row, "behind", None) or ""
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
            return last.run_finished.run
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
        # Two users may pick the same conversation id, so one alone means the caller's.
        names_self = request.conversation_id or caller.user != caller.actor
        query = _RUNS.where(_owned(caller, request.user or (caller.user if names_self else "")))
        for column in runs.c["agent", "state", "conversation_id"]:
            if value := getattr(request, column.name):
                query = query.where(column == value)
        if text := request.query.lower():
            query = query.where(
                or_(runs.c.id.startswith(text, autoescape=True), runs.c.preview.contains(text, autoescape=True))
            )
        order = [runs.c.turn if request.conversation_id else runs.c.id]
        rows, token = await fetch_page(self._database, query, order, request, descending=True)
        return api.ListRunsResponse(runs=[await self._brief(row) for row in rows], next_page_token=token)

    async def export(self, caller: Caller, run_id: str) -> api.ExportRunResponse:
        row = await self.find(caller, run_id)
        run = await self.whole(caller, row)
        events = [entry.event async for entry in read_log(self._database, row)]
        return api.ExportRunResponse(
            run=run, events=events if row.user_id == caller.user else map(as_others_see, events)
        )

    async def artifact(self, caller: Caller, request: api.GetArtifactRequest) -> pb.Artifact:
        log = read_log(self._database, await self.find(caller, request.run_id))
        versions = [entry.event.artifact async for entry in log if entry.event.artifact.name == request.name]
        if not versions:
            raise NotFound("ARTIFACT_NOT_FOUND", f"the run has no artifact {request.name!r}")
        return versions[-1]
