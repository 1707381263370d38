"""Crashes a run at every boundary of its log, whatever its strategy, waits and end, and expects no difference."""

import asyncio
import itertools
from collections import Counter

import pytest

from runyard.testing.crashes import crashes
from runyard.v1 import memory_pb2
from tests.strategies.scenarios import ENDINGS, SCENARIOS
from tests.support.embeddings import ScriptedEmbeddings
from tests.support.runs import create, has_no_gaps, kind, of_kind, watch

SWEPT = SCENARIOS | ENDINGS


@pytest.fixture
def crash_points():
    """Maps a conversation to the entry at which its run's owner dies, and whether that entry is stored first."""
    with crashes({}) as to_come:
        yield to_come


async def drive(mesh, scenario, conversation):
    events = []
    run = await create(mesh, agent=scenario.agent, conversation_id=conversation, **scenario.request)
    async for event in watch(mesh, run):
        events.append(event)
        if event.HasField("wait") and not event.wait.end:
            await scenario.attend(mesh, run, event.wait)
    return events


def work_done(events):
    """All but the events that a crash itself adds or repeats."""
    passing = ("run_resumed", "run_waiting", "model_started", "model_failed", "text_delta", "text_discarded")
    return Counter((event.step, kind(event)) for event in events if kind(event) not in passing)


def end_of(events):
    run = events[-1].run_finished.run
    return run.output or run.error.reason


async def turns_of(mesh, conversation):
    stored = await mesh.memory.GetConversation(memory_pb2.GetConversationRequest(id=conversation))
    return [[[part.WhichOneof("kind") for part in message.parts] for message in turn.messages] for turn in stored.turns]


@pytest.mark.parametrize(
    ("strategy", "store"), [*((name, "sqlite") for name in SWEPT), ("graph", "postgres"), ("steered", "postgres")]
)
async def test_a_crash_at_any_step_changes_nothing(
    start_mesh, provider, endpoint, crash_points, request, strategy, store
):
    scenario, stores = SWEPT[strategy], request.getfixturevalue("cluster") if store == "postgres" else {}
    async with ScriptedEmbeddings() as embeddings:
        settings = embeddings.settings(**provider.settings)
        mesh = await start_mesh(**settings, **stores, tools={"http": [endpoint.tool("refund")]})
        await mesh.agents.Apply(scenario.apply)
        provider.script = scenario.script
        clean = await drive(mesh, scenario, "clean")
        assert end_of(clean) == scenario.output

        points = itertools.product(range(1, clean[-1].sequence + 1), (False, True))
        crash_points.update({f"{position} {stored}": (position, stored) for position, stored in points})
        names = list(crash_points)
        crashed = await asyncio.gather(*(drive(mesh, scenario, name) for name in names))

    for name, events in zip(names, crashed, strict=True):
        assert (end_of(events), has_no_gaps(events)) == (scenario.output, True), name
        assert work_done(events) == work_done(clean), name
        assert await turns_of(mesh, name) == await turns_of(mesh, "clean"), name
    assert list(endpoint.counts.values()) == [1] * scenario.writes * (len(names) + 1)
    # The rest died as they parked or finished, when there was nothing left to take over.
    assert (
        sum(any(resumed.takeover for resumed in of_kind(events, "run_resumed")) for events in crashed)
        > len(names) * 0.6
    )
