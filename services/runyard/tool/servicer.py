"""ToolService's RPCs."""

from dataclasses import replace
from functools import partial
from typing import Any

from sqlalchemy import Connection

from runyard.ext import ToolError
from runyard.ext.text import dump_json
from runyard.kit.audit import audit
from runyard.kit.errors import InvalidArgument, NotFound, PermissionDenied, Unavailable
from runyard.kit.identity import Caller
from runyard.kit.settings.core import Limits
from runyard.kit.sharing import offload
from runyard.kit.sql import Database
from runyard.kit.telemetry import traceparent
from runyard.tool import attempts
from runyard.tool.attempts import Attempt
from runyard.tool.builtin.tasks import list_tasks
from runyard.tool.calls import Call
from runyard.tool.credentials import Credentials
from runyard.tool.credentials.servicer import CredentialRpcs
from runyard.tool.entries import Entry
from runyard.tool.ledger import Ledger
from runyard.tool.outcomes import failed
from runyard.tool.pins import check_unchanged
from runyard.tool.registry import Registry
from runyard.tool.runner import Runner
from runyard.tool.search import best_matches
from runyard.tool.stand_ins import DEFERRED
from runyard.tool.tables import tasks
from runyard.tool.usage import Usage
from runyard.v1 import tool_pb2 as pb
from runyard.v1.message_pb2 import APPROVER_NONE, EFFECT_IDEMPOTENT, EFFECT_READ, EFFECT_WRITE

# Larger arguments are checked off the event loop.
SMALL_ARGUMENTS = 4096


class ToolServicer(CredentialRpcs):
    def __init__(
        self,
        database: Database,
        limits: Limits,
        registry: Registry,
        runner: Runner,
        ledger: Ledger,
        usage: Usage,
        credentials: Credentials,
    ) -> None:
        super().__init__(database, registry, credentials)
        self._limits = limits
        self._usage = usage
        self._runner = runner
        self._ledger = ledger

    async def ListTools(self, request: pb.ListToolsRequest, caller: Caller) -> pb.ListToolsResponse:
        problems = await self._registry.problems(caller, request.names) if request.with_status else {}
        named = [entry for name in request.names for entry in await self._registry.expand(name, caller)]
        entries = {
            entry.tool.name: entry for entry in (named if request.names else self._registry.available(caller.tenant))
        }
        response = pb.ListToolsResponse(tools=[entry.definition for entry in entries.values()])
        if request.with_status:
            statuses = {
                name: pb.ToolStatus(name=name, origin=entry.origin, healthy=True) for name, entry in entries.items()
            }
            totals = await self._usage.totals(caller.tenant)
            for name, status in (statuses | problems).items():
                status.calls, status.errors = totals.get(name, (0, 0))
                response.statuses.append(status)
        return response

    async def SearchTools(self, request: pb.SearchToolsRequest, caller: Caller) -> pb.SearchToolsResponse:
        tools = [entry.definition for entry in await self._registry.among(set(request.among), caller)]
        if request.query:
            tools = await offload(best_matches, tools, request.query)
        return pb.SearchToolsResponse(tools=tools[: request.limit or None])

    async def PrepareCall(self, request: pb.PrepareCallRequest, caller: Caller) -> pb.PrepareCallResponse:
        try:
            entry = await self._registry.find(request.tool, caller)
            arguments = dump_json(await self._arguments(entry, request, caller))
            return pb.PrepareCallResponse(arguments_json=arguments, address=entry.definition.address)
        except (NotFound, Unavailable, ToolError) as error:
            return pb.PrepareCallResponse(error=str(error))

    async def CallTool(self, request: pb.CallToolRequest, caller: Caller) -> pb.CallToolResponse:
        effect = request.effect or EFFECT_WRITE
        try:
            entry = await self._registry.find(request.tool, caller, request)
            effect = max(request.effect, entry.definition.effect)
            if not caller.mesh and (effect != EFFECT_READ or entry.definition.approval != APPROVER_NONE):
                raise PermissionDenied("NEEDS_A_RUN", f"only a run may call {request.tool!r}, which may need approval")
            arguments = await self._arguments(entry, request, caller)
            if entry.origin != DEFERRED:
                check_unchanged(entry.definition, request, arguments, self._limits.json_depth)
        except (NotFound, Unavailable, ToolError) as error:
            if not caller.mesh and not isinstance(error, ToolError):
                raise
            if effect == EFFECT_READ or not request.call_id:
                return failed(str(error))
            # Another replica, or this one before its configuration changed, may have taken the call.
            return await self._ledger.settle(_attempt(request, caller), failed(str(error)))
        call = Call(
            tenant=caller.tenant,
            user=caller.reader.user,
            run_id=request.run_id,
            call_id=request.call_id,
            vars=request.vars,
            caller=caller,
            effect=effect,
            collections=request.collections,
            prefer_shared=request.prefer_shared,
            redact_pii=request.redact_pii,
            parent=traceparent(),
            replay=request.replay,
            tokens=request.tokens,
            met=request.met if request.HasField("met") else None,
        )
        work = partial(self._runner.run, entry, arguments, call)
        if effect == EFFECT_READ:
            return await work()
        if not request.call_id:
            raise InvalidArgument("BAD_REQUEST", "a call that may change something needs a call_id")
        return await self._ledger.run(_attempt(request, caller), work, call.met, idempotent=effect == EFFECT_IDEMPOTENT)

    async def SettleCall(self, request: pb.SettleCallRequest, caller: Caller) -> pb.CallToolResponse:
        attempt = Attempt(caller, request.call_id, request.attempt, request.run_id)
        return await self._ledger.settle(attempt, failed("The call never started."))

    async def ListTasks(self, request: pb.ListTasksRequest, caller: Caller) -> pb.ListTasksResponse:
        return await list_tasks(self._database, request, caller)

    async def PruneCalls(self, request: pb.PruneCallsRequest, caller: Caller) -> pb.PruneCallsResponse:
        await self._database.transact(lambda connection: attempts.prune(connection, caller.tenant, request.run_ids))
        return pb.PruneCallsResponse()

    async def EraseToolData(self, request: pb.EraseToolDataRequest, caller: Caller) -> pb.EraseToolDataResponse:
        user = caller.subject(request.user)

        def erase(connection: Connection) -> None:
            attempts.erase(connection, caller.tenant, user)
            connection.execute(tasks.delete().where(tasks.c.tenant == caller.tenant, tasks.c.user_id == user))
            audit(connection, caller, "tool.erase", user)

        await self.erase_connections(replace(caller, user=user))
        await self._database.transact(erase)
        return pb.EraseToolDataResponse()

    async def _arguments(
        self, entry: Entry, request: pb.PrepareCallRequest | pb.CallToolRequest, caller: Caller
    ) -> dict[str, Any]:
        text, limit = request.arguments_json, self._limits.input_bytes
        if len(text.encode()) > limit:
            raise ToolError(f"The arguments are longer than {limit} bytes (limits.input_bytes).")
        prepare = partial(entry.prepare, text, caller, request.vars, self._limits.json_depth)
        return prepare() if len(text) <= SMALL_ARGUMENTS else await offload(prepare)


def _attempt(request: pb.CallToolRequest, caller: Caller) -> Attempt:
    return Attempt(caller, request.call_id, request.attempt, request.run_id, request.tool)
