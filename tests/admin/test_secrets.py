"""Secrets at rest, as an operator meets them."""

import gzip
import hashlib
import json
import re
import subprocess
import tarfile
from datetime import UTC, datetime
from pathlib import Path

import pytest
from sqlalchemy import text
from standardwebhooks import Webhook

from runyard.kit.errors import StartupError
from runyard.kit.identity import ROOT
from runyard.kit.sql import open_database
from runyard.router.pii import Redactor
from runyard.v1 import admin_pb2, agents_pb2, router_pb2
from tests.support.mesh import Stubs, refused
from tests.support.servers import tool

RELEASE = Path(__file__).parents[1] / "stored" / "0.1.0"
# The same as in the stored release.
SECRET = "an example secret, long enough"
ROTATE = admin_pb2.RotateDataKeyRequest()


def auth(secret, *accepted):
    return {"auth": {"admin_key": "root", "mesh_secret": secret, "accepted_mesh_secrets": accepted}}


async def apply_hook(mesh):
    hook = {"name": "hook", "agent": "assistant", "webhook": {"secret": SECRET}}
    await mesh.agents.Apply(agents_pb2.ApplyRequest(triggers=[hook]))


async def deliver(mesh):
    moment = datetime.now(UTC)
    signature = Webhook(SECRET.encode()).sign("one", moment, b"hi")
    request = agents_pb2.FireTriggerRequest(tenant="default", name="hook", webhook_id="one", body=b"hi")
    request.timestamp, request.signature = str(int(moment.timestamp())), signature
    assert (await Stubs(mesh.channel, None).agents.FireTrigger(request)).run_id


async def bytes_at_rest(mesh):
    if not mesh.settings.database_url:
        # Another process reads them: closing a file here would drop this one's SQLite locks.
        return subprocess.check_output(["cat", *mesh.settings.data_dir.glob("runyard.db*")])
    async with open_database(mesh.settings) as database:
        await database.execute(text("CHECKPOINT"))
        return (await database.fetch_one(text("SELECT pg_read_binary_file(pg_relation_filepath('triggers'))")))[0]


async def turns_back(mesh, placeholder):
    request = router_pb2.RestoreArgumentsRequest(arguments_json=json.dumps(placeholder), texts=["ann@example.com"])
    return (await mesh.peer().router.RestoreArguments(request)).arguments_json == '"ann@example.com"'


async def test_secrets_and_placeholders_last_through_both_rotations(start_mesh, provider, stores):
    provider.script = lambda _: "ok"
    settings = provider.settings | stores
    mesh = await start_mesh(**settings, **auth("old"))
    await mesh.run("Write to ann@example.com", options={"redact_pii": True})
    placeholder = re.search(r"\[EMAIL_\w+]", json.dumps(provider.requests))[0]
    await apply_hook(mesh)
    with refused("PERMISSION_DENIED", "root key"):
        await (await mesh.user("ada", "admin")).admin.RotateDataKey(ROTATE)
    for secrets in [("old", "new"), ("new", "old"), ("new",)]:
        assert (await mesh.admin.RotateDataKey(ROTATE)).resealed == 2
        await mesh.stop()
        mesh = await start_mesh(**settings, **auth(*secrets))
    await deliver(mesh)
    assert await turns_back(mesh, placeholder)
    assert SECRET.encode() not in await bytes_at_rest(mesh)
    assert len((await mesh.admin.ListAuditEvents(admin_pb2.ListAuditEventsRequest(action="data_key."))).events) == 3
    await mesh.stop()
    with pytest.raises(StartupError, match=r"auth\.mesh_secret"):
        await start_mesh(**settings, **auth("old"))


async def test_what_the_first_release_stored_is_sealed_even_in_mid_rotation(start_mesh, provider, stores, tmp_path):
    if stores:
        dump = gzip.decompress((RELEASE / "postgres.sql.gz").read_bytes())
        subprocess.run([tool("psql"), "-qv", "ON_ERROR_STOP=1", stores["database_url"]], input=dump, check=True)
    else:
        with tarfile.open(RELEASE / "data.tar.xz") as archive:
            archive.extractall(tmp_path, filter="data")
    placeholder = Redactor(hashlib.sha256(b"runyard pii\0mesh").digest(), ROOT).redact("ann@example.com")
    provider.script = lambda _: "ok"
    mesh = await start_mesh(**provider.settings, **stores, **auth("new", "mesh"))
    at_rest = await bytes_at_rest(mesh)
    assert b"hook" in at_rest and SECRET.encode() not in at_rest
    await mesh.stop()
    mesh = await start_mesh(**provider.settings, **stores, **auth("new"))
    await deliver(mesh)
    assert await turns_back(mesh, placeholder)


async def test_a_lost_mesh_secret_can_be_given_up(start_mesh, provider):
    provider.script = lambda _: "ok"
    mesh = await start_mesh(**provider.settings, **auth("lost"))
    await apply_hook(mesh)
    await mesh.stop()
    async with open_database(mesh.settings) as database:
        for table in ("data_keys", "lasting_keys"):
            await database.execute(text(f"DELETE FROM {table}"))
    mesh = await start_mesh(**provider.settings, **auth("new"))
    with refused("UNAUTHENTICATED"):
        await deliver(mesh)
    await apply_hook(mesh)
    await deliver(mesh)
