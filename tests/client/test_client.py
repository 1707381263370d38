import asyncio
import subprocess
from contextlib import AsyncExitStack

import grpc
import pytest

from runyard.client import AsyncClient, Client, RunyardError, Tls
from runyard.v1 import admin_pb2, orchestrator_pb2, run_pb2
from tests.client.either import Either
from tests.support.embeddings import ScriptedEmbeddings
from tests.support.mesh import eventually
from tests.support.processes import Server
from tests.support.provider import Turn, call
from tests.support.proxy import Proxy
from tests.support.servers import free_port


def text_of(events):
    text = ""
    for event in events:
        text = "" if event.HasField("text_discarded") else text + event.text_delta.text
    return text


async def test_streams_carry_on_through_a_kill_and_a_graceful_restart(tmp_path, provider):
    never = asyncio.Event()
    provider.by_turn(call("calculator", expression="6*7"), Turn(["Lost ", "🦦"], hold=never))
    async with Server(tmp_path, lease_seconds=1, **provider.settings) as server, AsyncExitStack() as stack:
        clients = [Either(kind(server.address, server.root_key)) for kind in (Client, AsyncClient)]
        seen = [[], []]
        streams = asyncio.gather(*(one.stream("hi", into=events) for one, events in zip(clients, seen, strict=True)))
        for client in clients:
            stack.push_async_callback(client.close)
        await eventually(lambda: all(text_of(events) == "Lost 🦦" for events in seen))
        waits = asyncio.gather(*(one.wait(events[0].run_id) for one, events in zip(clients, seen, strict=True)))
        provider.by_turn(Turn("Lost again", hold=never))
        await server.restart()
        await eventually(lambda: all(text_of(events) == "Lost again" for events in seen))
        assert await server.terminate() == 0
        provider.by_turn(Turn(["It is ", "42."]))
        await server.start()
        await streams
        assert [run.output for run in await waits] == ["It is 42."] * 2
        for events in seen:
            stored = await server.stubs.orchestrator.ExportRun(orchestrator_pb2.ExportRunRequest(id=events[0].run_id))
            assert [event for event in events if event.sequence] == list(stored.events)
            assert text_of(events) == stored.run.output == "It is 42."


async def test_a_broken_network_doubles_no_run_text_or_key(connect, start_mesh, provider):
    mesh, release = await start_mesh(**provider.settings), asyncio.Event()
    provider.script = [Turn(["One 🦦", " two"], hold=release)]
    async with Proxy(int(mesh.process.grpc_address.rpartition(":")[2])) as proxy:
        client, events = connect(proxy.address, mesh.key), []
        await client.pending_approvals()
        proxy.losing_replies = True
        stream = asyncio.create_task(client.stream("hi", into=events))
        await eventually(lambda: provider.received)
        proxy.cut()
        await eventually(lambda: text_of(events) == "One 🦦 two")
        proxy.cut()
        await client.pending_approvals()
        release.set()
        await stream
        assert text_of(events) == "One 🦦 two"
        assert len((await mesh.orchestrator.ListRuns(orchestrator_pb2.ListRunsRequest())).runs) == 1

        async def keys():
            return (await mesh.admin.ListApiKeys(admin_pb2.ListApiKeysRequest())).keys

        proxy.losing_replies = True
        request = admin_pb2.CreateApiKeyRequest(user="ada")
        creating = asyncio.create_task(client.call(client.client.admin.CreateApiKey, request))
        await eventually(keys)
        proxy.cut()
        with pytest.raises(RunyardError) as caught:
            await creating
        assert caught.value.is_outage and len(await keys()) == 1


