from functools import partial

from runyard.kit.identity import ROOT
from runyard.kit.settings import Settings
from runyard.kit.sql import open_database
from runyard.orchestrator.runs.statistics import count_run, stats
from runyard.v1 import run_pb2 as pb
from runyard.v1.admin_pb2 import EraseUserRequest
from runyard.v1.orchestrator_pb2 import GetRunStatsRequest, ListRunsRequest
from tests.support.mesh import eventually


async def succeeded(stubs):
    return sum(row.succeeded for row in (await stubs.orchestrator.GetRunStats(GetRunStatsRequest())).stats)


async def test_runs_count_on_the_day_that_they_end(stores, tmp_path):
    async with open_database(Settings(data_dir=tmp_path, **stores)) as database:
        for user, ended, state in [("a", 86399, "FAILED"), ("a", 86400, "SUCCEEDED"), ("b", 90000, "CANCELLED")]:
            times = {"create_time": {"seconds": 1}, "end_time": {"seconds": ended}, "active_time": {"seconds": 2}}
            run = pb.Run(
                agent="shop", state=f"RUN_STATE_{state}", usage={"cost_usd": 0.25, "unpriced": user == "b"}, **times
            )
            await database.transact(partial(count_run, tenant=ROOT.tenant, user=user, run=run))
        [row] = (await stats(database, ROOT, GetRunStatsRequest(since={"seconds": 90001}))).stats
        assert (row.day, row.succeeded, row.failed, row.cancelled) == ("1970-01-02", 1, 0, 1)
        assert (row.active_seconds, row.cost_usd, row.unpriced) == (4, 0.5, True)
        for since, days in [(-(2**63), 2), (2**63 - 1, 0)]:
            assert len((await stats(database, ROOT, GetRunStatsRequest(since={"seconds": since}))).stats) == days


async def test_totals_outlast_retention_and_erasure_takes_only_the_name(start_mesh, provider, stores):
    provider.script = lambda _: "ok"
    mesh = await start_mesh(**provider.settings, **stores, retention_days=1 / 86400)
    backend = await mesh.user("backend", "service")
    for user in ("ann", "ann", "bob"):
        await backend.acting_for(user).run()

    async def pruned():
        return not (await mesh.orchestrator.ListRuns(ListRunsRequest())).runs

    await eventually(pruned)
    assert [await succeeded(each) for each in (backend.acting_for("ann"), backend, mesh)] == [2, 0, 3]
    for user in ("ann", "bob", "ann"):
        assert (await mesh.admin.EraseUser(EraseUserRequest(user=user))).finished
    assert [await succeeded(each) for each in (backend.acting_for("ann"), mesh)] == [0, 3]
