import asyncio

import pytest
from a2a.types import a2a_pb2

from tests.gateway import test_a2a as a2a
from tests.gateway import test_mcp as mcp
from tests.support.endpoint import ToolEndpoint
from tests.support.mesh import eventually
from tests.support.processes import Server
from tests.support.provider import ScriptedProvider, Turn, call, steps_taken
from tests.support.runs import apply


async def test_the_official_clients_get_through_an_approved_write_and_a_kill(tmp_path):
    """The server dies while one MCP client's user decides, and after the other two clients' writes."""
    restarted, deciding = asyncio.Event(), asyncio.Event()

    def script(body):
        last = next(each["content"] for each in reversed(body["messages"]) if each["role"] == "user")
        if "Refund" not in last:
            return f"Heard {sum(each['role'] == 'user' for each in body['messages'])}."
        return Turn("Done.", hold=restarted) if steps_taken(body) else call("refund", client=last.split()[-1])

    async def slow_person():
        deciding.set()
        await restarted.wait()
        return {}

    async def by_mcp(name, person, mode):
        def ask(client, text):
            return client.call_tool("shop", {"input": text, "conversation_id": name})

        async with mcp.connected(server, server.root_key, person, mode=mode) as client:
            await ask(client, "Hello.")
            if mode == "legacy":
                with pytest.raises(mcp.mcp.MCPError):
                    await ask(client, f"Refund for {name}")
                await restarted.wait()
            return [(await ask(client, text)).content[0].text for text in (f"Refund for {name}", "Thanks.")]

    async def by_a2a():
        async with a2a.connected(server, server.root_key) as client:
            await a2a.send(client, a2a.message("Hello.", contextId="a2a"))
            approval = a2a.approval(task := await a2a.send(client, a2a.message("Refund for a2a", contextId="a2a")))
            with pytest.raises(a2a.errors.A2AError):
                await a2a.send(client, approval)
            await restarted.wait()
            await a2a.send(client, approval)
            done = await client.get_task(a2a_pb2.GetTaskRequest(id=task.id))
            thanked = await a2a.send(client, a2a.message("Thanks.", contextId="a2a"))
            return [each.artifacts[0].parts[0].text for each in (done, thanked)]

    async with (
        ScriptedProvider(script) as model,
        ToolEndpoint() as endpoint,
        Server(tmp_path, tools={"http": [endpoint.tool("refund")]}, **model.settings) as server,
    ):
        await apply(server.stubs, name="shop", tools=["refund"])
        clients = asyncio.gather(by_mcp("new", slow_person, "auto"), by_mcp("old", {}, "legacy"), by_a2a())
        await eventually(lambda: clients.done() or (deciding.is_set() and len(model.requests) == 8), 90)
        await server.restart()
        restarted.set()
        assert await clients == [["Done.", "Heard 3."]] * 3
    assert sorted(each["client"] for each in endpoint.arguments) == ["a2a", "new", "old"]
