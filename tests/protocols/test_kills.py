"""The official clients hold a conversation and get a write approved, and the server is killed as it answers."""

import asyncio
import json
import os
from contextlib import suppress
from pathlib import Path

import openai
import pytest

from runyard.gateway.protocols.notices import RESTARTED
from runyard.v1.orchestrator_pb2 import ListRunsRequest
from tests.support.endpoint import ToolEndpoint
from tests.support.mesh import eventually
from tests.support.processes import Server
from tests.support.provider import Turn, call
from tests.support.runs import apply, decide, pending
from tests.support.servers import ROOT

NODE_MODULES = Path(os.environ.get("NODE_PATH") or ROOT / "services" / "console" / "node_modules")


@pytest.fixture
async def server(tmp_path, provider):
    """The model stalls halfway through its third answer, until the server is killed."""
    stalled = Turn("It is ", hold=asyncio.Event())
    provider.script = ["Hello.", call("refund"), stalled, Turn("Paid.", hold=(hold := asyncio.Event())), "Welcome."]
    async with ToolEndpoint(["receipt 77"]) as endpoint:
        settings = provider.settings | {"tools": {"http": [endpoint.tool("refund")]}}
        async with Server(tmp_path, lease_seconds=2, **settings) as started:
            await apply(started.stubs, name="shop", tools=["refund"])
            started.release = hold.set
            yield started
            runs = await runs_of(started)
            assert (len(runs), len({run.conversation_id for run in runs}), len(endpoint.received)) == (3, 1, 1)
            assert "receipt 77" in str(provider.requests[-1])


async def runs_of(server):
    return (await server.stubs.orchestrator.ListRuns(ListRunsRequest())).runs


async def approve(server):
    await decide(server.stubs, *await pending(server.stubs, (await runs_of(server))[0]))


@pytest.fixture
async def sdk(server):
    async with openai.AsyncOpenAI(base_url=f"{server.http}/v1", api_key=server.root_key) as opened:
        yield opened


async def test_chat_completions(server, sdk):
    messages = []

    async def say(text):
        messages.append({"role": "user", "content": text})
        messages.append((await sdk.chat.completions.create(model="shop", messages=messages)).choices[0].message)
        return messages[-1].content

    assert (await say("Hi."), "approval" in await say("Refund me.")) == ("Hello.", True)
    await approve(server)
    messages.append({"role": "user", "content": "I have approved it."})
    with pytest.raises(openai.APIConnectionError):
        async for chunk in await sdk.chat.completions.create(model="shop", messages=messages, stream=True):
            if chunk.choices[0].delta.content:
                server.kill()
    await server.start()
    again = await sdk.chat.completions.create(model="shop", messages=messages, stream=True)
    server.release()
    messages.append({"role": "assistant", "content": "".join([c.choices[0].delta.content or "" async for c in again])})
    assert (messages[-1]["content"], await say("Thanks.")) == ("Paid.", "Welcome.")


async def test_responses(server, sdk):
    hello, seen = await sdk.responses.create(model="shop", input="Hi."), []
    asked = {"model": "shop", "input": "Refund me.", "previous_response_id": hello.id}
    with suppress(openai.APIConnectionError):
        async for event in await sdk.responses.create(**asked, background=True, stream=True):
            seen.append(event)
            if event.type == "response.output_text.done":
                await approve(server)
            elif getattr(event, "delta", "") == "is ":
                server.kill()
    await server.start()
    server.release()
    rest = await sdk.responses.retrieve(seen[0].response.id, stream=True, starting_after=seen[-1].sequence_number)
    seen += [event async for event in rest]
    assert "".join(getattr(event, "delta", "") for event in seen).endswith(f"It is {RESTARTED}Paid.")
    thanks = await sdk.responses.create(model="shop", input="Thanks.", previous_response_id=seen[-1].response.id)
    assert (seen[-1].response.output_text, thanks.output_text) == ("Paid.", "Welcome.")


@pytest.mark.skipif(
    not (NODE_MODULES / "@ag-ui").exists() and not os.environ.get("REQUIRE_TOOLS"),
    reason="@ag-ui/client is missing: run `make gen`",
)
async def test_ag_ui(server, provider):
    script, url = Path(__file__).with_name("agui_client.cjs"), f"{server.http}/agui/shop"
    client = await asyncio.create_subprocess_exec(
        *["node", script, url, server.root_key, "Hi.", "Refund me.", "Thanks."],
        env=os.environ | {"NODE_PATH": str(NODE_MODULES)},
        stdout=asyncio.subprocess.PIPE,
    )
    await eventually(lambda: len(provider.received) == 3)
    await asyncio.sleep(0.3)
    await server.restart()
    server.release()
    report = json.loads((await client.communicate())[0])
    said = [message.get("content") for message in report["messages"] if message["role"] == "assistant"]
    assert (report["broken"] > 0, said[0], said[-2].endswith("Paid."), said[-1]) == (True, "Hello.", True, "Welcome.")
    assert said[-2] == "Paid." or said[-2].startswith(RESTARTED.lstrip())
    assert [message["content"] for message in report["messages"] if message["role"] == "tool"] == ["receipt 77"]
