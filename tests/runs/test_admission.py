"""Who gets to start, and who is refused, when there is not room for all."""

import asyncio
import random
from collections import Counter

import aiohttp
import pytest
from sqlalchemy import update

from runyard.client import AsyncClient
from runyard.kit.errors import ResourceExhausted, from_rpc
from runyard.kit.settings.core import Limits
from runyard.kit.sql import open_database
from runyard.orchestrator.engine import fairness, pace, scheduler
from runyard.orchestrator.engine.admission import Admission
from runyard.orchestrator.engine.fairness import Sender
from runyard.orchestrator.engine.tables import runs
from runyard.orchestrator.triggers.tables import trigger_firings, triggers
from runyard.v1.agent_pb2 import Trigger
from runyard.v1.agents_pb2 import ApplyRequest, RunTriggerRequest
from runyard.v1.run_pb2 import RUN_STATE_RUNNING
from tests.support import cases
from tests.support.mesh import eventually, refused
from tests.support.provider import Turn, call
from tests.support.runs import at_rest, create, decide, finished, get, state, steer

ANN, BOB, OLGA = Sender("shop", "key", "ann"), Sender("shop", "key", "bob"), Sender("other", "olga", "olga")


class Gates:
    """A model that holds each answer until it is let go, and asks for a refund if the input says so."""

    def __init__(self, provider):
        self._gates, self.started, provider.script = {}, [], self._answer

    def _answer(self, body):
        last = body["messages"][-1]
        if last["content"] == "refund":
            return call("refund")
        self.started.append(text := "refunded" if last["role"] == "tool" else last["content"])
        return Turn("ok", hold=self._gates.setdefault(text, asyncio.Event()))

    def let_go(self, text):
        self._gates.setdefault(text, asyncio.Event()).set()

    async def one_by_one(self, first, count):
        """Ends a run, and then each that takes its place. Gives those in order."""
        order = [first]
        for seen in range(len(self.started), len(self.started) + count):
            self.let_go(order[-1])
            await eventually(lambda: len(self.started) > seen)  # noqa: B023
            order.append(self.started[seen])
        return order[1:]


@pytest.fixture
def gates(provider):
    return Gates(provider)


@pytest.fixture
def saturated(monkeypatch):
    """A loop that is never idle, with room for two runs."""
    for name, value in {"ALWAYS_AFFORDABLE": 2, "MOST_TOKENS": 0, "IDLE_SECONDS": -1}.items():
        monkeypatch.setattr(pace, name, value)


async def metric(mesh, name):
    async with aiohttp.ClientSession() as http, http.get(f"{mesh.http}/metrics") as reply:
        return next(float(line.split()[-1]) for line in (await reply.text()).splitlines() if line.startswith(name))


async def test_a_flood_over_many_users_leaves_room_for_another_key_and_another_tenant(start_shop, gates, stores):
    mesh = await start_shop({"limits": {"active_runs": 2}, **stores})
    service = await mesh.user("backend", "service")
    alone = [await create(service.acting_for("ann")) for _ in range(3)]
    spread = [await create(service.acting_for(f"user-{number}")) for number in range(3)]
    others = [await create(await mesh.user("cy")), await create(await mesh.user("olga", tenant="other"))]
    assert [state(run) for run in alone] == ["RUNNING", "RUNNING", "QUEUED"]
    assert [state(run) for run in (*spread, *others)] == ["RUNNING", "QUEUED", "QUEUED", "RUNNING", "RUNNING"]
    gates.let_go("hi")
    assert [(await finished(mesh, run)).output for run in (*alone, *spread)] == ["ok"] * 6


async def test_users_take_turns_and_each_ones_runs_keep_their_order(start_shop, gates, stores):
    mesh = await start_shop({"limits": {"active_runs_per_tenant": 1}, **stores})
    for name, count in ("ann", 4), ("bob", 2):
        user = await mesh.user(name)
        for number in range(count):
            await create(user, f"{name} {number}")
    await eventually(lambda: gates.started)
    assert await gates.one_by_one("ann 0", 5) == ["ann 1", "bob 0", "ann 2", "bob 1", "ann 3"]
    assert state(await create(await mesh.user("olga", tenant="other"))) == "RUNNING"


