"""The calls of AgentService that concern agents alone. `triggers/servicer.py` adds the rest."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from sqlalchemy import Connection, Text, cast, select, union

from runyard.ext.problems import repeats, under
from runyard.kit.errors import AlreadyExists, FailedPrecondition, InvalidArgument
from runyard.kit.identity import Caller
from runyard.kit.rpc.handlers import violations_of
from runyard.kit.rpc.peers import Peers
from runyard.kit.sql import Database
from runyard.kit.sql.paging import fetch_page
from runyard.orchestrator.agents.catalog import Catalog, require_access
from runyard.orchestrator.agents.checks import refuse
from runyard.orchestrator.agents.collections import check_collections
from runyard.orchestrator.agents.dependents import Dependents
from runyard.orchestrator.agents.diff import changes
from runyard.orchestrator.agents.editing import (
    ENTRIES,
    Editor,
    entry_from,
    named,
    rollout_in,
    version_from,
    versions_of,
)
from runyard.orchestrator.agents.tables import agent_versions, agents
from runyard.orchestrator.agents.team import copy_of, name_of, version_in
from runyard.v1 import agents_pb2 as pb
from runyard.v1.agent_pb2 import Agent

T = TypeVar("T")


class _Undo(Exception):
    """Rolls back a transaction that was only a trial."""


@contextmanager
def fault_at(field: str) -> Iterator[None]:
    try:
        yield
    except FailedPrecondition as error:
        raise InvalidArgument(error.reason, f"{field}: {error.message}", fields={field: error.message}) from None


def _percent(request: pb.ApplyRequest | pb.PublishAgentRequest) -> int | None:
    return request.percent if request.HasField("percent") else None


class AgentCalls:
    def __init__(self, database: Database, catalog: Catalog, peers: Peers, dependents: Dependents) -> None:
        self._database, self._catalog, self._peers, self._dependents = database, catalog, peers, dependents

    async def _apply(
        self, request: pb.ApplyRequest, caller: Caller, set_triggers: Callable[[Connection], Iterable[pb.Applied]]
    ) -> pb.ApplyResponse:
        names = [agent.name for agent in request.agents]
        problems = [
            *repeats("agents[{}].name", names),
            *repeats("triggers[{}].name", [trigger.name for trigger in request.triggers]),
        ]
        warnings: list[pb.Problem] = []
        for index, agent in enumerate(request.agents):
            problems += under(f"agents[{index}]", await self._catalog.definition_problems(caller, agent))
            findings = await check_collections(self._peers, caller, agent, f"agents[{index}].")
            problems += findings.problems
            warnings += findings.warnings

        def apply(editor: Editor) -> pb.ApplyResponse:
            for index, agent in enumerate(request.agents):
                broken = self._dependents.of_publishing(editor.connection, caller.tenant, agent, f"agents[{index}].")
                warnings.extend(each for each in broken if each not in warnings)
            # Everything is written before any reference is followed, so the order within a request is free.
            response = pb.ApplyResponse(warnings=warnings)
            for index, agent in enumerate(request.agents):
                with fault_at(f"agents[{index}].name"):
                    version = editor.publish(agent, request.notes, _percent(request))
                applied = response.applied.add(
                    kind="Agent", name=agent.name, rollout=rollout_in(editor.get(agent.name))
                )
                response.warnings.extend(version.warnings)
                applied.version, applied.changed = version.agent.version, not version.unchanged
            for index, found in enumerate(
                self._catalog.team_problems(editor.connection, caller.tenant, request.agents)
            ):
                problems.extend(under(f"agents[{index}]", found))
            refuse(problems)
            response.applied.extend(list(set_triggers(editor.connection)))
            if request.validate_only:
                raise _Undo
            return response

        try:
            return await self._edit(caller, apply)
        except _Undo:
            return pb.ApplyResponse(warnings=warnings)

    async def ListAgents(self, request: pb.ListAgentsRequest, caller: Caller) -> pb.ListAgentsResponse:
        words = request.query.casefold()
        entries = {
            name: pb.AgentEntry(name=name, published=agent, builtin=True)
            for name, agent in self._catalog.installed_for(caller.tenant).items()
            if words in f"{name}\n{agent.description}".casefold() and (caller.writes_agents or agent.access != "admin")
        }
        shown = [agents.c.tenant == caller.tenant, agents.c.search_text.contains(words, autoescape=True)]
        shown += [] if caller.writes_agents else [agents.c.version > 0, ~agents.c.admin_only]
        shown += [] if request.show_archived else [~agents.c.archived]
        names: Any = union(select(agents.c.name).where(*shown), *(select(cast(n, Text)) for n in entries)).subquery()
        page, token = await fetch_page(self._database, select(names), [names.c.name], request)
        stored = await self._database.fetch(ENTRIES.where(*shown, agents.c.name.in_(row.name for row in page)))
        entries |= {row.name: entry_from(row, caller) for row in stored}
        listed = [entries[row.name] for row in page if row.name in entries]
        return pb.ListAgentsResponse(agents=listed, next_page_token=token)

    async def GetAgent(self, request: pb.GetAgentRequest, caller: Caller) -> pb.AgentEntry:
        entry = await self._entry(caller, name_of(request.name))
        if "@" in request.name and not request.name.endswith("@draft"):
            entry.published.CopyFrom(await self._definition(caller, request.name))
        return entry

    async def SaveDraft(self, request: pb.SaveDraftRequest, caller: Caller) -> pb.AgentEntry:
        refuse(under("agent", self._catalog.name_problems(request.agent.name)))
        return await self._edit(caller, lambda editor: editor.save_draft(request.agent, request.etag))

    async def DeleteDraft(self, request: pb.DeleteDraftRequest, caller: Caller) -> pb.DeleteDraftResponse:
        await self._edit(caller, lambda editor: editor.delete_draft(request.name, request.etag))
        return pb.DeleteDraftResponse()

    async def ValidateAgent(self, request: pb.ValidateAgentRequest, caller: Caller) -> pb.ValidateAgentResponse:
        missing, warnings = await check_collections(self._peers, caller, request.agent)
        problems = [*await self._catalog.problems(caller, request.agent), *missing]
        if request.agent.access == "admin":
            warnings += await self._database.transact(
                lambda connection: self._dependents.of_publishing(connection, caller.tenant, request.agent)
            )
        return pb.ValidateAgentResponse(
            problems=[pb.Problem(field=field, message=text) for field, text in problems], warnings=warnings
        )

    async def PublishAgent(self, request: pb.PublishAgentRequest, caller: Caller) -> pb.AgentVersion:
        draft = await self._catalog.draft(caller, request.name)
        return await self._publish(
            caller, draft, lambda edit: edit.publish_draft(draft, request.etag, request.notes, _percent(request))
        )

    async def RollBackAgent(self, request: pb.RollBackAgentRequest, caller: Caller) -> pb.AgentVersion:
        agent = await self._definition(caller, f"{request.name}@{request.version}")
        notes = request.notes or f"Rolled back to version {request.version}."
        return await self._publish(caller, agent, lambda editor: editor.roll_back(agent, notes))

    async def RollOutAgent(self, request: pb.RollOutAgentRequest, caller: Caller) -> pb.AgentEntry:
        if not (request.HasField("percent") or request.finish or request.undo):
            raise InvalidArgument("BAD_REQUEST", "set one of percent, finish and undo")
        return await self._edit(caller, lambda editor: editor.roll_out(request))

    async def ArchiveAgent(self, request: pb.ArchiveAgentRequest, caller: Caller) -> pb.AgentEntry:
        if (await self._entry(caller, request.name)).builtin:
            raise FailedPrecondition("AGENT_BUILT_IN", f"{request.name!r} is built in or comes from an extension")

        def archive(editor: Editor) -> pb.AgentEntry:
            if request.validate_only:
                entry = entry_from(editor.get(request.name), caller)
            else:
                entry = editor.archive(request.name, not request.restore)
            if not request.restore:
                entry.warnings.extend(self._dependents.of_archiving(editor.connection, caller.tenant, request.name))
            return entry

        return await self._edit(caller, archive)

    async def DuplicateAgent(self, request: pb.DuplicateAgentRequest, caller: Caller) -> pb.AgentEntry:
        agent = copy_of(await self._definition(caller, request.name))
        agent.name = request.new_name
        faults = [*violations_of(agent).items(), *self._catalog.name_problems(agent.name)]
        refuse(("new_name", message) for _, message in faults)

        def duplicate(editor: Editor) -> pb.AgentEntry:
            if editor.find(agent.name):
                raise AlreadyExists("AGENT_EXISTS", f"there is already an agent {agent.name!r}")
            return editor.save_draft(agent, "")

        return await self._edit(caller, duplicate)

    async def ListAgentVersions(
        self, request: pb.ListAgentVersionsRequest, caller: Caller
    ) -> pb.ListAgentVersionsResponse:
        await self._entry(caller, request.name)
        query = select(agent_versions).where(versions_of(caller.tenant, request.name))
        rows, token = await fetch_page(self._database, query, [agent_versions.c.version], request, descending=True)
        versions = [v for v in map(version_from, rows) if caller.writes_agents or v.agent.access != "admin"]
        return pb.ListAgentVersionsResponse(versions=versions, next_page_token=token)

    async def DiffAgents(self, request: pb.DiffAgentsRequest, caller: Caller) -> pb.DiffAgentsResponse:
        before, after = await self._definition(caller, request.before), await self._definition(caller, request.after)
        return pb.DiffAgentsResponse(changes=changes(before, after))

    async def _edit(self, caller: Caller, change: Callable[[Editor], T]) -> T:
        return await self._database.transact(lambda connection: change(Editor(connection, caller)))

    async def _publish(
        self, caller: Caller, agent: Agent, write: Callable[[Editor], pb.AgentVersion]
    ) -> pb.AgentVersion:
        missing, warnings = await check_collections(self._peers, caller, agent)
        problems = [*await self._catalog.definition_problems(caller, agent), *missing]

        def publish(editor: Editor) -> pb.AgentVersion:
            broken = self._dependents.of_publishing(editor.connection, caller.tenant, agent)
            version = write(editor)
            [of_team] = self._catalog.team_problems(editor.connection, caller.tenant, [agent])
            refuse([*problems, *of_team])
            version.warnings.extend([*warnings, *broken])
            return version

        return await self._edit(caller, publish)

    async def _entry(self, caller: Caller, name: str) -> pb.AgentEntry:
        row = await self._database.fetch_one(ENTRIES.where(named(caller.tenant, name)))
        if row and (row.version or caller.writes_agents) and name not in self._catalog.reserved:
            require_access(caller, name, row.admin_only)
            return entry_from(row, caller)
        if (agent := self._catalog.installed_for(caller.tenant).get(name)) is None:
            raise await self._catalog.not_found(caller, name)
        require_access(caller, name, agent.access == "admin")
        entry = pb.AgentEntry(name=name, published=agent, builtin=True)
        await self._catalog.equip(caller, entry.published)
        return entry

    async def _definition(self, caller: Caller, reference: str) -> Agent:
        """A bare name means the newest version, or the draft of an agent that has none."""
        if reference.endswith("@draft"):
            return await self._catalog.draft(caller, name_of(reference))
        entry = await self._entry(caller, name_of(reference))
        if "@" not in reference:
            return entry.published if entry.HasField("published") else entry.draft
        asked = versions_of(caller.tenant, entry.name) & (agent_versions.c.version == version_in(reference))
        if (row := await self._database.fetch_one(select(agent_versions).where(asked))) is None:
            raise await self._catalog.not_found(caller, reference)
        agent = Agent.FromString(row.definition)
        require_access(caller, agent.name, agent.access == "admin")
        return agent
