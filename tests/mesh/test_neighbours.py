"""One tenant has taken all that it may of something, and another still gets some."""

import asyncio
import threading

import httpx2

from runyard.ext import Extension, tool
from runyard.gateway.bodies import HELD_BYTES
from runyard.kit.rpc.arrivals import SMALL_BYTES
from tests.support.mesh import eventually
from tests.tool.calling import result


async def test_tools_that_hang_leave_threads_for_others(start_mesh):
    hanging, release = [], threading.Event()

    @tool(effect="read", tenants=["*"])
    def work(hang: bool) -> str:
        if hang:
            hanging.append(threading.get_ident())
            release.wait()
        return "done"

    mesh = await start_mesh("tool", extensions=[Extension("test", tools=[work])])
    calls = asyncio.gather(*(result(mesh.peer("ana"), "work", {"hang": True}) for _ in range(70)))
    try:
        await eventually(lambda: len(hanging) == 64)
        assert await result(mesh.peer("bob", tenant="other"), "work", {"hang": False}) == "done"
        assert len(hanging) == 64
    finally:
        release.set()
    assert await calls == ["done"] * 70


async def test_large_bodies_wait_for_their_senders_others_and_not_for_a_neighbours(start_mesh, provider):
    provider.by_turn("Read.")
    mesh = await start_mesh(**provider.settings)
    ana, bob = await mesh.user("ana"), await mesh.user("bob", tenant="other")
    host, _, port = mesh.process.http_address.rpartition(":")
    reader, stalled = await asyncio.open_connection(host, int(port))
    head = f"authorization: Bearer {ana.key}\r\ncontent-type: application/json\r\ncontent-length: {HELD_BYTES}"
    stalled.write(f"POST /v1/chat/completions HTTP/1.1\r\nhost: x\r\nexpect: 100-continue\r\n{head}\r\n\r\n".encode())
    assert b" 100 " in await reader.readline()

    async with httpx2.AsyncClient(base_url=mesh.http, timeout=60, verify=False) as http:

        async def ask(user, text):
            body = {"model": "assistant", "messages": [{"role": "user", "content": text}]}
            answer = await http.post("/v1/chat/completions", json=body, headers={"authorization": f"Bearer {user.key}"})
            return answer.json()["choices"][0]["message"]["content"]

        waiting = asyncio.create_task(ask(ana, "x" * SMALL_BYTES))
        assert (await ask(bob, "x" * SMALL_BYTES), await ask(ana, "small")) == ("Read.", "Read.")
        assert not waiting.done()
        stalled.close()
        assert await waiting == "Read."
