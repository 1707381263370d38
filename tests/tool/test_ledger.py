"""A write starts at most once, whatever happens to its caller, its replica or the database."""

import asyncio
import json
import signal
import subprocess
import sys

import grpc
import pytest
from sqlalchemy import select

from runyard.kit.errors import Outage
from runyard.kit.identity import Caller
from runyard.kit.mesh_tokens import MeshTokens
from runyard.kit.payloads import payloads
from runyard.kit.settings import Settings
from runyard.kit.sql import open_database
from runyard.kit.sql.postgres import Postgres
from runyard.kit.sql.sqlite import Sqlite
from runyard.kit.tables import audit_log
from runyard.v1 import tool_pb2 as pb
from runyard.v1.access_pb2 import ROLE_MEMBER
from runyard.v1.message_pb2 import EFFECT_IDEMPOTENT, EFFECT_READ, EFFECT_WRITE
from tests.support.endpoint import Reply
from tests.support.mesh import Stubs, eventually, refused
from tests.support.servers import free_port
from tests.tool.calling import call, error, result

SECRET = "a mesh secret that is long enough for anyone"
SERVE = """
import asyncio, json, sys
from runyard.kit.settings import Settings
from runyard.mesh.process import run_process

async def main():
    async with run_process(Settings.model_validate(json.loads(sys.argv[1])), ["tool"], one_off=True) as process:
        print(process.grpc_address, flush=True)
        await asyncio.Event().wait()

asyncio.run(main())
"""


@pytest.fixture
def settings(endpoint, tmp_path):
    tools = [
        endpoint.tool("refund"),
        endpoint.tool("hasty", timeout_seconds=0.3),
        endpoint.tool("upsert", effect="idempotent"),
        endpoint.tool("look", effect="read"),
        {"name": "closed", "url": f"http://127.0.0.1:{free_port()}"},
    ]
    return {"tools": {"http": tools}, "auth": {"mesh_secret": SECRET}, "data_dir": str(tmp_path / "data")}


@pytest.fixture
async def other_process():
    """Starts a replica that can be killed or frozen, and gives it with its stubs."""
    started = []

    async def start(**settings):
        if "database_url" in settings:
            async with open_database(Settings.model_validate(settings)):
                pass  # A one-off mesh makes no tables in PostgreSQL.
        process = subprocess.Popen([sys.executable, "-c", SERVE, json.dumps(settings)], stdout=subprocess.PIPE)
        started.append(process)
        address = (await asyncio.to_thread(process.stdout.readline)).decode().strip()
        token = MeshTokens(SECRET, []).sign(Caller("default", "root", ROLE_MEMBER, "root"))
        return process, Stubs(grpc.aio.insecure_channel(address), token)

    yield start
    for process in started:
        process.kill()
        process.communicate()


def settle(stubs, call_id, attempt=0):
    return stubs.tool.SettleCall(pb.SettleCallRequest(call_id=call_id, attempt=attempt))


def around_transactions(monkeypatch, wrapper):
    for kind in (Sqlite, Postgres):
        real = kind.transact
        monkeypatch.setattr(
            kind, "transact", lambda self, work, real=real: wrapper(work.__name__, lambda: real(self, work))
        )


