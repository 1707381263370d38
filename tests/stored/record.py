"""Records what this version stores, and its API: `python -m tests.stored.record`.

It replaces the folder of the version in pyproject.toml. Once that version is released, raise it first.
"""

import asyncio
import gzip
import subprocess
import sys
import tarfile
import tempfile
import tomllib
from contextlib import asynccontextmanager
from pathlib import Path
from types import SimpleNamespace

from runyard.v1 import agents_pb2, memory_pb2, retrieval_pb2
from tests.credentials.issuer import StrictIssuer
from tests.stored import since_0_2
from tests.support import servers
from tests.support.embeddings import ScriptedEmbeddings
from tests.support.endpoint import ToolEndpoint
from tests.support.mesh import running_mesh
from tests.support.provider import ScriptedProvider, call, steps_taken
from tests.support.runs import apply, create, decide, finished, pending, reaches

HERE = Path(__file__).parent


def model(body):
    if since_0_2.is_ours(body):
        return since_0_2.model(body)
    return (
        "The task is filed." if steps_taken(body) else call("task_create", "The chain squeaks.", title="Oil the chain")
    )


@asynccontextmanager
async def stored_mesh(**stores):
    async with (
        ScriptedProvider(model) as provider,
        ScriptedEmbeddings() as embeddings,
        ToolEndpoint(since_0_2.shop) as shop,
        StrictIssuer() as issuer,
    ):
        settings = embeddings.settings(**provider.settings) | since_0_2.settings(shop, issuer)
        async with running_mesh(**settings, **stores, auth={"admin_key": "root", "mesh_secret": "mesh"}) as mesh:
            yield mesh, SimpleNamespace(provider=provider, shop=shop, issuer=issuer)


async def fill(**stores):
    async with stored_mesh(**stores) as (mesh, outside):
        await since_0_2.fill(mesh, outside.issuer)
        ann = mesh.acting_for("ann")
        await mesh.user("rae", "reviewer")
        header = {"collection": "handbook", "name": "care.md"}
        text = b"# Care\n\nOil the chain every month."
        await ann.retrieval.IngestDocument(retrieval_pb2.IngestDocumentRequest(header=header, data=text))
        await ann.memory.SaveMemory(memory_pb2.SaveMemoryRequest(text="Ann rides a red bike."))
        for instructions in ("First version.", "Second version."):
            await apply(
                mesh,
                name="desk",
                instructions=instructions,
                tools=["task_create"],
                context={"collections": ["handbook"]},
            )
        await mesh.agents.Apply(
            agents_pb2.ApplyRequest(
                triggers=[{"name": "hook", "agent": "desk", "webhook": {"secret": "an example secret, long enough"}}]
            )
        )
        first = await create(ann, "My chain squeaks.", agent="desk@1", conversation_id="chat")
        await decide(ann, *await pending(ann, first))
        await finished(ann, first)
        await reaches(
            ann, await create(ann, "The chain still squeaks.", agent="desk", conversation_id="chat"), "WAITING"
        )


async def record(folder):
    folder.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        await fill(data_dir=Path(scratch, "data"))
        with tarfile.open(folder / "data.tar.xz", "w:xz") as archive:
            archive.add(Path(scratch, "data"), "data")
        with servers.Postgres() as postgres:
            url = postgres.new_database()
            await fill(data_dir=Path(scratch, "unused"), database_url=url)
            (folder / "postgres.sql.gz").write_bytes(gzip.compress(servers.pg_dump(url).encode()))
    buf = Path(sys.executable).with_name("buf")
    subprocess.run([buf, "build", "--exclude-source-info", "--output", folder / "api.binpb.gz"], check=True)


if __name__ == "__main__":
    project = tomllib.loads((servers.ROOT / "pyproject.toml").read_text())["project"]
    asyncio.run(record(HERE / project["version"]))
