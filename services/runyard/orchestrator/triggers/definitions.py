"""Checks and stores triggers."""

import base64
import secrets
import time
from collections.abc import Iterator
from contextlib import suppress

from sqlalchemy import ColumnElement, Connection, select

from runyard.ext import Problems
from runyard.ext.problems import under
from runyard.kit.audit import audit
from runyard.kit.errors import Aborted, AlreadyExists, FailedPrecondition, NotFound
from runyard.kit.identity import Caller
from runyard.kit.ids import derived_id, new_id
from runyard.kit.messages import timestamp
from runyard.kit.sealing import Keyring
from runyard.kit.signatures import SECRET_PREFIX, can_sign
from runyard.kit.sql import Database, Record, now, upsert
from runyard.orchestrator.agents.checks import input_problems
from runyard.orchestrator.agents.dependents import Starter
from runyard.orchestrator.agents.team import Team
from runyard.orchestrator.triggers.schedules import next_time, schedule_problems
from runyard.orchestrator.triggers.tables import triggers
from runyard.v1.access_pb2 import ROLE_ADMIN, ROLE_MEMBER
from runyard.v1.agent_pb2 import Trigger
from runyard.v1.agents_pb2 import Applied, TriggerStatus

MIN_SECRET = 24


def trigger_named(tenant: str, name: str) -> ColumnElement[bool]:
    return (triggers.c.tenant == tenant) & (triggers.c.name == name)


def status_from(row: Record) -> TriggerStatus:
    trigger = Trigger.FromString(row.definition)
    trigger.user = row.user_id
    return TriggerStatus(
        trigger=trigger,
        next_time=timestamp(row.next_at),
        last_run_id=row.last_run_id,
        last_problem=row.last_problem,
        etag=_etag(row),
    )


def _etag(row: Record) -> str:
    return derived_id("etag", row.id, row.user_id, row.definition.hex())


def check_etag(connection: Connection, tenant: str, name: str, etag: str) -> None:
    """An empty etag says that there is no such trigger yet."""
    row = _find(connection, tenant, name, from_extension=False)
    if row and not etag:
        raise AlreadyExists("TRIGGER_EXISTS", f"there is already a trigger {name!r}")
    if etag and not (row and etag == _etag(row)):
        raise Aborted("STALE_ETAG", f"trigger {name!r} was changed or deleted meanwhile; read it again")


def starters_of(connection: Connection, tenant: str) -> Iterator[Starter]:
    for row in connection.execute(select(triggers).where(triggers.c.tenant == tenant).order_by(triggers.c.name)):
        yield Starter(row.name, Trigger.FromString(row.definition).agent, row.role == ROLE_ADMIN)


def _new_secret() -> str:
    return SECRET_PREFIX + base64.b64encode(secrets.token_bytes(32)).decode()


async def secret_of(keyring: Keyring, row: Record) -> str:
    return (await keyring.unseal(row.sealed_secret, "trigger", row.tenant, row.name)).decode()


def trigger_problems(trigger: Trigger, team: Team) -> Problems:
    if trigger.HasField("schedule"):
        yield from under("schedule", schedule_problems(trigger.schedule, time.time()))
        if not trigger.input.strip():
            yield "input", "a schedule needs an input for its runs"
    elif not trigger.HasField("webhook"):
        yield "schedule", "a trigger needs a schedule or a webhook"
    elif (secret := trigger.webhook.secret) and (len(secret) < MIN_SECRET or not can_sign(secret)):
        yield "webhook.secret", f"must have at least {MIN_SECRET} characters, and be base64 after `{SECRET_PREFIX}`"
    try:
        team.check(trigger.agent)
    except (NotFound, FailedPrecondition) as error:
        yield "agent", error.message
        return
    agent = team.agents[trigger.agent]
    if trigger.HasField("schedule"):
        yield from input_problems(agent, trigger.input)
    elif trigger.input and agent.input_schema_json:
        yield "input", f"{agent.name!r} has an input_schema, so the webhook's body must be its whole input"


