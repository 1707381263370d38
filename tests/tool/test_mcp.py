import asyncio
import json
import os
import signal
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path

import pytest
import uvicorn

from runyard.v1.message_pb2 import APPROVER_NONE, APPROVER_OWNER, EFFECT_READ, EFFECT_WRITE
from runyard.v1.run_pb2 import CreateRunRequest
from tests.support.endpoint import Reply
from tests.support.mesh import eventually, refused
from tests.support.provider import HttpServer
from tests.support.provider import call as model_calls
from tests.support.servers import free_port
from tests.tool.calling import TRACE, approve, call, definitions, error, result, statuses, traced


def program(name, **settings):
    return {
        "name": name,
        "command": sys.executable,
        "args": [str(Path(__file__).with_name("mcp_server.py")), name],
        **settings,
    }


def gone(pid):
    return not Path(f"/proc/{pid}").exists()


class SessionServer(HttpServer):
    """Speaks the older protocol, which has sessions. `answer(writer)` may take over the reply to a call."""

    def __init__(self, port=0):
        super().__init__(port)
        self.sessions, self.calls, self.answer = [], [], None

    async def respond(self, request, writer):
        if request.method != "POST":
            return self.send(writer, 405, "")
        message, headers = request.json, {}
        if message["method"] == "initialize":
            headers["mcp-session-id"] = f"session{len(self.received)}"
            self.sessions.append(headers["mcp-session-id"])
            about = {"name": "old", "version": "1"}
            value = {"protocolVersion": "2025-06-18", "capabilities": {"tools": {}}, "serverInfo": about}
        elif "mcp-session-id" not in request.headers:
            return self.send(writer, 400, "no session", "text/plain")
        elif request.headers["mcp-session-id"] not in self.sessions:
            return self.send(writer, 404, "unknown session", "text/plain")
        elif "id" not in message:
            return self.send(writer, 202, "")
        elif message["method"] == "tools/list":
            value = {"tools": [{"name": "send", "inputSchema": {"type": "object"}}], "nextCursor": "2"}
            if message.get("params", {}).get("cursor"):
                bad = {"type": "object", "properties": {"a": {"type": "dict"}}}
                odd = [{"name": "bare", "inputSchema": {}, "outputSchema": 5}, {"name": "worse", "inputSchema": "x"}, 7]
                value = {"tools": [{"name": "bad", "inputSchema": bad}, *odd]}
        else:
            self.calls.append(request)
            if self.answer:
                return await self.answer(writer)
            value = {
                "content": [{"type": "text", "text": "sent"}, {"type": "image", "data": "", "mimeType": "image/png"}]
            }
        return self.send(writer, 200, {"jsonrpc": "2.0", "id": message["id"], "result": value}, headers=headers)


@pytest.fixture
async def old():
    async with SessionServer() as server:
        yield server


async def test_programs(start_mesh, monkeypatch):
    monkeypatch.setenv("WITHHELD", "secret")
    servers = [program("a", env={"GIVEN": "yes"}, tools={"big": {"effect": "read"}}), program("b")]
    mesh = await start_mesh("tool", tools={"mcp": servers})
    peer = mesh.peer()
    listed = await definitions(peer, "a.*", "b.who")
    assert set(listed) == {"a.who", "a.big", "a.trace", "a.refuse", "a.crash", "b.who"}
    assert (listed["a.who"].effect, listed["a.who"].approval) == (EFFECT_WRITE, APPROVER_OWNER)
    assert (listed["a.big"].effect, listed["a.big"].approval) == (EFFECT_READ, APPROVER_NONE)
    with refused("NOT_FOUND"):
        await definitions(mesh.peer(tenant="other"), "a.*")

    name, first_pid, *environment = (await result(peer, "a.who")).split()
    assert (name, environment) == ("a", ["yes", "None"])
    assert "not today" in await error(peer, "a.refuse")
    assert TRACE in await result(traced(peer), "a.trace")
    huge = await result(peer, "a.big", {"size": 9_000_000})
    assert len(huge) == 256 * 1024 and "was cut" in huge

    monkeypatch.setattr("runyard.tool.mcp.transports.MAX_MESSAGE_BYTES", 1_000_000)
    await result(peer, "a.who")
    assert "longer than 1000000 bytes" in await error(peer, "a.big", {"size": 2_000_000})
    first_pid = (await result(peer, "a.who")).split()[1]

    # A program that died while idle is started again, and the next write is in no doubt.
    os.kill(int(first_pid), signal.SIGKILL)
    await eventually(lambda: gone(first_pid))
    assert (await result(peer, "a.who")).split()[1] != first_pid
    # The first to open is the first to close.
    assert (await call(peer, "a.crash")).outcome_unknown
    name, other_pid, *_ = (await result(peer, "b.who")).split()
    assert name == "b"
    await mesh.stop()
    assert gone(other_pid)


