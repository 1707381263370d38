"""Changes to a tenant's agents, each audited in the transaction that makes it."""

import time
from collections.abc import Mapping
from typing import Any

from sqlalchemy import ColumnElement, Connection, func, select

from runyard.kit.audit import audit
from runyard.kit.errors import Aborted, FailedPrecondition, NotFound
from runyard.kit.identity import Caller
from runyard.kit.ids import new_id
from runyard.kit.messages import timestamp
from runyard.kit.sql import Record, column_text, upsert
from runyard.orchestrator.agents.tables import agent_versions, agents
from runyard.orchestrator.agents.team import BUILT_IN, copy_of
from runyard.v1.agent_pb2 import Agent
from runyard.v1.agents_pb2 import AgentEntry, AgentVersion, Rollout, RollOutAgentRequest

NO_ROLLOUT = {"stable_version": None, "percent": None}
# Each agent's row, with its newest version's definition if it has one.
ENTRIES = select(agents, agent_versions.c.definition, agent_versions.c.created_at).outerjoin_from(
    agents,
    agent_versions,
    (agent_versions.c.tenant == agents.c.tenant)
    & (agent_versions.c.name == agents.c.name)
    & (agent_versions.c.version == agents.c.version),
)


def named(tenant: str, name: str) -> ColumnElement[bool]:
    return (agents.c.tenant == tenant) & (agents.c.name == name)


def versions_of(tenant: str, name: str) -> ColumnElement[bool]:
    return (agent_versions.c.tenant == tenant) & (agent_versions.c.name == name)


def entry_from(row: Record, caller: Caller) -> AgentEntry:
    return AgentEntry(
        name=row.name,
        published=Agent.FromString(row.definition) if row.definition else None,
        draft=Agent.FromString(row.draft) if row.draft and caller.writes_agents else None,
        etag=row.etag,
        archived=row.archived,
        update_time=timestamp(row.updated_at),
        rollout=rollout_in(row),
    )


def rollout_in(row: Record) -> Rollout | None:
    if not row.stable_version:
        return None
    began = timestamp(row.created_at)
    return Rollout(stable_version=row.stable_version, version=row.version, percent=row.percent, start_time=began)


def version_from(row: Record) -> AgentVersion:
    agent = Agent.FromString(row.definition)
    return AgentVersion(agent=agent, notes=row.notes, author=row.author, create_time=timestamp(row.created_at))


def take_turn(connection: Connection, tenant: str) -> None:
    """A tenant's edits go one at a time, so that two of them cannot each add half of a cycle."""
    if connection.dialect.name == "postgresql":
        connection.execute(select(func.pg_advisory_xact_lock(func.hashtext("agents"), func.hashtext(tenant))))


