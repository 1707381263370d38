"""What a run holds beside its events: its attachments, and what its models were sent."""

from collections.abc import Sequence

from runyard.kit import attachments
from runyard.kit.errors import FailedPrecondition, NotFound, RunyardError
from runyard.kit.identity import Caller
from runyard.kit.rpc.peers import Peers
from runyard.kit.sql import Database, Record
from runyard.orchestrator.engine.log import read_log, read_spec
from runyard.orchestrator.runs.queries import RunQueries
from runyard.orchestrator.steps.base import caller_of
from runyard.orchestrator.steps.requests import RequestReader
from runyard.orchestrator.steps.waits.sign_in import as_others_see
from runyard.v1 import orchestrator_pb2 as api
from runyard.v1.log_pb2 import LogEntry, RunSpec
from runyard.v1.router_pb2 import Fitting, ShowRequestRequest

# Each request repeats the one before, so all of a long run's would be huge. gRPC clients take 4 MiB by default.
EXPORT_BYTES = 4_000_000
LEFT_OUT = "It did not fit the export. GetModelRequest gives it."
NOT_KEPT = "this step was made by release 0.1.0, which did not keep model requests; replay the run to see one"


class _ModelSteps:
    def __init__(self, peers: Peers, row: Record, spec: RunSpec, entries: Sequence[LogEntry]) -> None:
        self._peers, self._caller, self._reader = peers, caller_of(row, spec), RequestReader(spec, entries)
        # For each step: the start of its last call, and how that call's last attempt was fitted.
        self.calls: dict[str, tuple[LogEntry, Fitting | None]] = {}
        for entry in entries:
            if entry.event.HasField("model_started"):
                self.calls[entry.event.step] = entry, None
            elif entry.HasField("fitting"):
                self.calls[entry.event.step] = self.calls[entry.event.step][0], entry.fitting

    async def request_of(self, step: str) -> api.ModelRequest:
        if step not in self.calls:
            raise NotFound("STEP_NOT_FOUND", f"the run has no model step {step!r}; see its `model_started` events")
        started, fitting = self.calls[step]
        if not started.HasField("request"):
            raise FailedPrecondition("REQUEST_NOT_KEPT", NOT_KEPT)
        asked = ShowRequestRequest(request=self._reader.read(started), fitting=fitting)
        shown = await self._peers.call(self._caller, self._peers.router.ShowRequest, asked)
        return api.ModelRequest(step=step, request_json=shown.request_json, model=shown.model, note=shown.note)

    async def within(self, size: int) -> list[api.ModelRequest]:
        """Every step's, from the last back for as long as they fit. The export does not depend on the router."""
        requests = [api.ModelRequest(step=step, note=LEFT_OUT) for step in self.calls]
        size -= sum(request.ByteSize() for request in requests)
        for request in reversed(requests):
            try:
                whole = await self.request_of(request.step)
            except FailedPrecondition as error:
                whole = api.ModelRequest(step=request.step, note=error.message)
            except RunyardError as error:
                request.note = error.message
                break
            if (size := size - whole.ByteSize()) < 0:
                break
            request.CopyFrom(whole)
        return requests


class Exporter:
    def __init__(self, database: Database, peers: Peers, queries: RunQueries) -> None:
        self._database, self._peers, self._queries = database, peers, queries

    async def export(self, caller: Caller, request: api.ExportRunRequest) -> api.ExportRunResponse:
        row = await self._queries.find(caller, request.id)
        export = api.ExportRunResponse(run=await self._queries.whole(caller, row))
        entries = [entry async for entry in read_log(self._database, row)]
        events = (entry.event for entry in entries)
        export.events.extend(events if row.user_id == caller.user else map(as_others_see, events))
        with_requests = caller.is_admin and not request.without_model_requests
        if with_requests or not request.without_attachments:
            spec = await read_spec(self._database, row)
            export.attachments.extend(() if request.without_attachments else spec.request.attachments)
            await attachments.load(self._database, (row.tenant, row.user_id), export.attachments)
            if with_requests:
                steps = _ModelSteps(self._peers, row, spec, entries)
                export.model_requests.extend(await steps.within(EXPORT_BYTES - export.ByteSize()))
        return export

    async def model_request(self, caller: Caller, request: api.GetModelRequestRequest) -> api.ModelRequest:
        row = await self._queries.find(caller, request.run_id)
        spec, entries = await read_spec(self._database, row), [entry async for entry in read_log(self._database, row)]
        return await _ModelSteps(self._peers, row, spec, entries).request_of(request.step)