async def test_the_sdks_http_server(start_mesh):
    from tests.tool.mcp_server import server

    port = free_port()
    web = uvicorn.Server(uvicorn.Config(server.streamable_http_app(), port=port, log_config=None))
    web.capture_signals = nullcontext
    serving = asyncio.create_task(web.serve())
    await eventually(lambda: web.started)
    try:
        peer = (
            await start_mesh("tool", tools={"mcp": [{"name": "web", "url": f"http://127.0.0.1:{port}/mcp"}]})
        ).peer()
        assert "was cut" in await result(peer, "web.big", {"size": 9_000_000})
        assert TRACE in await result(traced(peer), "web.trace")
    finally:
        web.should_exit = True
        await serving
    assert "Could not connect" in await error(peer, "web.who")


async def test_a_forgotten_session_is_renewed(start_mesh, old):
    server = {"name": "old", "url": old.url, "headers": {"Authorization": "Bearer key"}, "tools": {"sned": {}}}
    peer = (await start_mesh("tool", tools={"mcp": [server]})).peer()
    assert await result(peer, "old.send") == "sent\n[image content was left out]"
    old.sessions.clear()
    await result(traced(peer), "old.send", call_id="second")
    assert len(old.calls) == 2
    headers = old.calls[1].headers
    assert (headers["authorization"], headers["idempotency-key"]) == ("Bearer key", "second")
    assert TRACE in headers["traceparent"]

    old.sessions.clear()
    found = await statuses(peer)
    assert found["old.send"].healthy and found["old.send"].calls == 2
    assert "not valid JSON Schema" in found["old.bad"].problem
    assert found["old.bare"].healthy and "JSON object" in found["old.worse"].problem
    assert "did you mean 'send'" in found["old.sned"].problem
    with refused("NOT_FOUND"):
        await definitions(peer, "old.sned")


async def test_what_each_failure_means(start_mesh, old, monkeypatch):
    servers = [{"name": "old", "url": old.url}, {"name": "hasty", "url": old.url, "timeout_seconds": 1}]
    peer = (await start_mesh("tool", tools={"mcp": servers})).peer()

    async def ending(answer, tool="old.send"):
        async def respond(writer):
            await (answer(writer) or asyncio.sleep(0))

        old.answer, before = respond, len(old.calls)
        response = await call(peer, tool)
        assert len(old.calls) == before + 1
        return "unknown" if response.outcome_unknown else "error" if response.is_error else "result"

    def rpc_error(code):
        return lambda writer: old.send(
            writer, 200, {"jsonrpc": "2.0", "id": 1, "error": {"code": code, "message": "no"}}
        )

    async def endless(writer):
        writer.write(b"HTTP/1.1 200 OK\r\ncontent-type: application/json\r\n\r\n")
        while True:
            writer.write(b" " * 65536)
            await writer.drain()

    assert await ending(lambda writer: writer.close()) == "unknown"
    assert await ending(lambda writer: asyncio.Event().wait(), "hasty.send") == "unknown"
    assert await ending(lambda writer: old.send(writer, 502, "")) == "unknown"
    assert await ending(lambda writer: old.send(writer, 307, "", headers={"location": "/again"})) == "unknown"
    assert await ending(rpc_error(-32603)) == "unknown"
    assert await ending(rpc_error(-32602)) == "error"
    assert await ending(lambda writer: old.send(writer, 401, "")) == "error"
    monkeypatch.setattr("runyard.tool.mcp.transports.MAX_MESSAGE_BYTES", 1_000_000)
    assert await ending(endless) == "unknown"


