"""Commands as real processes: on a terminal, with no server, and beside one."""

import asyncio
import json
import re
import signal
import stat
from pathlib import Path

from runyard.cli.addresses import advertised
from runyard.client import AsyncClient, Client
from runyard.v1.admin_pb2 import SignInRequest
from tests.support import runs
from tests.support.mesh import eventually, running_mesh
from tests.support.processes import Server
from tests.support.provider import ScriptedProvider, Turn, call
from tests.support.servers import free_port


async def test_a_server_is_found_while_it_lives_and_drains_on_sigterm(tmp_path, world, offline_cli):
    async with Server(tmp_path, **world.settings) as server:
        server.kill()
        assert advertised(tmp_path / "data") == {}
        await server.start()
        await eventually(lambda: advertised(tmp_path / "data"))
        result = await offline_cli("run", "hi", "--config", server.config)
        assert (result.out, result.err) == ("Hello.\n", "")
        assert await server.terminate() == 0
    lines = [json.loads(line) for line in server.log.splitlines()]
    assert [line["message"] for line in lines[-2:]] == ["draining", "stopped"]
    assert "#code=" not in server.log


async def test_a_port_in_use_is_one_clear_message(spawn, mesh, monkeypatch):
    monkeypatch.setenv("RUNYARD_GRPC__LISTEN", mesh.process.grpc_address)
    [line] = (await spawn("serve").ended(2)).splitlines()
    assert line.startswith(f"error: cannot listen on {mesh.process.grpc_address} (grpc.listen)")


async def test_with_no_server_commands_take_turns_and_a_decision_carries_the_run_on(spawn, world):
    release = asyncio.Event()
    world.provider.script = [Turn(calls=[("refund", {"amount": 5})], hold=release), "Refunded."]
    running = spawn("run", "refund me", "--tool", "refund")
    await eventually(lambda: world.provider.received, 120)
    listing = spawn("approvals")
    await listing.expect("Another command holds")
    release.set()
    assert (await running.ended(3)).count("starts a mesh of its own") == 1
    approval = re.search(r"approval: (\S+)", await listing.ended())[1]
    assert "Refunded." in await spawn("approvals", "approve", approval).ended()
    assert world.endpoint.arguments == [{"amount": 5}]


async def test_a_run_says_that_its_model_server_is_not_started_and_goes_on_once_it_is(spawn, world, tmp_path):
    port = free_port()
    absent = {"providers": {"mock": {"api": "openai-chat", "base_url": f"http://127.0.0.1:{port}/v1"}}}
    (tmp_path / "runyard.yaml").write_text(json.dumps(absent | {"models": world.settings["models"]}))
    running = spawn("run", "hi", terminal=True)
    await running.expect(f"waiting for the provider.*next try.*cannot be reached.*{port}")
    async with ScriptedProvider(["Started."], port):
        assert "Started." in await running.ended()


async def test_chat_on_a_terminal_asks_inline_and_ctrl_c_stops_one_answer(spawn, world, cli):
    endless = Turn("Let me thi", hold=asyncio.Event())
    world.provider.script = [call("refund", amount=5), Turn("Void", sever=True), "Refunded.", endless]
    chat = spawn("chat", "--tool", "refund", "--conversation", "terminal", terminal=True)
    for prompt, keys in [("> ", "refund me\n"), ("ater\\?", "what\n"), ("ater\\?", "a\n"), ("Refunded", "")]:
        await chat.expect(prompt)
        chat.type(keys)
    await chat.expect("> ")
    chat.type("more\n")
    await chat.expect("Let me thi")
    chat.process.send_signal(signal.SIGINT)
    await chat.expect("(?s)Cancelling.*> ")
    chat.type("\x04")
    assert (await chat.ended()).count("Refunded.") == 1
    states = [run["state"] for run in (await cli("runs", "list", "--conversation", "terminal", "--json")).json]
    assert states == ["RUN_STATE_CANCELLED", "RUN_STATE_SUCCEEDED"]
    assert len(world.endpoint.received) == 1


