import asyncio
import time

from runyard.kit.signatures import sign_webhook
from runyard.v1 import agents_pb2, run_pb2
from tests.gateway.wire import STREAM, ask, client, detail, envelope, messages, server_events
from tests.support.mesh import eventually
from tests.support.provider import Turn
from tests.support.runs import create, finished


async def read_events(http, run, **request):
    return [event async for event in server_events(await http.get(f"/api/v1/runs/{run.id}/events", **request))]


async def test_events_are_live_kept_alive_and_resumable(http, model, ada):
    quiet, live = asyncio.Event(), []
    model.by_turn(Turn("two\nlines", hold=quiet))
    run = await create(ada)
    async with http.stream("GET", f"/api/v1/runs/{run.id}/events") as response:
        assert response.headers["content-type"].startswith("text/event-stream")
        async for event in server_events(response):
            live.append(event)
            if event == {"": "keepalive"} and any(each.get("event") == "text_delta" for each in live):
                quiet.set()
    stored = [event for event in live if "id" in event]
    assert [event["data"]["textDelta"]["text"] for event in live if event.get("event") == "text_delta"] == [
        "two\nlines"
    ]
    assert [event["id"] for event in stored] == [str(number + 1) for number in range(len(stored))]
    assert stored[-1]["event"] == "run_finished"
    for request in ({"headers": {"last-event-id": "2"}}, {"params": {"afterSequence": "2"}}):
        assert [event for event in await read_events(http, run, **request) if "id" in event] == stored[2:]
    assert not any("id" in event for event in await read_events(http, run, headers={"last-event-id": "999"}))


async def test_a_refused_stream_has_the_refusals_status(http, mesh):
    path = f"/api/v1/runs/{(await mesh.run()).id}/events"
    assert (await http.get(path)).status_code == 404
    assert (await http.get(path, headers={"authorization": ""})).status_code == 401
    assert list((await http.get(path, headers={"last-event-id": "-1"})).json()["fields"]) == ["Last-Event-ID"]


async def test_a_watcher_that_leaves_frees_its_call_and_spares_the_run(http, model, ada):
    def reading():
        return [task for task in asyncio.all_tasks() if task.get_coro().__qualname__.endswith("stream.<locals>.read")]

    finish = asyncio.Event()
    model.by_turn(Turn("Hello.", hold=finish))
    run = await create(ada)
    watch = {"content": envelope({"id": run.id}), "headers": STREAM}
    for opening in (
        http.stream("GET", f"/api/v1/runs/{run.id}/events"),
        http.stream("POST", "/runyard.v1.OrchestratorService/WatchRun", **watch),
    ):
        async with opening:
            await eventually(reading)
        await eventually(lambda: not reading())
    finish.set()
    assert (await finished(ada, run)).output == "Hello."


async def test_a_stopping_gateway_ends_its_streams_visibly(start_mesh, mesh, model):
    finish = asyncio.Event()
    model.by_turn(Turn("Hello.", hold=finish))
    gateway = await start_mesh("gateway", peers={"orchestrator": mesh.process.grpc_address})
    async with client(gateway, mesh.key) as http:
        asking = asyncio.create_task(http.post("/api/v1/orchestrate", json=ask()))
        await eventually(lambda: model.received)
        run = await create(mesh)
        watch = {"content": envelope({"id": run.id}), "headers": STREAM}
        async with (
            http.stream("GET", f"/api/v1/runs/{run.id}/events") as events,
            http.stream("POST", "/runyard.v1.OrchestratorService/WatchRun", **watch) as connect,
        ):
            await gateway.stop()
            last = [event async for event in server_events(events)][-1]
            assert (last["event"], last["data"]["reason"]) == ("error", "SHUTTING_DOWN")
            end = [message async for message in messages(connect)][-1]
            assert detail(end["error"], "ErrorInfo")["reason"] == "SHUTTING_DOWN"
        response = await asking
    finish.set()
    assert response.status_code == 202
    assert (await finished(mesh, run_pb2.Run(id=response.json()["runId"]))).output == "Hello."
    await finished(mesh, run)


async def test_a_stopping_gateway_still_answers_a_request_that_ends_soon(start_mesh, mesh, model):
    finish = asyncio.Event()
    model.by_turn(Turn("Hello.", hold=finish))
    gateway = await start_mesh("gateway", peers={"orchestrator": mesh.process.grpc_address}, drain_seconds=120)
    async with client(gateway, mesh.key) as http:
        asking = asyncio.create_task(http.post("/api/v1/orchestrate", json=ask(context=None)))
        await eventually(lambda: model.received)
        async with http.stream("GET", f"/api/v1/runs/{(await create(mesh)).id}/events") as events:
            stopping = asyncio.create_task(gateway.stop())
            await events.aread()
        finish.set()
        assert (await asking).json()["message"]["content"] == "Hello."
    await stopping


async def test_a_request_outlasts_a_restart_of_the_services(start_mesh, provider):
    services = ("orchestrator", "router", "tool", "memory", "retrieval")
    provider.script = [Turn("Hel", hold=asyncio.Event()), "Hello."]
    first = await start_mesh(*services, **provider.settings)
    gateway = await start_mesh("gateway", peers={"orchestrator": first.process.grpc_address})
    async with client(gateway, first.key) as http:
        asking = asyncio.create_task(http.post("/api/v1/orchestrate", json=ask()))
        await eventually(lambda: provider.received)
        await first.stop()
        assert (await http.post("/runyard.v1.AdminService/WhoAmI", json={})).status_code == 503
        await start_mesh(*services, **provider.settings, grpc={"listen": first.process.grpc_address})
        assert (await asking).json()["message"]["content"] == "Hello."


async def test_a_signed_webhook_fires_its_trigger(http, mesh):
    trigger = {"name": "hook", "agent": "assistant", "webhook": {}}
    [applied] = (await mesh.agents.Apply(agents_pb2.ApplyRequest(triggers=[trigger]))).applied
    body, now = b'{ "alert":  "disk full" }', str(int(time.time()))
    signature = sign_webhook(applied.secret, "delivery", now, body)
    headers = {"webhook-id": "delivery", "webhook-timestamp": now, "webhook-signature": signature}
    del http.headers["authorization"]
    assert (await http.post("/api/v1/triggers/default/hook", content=body + b" ", headers=headers)).status_code == 401
    response = await http.post("/api/v1/triggers/default/hook", content=body, headers=headers)
    assert response.status_code == 202
    assert "disk full" in (await finished(mesh, run_pb2.Run(id=response.json()["runId"]))).input