@pytest.mark.parametrize(
    ("texts", "data", "expected"),
    [
        (["Found 1."], {"id": 7}, 'Found 1.\n{"id":7}'),
        (['{\n  "id": 7\n}'], {"id": 7}, '{\n  "id": 7\n}'),
        (["seven"], {"result": "seven"}, "seven"),
        (["1", "2"], {"result": [1, 2]}, "1\n2"),
        ([], {"result": []}, '{"result":[]}'),
    ],
)
async def test_text_and_data_are_each_given_once(start_mesh, old, texts, data, expected):
    async def answer(writer):
        value = {"content": [{"type": "text", "text": text} for text in texts], "structuredContent": data}
        old.send(writer, 200, {"jsonrpc": "2.0", "id": old.calls[-1].json["id"], "result": value})

    old.answer = answer
    peer = (await start_mesh("tool", tools={"mcp": [{"name": "old", "url": old.url}]})).peer()
    assert await result(peer, "old.send") == expected


async def test_a_refused_connection_keeps_its_status(start_mesh, endpoint):
    endpoint.script = lambda _: Reply("who are you?", 403)
    mesh = await start_mesh("tool", tools={"mcp": [{"name": "shut", "url": endpoint.url}]})
    assert "HTTP 403" in (await statuses(mesh))["shut.*"].problem


async def test_a_server_that_is_down_or_slow_holds_up_nothing(start_mesh):
    port = free_port()
    servers = [
        {"name": "down", "url": f"http://127.0.0.1:{port}/mcp?key=hidden"},
        {"name": "missing", "command": "no-such-program"},
        {"name": "mute", "command": "sleep", "args": ["600"], "connect_seconds": 600},
    ]
    peer = (await start_mesh("tool", tools={"mcp": servers})).peer()
    assert not [name for name in await definitions(peer) if "." in name]
    assert await result(peer, "calculator", {"expression": "1+1"}) == "2"
    with refused("UNAVAILABLE", "TOOL_UNAVAILABLE", "missing", "No such file"):
        await definitions(peer, "missing.*")
    message = await error(peer, "down.send")
    assert "down cannot be reached" in message and "hidden" not in message
    async with SessionServer(port):
        assert (await result(peer, "down.send")).startswith("sent")


async def test_git_commits_only_once_approved(start_mesh, provider, tmp_path):
    def git(*arguments):
        return subprocess.run(
            ["git", "-C", tmp_path / "repo", *arguments], check=True, capture_output=True, text=True
        ).stdout

    (tmp_path / "repo").mkdir()
    git("init")
    git("-c", "user.name=Test", "-c", "user.email=test@example.com", "commit", "--allow-empty", "-m", "First")
    (tmp_path / "repo" / "notes.txt").write_text("hello")
    git("add", "notes.txt")
    server = {
        "name": "git",
        "command": sys.executable,
        "args": ["-m", "mcp_server_git"],
        "tools": {"git_status": {"effect": "read"}},
    }
    mesh = await start_mesh(**provider.settings, tools={"mcp": [server]})
    repo = str(tmp_path / "repo")
    provider.by_turn(
        model_calls("git_git_status", repo_path=repo),
        model_calls("git_git_commit", repo_path=repo, message="Add notes"),
        "Committed.",
    )
    results = []
    async for event in mesh.orchestrator.StreamRun(CreateRunRequest(input="Commit", options={"tools": ["git.*"]})):
        if event.HasField("approval_requested"):
            approval = event.approval_requested.approval
            assert (approval.tool, json.loads(approval.arguments_json)["message"]) == ("git.git_commit", "Add notes")
            assert git("log", "--format=%s") == "First\n"
            await approve(mesh, approval)
            results.append("approved")
        elif event.HasField("tool_finished"):
            results.append(event.tool_finished.result)
    assert event.run_finished.run.output == "Committed."
    assert "notes.txt" in results[0] and results[1] == "approved"
    assert git("log", "--format=%s") == "Add notes\nFirst\n"