class Editor:
    """Lives for one transaction."""

    def __init__(self, connection: Connection, caller: Caller) -> None:
        self.connection, self._caller, self._tenant = connection, caller, caller.tenant
        take_turn(connection, caller.tenant)

    def find(self, name: str) -> Record | None:
        return self.connection.execute(ENTRIES.where(named(self._tenant, name))).first()

    def get(self, name: str, etag: str = "") -> Record:
        if (row := self.find(name)) is None:
            raise NotFound("AGENT_NOT_FOUND", f"no agent {name!r} that can be edited")
        if etag and etag != row.etag:
            raise Aborted("STALE_ETAG", f"agent {name!r} was changed meanwhile; read it again")
        return row

    def save_draft(self, agent: Agent, etag: str) -> AgentEntry:
        row = self.get(agent.name, etag) if etag else self.find(agent.name)
        if row and not etag:
            raise Aborted("STALE_ETAG", f"agent {agent.name!r} exists; read it, and send its etag with your edit")
        draft = copy_of(agent)
        draft.version = 0
        listing = {} if row and row.version else _listing(draft)
        self._write(agent.name, "agent.save_draft", draft=draft.SerializeToString(), **listing)
        return entry_from(self.get(agent.name), self._caller)

    def delete_draft(self, name: str, etag: str) -> None:
        row = self.get(name, etag)
        if row.draft is None:
            raise NotFound("DRAFT_NOT_FOUND", f"agent {name!r} has no draft")
        self._write(name, "agent.delete_draft", draft=None)
        if not row.version:
            self.connection.execute(agents.delete().where(named(self._tenant, name)))

    def archive(self, name: str, archived: bool) -> AgentEntry:
        if self.get(name).archived != archived:
            self._write(name, "agent.archive" if archived else "agent.restore", archived=archived)
        return entry_from(self.get(name), self._caller)

    def publish(
        self, agent: Agent, notes: str, percent: int | None = None, action: str = "agent.publish"
    ) -> AgentVersion:
        """The agent's newest version, which is `unchanged` if this did not make it.

        A new version with no `percent` ends any rollout. An unchanged one does not, since CI applies files again.
        """
        row = self.find(agent.name)
        if row and row.archived:
            raise FailedPrecondition("AGENT_ARCHIVED", f"agent {agent.name!r} is archived; restore it first")
        agent = copy_of(agent)
        agent.version = row.version if row else 0
        changed = not (row and row.definition and Agent.FromString(row.definition) == agent)
        if changed:
            agent.version += 1
            self._write(agent.name, action, version=agent.version, **_listing(agent), **_rollout(row, agent, percent))
            self.connection.execute(
                agent_versions.insert().values(
                    tenant=self._tenant,
                    name=agent.name,
                    version=agent.version,
                    definition=agent.SerializeToString(),
                    notes=column_text(notes),
                    author=self._caller.actor,
                    created_at=time.time(),
                )
            )
        elif row and row.stable_version and percent not in (None, row.percent):
            self._write(agent.name, "agent.roll_out", percent=percent)
        query = select(agent_versions).where(
            versions_of(self._tenant, agent.name), agent_versions.c.version == agent.version
        )
        version = version_from(self.connection.execute(query).one())
        version.unchanged = not changed
        if changed and row and row.stable_version and percent is None:
            ended = f"This ended the rollout of {agent.name}@{row.version}"
            version.warnings.add(message=f"{ended}: every conversation gets {agent.name}@{agent.version}.")
        return version

    def roll_back(self, agent: Agent, notes: str) -> AgentVersion:
        """Gives an earlier version to every conversation."""
        version = self.publish(agent, notes, action="agent.roll_back")
        if self.get(agent.name).stable_version:
            self._write(agent.name, "agent.finish_rollout", **NO_ROLLOUT)
        return version

    def roll_out(self, request: RollOutAgentRequest) -> AgentEntry:
        name, row = request.name, self.get(request.name, request.etag)
        if not row.stable_version:
            message = f"{name!r} is not being rolled out; a rollout begins as a new version is published with a percent"
            raise FailedPrecondition("NO_ROLLOUT", message)
        if request.undo:
            stable = versions_of(self._tenant, name) & (agent_versions.c.version == row.stable_version)
            agent = version_from(self.connection.execute(select(agent_versions).where(stable)).one()).agent
            self.roll_back(agent, f"Undid the rollout of version {row.version}: back to version {row.stable_version}.")
        elif request.finish:
            self._write(name, "agent.finish_rollout", **NO_ROLLOUT)
        elif request.percent != row.percent:
            self._write(name, "agent.roll_out", percent=request.percent)
        return entry_from(self.get(name), self._caller)

    def publish_draft(self, draft: Agent, etag: str, notes: str, percent: int | None) -> AgentVersion:
        """`draft` is what was checked, so it must still be the draft."""
        stored = self.get(draft.name, etag).draft
        if stored is None or Agent.FromString(stored) != draft:
            raise Aborted("STALE_ETAG", f"agent {draft.name!r} was changed meanwhile; read it again")
        version = self.publish(draft, notes, percent)
        self._write(draft.name, "agent.delete_draft" if version.unchanged else "", draft=None)
        return version

    def _write(self, name: str, action: str, **values: Any) -> None:
        values |= {"etag": new_id("etag"), "updated_at": time.time()}
        new = {"tenant": self._tenant, "name": name, "version": 0, "archived": False, **_listing(Agent(name=name))}
        statement = upsert(agents).values(new | values)
        self.connection.execute(statement.on_conflict_do_update(index_elements=["tenant", "name"], set_=values))
        if action:
            details = {key: values[key] for key in ("version", "percent") if values.get(key) is not None}
            audit(self.connection, self._caller, action, name, **details)


def _rollout(row: Record | None, agent: Agent, percent: int | None) -> Mapping[str, int | None]:
    """The columns for a new version. An agent's first has no other to share conversations with."""
    if percent is None:
        return NO_ROLLOUT
    if not (row and row.version):
        if agent.name in BUILT_IN:
            message = f"{agent.name!r} is built in, and has no version to roll out from; publish a first one to all"
            raise FailedPrecondition("AGENT_BUILT_IN", message)
        return NO_ROLLOUT
    if row.admin_only != (agent.access == "admin"):
        message = f"`access` covers every version of {agent.name!r}, so a change to it cannot go to a share"
        raise FailedPrecondition("ROLLOUT_CHANGES_ACCESS", message)
    return {"stable_version": row.stable_version or row.version, "percent": percent}


def _listing(agent: Agent) -> dict[str, Any]:
    text = column_text(f"{agent.name}\n{agent.description}").casefold()
    return {"search_text": text, "admin_only": agent.access == "admin"}
