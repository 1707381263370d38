"""A lone process that is killed, or whose disk fills."""

import asyncio
import resource
import sys

import grpc
import pytest

from runyard.v1 import run_pb2
from tests.support.endpoint import Reply
from tests.support.mesh import eventually
from tests.support.processes import Server
from tests.support.provider import Turn, call, steps_taken
from tests.support.runs import all_events, apply, create, decide, finished, has_no_gaps, of_kind, pending


async def test_a_killed_process_resumes_its_runs_and_asks_about_the_write_in_flight(tmp_path, provider, endpoint):
    tools = [endpoint.tool(name, effect=name, approval="none") for name in ("read", "idempotent", "write")]
    stuck = asyncio.Event()
    endpoint.script = lambda request: Reply(hold=stuck if request.json["slow"] else None)

    def script(body):
        effect = body["messages"][1]["content"]
        return [call("write", slow=False), call(effect, slow=True), Turn("end")][steps_taken(body)]

    provider.script = script
    async with Server(tmp_path, **provider.settings, tools={"http": tools}) as server:
        await apply(server.stubs, name="shop", tools=[tool["name"] for tool in tools])
        read, idempotent, write = [await create(server.stubs, tool["name"], agent="shop") for tool in tools]
        await eventually(lambda: len(endpoint.received) == 6)
        server.kill()
        stuck.set()
        await server.start()

        [card] = await pending(server.stubs, write)
        assert card.kind == run_pb2.APPROVAL_KIND_UNKNOWN_OUTCOME
        await decide(server.stubs, card, "ALREADY_DONE")
        for run, sent in [(read, 2), (idempotent, 2), (write, 1)]:
            events = await all_events(server.stubs, run)
            assert (events[-1].run_finished.run.output, has_no_gaps(events)) == ("end", True)
            assert [endpoint.counts[started.call_id] for started in of_kind(events, "tool_started")] == [1, sent]
        assert len(provider.requests) == 9


@pytest.mark.skipif(sys.platform != "linux", reason="needs prlimit")
async def test_a_full_disk_refuses_new_runs_and_loses_none(tmp_path, provider):
    release = asyncio.Event()
    provider.script = ["warm", Turn("ok", hold=release)]
    async with Server(tmp_path, lease_seconds=1, **provider.settings) as server:
        await server.stubs.run()
        provider.received.clear()
        accepted = await create(server.stubs, options={"limits": {"timeout": {"seconds": 5}}})
        await eventually(lambda: provider.requests)
        # No file may grow, which fails writes as a full disk does.
        resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, (1, resource.RLIM_INFINITY))
        await asyncio.sleep(5.2)  # Longer than a lease, and than the run's time limit.
        with pytest.raises(grpc.aio.AioRpcError) as refusal:
            await create(server.stubs)
        assert (refusal.value.code().name, "disk" in refusal.value.details()) == ("UNAVAILABLE", True)
        resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
        await asyncio.sleep(0.5)  # A sweep comes and goes.
        release.set()
        run = await finished(server.stubs, accepted)
        assert (run.error.reason, run.output, run.takeovers, len(provider.requests)) == ("", "ok", 0, 1)