@pytest.mark.parametrize("limits", [{"active_runs": 2}, {}], ids=["no place", "no time"])
async def test_runs_that_are_under_way_do_not_wait_behind_new_ones(start_shop, gates, stores, saturated, limits):
    mesh = await start_shop({"limits": limits, **stores}, approval="owner")
    asking = await at_rest(mesh, await create(mesh, "refund", agent="shop"))
    orphan, *_, last = [await create(mesh, str(number)) for number in range(12)]
    await eventually(lambda: "0" in gates.started)
    await steer(mesh, last, "A message does not make it one of them.")
    await decide(mesh, *asking.waits)
    await eventually(lambda: "refunded" in gates.started)
    gates.let_go("refunded")
    async with open_database(mesh.settings) as database:
        freed = {"epoch": runs.c.epoch + 1, "owner": None, "due_at": 0}
        await database.execute(update(runs).where(runs.c.id == orphan.id).values(freed))
    await eventually(lambda: gates.started.count("0") == 2)
    assert state(await get(mesh, last)) == "QUEUED"


async def test_a_saturated_replica_takes_over_any_number_of_runs_at_once(start_shop, gates, saturated, monkeypatch):
    monkeypatch.setattr(pace, "FORGIVEN_PER_SECOND", 0)
    mesh = await start_shop()
    for _ in range(20):
        await create(mesh)
    async with open_database(mesh.settings) as database:
        freed = {"state": RUN_STATE_RUNNING, "epoch": 1, "due_at": 0}
        left = await database.execute(update(runs).where(runs.c.epoch == 0).values(freed).returning(runs.c.id))
    await eventually(lambda: len(gates.started) == 20)
    assert len(left) > 10


async def test_a_saturated_replica_starts_only_newcomers_until_it_recovers(start_shop, gates, saturated, monkeypatch):
    mesh = await start_shop()
    flood = [await create(mesh) for _ in range(12)]
    assert [state(run) for run in (flood[-1], await create(await mesh.user("ann")))] == ["QUEUED", "RUNNING"]
    monkeypatch.setattr(pace, "MOST_TOKENS", 1)
    monkeypatch.setattr(pace, "IDLE_SECONDS", 60)
    await eventually(lambda: len(gates.started) == 13)


async def test_a_full_queue_refuses_only_new_runs_of_whoever_filled_it(start_shop, gates, stores):
    mesh = await start_shop({"limits": {"active_runs_per_tenant": 1, "queued_runs": 2}, **stores}, approval="owner")
    asking = await at_rest(mesh, await create(mesh, "refund", agent="shop"))
    accepted = [await create(mesh, request_id=str(number)) for number in range(3)]
    with refused("RESOURCE_EXHAUSTED", "queued_runs") as caught:
        await create(mesh, request_id="3")
    assert (from_rpc(caught.value).reason, 0 < from_rpc(caught.value).retry_after < 30) == ("QUEUE_FULL", True)
    assert await metric(mesh, "runyard_runs_refused_total") == 1
    assert (await create(mesh, request_id="2")).id == accepted[2].id
    accepted.append(await create(await mesh.user("ann")))
    await decide(mesh, *asking.waits)
    gates.let_go("hi")
    gates.let_go("refunded")
    assert [(await finished(mesh, run)).output for run in (asking, *accepted)] == ["ok"] * 5
    assert (await mesh.run(request_id="3")).output == "ok"


@pytest.fixture
async def full(start_shop, gates):
    """A mesh whose root user has filled the queue with runs that say "hi"."""
    mesh = await start_shop({"limits": {"active_runs": 1, "queued_runs": 1}})
    for _ in range(2):
        await create(mesh)
    return mesh


async def test_over_http_a_refusal_is_429_with_a_time_to_retry(full):
    said, rpc = {"id": "1", "role": "user", "content": "more"}, {"jsonrpc": "2.0", "id": 1}
    message = {"messageId": "1", "role": "ROLE_USER", "parts": [{"text": "more"}]}
    bodies = {
        "/api/v1/orchestrate": {"input": {"content": "more"}},
        "/v1/chat/completions": {"model": "shop", "messages": [said], "stream": True},
        "/v1/responses": {"model": "shop", "input": "more", "stream": True},
        "/agui/shop": {"threadId": "t", "runId": "r", "messages": [said]},
        "/a2a/shop": rpc | {"method": "SendStreamingMessage", "params": {"message": message}},
        "/mcp": rpc | {"method": "tools/call", "params": {"name": "shop", "arguments": {"input": "more"}}},
    }
    replies = {}
    async with aiohttp.ClientSession(headers=[*full.metadata, ("a2a-version", "1.0")]) as http:
        for path, body in bodies.items():
            async with http.post(full.http + path, json=body) as reply:
                replies[path] = reply.status, "retry-after" in reply.headers
    assert replies == dict.fromkeys(bodies, (429, True))