async def test_repeats_get_the_one_result(start_mesh, stores, settings, endpoint):
    mesh = await start_mesh("tool", **settings, **stores)
    peer, release = mesh.peer(), asyncio.Event()
    endpoint.script = [Reply("refunded", hold=release)]
    first = call(peer, "refund", call_id="a", run_id="run")
    await eventually(lambda: endpoint.received)
    first.cancel()
    waiting = [call(peer, "refund", call_id="a") for _ in range(5)] + [settle(peer, "a")]
    release.set()
    assert [response.result for response in await asyncio.gather(*waiting)] == ["refunded"] * 6
    assert await result(peer, "refund", call_id="a") == "refunded"
    assert (await settle(mesh.peer(tenant="other"), "a")).result == "The call never started."
    assert endpoint.counts == {"a": 1}

    await mesh.stop()
    async with open_database(mesh.settings) as database:
        rows = await database.fetch(select(audit_log).order_by(audit_log.c.id))
    assert [(row.action, row.target) for row in rows] == [("tool.start", "refund"), ("tool.finish", "refund")]
    assert '"outcome":"succeeded","run_id":"run"' in rows[1].details_json

    without_the_tool = (await start_mesh("tool", auth=settings["auth"], **stores)).peer()
    assert await result(without_the_tool, "refund", call_id="a", effect=EFFECT_WRITE) == "refunded"
    assert "no tool 'refund'" in await error(without_the_tool, "refund", call_id="b", effect=EFFECT_WRITE)


async def test_a_long_result_is_stored_once_until_its_last_call_goes(start_mesh, stores, settings, endpoint):
    endpoint.script = lambda _: "long " * 4000
    for last_step, left in [(None, 2), ("prune", 1), ("erase", 0)]:
        mesh = await start_mesh("tool", **settings, **stores)
        if last_step == "prune":
            await mesh.peer().tool.PruneCalls(pb.PruneCallsRequest(run_ids=["a", "c"]))
            assert (await settle(mesh.peer("ann"), "b")).result == "long " * 4000
        elif last_step == "erase":
            await mesh.peer(role="admin").tool.EraseToolData(pb.EraseToolDataRequest(user="ann"))
        else:
            for user, key in [("ann", "a"), ("ann", "b"), ("bob", "c")]:
                await result(mesh.peer(user), "refund", call_id=key, run_id=key)
        await mesh.stop()
        async with open_database(mesh.settings) as database:
            assert len(await database.fetch(select(payloads.c.key))) == left


async def test_what_each_failure_means(start_mesh, stores, settings, endpoint):
    peer = (await start_mesh("tool", **settings, **stores)).peer()
    endpoint.script = [Reply("no such order", 404)]
    assert await error(peer, "refund") == "HTTP 404: no such order"
    assert "Connection refused" in await error(peer, "closed")
    assert (await call(peer, "closed", attempt=1)).outcome_unknown

    redirect = Reply(status=307, headers={"location": f"{endpoint.url}/elsewhere"})
    for key, reply in {"5xx": Reply(status=503), "moved": redirect, "cut": Reply(sever=True)}.items():
        endpoint.script = [reply]
        for _ in range(2):
            response = await call(peer, "refund", call_id=key)
            assert response.outcome_unknown and not response.is_error
        assert endpoint.counts[key] == 1

    endpoint.script = [Reply(status=409), "at last"]
    assert (await call(peer, "refund", call_id="cut", attempt=1)).outcome_unknown
    assert (await call(peer, "refund", "{bad", call_id="cut", attempt=2)).outcome_unknown
    assert await result(peer, "refund", call_id="cut", attempt=3) == "at last"
    assert endpoint.counts["cut"] == 3

    endpoint.script = lambda _: Reply(hold=asyncio.Event())
    slow = await call(peer, "hasty")
    assert slow.outcome_unknown and "0.3 s" in slow.result


async def test_who_runs_again(start_mesh, settings, endpoint):
    peer = (await start_mesh("tool", **settings)).peer()
    endpoint.script = [Reply(sever=True), Reply(status=500), "stored"]
    assert await result(peer, "upsert", call_id="a") == "stored"
    endpoint.script = [Reply(status=500), Reply(status=404), Reply(status=404)]
    assert (await call(peer, "upsert", call_id="b")).outcome_unknown
    endpoint.script = [Reply(status=400)]
    await error(peer, "upsert", call_id="c")
    endpoint.script = [Reply(sever=True), "seen", Reply(status=500)]
    assert await result(peer, "look", call_id="d") == "seen"
    assert "500" in await error(peer, "look", call_id="e")
    # The stricter of the pinned effect and today's applies.
    for key, tool, effect in [("f", "look", EFFECT_WRITE), ("g", "refund", EFFECT_READ)]:
        endpoint.script = [Reply(sever=True)]
        assert (await call(peer, tool, call_id=key, effect=effect)).outcome_unknown
    assert endpoint.counts == {"a": 3, "b": 3, "c": 1, "d": 2, "e": 1, "f": 1, "g": 1}
    with refused("INVALID_ARGUMENT", "call_id"):
        await call(peer, "refund", call_id="")


