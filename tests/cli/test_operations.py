import json
import subprocess
import sys
from pathlib import Path

import pytest

from runyard.cli.main import COMMANDS
from tests.support.provider import HttpServer, call
from tests.support.servers import free_port, psql, tool


def test_the_help_imports_nothing_heavy():
    imports = subprocess.run([sys.executable, "-X", "importtime", "-m", "runyard.cli", "--help"], capture_output=True)
    assert imports.returncode == 0
    loaded = {line.rpartition("|")[2].strip() for line in imports.stderr.decode().splitlines()}
    assert not loaded & {"grpc", "pydantic", "google.protobuf", "sqlalchemy", "rich"}


@pytest.mark.parametrize("name", COMMANDS)
async def test_every_command_has_the_shared_options(offline_cli, name):
    shown = (await offline_cli(name, "--help")).out
    assert "--json" in shown and "--config" in shown


async def test_keys_the_audit_log_and_erasure(cli, world, monkeypatch):
    secret = (await cli("keys", "create", "--user", "åse", "--role", "reviewer", "--expires-in", "90d")).out.strip()
    with monkeypatch.context() as patch:
        patch.setenv("RUNYARD_API_KEY", secret)
        assert (await cli("users", "whoami")).out == "åse, reviewer of default\n"
        assert "WRONG_ROLE" in (await cli("keys", expect=1)).err
        await cli("memories", "save", "I keep bees.")
    assert "I keep bees." in (await cli("memories", "search", "bees", "--user", "åse")).out
    [key] = [key for key in (await cli("keys", "--json")).json if key["user"] == "åse"]
    assert "revoke_time" in (await cli("keys", "revoke", key["id"], "--json")).json
    about_the_key = (await cli("audit", key["id"], "--since", "2020-01-01", "--json")).json
    assert [event["action"] for event in about_the_key] == ["key.revoke", "memory.save", "key.create"]
    assert (await cli("audit", "--until", "2020-01-01T10:00:00Z", "--json")).json == []
    await cli("users", "erase", "åse", expect=2)
    await cli("users", "erase", "åse", "--yes")
    assert (await cli("memories", "list", "--user", "åse", "--json")).json == []


async def test_tasks_tools_and_usage(cli, world):
    world.provider.by_turn(call("task_create", title="Oil the chain"), "Filed.")
    run = (await cli("run", "file it", "--user", "bo", "--json", expect=3)).json
    [approval] = (await cli("approvals", "list", "--run", run["id"], "--json")).json
    await cli("approvals", "approve", approval["id"], "--watch")
    assert "Oil the chain" in (await cli("tasks", "--user", "bo")).out
    assert "In all: 2 calls, $0.0001" in (await cli("usage", "--user", "bo")).out
    assert ["refund", "write", "owner", "yes"] in [line.split()[:4] for line in (await cli("tools")).out.splitlines()]


async def test_an_unreachable_server_and_a_bad_key(cli, monkeypatch):
    monkeypatch.setattr("runyard.cli.connect.RETRY_SECONDS", 0)
    monkeypatch.setenv("RUNYARD_API_KEY", "wrong")
    assert "BAD_CREDENTIAL" in (await cli("runs", expect=1)).err
    monkeypatch.setenv("RUNYARD_SERVER", address := f"127.0.0.1:{free_port()}")
    assert address in (await cli("runs", expect=4)).err
    monkeypatch.setenv("RUNYARD_SERVER", f"http://{address}")
    assert "HOST:PORT" in (await cli("runs", expect=2)).err


async def test_a_database_that_cannot_be_used_is_named_in_one_line(offline_cli, postgres, monkeypatch):
    async def said(url, code):
        monkeypatch.setenv("RUNYARD_DATABASE_URL", url)
        return (await offline_cli("migrate", expect=code)).err.splitlines()[-1]

    assert "the database cannot be used" in await said(f"postgresql://me@127.0.0.1:{free_port()}/db", 2)
    psql(url := postgres.new_database(), "CREATE ROLE visitor LOGIN")
    assert "permission denied for schema" in await said(url.replace("runyard@", "visitor@"), 2)


async def test_a_database_that_is_lost_during_the_start_is_named_in_one_line(spawn, postgres, tmp_path, monkeypatch):
    url = postgres.new_database()
    drop = [tool("psql"), "-q", postgres.url("postgres"), "-c", f"DROP DATABASE {url.rpartition('/')[2]} (FORCE)"]
    # Extensions load after the database has opened, and before the services have read it.
    extension = f"import subprocess, runyard.ext\nsubprocess.run({drop})\nextension = runyard.ext.Extension('late')"
    (tmp_path / "late.py").write_text(extension)
    monkeypatch.setenv("RUNYARD_DATABASE_URL", url)
    monkeypatch.setenv("RUNYARD_EXTENSIONS", '["late.py"]')
    assert "error: the database cannot be used" in await spawn("serve", "orchestrator").ended(4)


class KeyChecker(HttpServer):
    async def respond(self, request, writer):
        self.send(writer, 200 if "good" in request.headers.values() else 401, {"data": []})


async def test_doctor_names_what_to_fix_and_calls_no_model(cli, mesh):
    closed = f"127.0.0.1:{free_port()}"
    async with KeyChecker() as vendor:
        providers = {
            "fine": {"api": "anthropic", "base_url": vendor.url, "api_key": "good"},
            "stale": {"api": "openai-chat", "base_url": vendor.url, "api_key": "old-secret"},
        }
        stores = {"database_url": f"postgresql://u:old-secret@{closed}/db", "redis_url": f"redis://{closed}"}
        peers = {"tool": mesh.process.grpc_address, "orchestrator": closed}
        settings = {"providers": providers, "peers": peers, "qdrant_url": f"http://{closed}", **stores}
        Path("runyard.yaml").write_text(json.dumps(settings))
        result = await cli("doctor", "--json", expect=1)
    found = {finding["subject"]: finding for finding in result.json}
    problems = {subject for subject, finding in found.items() if finding["status"] == "problem"}
    assert problems == {"database", "redis", "qdrant", "peer orchestrator", "provider stale"}
    assert found.keys() >= {"provider fine", "peer tool", "tool refund", "model mock/model"}
    assert "providers.stale.api_key" in found["provider stale"]["fix"]
    assert "old-secret" not in result.out
    assert {request.method for request in vendor.received} == {"GET"}
    Path("runyard.yaml").write_text("data_dri: x")
    assert "did you mean 'data_dir'" in (await cli("doctor", expect=1)).out
