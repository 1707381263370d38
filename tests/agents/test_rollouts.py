"""Each agent here answers with its instructions, which name its version."""

import asyncio
from collections import Counter

from sqlalchemy import Engine, event

from runyard.v1 import agents_pb2 as pb
from runyard.v1.orchestrator_pb2 import ReplayRunRequest
from runyard.v1.run_pb2 import Run
from tests.support.mesh import refused
from tests.support.runs import apply, finished


async def publish(stubs, instructions, percent=None, name="desk", **fields):
    agent = {"name": name, "instructions": instructions, **fields}
    return (await stubs.agents.Apply(pb.ApplyRequest(agents=[agent], percent=percent))).applied[0]


async def roll_out(stubs, name="desk", **action):
    return await stubs.agents.RollOutAgent(pb.RollOutAgentRequest(name=name, **action))


async def answers(stubs, *conversations, agent="desk"):
    runs = await asyncio.gather(*(stubs.run(agent=agent, conversation_id=each) for each in conversations))
    return [run.output for run in runs]


async def test_a_share_of_new_conversations_gets_it_and_each_keeps_its_own(admin, member):
    await publish(admin, "old")
    await answers(member, "before")
    rollout = (await publish(admin, "new", 25)).rollout
    assert (rollout.stable_version, rollout.version, rollout.percent) == (1, 2, 25)
    ids = [f"chat{number}" for number in range(40)]
    first = await answers(member, *ids)
    assert 2 <= Counter(first)["new"] <= 19 and set(first) == {"old", "new"}
    tried, spared = ids[first.index("new")], ids[first.index("old")]

    for percent, newcomer in ((100, "new"), (0, "old")):
        await roll_out(admin, percent=percent)
        assert await answers(member, "before", tried, spared) == ["old", "new", "old"]
        assert await answers(member, f"at{percent}", "") == [newcomer] * 2
    assert await answers(member, "", agent="desk@2") == ["new"]

    assert not (await roll_out(admin, finish=True)).HasField("rollout")
    assert await answers(member, "before", tried, spared, "") == ["new"] * 4
    with refused("FAILED_PRECONDITION", "not being rolled out"):
        await roll_out(admin, percent=50)


async def test_what_may_happen_in_mid_rollout(admin):
    await publish(admin, "one")
    await publish(admin, "two", 100)
    tried = await admin.run(agent="desk")
    assert (await publish(admin, "two")).rollout.percent == 100, "applying the same file again decides nothing"
    assert (await publish(admin, "two", 0)).rollout.percent == 0

    assert (await publish(admin, "three", 0)).rollout.stable_version == 1
    assert await answers(admin, tried.conversation_id, "") == ["three", "one"]
    for agent, output in (("", "two"), ("desk", "three")):
        replay = await admin.orchestrator.ReplayRun(ReplayRunRequest(id=tried.id, agent=agent))
        assert (await finished(admin, replay)).output == output

    with refused("ABORTED"):
        await roll_out(admin, undo=True, etag="stale")
    undone = await roll_out(admin, undo=True)
    assert (undone.published.version, undone.HasField("rollout")) == (4, False)
    assert await answers(admin, tried.conversation_id, "") == ["one", "one"]

    for version, output in ((2, "two"), (7, "last")):
        await publish(admin, "last", 0)
        await admin.agents.RollBackAgent(pb.RollBackAgentRequest(name="desk", version=version))
        assert await answers(admin, "") == [output]
    await publish(admin, "tried", 0)
    reply = await admin.agents.Apply(pb.ApplyRequest(agents=[{"name": "desk", "instructions": "for all"}]))
    assert "ended the rollout of desk@8" in reply.warnings[0].message
    assert await answers(admin, "") == ["for all"]


async def test_members_and_triggers_follow_a_rollout_unless_they_name_a_version(admin):
    await publish(admin, "old")
    for name, member in (("team", "desk"), ("fixed", "desk@1")):
        await apply(admin, name=name, strategy="sequential", members=[member])
    await admin.agents.Apply(pb.ApplyRequest(triggers=[{"name": "hook", "agent": "team", "webhook": {}}]))
    await answers(admin, "before", agent="team")
    await publish(admin, "new", 100)
    assert await answers(admin, "before", "during", agent="team") == ["old", "new"]
    assert await answers(admin, "", agent="fixed") == ["old"]
    await roll_out(admin, percent=0)
    assert await answers(admin, "before", "during", "", agent="team") == ["old", "new", "old"]
    fired = await admin.agents.RunTrigger(pb.RunTriggerRequest(name="hook", body="hi"))
    assert (await finished(admin, Run(id=fired.run_id))).output == "old"


async def test_agents_that_are_rolled_out_together_stay_together(admin):
    for age, percent in (("old", None), ("new", 50)):
        desk, team = {"name": "desk", "instructions": age}, {"name": "team", "description": age}
        agents = [desk, team | {"strategy": "sequential", "members": ["desk"]}]
        await admin.agents.Apply(pb.ApplyRequest(agents=agents, percent=percent))
    runs = await asyncio.gather(*(admin.run(agent="team", conversation_id=f"chat{number}") for number in range(16)))
    assert {(run.agent_version, run.output) for run in runs} == {(1, "old"), (2, "new")}


async def test_what_cannot_be_rolled_out_is_refused(admin, member):
    assert not (await publish(admin, "first", 10)).HasField("rollout")
    with refused("INVALID_ARGUMENT", "built in"):
        await publish(admin, "mine", 10, name="assistant")
    with refused("INVALID_ARGUMENT", "`access`"):
        await publish(admin, "closed", 10, access="admin")
    with refused("INVALID_ARGUMENT", "percent"):
        await roll_out(admin, finish=False)
    with refused("PERMISSION_DENIED"):
        await roll_out(member, finish=True)

    await publish(admin, "leads desk", name="team", members=["desk"])
    await publish(admin, "works alone", 10, name="team")
    with refused("INVALID_ARGUMENT", "cycle"):
        await publish(admin, "leads team", members=["team"])
    archiving = await admin.agents.ArchiveAgent(pb.ArchiveAgentRequest(name="desk", validate_only=True))
    assert "'team'" in archiving.warnings[0].message


async def test_only_a_rollout_makes_a_run_look_at_its_conversation(admin):
    looks = []

    def note(connection, cursor, statement, *_):
        looks.extend([statement] * ("runs.agent ||" in statement))

    await publish(admin, "old")
    event.listen(Engine, "before_cursor_execute", note)
    try:
        await answers(admin, "chat")
        assert not looks
        await publish(admin, "new", 50)
        await answers(admin, "chat")
        assert len(looks) == 1
    finally:
        event.remove(Engine, "before_cursor_execute", note)