async def test_a_write_never_meets_a_stale_connection(start_mesh, settings, endpoint):
    peer = (await start_mesh("tool", **settings)).peer()
    connections = set()

    def drop_used_connections(_):
        used = asyncio.current_task() in connections
        connections.add(asyncio.current_task())
        return Reply(sever=used)

    endpoint.script = drop_used_connections
    for tool in ("look", "refund", "refund"):
        assert await result(peer, tool) == "done"


async def test_settling_bars_an_attempt(start_mesh, stores, settings, endpoint):
    peer = (await start_mesh("tool", **settings, **stores)).peer()
    for tool in ("refund", "upsert"):
        barred = await settle(peer, tool)
        assert barred.is_error and "never started" in barred.result
        assert await call(peer, tool, call_id=tool) == barred
    rerun = await settle(peer, "earlier", attempt=1)
    assert rerun.outcome_unknown and "never started" in rerun.result
    assert not endpoint.received


async def test_stopping_waits_for_a_write(start_mesh, stores, settings, endpoint):
    mesh = await start_mesh("tool", **settings, **stores, drain_seconds=0.01)
    release = asyncio.Event()
    endpoint.script = [Reply("refunded", hold=release)]
    leaving = call(mesh.peer(), "refund", call_id="a")
    await eventually(lambda: endpoint.received)
    leaving.cancel()
    stopping = asyncio.create_task(mesh.stop())
    assert not (await asyncio.wait([stopping], timeout=0.3))[0]
    release.set()
    await stopping
    assert (await settle((await start_mesh("tool", auth=settings["auth"], **stores)).peer(), "a")).result == "refunded"


async def test_lost_replies_and_outages_lose_nothing(start_mesh, stores, settings, endpoint, monkeypatch):
    peer = (await start_mesh("tool", **settings, **stores)).peer()
    faults = {"claim": ["before", "after"], "record": ["before", "before", "after"]}

    async def faulty(name, transact):
        fault = faults[name].pop(0) if faults.get(name) else None
        value = None if fault == "before" else await transact()
        if fault:
            raise Outage("STORE_UNAVAILABLE", "the connection was cut")
        return value

    around_transactions(monkeypatch, faulty)
    assert await result(peer, "refund", call_id="a") == "done"
    assert endpoint.counts == {"a": 1} and not any(faults.values())


async def test_replicas_race_for_attempts(start_mesh, cluster, settings, endpoint):
    peers = [(await start_mesh("tool", **settings, **cluster)).peer() for _ in range(2)]
    endpoint.script = lambda request: request.headers["idempotency-key"]

    async def race(key, with_settle):
        racers = [call(peer, "refund", call_id=key) for peer in peers]
        racers += [settle(peers[0], key)] if with_settle else []
        first, *others = await asyncio.gather(*racers)
        assert all(other == first for other in others)
        assert (first.result, endpoint.counts[key]) in [(key, 1), ("The call never started.", 0)]

    await asyncio.gather(*(race(f"call{number}", number % 2) for number in range(30)))
    assert len(endpoint.counts) >= 15


