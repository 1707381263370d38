"""Records what a release stores: `python -m tests.stored.record 0.1.0`. A recorded release is never recorded again."""

import asyncio
import gzip
import subprocess
import sys
import tarfile
import tempfile
from contextlib import asynccontextmanager
from pathlib import Path

from runyard.v1 import agents_pb2, memory_pb2, retrieval_pb2
from tests.support import servers
from tests.support.embeddings import ScriptedEmbeddings
from tests.support.mesh import running_mesh
from tests.support.provider import ScriptedProvider, call
from tests.support.runs import apply, create, decide, finished, pending, reaches

HERE = Path(__file__).parent
CENTURY = 100 * 365 * 86400


@asynccontextmanager
async def stored_mesh(**stores):
    async with ScriptedProvider() as provider, ScriptedEmbeddings() as embeddings:
        provider.by_turn(call("task_create", "The chain squeaks.", title="Oil the chain"), "The task is filed.")
        settings = embeddings.settings(**provider.settings) | {"limits": {"approval_seconds": CENTURY}}
        async with running_mesh(**settings, **stores, auth={"admin_key": "root", "mesh_secret": "mesh"}) as mesh:
            yield mesh, provider


async def fill(**stores):
    async with stored_mesh(**stores) as (mesh, _):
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
    folder.mkdir()
    with tempfile.TemporaryDirectory() as scratch:
        await fill(data_dir=Path(scratch, "data"))
        with tarfile.open(folder / "data.tar.xz", "w:xz") as archive:
            archive.add(Path(scratch, "data"), "data")
        with servers.Postgres() as postgres:
            url = postgres.new_database()
            await fill(data_dir=Path(scratch, "unused"), database_url=url)
            dump = subprocess.check_output([servers.tool("pg_dump"), "--no-owner", url])
            (folder / "postgres.sql.gz").write_bytes(gzip.compress(dump))
    buf = Path(sys.executable).with_name("buf")
    subprocess.run([buf, "build", "--exclude-source-info", "--output", HERE / "api.binpb.gz"], check=True)


if __name__ == "__main__":
    asyncio.run(record(HERE / sys.argv[1]))