def set_trigger(
    connection: Connection,
    keyring: Keyring,
    caller: Caller,
    trigger: Trigger,
    team: Team,
    *,
    from_extension: bool = False,
) -> Applied:
    """`team` holds the trigger's agent and that agent's team."""
    row = _find(connection, caller.tenant, trigger.name, from_extension)
    definition = Trigger.FromString(trigger.SerializeToString())
    applied, secret, next_at = Applied(kind="Trigger", name=trigger.name), None, None
    belongs_to, old_secret = ("trigger", caller.tenant, trigger.name), None
    if row and row.sealed_secret:
        with suppress(FailedPrecondition):  # One that cannot be unsealed is replaced.
            old_secret = keyring.unseal_in(connection, row.sealed_secret, *belongs_to).decode()
    if trigger.HasField("webhook"):
        definition.webhook.ClearField("secret")
        if not (secret := trigger.webhook.secret or old_secret):
            secret = applied.secret = _new_secret()
    elif row and Trigger.FromString(row.definition).schedule == trigger.schedule:
        next_at = row.next_at
    else:
        next_at = next_time(trigger.schedule, connection.execute(select(now())).scalar_one())
    # A trigger's runs get no more rights than its agent calls for.
    role = ROLE_ADMIN if any(agent.access == "admin" for agent in team.agents.values()) else ROLE_MEMBER
    if row and (Trigger.FromString(row.definition), old_secret, row.role) == (definition, secret, role):
        return applied
    values = {
        "definition": definition.SerializeToString(),
        "user_id": trigger.user or caller.user,
        "role": role,
        "sealed_secret": keyring.seal(connection, secret.encode(), *belongs_to) if secret else None,
        "next_at": next_at,
    }
    statement = upsert(triggers).values(
        id=new_id("trg"), tenant=caller.tenant, name=trigger.name, from_extension=from_extension, **values
    )
    connection.execute(statement.on_conflict_do_update(index_elements=["tenant", "name"], set_=values))
    audit(connection, caller, "trigger.set", trigger.name, agent=trigger.agent)
    applied.changed = True
    return applied


def renew_secret(connection: Connection, keyring: Keyring, caller: Caller, name: str) -> Applied:
    if (row := _find(connection, caller.tenant, name, from_extension=False)) is None:
        raise NotFound("TRIGGER_NOT_FOUND", f"no trigger {name!r}")
    if not Trigger.FromString(row.definition).HasField("webhook"):
        raise FailedPrecondition("NOT_A_WEBHOOK", f"trigger {name!r} is a schedule, which has no secret")
    secret = _new_secret()
    sealed = keyring.seal(connection, secret.encode(), "trigger", caller.tenant, name)
    connection.execute(triggers.update().where(triggers.c.id == row.id).values(sealed_secret=sealed))
    audit(connection, caller, "trigger.renew_secret", name)
    return Applied(kind="Trigger", name=name, changed=True, secret=secret)


def delete_trigger(connection: Connection, caller: Caller, name: str, *, from_extension: bool = False) -> None:
    if _find(connection, caller.tenant, name, from_extension) is None:
        raise NotFound("TRIGGER_NOT_FOUND", f"no trigger {name!r}")
    connection.execute(triggers.delete().where(trigger_named(caller.tenant, name)))
    audit(connection, caller, "trigger.delete", name)


def _find(connection: Connection, tenant: str, name: str, from_extension: bool) -> Record | None:
    row = connection.execute(select(triggers).where(trigger_named(tenant, name)).with_for_update()).first()
    if row and row.from_extension != from_extension:
        origin = "comes from an extension" if row.from_extension else f"was already applied in tenant {tenant!r}"
        raise FailedPrecondition("TRIGGER_TAKEN", f"trigger {name!r} {origin}")
    return row


async def erase_user_triggers(database: Database, tenant: str, user: str) -> None:
    """Deletes the triggers whose runs are this user's, and their firings."""
    await database.execute(triggers.delete().where(triggers.c.tenant == tenant, triggers.c.user_id == user))