async def test_runs_approvals_documents_and_errors(connect, start_mesh, provider, tmp_path):
    async with ScriptedEmbeddings() as embeddings:
        settings = provider.settings | embeddings.settings(providers=provider.settings["providers"])
        mesh = await start_mesh(**settings, limits={"document_bytes": 1000, "runs_per_second_per_user": 1})
        root = connect(mesh.process.grpc_address, mesh.key)
        client = Either(root.client.acting_for("åse 100%"))

        provider.by_turn(call("task_create", title="Oil"), "Filed.")
        run = await client.run("file it")
        assert (run.state, run.user) == (run_pb2.RUN_STATE_WAITING, "åse 100%")
        [approval] = await client.pending_approvals(run.id)
        await client.approve(approval.id)
        assert (await client.wait(run.id)).output == "Filed."

        provider.by_turn("Fine.")
        started = [await client.start("quick"), await client.start("quicker")]
        with pytest.raises(RunyardError) as limited:
            impatient = connect(mesh.process.grpc_address, mesh.key, retry_seconds=0)
            for _ in range(50):
                await impatient.start("too quick")
        assert 0 < limited.value.retry_after <= 1
        pages, request = [], orchestrator_pb2.ListRunsRequest(user="åse 100%", page_size=2)
        await root.pages(root.client.orchestrator.ListRuns, request, into=pages)
        assert [[listed.id for listed in page.runs] for page in pages] == [[started[1].id, started[0].id], [run.id]]

        (tmp_path / "a.md").write_text("Otters juggle stones.")
        assert (await client.ingest(tmp_path / "a.md", collection="notes")).changed
        assert [hit.document for hit in (await client.search("otters", collections="notes")).hits] == ["a.md"]
        assert not (await root.search("otters")).hits
        with pytest.raises(RunyardError, match="DOCUMENT_TOO_LARGE"):
            await client.ingest(b"x" * 2**25, name="big.txt", collection="notes")
        with pytest.raises(FileNotFoundError):
            await client.ingest(tmp_path / "missing.md", collection="notes")
        with pytest.raises(RunyardError) as refused:
            await client.search("")
        assert (refused.value.code, list(refused.value.fields)) == (grpc.StatusCode.INVALID_ARGUMENT, ["query"])


async def test_mutual_tls(connect, start_mesh, tmp_path):
    cert, key = tmp_path / "cert.pem", tmp_path / "key.pem"
    self_signed = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=runyard"
    names = ["-addext", "subjectAltName=IP:127.0.0.1"]
    subprocess.run([*self_signed.split(), *names, "-out", cert, "-keyout", key], check=True, capture_output=True)
    mesh = await start_mesh(tls={"cert_file": cert, "key_file": key, "ca_file": cert, "require_client_cert": True})
    public, private = mesh.process.grpc_address, mesh.process.local_address
    for address in (public, f"{public},{public}", private):
        assert await connect(address, mesh.key, tls=Tls(cert, cert, key, [private])).pending_approvals() == []
    for tls in (Tls(cert), True, None):
        with pytest.raises(RunyardError, match="UNREACHABLE"):
            await connect(mesh.process.grpc_address, mesh.key, tls=tls, retry_seconds=0).pending_approvals()


def test_mistakes_are_refused_before_any_call():
    address = f"127.0.0.1:{free_port()}"
    with pytest.raises(ValueError, match="RUNYARD_API_KEY"):
        Client(address)
    with Client(address, "key") as client:
        for nobody in ("", None):
            with pytest.raises(ValueError, match="empty"):
                client.acting_for(nobody)
        for arguments, message in [
            ({"labels": {"order": 7}}, "labels['order'] must be a string, not int"),
            ({"vars": {"price": 1.5}}, "vars['price'] must be a string, not float"),
            ({"vars": {7: "order"}}, "the key 7 of vars must be a string, not int"),
            ({"credentials": {"shop": None}}, "credentials['shop'] must be a string, not NoneType"),
            ({"conversation_id": 7}, "conversation_id must be a string, not int"),
        ]:
            with pytest.raises(TypeError) as caught:
                client.run("hi", **arguments)
            assert str(caught.value) == message


async def test_a_run_behind_one_that_waits_comes_back_queued(start_mesh, provider, connect):
    provider.script = [call("task_create", title="Call back"), "Filed.", "Hello."]
    mesh = await start_mesh(**provider.settings)
    client = connect(mesh.process.grpc_address, (await mesh.user("ann")).key)
    first, second = [await client.run(text, conversation_id="chat") for text in ("File it.", "Still there?")]
    assert (second.state, second.waiting_behind) == (run_pb2.RUN_STATE_QUEUED, first.id)
    await client.approve((await client.pending_approvals(first.id))[0].id)
    assert (await client.wait(second.id)).output == "Hello."
