import asyncio

import grpc
import pytest

from runyard.kit.errors import from_rpc
from runyard.v1 import agents_pb2 as pb
from runyard.v1.admin_pb2 import ListAuditEventsRequest
from runyard.v1.agent_pb2 import Agent
from tests.support.mesh import refused


async def apply(stubs, *agents, **more):
    response = await stubs.agents.Apply(pb.ApplyRequest(agents=agents, **more))
    return [(applied.version, applied.changed) for applied in response.applied]


async def get(stubs, name):
    return await stubs.agents.GetAgent(pb.GetAgentRequest(name=name))


async def save(stubs, agent, etag=""):
    return await stubs.agents.SaveDraft(pb.SaveDraftRequest(agent=agent, etag=etag))


async def listed(stubs, **request):
    return [entry.name for entry in (await stubs.agents.ListAgents(pb.ListAgentsRequest(**request))).agents]


def team(name, *members):
    return Agent(name=name, strategy="sequential", members=members)


async def test_versions_are_immutable_and_a_rollback_is_a_new_one(admin):
    assert await apply(admin, Agent(name="a", instructions="one"), notes="first\0") == [(1, True)]
    assert await apply(admin, Agent(name="a", instructions="one", version=9)) == [(1, False)]
    assert await apply(admin, Agent(name="a", instructions="two")) == [(2, True)]
    assert [(await admin.run(agent=name)).output[:3] for name in ("a", "a@1")] == ["two", "one"]
    await admin.agents.RollBackAgent(pb.RollBackAgentRequest(name="a", version=1))
    history = (await admin.agents.ListAgentVersions(pb.ListAgentVersionsRequest(name="a"))).versions
    assert [(v.agent.version, v.agent.instructions, v.author) for v in history] == [
        (3, "one", "ada"),
        (2, "two", "ada"),
        (1, "one", "ada"),
    ]
    assert (await get(admin, "a@2")).published.instructions == "two"
    log = (await admin.admin.ListAuditEvents(ListAuditEventsRequest(action="agent."))).events
    assert sorted(event.action for event in log) == ["agent.publish", "agent.publish", "agent.roll_back"]


async def test_a_draft_runs_only_for_admins_until_it_is_published(admin, member):
    await apply(admin, Agent(name="a", instructions="old"))
    entry = await save(admin, Agent(name="a", instructions="new", tools=["calculator"]), (await get(admin, "a")).etag)
    assert (await admin.run(agent="a@draft")).output.startswith("new")
    assert (await member.run(agent="a")).output.startswith("old")
    assert not (await get(member, "a")).HasField("draft")
    with refused("PERMISSION_DENIED"):
        await member.run(agent="a@draft")
    diff = await admin.agents.DiffAgents(pb.DiffAgentsRequest(before="a", after="a@draft"))
    assert [(c.field, c.before, c.after) for c in diff.changes] == [
        ("instructions", "old", "new"),
        ("tools", "", '["calculator"]'),
    ]
    version = await admin.agents.PublishAgent(pb.PublishAgentRequest(name="a", etag=entry.etag, notes="why"))
    assert (version.agent.version, version.notes) == (2, "why")
    assert not (await get(admin, "a")).HasField("draft")


async def test_of_many_editors_one_wins(admin):
    etag = (await save(admin, Agent(name="a"))).etag
    edits = [save(admin, Agent(name="a", description=str(n)), etag) for n in range(8)]
    outcomes = await asyncio.gather(*edits, return_exceptions=True)
    [winner] = [outcome for outcome in outcomes if isinstance(outcome, pb.AgentEntry)]
    assert (await get(admin, "a")).draft == winner.draft
    for stale in (
        save(admin, Agent(name="a")),
        admin.agents.PublishAgent(pb.PublishAgentRequest(name="a", etag=etag)),
        admin.agents.DeleteDraft(pb.DeleteDraftRequest(name="a", etag=etag)),
    ):
        with refused("ABORTED"):
            await stale


