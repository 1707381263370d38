"""What every release stored must still open, whole."""

import gzip
import subprocess
import tarfile

import pytest

from runyard.kit.settings import Settings
from runyard.kit.sql import open_database
from runyard.v1 import admin_pb2, agents_pb2, memory_pb2, orchestrator_pb2, retrieval_pb2, tool_pb2
from scripts.new_migration import differences
from tests.stored import since_0_2
from tests.stored.record import HERE, stored_mesh
from tests.support.runs import all_events, decide, has_no_gaps, pending, state
from tests.support.servers import tool


@pytest.mark.parametrize("release", sorted(path.parent.name for path in HERE.glob("*/data.tar.xz")))
async def test_stored_data_opens_and_its_waiting_runs_finish(release, stores, tmp_path):
    if stores:
        dump = gzip.decompress((HERE / release / "postgres.sql.gz").read_bytes())
        subprocess.run([tool("psql"), "-qv", "ON_ERROR_STOP=1", stores["database_url"]], input=dump, check=True)
    else:
        with tarfile.open(HERE / release / "data.tar.xz") as archive:
            archive.extractall(tmp_path, filter="data")

    async with stored_mesh(data_dir=tmp_path / "data", **stores) as (mesh, outside):
        ann = mesh.acting_for("ann")
        waiting, first = (await ann.orchestrator.ListRuns(orchestrator_pb2.ListRunsRequest(user="ann"))).runs
        assert (state(waiting), waiting.agent_version, first.output) == ("WAITING", 2, "The task is filed.")
        versions = (await mesh.agents.ListAgentVersions(agents_pb2.ListAgentVersionsRequest(name="desk"))).versions
        assert [version.agent.instructions for version in versions] == ["Second version.", "First version."]
        assert (await mesh.agents.ListTriggers(agents_pb2.ListTriggersRequest())).triggers[0].trigger.name == "hook"
        assert [key.user for key in (await mesh.admin.ListApiKeys(admin_pb2.ListApiKeysRequest())).keys] == ["rae"]
        assert (await mesh.admin.ListAuditEvents(admin_pb2.ListAuditEventsRequest(action="approval."))).events
        [hit] = (await ann.retrieval.Search(retrieval_pb2.SearchRequest(collection="handbook", query="month"))).hits
        assert (hit.document, "every month" in hit.text) == ("care.md", True)
        [memory] = (await ann.memory.SearchMemories(memory_pb2.SearchMemoriesRequest(query="red bike"))).memories
        assert memory.text == "Ann rides a red bike."

        await decide(ann, *await pending(ann, waiting))
        events = await all_events(ann, waiting)
        run = events[-1].run_finished.run
        assert (run.output, run.citations[0].document, has_no_gaps(events)) == ("The task is filed.", "care.md", True)
        [request] = outside.provider.requests
        assert "My chain squeaks." in str(request)
        assert len((await ann.memory.GetConversation(memory_pb2.GetConversationRequest(id="chat"))).turns) == 2
        assert len((await ann.tool.ListTasks(tool_pb2.ListTasksRequest())).tasks) == 2
        if release != "0.1.0":
            await since_0_2.check(mesh, outside.provider, outside.shop)


async def test_the_migrations_build_the_tables_that_the_code_declares(tmp_path):
    async with open_database(Settings(data_dir=tmp_path)) as database:
        assert (await database.transact(differences)).as_diffs() == []
