"""An edit says what it did and what it breaks, and never undoes another's unseen."""

import time
from datetime import UTC, datetime

import httpx
from standardwebhooks import Webhook

from runyard.v1 import agents_pb2 as pb
from runyard.v1.agent_pb2 import Agent, Trigger
from tests.support.mesh import refused


async def test_a_trigger_is_set_only_as_it_was_read(start_mesh, provider):
    agents = (await start_mesh(**provider.settings)).agents

    def save(input, etag):
        trigger = Trigger(name="hook", agent="assistant", input=input, webhook={})
        return agents.Apply(pb.ApplyRequest(triggers=[trigger], trigger_etags={"hook": etag}))

    await save("first", "")
    with refused("ALREADY_EXISTS", "hook"):
        await save("twin", "")
    [read] = (await agents.ListTriggers(pb.ListTriggersRequest())).triggers
    await save("mine", read.etag)
    with refused("ABORTED", "STALE_ETAG"):
        await save("theirs", read.etag)
    [now] = (await agents.ListTriggers(pb.ListTriggersRequest())).triggers
    assert now.trigger.input == "mine"
    await agents.DeleteTrigger(pb.DeleteTriggerRequest(name="hook"))
    with refused("ABORTED", "STALE_ETAG"):
        await save("back from the dead", now.etag)


async def test_a_renewed_secret_replaces_the_old(start_mesh, provider):
    provider.script = lambda _: "ok"
    mesh = await start_mesh(**provider.settings)
    hook = Trigger(name="hook", agent="assistant", webhook={})
    daily = Trigger(name="daily", agent="assistant", input="Go", schedule={"cron": "0 0 29 2 *"})
    old = (await mesh.agents.Apply(pb.ApplyRequest(triggers=[hook, daily]))).applied[0].secret
    new = (await mesh.agents.RenewTriggerSecret(pb.RenewTriggerSecretRequest(name="hook"))).secret
    now = int(time.time())
    async with httpx.AsyncClient(trust_env=False) as sender:
        for secret, status in [(old, 401), (new, 202)]:
            signature = Webhook(secret).sign("one", datetime.fromtimestamp(now, UTC), "hi")
            headers = {"webhook-id": "one", "webhook-timestamp": str(now), "webhook-signature": signature}
            reply = await sender.post(f"{mesh.http}/api/v1/triggers/default/hook", content="hi", headers=headers)
            assert reply.status_code == status
    with refused("FAILED_PRECONDITION", "NOT_A_WEBHOOK"):
        await mesh.agents.RenewTriggerSecret(pb.RenewTriggerSecretRequest(name="daily"))


async def test_archiving_and_restricting_name_what_they_break_at_any_depth(start_mesh, provider):
    agents = (await start_mesh(**provider.settings)).agents
    teams = [
        Agent(name="poet"),
        Agent(name="duo", strategy="sequential", members=["poet@1"]),
        Agent(name="board", strategy="sequential", members=["duo"], access="admin"),
    ]
    triggers = [Trigger(name=f"to-{name}", agent=name, webhook={}) for name in ("duo", "board", "assistant")]
    await agents.Apply(pb.ApplyRequest(agents=teams, triggers=triggers))

    def named(reply):
        return [warning.message.split("'")[1] for warning in reply.warnings]

    trial = await agents.ArchiveAgent(pb.ArchiveAgentRequest(name="poet", validate_only=True))
    assert (named(trial), trial.archived) == (["duo", "board", "to-board", "to-duo"], False)
    restricted = Agent(name="poet", access="admin")
    assert named(await agents.ValidateAgent(pb.ValidateAgentRequest(agent=restricted))) == ["duo", "to-duo"]
    assert named(await agents.Apply(pb.ApplyRequest(agents=[restricted]))) == ["duo", "to-duo"]
    assert named(await agents.Apply(pb.ApplyRequest(agents=[restricted]))) == []
    rolled = [await agents.RollBackAgent(pb.RollBackAgentRequest(name="poet", version=1)) for _ in range(2)]
    assert [(each.agent.version, each.unchanged) for each in rolled] == [(3, False), (3, True)]