async def test_a_faulty_draft_is_kept_but_neither_runs_nor_publishes(admin):
    await save(admin, Agent(name="a", members=["nobody"]))
    with refused("INVALID_ARGUMENT", "members[0]", "nobody"):
        await admin.agents.PublishAgent(pb.PublishAgentRequest(name="a"))
    with refused("INVALID_ARGUMENT", "members[0]"):
        await admin.run(agent="a@draft")
    with refused("NOT_FOUND", "not yet published"):
        await admin.run(agent="a")
    await admin.agents.DeleteDraft(pb.DeleteDraftRequest(name="a"))
    with refused("NOT_FOUND"):
        await get(admin, "a")


async def test_an_archived_agent_neither_runs_nor_changes(admin):
    await apply(admin, Agent(name="a"), team("t", "a@1"))
    await admin.agents.ArchiveAgent(pb.ArchiveAgentRequest(name="a"))
    for name in ("a", "a@1", "t"):
        with refused("FAILED_PRECONDITION", "'a' is archived"):
            await admin.run(agent=name)
    with refused("INVALID_ARGUMENT", "agents[0].name", "restore"):
        await apply(admin, Agent(name="a", description="new"))
    assert "a" not in await listed(admin) and "a" in await listed(admin, show_archived=True)
    await admin.agents.ArchiveAgent(pb.ArchiveAgentRequest(name="a", restore=True))
    assert not (await admin.run(agent="t")).error.reason


async def test_duplicate_makes_a_draft_even_of_a_built_in_agent(admin):
    copy = await admin.agents.DuplicateAgent(pb.DuplicateAgentRequest(name="assistant", new_name="mine"))
    assert copy.draft.name == "mine" and "calculator" in copy.draft.tools
    for name, code in [("mine", "ALREADY_EXISTS"), ("a b", "INVALID_ARGUMENT")]:
        with refused(code):
            await admin.agents.DuplicateAgent(pb.DuplicateAgentRequest(name="assistant", new_name=name))


async def test_search_and_paging_cover_built_in_agents_too(admin):
    await apply(admin, Agent(name="b", description="ØL 100%"), Agent(name="z"))
    assert await listed(admin, query="øl") == await listed(admin, query="%") == ["b"]
    names, token = [], None
    while token != "":
        page = await admin.agents.ListAgents(pb.ListAgentsRequest(page_size=2, page_token=token))
        names, token = names + [entry.name for entry in page.agents], page.next_page_token
    assert names == ["adaptive", "assistant", "b", "researcher", "z"]


async def test_admin_access_covers_old_versions_and_teams(admin, member):
    await apply(admin, Agent(name="vault"), team("t", "vault@1"))
    await apply(admin, Agent(name="vault", access="admin"))
    assert "vault" not in await listed(member)
    for call in (
        member.run(agent="vault@1"),
        member.run(agent="t"),
        get(member, "vault@1"),
        member.agents.ListAgentVersions(pb.ListAgentVersionsRequest(name="vault")),
        member.agents.DiffAgents(pb.DiffAgentsRequest(before="assistant", after="vault")),
        apply(member, Agent(name="mine")),
    ):
        with refused("PERMISSION_DENIED"):
            await call
    assert not (await admin.run(agent="t")).error.reason


async def test_another_tenant_sees_nothing(rig, admin):
    await apply(admin, Agent(name="private"))
    assert "private" not in await listed(rig.mesh)
    for call in (
        rig.mesh.run(agent="private"),
        get(rig.mesh, "private"),
        rig.mesh.agents.ArchiveAgent(pb.ArchiveAgentRequest(name="private")),
    ):
        with refused("NOT_FOUND"):
            await call


@pytest.mark.parametrize(
    ("reference", "hint"),
    [
        ("suport", "did you mean 'support'"),
        *((f"support@{v}", "newest version is 1") for v in ("2", "0", "", "9" * 30)),
    ],
)
async def test_an_unknown_reference_gets_a_hint(admin, reference, hint):
    await apply(admin, Agent(name="support"))
    for call in (admin.run(agent=reference), get(admin, reference)):
        with refused("NOT_FOUND", hint):
            await call


