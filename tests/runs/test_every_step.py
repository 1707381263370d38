"""Crashes a run at every boundary of its log, for every strategy, and expects the same end each time."""

import asyncio
import itertools
from collections import Counter

import pytest
from sqlalchemy import update

from runyard.orchestrator.engine.log import RunLog, until_cancelled
from runyard.orchestrator.engine.tables import runs
from runyard.v1 import memory_pb2
from tests.strategies.scenarios import SCENARIOS
from tests.support.embeddings import ScriptedEmbeddings
from tests.support.runs import create, decide, has_no_gaps, kind, of_kind, watch


@pytest.fixture
def crash_points(monkeypatch):
    """Maps a conversation to the entry at which its run's owner dies, and whether that entry is stored first."""
    points, dying = {}, set()
    append, flush = RunLog.append, RunLog.flush

    async def die(log):
        await flush(log)
        log._on_lost()
        # Its lease ends at once, to keep the test short.
        held = (runs.c.id == log._run.id) & (runs.c.epoch == log._run.epoch) & runs.c.owner.is_not(None)
        await log._database.execute(update(runs).where(held).values(due_at=0, owner="dead"))

    def append_or_die(log, entry, rider=None):
        if hasattr(log, "dead"):
            return
        position, stored = points.get(log._run.conversation_id, (None, True))
        fatal = position == len(log.entries) + 1
        if stored or not fatal:
            append(log, entry, rider)
        if fatal:
            log.dead = points.pop(log._run.conversation_id)
            dying.add(asyncio.create_task(die(log)))

    async def flush_unless_dead(log):
        await (until_cancelled() if hasattr(log, "dead") else flush(log))

    monkeypatch.setattr(RunLog, "append", append_or_die)
    monkeypatch.setattr(RunLog, "flush", flush_unless_dead)
    return points


async def drive(mesh, agent, conversation):
    events = []
    async for event in watch(mesh, await create(mesh, agent=agent, conversation_id=conversation)):
        events.append(event)
        if kind(event) == "approval_requested":
            await decide(mesh, event.approval_requested.approval)
    return events


def work_done(events):
    kinds = (
        "model_finished",
        "tool_started",
        "tool_finished",
        "member_finished",
        "approval_requested",
        "artifact",
        "plan",
    )
    return Counter((event.step, kind(event)) for event in events if kind(event) in kinds)


async def turns_of(mesh, conversation):
    stored = await mesh.memory.GetConversation(memory_pb2.GetConversationRequest(id=conversation))
    return [[[part.WhichOneof("kind") for part in message.parts] for message in turn.messages] for turn in stored.turns]


@pytest.mark.parametrize(
    ("strategy", "store"), [*((name, "sqlite") for name in SCENARIOS), ("tool_loop", "postgres"), ("graph", "postgres")]
)
async def test_a_crash_at_any_step_changes_nothing(
    start_mesh, provider, endpoint, crash_points, request, strategy, store
):
    scenario, stores = SCENARIOS[strategy], request.getfixturevalue("cluster") if store == "postgres" else {}
    async with ScriptedEmbeddings() as embeddings:
        settings = embeddings.settings(**provider.settings)
        mesh = await start_mesh(**settings, **stores, tools={"http": [endpoint.tool("refund")]})
        await mesh.agents.Apply(scenario.apply)
        provider.script = scenario.script
        clean = await drive(mesh, scenario.agent, "clean")
        assert clean[-1].run_finished.run.output == scenario.output

        points = itertools.product(range(1, clean[-1].sequence + 1), (False, True))
        crash_points.update({f"{position} {stored}": (position, stored) for position, stored in points})
        names = list(crash_points)
        crashed = await asyncio.gather(*(drive(mesh, scenario.agent, name) for name in names))

    for name, events in zip(names, crashed, strict=True):
        assert (events[-1].run_finished.run.output, has_no_gaps(events)) == (scenario.output, True), name
        assert work_done(events) == work_done(clean), name
        assert await turns_of(mesh, name) == await turns_of(mesh, "clean"), name
    assert list(endpoint.counts.values()) == [1] * scenario.writes * (len(names) + 1)
    # The rest died as they parked or finished, when there was nothing left to take over.
    assert (
        sum(any(resumed.takeover for resumed in of_kind(events, "run_resumed")) for events in crashed)
        > len(names) * 0.7
    )