async def test_a_long_write_outlives_its_lease_and_a_database_restart(
    start_mesh, cluster, postgres, settings, endpoint
):
    first, second = [(await start_mesh("tool", **settings, **cluster, lease_seconds=1)).peer() for _ in range(2)]
    release = asyncio.Event()
    endpoint.script = [Reply("refunded", hold=release)]
    running = call(first, "refund", call_id="a")
    await eventually(lambda: endpoint.received)
    repeat = asyncio.ensure_future(call(second, "refund", call_id="a"))
    assert not (await asyncio.wait([repeat], timeout=3))[0]
    repeat.cancel()
    await asyncio.to_thread(postgres.stop)
    try:
        release.set()
        with refused("UNAVAILABLE", "STORE_UNAVAILABLE"):
            await settle(second, "a")
    finally:
        await asyncio.to_thread(postgres.start)
    assert (await running).result == (await call(second, "refund", call_id="a")).result == "refunded"
    assert endpoint.counts == {"a": 1}


async def test_after_a_kill(start_mesh, stores, settings, endpoint, other_process):
    # Alone, the successor must not wait for this lease.
    lease = {"lease_seconds": 0.5 if stores else 600}
    process, doomed = await other_process(**settings, **stores, **lease)
    endpoint.script = lambda _: Reply(hold=asyncio.Event())
    tools = {"write": "refund", "again": "upsert", "refused": "upsert", "settled": "upsert"}
    calls = [call(doomed, tool, call_id=key) for key, tool in tools.items()]
    await eventually(lambda: len(endpoint.received) == len(calls))
    process.kill()
    await asyncio.gather(*calls, return_exceptions=True)

    peer = (await start_mesh("tool", **settings, **stores, **lease)).peer()
    endpoint.script = lambda request: Reply(status=404 if request.headers["idempotency-key"] == "refused" else 200)
    assert (await call(peer, "refund", call_id="write")).outcome_unknown
    assert await result(peer, "upsert", call_id="again", effect=EFFECT_IDEMPOTENT) == "done"
    assert (await call(peer, "upsert", call_id="refused")).outcome_unknown
    assert (await settle(peer, "settled")).outcome_unknown
    assert (await call(peer, "upsert", call_id="settled")).outcome_unknown
    assert endpoint.counts == {"write": 1, "again": 2, "refused": 4, "settled": 1}


async def test_a_frozen_replicas_late_success_spares_the_rerun(start_mesh, cluster, settings, endpoint, other_process):
    process, frozen = await other_process(**settings, **cluster, lease_seconds=0.5)
    peer = (await start_mesh("tool", **settings, **cluster, lease_seconds=0.5)).peer()
    release = asyncio.Event()
    endpoint.script = [Reply("refunded", hold=release)]
    stale = call(frozen, "refund", call_id="a")
    await eventually(lambda: endpoint.received)
    process.send_signal(signal.SIGSTOP)
    release.set()
    assert (await call(peer, "refund", call_id="a")).outcome_unknown
    process.send_signal(signal.SIGCONT)
    assert (await stale).result == "refunded"
    assert await result(peer, "refund", call_id="a", attempt=1) == "refunded"
    assert endpoint.counts == {"a": 1}


async def test_a_replica_that_froze_after_its_claim_does_not_send(start_mesh, cluster, settings, endpoint, monkeypatch):
    claimed, thaw = asyncio.Event(), asyncio.Event()

    async def freezing(name, transact):
        value = await transact()
        if name == "claim" and value:
            claimed.set()
            await thaw.wait()
        return value

    async def never_renew(_):
        pass

    monkeypatch.setattr("runyard.tool.ledger.Ledger._renew", never_renew)
    first, second = [(await start_mesh("tool", **settings, **cluster, lease_seconds=0.15)).peer() for _ in range(2)]
    around_transactions(monkeypatch, freezing)
    stale = call(first, "refund", call_id="a")
    await claimed.wait()
    assert (await call(second, "refund", call_id="a")).outcome_unknown
    thaw.set()
    assert (await stale).outcome_unknown
    assert not endpoint.received