async def test_apply_is_all_or_nothing_and_in_any_order(admin):
    with refused("INVALID_ARGUMENT") as caught:
        await apply(admin, Agent(name="a"), Agent(name="b", tools=["calculator", "calculater"]), team("c", "x"))
    assert from_rpc(caught.value).fields.keys() == {"agents[1].tools[1]", "agents[2].members[0]"}
    with refused("INVALID_ARGUMENT", "triggers[0].agent"):
        await apply(admin, Agent(name="a"), triggers=[{"name": "t", "agent": "x", "webhook": {}}])
    with refused("INVALID_ARGUMENT", "agents[1].name"):
        await apply(admin, Agent(name="a"), Agent(name="a"))
    assert await apply(admin, team("t", "a@1"), Agent(name="a"), validate_only=True) == []
    assert "a" not in await listed(admin)
    assert await apply(admin, team("t", "a@1"), Agent(name="a")) == [(1, True), (1, True)]


async def test_cycles_and_depth_are_refused(admin):
    await apply(admin, Agent(name="a"), team("b", "a"), team("c", "b"), team("d", "c"))
    with refused("INVALID_ARGUMENT", "a -> c@1 -> b -> a"):
        await apply(admin, team("a", "c@1"))
    with refused("INVALID_ARGUMENT", "limits.member_depth"):
        await apply(admin, team("e", "a", "b", "d"))
    await apply(admin, team("a", "assistant"))
    with refused("FAILED_PRECONDITION", "limits.member_depth"):
        await admin.run(agent="d")


async def test_two_publishers_cannot_each_add_half_a_cycle(admin):
    await apply(admin, Agent(name="a"), Agent(name="b"))
    halves = await asyncio.gather(apply(admin, team("a", "b")), apply(admin, team("b", "a")), return_exceptions=True)
    assert sum(isinstance(half, grpc.aio.AioRpcError) for half in halves) == 1


def flow(*edges, **second):
    nodes = [{"id": "a", "approval": "Go?"}, {"id": "b", **(second or {"approval": "Go?"})}]
    return {"strategy": "graph", "graph": {"nodes": nodes, "edges": [{"from": "a", "to": "b"}, *edges]}}


FAULTS = [
    ({"tools": ["refnud"]}, "tools[0]", "refnud"),
    ({"tools": ["calculator"] * 2}, "tools[1]", "twice"),
    ({"model": ["default", "nowhere/model"]}, "model[1]", "nowhere"),
    ({"strategy": "paralel"}, "strategy", "did you mean 'parallel'"),
    ({"strategy": "parallel"}, "members", "at least one"),
    ({"members": ["x"]}, "members[0]", "cycle"),
    ({"coordinator": "assistant@2"}, "coordinator", "assistant@2"),
    ({"limits": {"timeout": {"seconds": -1}}}, "limits.timeout", "more than 0"),
    ({"input_schema_json": '{"type": "strng"}'}, "input_schema_json", "not valid JSON Schema"),
    ({"output_schema_json": '{"$ref": "other.json"}'}, "output_schema_json", "other.json"),
    ({"input_schema_json": '{"type": "object"}', "examples": [{"input": "3"}]}, "examples[0].input", "object"),
    ({"examples": [{"input": "?", "tools_called": ["calculator"]}]}, "examples[0].tools_called[0]", "not one of"),
    ({"strategy": "graph"}, "graph.nodes", "1 to 100"),
    ({"graph": flow()["graph"]}, "strategy", "strategy: graph"),
    (flow(input="1"), "graph.nodes[1]", "needs a member"),
    (flow(tool="calculator"), "graph.nodes[1].tool", "not one of"),
    (flow(member="no\0body"), "graph.nodes[1].member", "no published agent"),
    (flow({"from": "b", "to": "c"}), "graph.edges[1].to", "no node 'c'"),
    (flow({"from": "a", "to": "b", "when": "output =="}), "graph.edges[1].when", "CEL"),
    (flow({"from": "a", "to": "b", "when": "ouput.all(x, type(x) == int)"}), "graph.edges[1].when", "'ouput'"),
    (flow({"from": "b", "to": "a"}), "graph.edges", "max_visits"),
    ({"strategy": "graph", "graph": {"nodes": flow()["graph"]["nodes"]}}, "graph.nodes[1]", "no path"),
]


async def test_validation_names_the_field_and_the_cause(admin):
    for fields, field, words in FAULTS:
        request = pb.ValidateAgentRequest(agent=Agent(**{"name": "x", **fields}))
        problems = (await admin.agents.ValidateAgent(request)).problems
        assert [(problem.field, words in problem.message) for problem in problems] == [(field, True)], problems