async def test_the_demo_keeps_apart_and_is_safe_to_run_twice(spawn, offline_cli, tmp_path, monkeypatch):
    await spawn("demo", "--no-serve").ended()
    demo = spawn("demo", "--no-browser", terminal=True)
    code = (await demo.expect(r"http://127.0.0.1:\d+/#code=(\S+)\s"))[1]
    assert "#code=" not in (await offline_cli("demo")).out
    monkeypatch.setenv("RUNYARD_DATA_DIR", ".runyard-demo")
    runs = {run["agent"]: run["state"] for run in (await offline_cli("runs", "--json")).json}
    assert runs == {
        "support": "RUN_STATE_SUCCEEDED",
        "accountant": "RUN_STATE_SUCCEEDED",
        "follow-up": "RUN_STATE_WAITING",
    }
    assert len((await offline_cli("runs", "--json")).json) == 3
    with Client(advertised(tmp_path / ".runyard-demo")["orchestrator"], "none") as client:
        assert client.admin.SignIn(SignInRequest(code=code)).secret
    demo.process.send_signal(signal.SIGINT)
    await demo.ended()
    assert not (tmp_path / ".runyard").exists()


async def test_a_backup_restores_whether_or_not_the_folder_was_in_use(spawn, offline_cli, world, tmp_path, monkeypatch):
    async def contents(folder, reindex=False):
        async with running_mesh(data_dir=tmp_path / folder, **world.settings) as mesh:
            with monkeypatch.context() as patch:
                patch.setenv("RUNYARD_SERVER", mesh.process.grpc_address)
                patch.setenv("RUNYARD_API_KEY", key)
                if reindex:
                    await offline_cli("reindex")
                return (await offline_cli("runs")).out, (await offline_cli("search", "otters")).out

    assert "no database" in (await offline_cli("backup", "none.zip", expect=2)).err
    await offline_cli("migrate")
    async with running_mesh(data_dir=tmp_path / ".runyard", **world.settings) as mesh:
        key = mesh.key
        await mesh.run("remember me")
        async with AsyncClient(mesh.process.grpc_address, key) as client:
            await client.ingest(b"Otters juggle.", name="a.md", collection="c")
        await offline_cli("backup", "live.zip")
    await offline_cli("backup", "quiet.zip")
    assert stat.S_IMODE(Path("quiet.zip").stat().st_mode) == 0o600
    assert "never overwrites" in (await offline_cli("backup", "quiet.zip", expect=2)).err
    assert "holds a database" in (await offline_cli("restore", "quiet.zip", expect=2)).err

    monkeypatch.setenv("RUNYARD_DATA_DIR", "quiet")
    Path("cut.zip").write_bytes(Path("quiet.zip").read_bytes()[:-100])
    assert "not a whole" in (await offline_cli("restore", "cut.zip", expect=2)).err
    assert (await offline_cli("restore", "quiet.zip", "--json")).json["indexed"]
    monkeypatch.setenv("RUNYARD_DATA_DIR", "live")
    assert "runyard reindex" in (await offline_cli("restore", "live.zip")).err
    listed, hits = await contents("quiet")
    assert "remember me" in listed and "Otters juggle." in hits
    assert await contents("live", reindex=True) == (listed, hits)


async def test_a_restored_run_asks_before_a_write_that_it_may_already_have_made(
    offline_cli, world, tmp_path, monkeypatch
):
    settings = world.settings | {"tools": {"http": [world.endpoint.tool("refund", approval="none")]}}
    backed_up = asyncio.Event()
    world.provider.by_turn(Turn(calls=[("refund", {})], hold=backed_up), "done")
    async with running_mesh(data_dir=tmp_path / ".runyard", **settings) as mesh:
        run = await runs.create(mesh, options={"tools": ["refund"]})
        await offline_cli("backup", "midway.zip")
        backed_up.set()
        await runs.finished(mesh, run)
    monkeypatch.setenv("RUNYARD_DATA_DIR", "restored")
    await offline_cli("restore", "midway.zip")
    async with running_mesh(data_dir=tmp_path / "restored", **settings) as mesh:
        [card] = await runs.pending(mesh, run)
        assert ("backup" in card.detail, len(world.endpoint.received)) == (True, 1)
        await runs.decide(mesh, card)
        assert ((await runs.finished(mesh, run)).output, list(world.endpoint.counts.values())) == ("done", [2])