async def test_a_trigger_a_test_and_the_client_outlast_a_full_queue(full, gates):
    trigger = Trigger(name="yearly", agent="shop", input="fired", schedule={"cron": "0 0 29 2 *"})
    await full.agents.Apply(ApplyRequest(triggers=[trigger]))
    with refused("RESOURCE_EXHAUSTED"):
        await full.agents.RunTrigger(RunTriggerRequest(name="yearly", body="Whoever is refused has started nothing."))
    async with open_database(full.settings) as database:
        assert not await database.fetch(trigger_firings.select())
        await database.execute(update(triggers).values(next_at=1))
    test = await cases.start(full, agent="shop", cases=[{"input": "case", "contains": ["ok"]}])
    async with AsyncClient(full.process.grpc_address, full.key, retry_seconds=60) as client:
        asked = asyncio.create_task(client.run("asked"))

        async def refused_often():
            return await metric(full, "runyard_runs_refused_total") >= 5

        await eventually(refused_often)
        for text in ("hi", "fired", "case", "asked"):
            gates.let_go(text)
        assert ((await asked).output, (await cases.ended(full, test)).verdict) == ("ok", "1 passed, 0 failed")
    await eventually(lambda: sorted(gates.started) == ["asked", "case", "fired", "hi", "hi"])


async def test_the_wait_for_a_conversations_turn_is_not_the_queues_age(start_shop, gates, stores, monkeypatch):
    monkeypatch.setattr(scheduler, "SWEEP_SECONDS", 0.05)
    mesh = await start_shop({"limits": {"active_runs_per_tenant": 1}, **stores})
    _, behind = [await create(mesh, text, conversation_id="c") for text in ("first", "behind")]
    async with open_database(mesh.settings) as database:
        await database.execute(update(runs).where(runs.c.id == behind.id).values(due_at=runs.c.due_at - 3600))
    await create(await mesh.user("ann"), "ann")

    async def only_one_is_ready():
        return await metric(mesh, "runyard_queue_length") == 1 and 0.2 < await metric(mesh, "runyard_queue_age") < 3600

    await eventually(only_one_is_ready)
    assert await gates.one_by_one("first", 1) == ["ann"]
    await asyncio.sleep(0.2)
    await eventually(only_one_is_ready)


def accept(admission, sender):
    """What becomes of a new run."""
    try:
        with admission.arrival(sender):
            if admission.admit_at_once(sender):
                return "started"
            admission.line_up(sender, under_way=False)
            return "queued"
    except ResourceExhausted:
        return "refused"


def turns(admission, count):
    """Who gets the next places, if each run ends at once."""
    order = []
    while len(order) < count and (sender := admission.next_sender()):
        admission.admit(sender)
        admission.leave(sender)
        order.append(sender)
    return order


@pytest.fixture
def admission(monkeypatch):
    """With default limits, and all the time in the world."""
    monkeypatch.setattr(pace, "ALWAYS_AFFORDABLE", 10**6)
    return Admission(Limits(), lambda: None)


def test_by_default_a_lone_user_holds_a_thousand_and_queues_a_thousand(admission):
    assert Counter(accept(admission, ANN) for _ in range(2001)) == {"started": 1000, "queued": 1000, "refused": 1}
    assert {accept(admission, sender) for sender in (BOB, OLGA) for _ in range(50)} == {"started"}


@pytest.mark.parametrize("seed", range(3))
def test_however_a_key_spreads_its_flood_it_is_bounded_and_others_start_at_once(admission, seed):
    pick, users = random.Random(seed), 10 ** (2 * seed + 1)
    fates = Counter(accept(admission, ANN._replace(user_id=str(pick.randrange(users)))) for _ in range(2500))
    assert 1000 <= fates["started"] <= 1125 >= fates["queued"] >= 1000
    assert [accept(admission, sender) for sender in (Sender("shop", "cy", "cy"), OLGA)] == ["started"] * 2


def test_a_tenant_gains_no_turns_by_having_many_users(admission):
    for number in range(100):
        for sender in (OLGA, ANN, Sender("shop", "spread", str(number))):
            admission.line_up(sender, under_way=False)
    assert Counter(sender.started_by for sender in turns(admission, 100)) == {"olga": 50, "key": 25, "spread": 25}


def test_runs_under_way_go_before_all_but_a_newcomer_and_starve_nobody(admission, monkeypatch):
    monkeypatch.setattr(fairness, "HEAD_START", 10)
    for _ in range(50):
        admission.line_up(ANN, under_way=True)
        admission.line_up(BOB, under_way=False)
    assert turns(admission, 4) == [ANN, BOB, ANN, ANN]
    assert accept(admission, OLGA) == "started"
    assert turns(admission, 10).count(BOB) == 1


def test_runs_behind_a_conversation_are_bounded_and_take_nobody_elses_place(admission):
    for _ in range(1375):
        admission.hold_behind(ANN)
    assert (accept(admission, ANN), accept(admission, BOB), admission.queued) == ("refused", "started", 0)
