from runyard.v1.admin_pb2 import EraseUserRequest
from runyard.v1.orchestrator_pb2 import GetRunStatsRequest, ListRunsRequest
from tests.support.mesh import eventually


async def succeeded(stubs):
    return sum(row.succeeded for row in (await stubs.orchestrator.GetRunStats(GetRunStatsRequest())).stats)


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
