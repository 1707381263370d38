"""AgentService: the calls about agents, and with them those that reach triggers."""

from collections.abc import Iterator
from functools import partial

from sqlalchemy import Connection, select

from runyard.ext.problems import under
from runyard.kit.errors import PermissionDenied
from runyard.kit.identity import Caller
from runyard.kit.node import Node
from runyard.kit.sql.paging import fetch_page
from runyard.orchestrator.agents.catalog import Catalog
from runyard.orchestrator.agents.checks import refuse
from runyard.orchestrator.agents.dependents import Dependents
from runyard.orchestrator.agents.installed import check_installed
from runyard.orchestrator.agents.servicer import AgentCalls, fault_at
from runyard.orchestrator.runs.intake import Intake
from runyard.orchestrator.triggers.definitions import (
    check_etag,
    delete_trigger,
    renew_secret,
    set_trigger,
    starters_of,
    status_from,
    trigger_problems,
)
from runyard.orchestrator.triggers.firing import TICK_SECONDS, Firing
from runyard.orchestrator.triggers.installed import check_triggers, store_triggers
from runyard.orchestrator.triggers.tables import triggers
from runyard.v1 import agents_pb2 as pb


class AgentServicer(AgentCalls):
    def __init__(self, node: Node, catalog: Catalog, intake: Intake) -> None:
        database, extensions, lifecycle = node.database, node.extensions, node.lifecycle
        super().__init__(database, catalog, node.peers, Dependents(starters_of))
        self._keyring = node.keyring
        self._firing = Firing(database, node.keyring, intake, node.settings.limits.input_bytes)

        async def install() -> None:
            await check_installed(database, catalog, extensions)
            check_triggers(catalog, extensions)
            if not node.one_off:
                await database.transact(partial(store_triggers, node.keyring, catalog, extensions))

        lifecycle.on_ready.append(install)
        if not node.one_off:
            lifecycle.every(TICK_SECONDS, self._firing.tick)
            lifecycle.every(3600, self._firing.forget)

    async def Apply(self, request: pb.ApplyRequest, caller: Caller) -> pb.ApplyResponse:
        return await self._apply(request, caller, partial(self._set_triggers, caller, request))

    def _set_triggers(self, caller: Caller, request: pb.ApplyRequest, connection: Connection) -> Iterator[pb.Applied]:
        for index, trigger in enumerate(request.triggers):
            team = self._catalog.team(caller.tenant, [trigger.agent]).read(connection)
            refuse(under(f"triggers[{index}]", trigger_problems(trigger, team)))
            with fault_at(f"triggers[{index}].name"):
                if trigger.name in request.trigger_etags:
                    check_etag(connection, caller.tenant, trigger.name, request.trigger_etags[trigger.name])
                applied = set_trigger(connection, self._keyring, caller, trigger, team)
            # A trigger starts runs as any user. An author may still apply a folder that holds one as it stands.
            if applied.changed and not caller.is_admin:
                raise PermissionDenied("WRONG_ROLE", f"only an admin may add or change the trigger {trigger.name!r}")
            yield applied

    async def ListTriggers(self, request: pb.ListTriggersRequest, caller: Caller) -> pb.ListTriggersResponse:
        query = select(triggers).where(triggers.c.tenant == caller.tenant)
        rows, token = await fetch_page(self._database, query, [triggers.c.name], request)
        return pb.ListTriggersResponse(triggers=map(status_from, rows), next_page_token=token)

    async def DeleteTrigger(self, request: pb.DeleteTriggerRequest, caller: Caller) -> pb.DeleteTriggerResponse:
        await self._edit(caller, lambda editor: delete_trigger(editor.connection, caller, request.name))
        return pb.DeleteTriggerResponse()

    async def RenewTriggerSecret(self, request: pb.RenewTriggerSecretRequest, caller: Caller) -> pb.Applied:
        return await self._edit(
            caller, lambda editor: renew_secret(editor.connection, self._keyring, caller, request.name)
        )

    async def RunTrigger(self, request: pb.RunTriggerRequest, caller: Caller) -> pb.FireTriggerResponse:
        return pb.FireTriggerResponse(run_id=await self._firing.fire(caller, request))

    async def FireTrigger(self, request: pb.FireTriggerRequest, _: Caller) -> pb.FireTriggerResponse:
        return pb.FireTriggerResponse(run_id=await self._firing.deliver(request))
