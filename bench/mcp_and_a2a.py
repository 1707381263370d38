"""Runs an outside conformance suite against a gateway: `python -m bench.mcp_and_a2a COMMAND...`.

`{url}` in the command becomes the address of a proxy in front of a mesh with a scripted model. The suites send no
credential and expect fixtures of their own, so the proxy adds a key, puts each fixture's name into the run's input,
and puts a form's fixed content under `answer`. It changes no response.
Neither suite runs in CI, since one needs Node 22 and the other a checkout.

    python -m bench.mcp_and_a2a conformance server --url {url}/mcp --requirements 2026-07-28
    python -m bench.mcp_and_a2a sh -c 'cd a2a-tck && .venv/bin/python run_tck.py \\
        --sut-host {url}/a2a/tck --transport jsonrpc,http_json'

The required MCP scenarios that fail, for 2026-07-28 and 2025-11-25:

    12  14  need prompts, resources, completion or logging
     4   4  need a tool that returns an image, audio or a resource
     4   1  need sampling or roots, which Runyard never asks a client for
     1   2  need a form with the fixture's own key or fields
     1      needs a tool that demands a capability
     1      expects `requestState` to change between rounds, where here it is the run's id

Three pass with warnings, and 8 of the 10 for tasks pass, one of them with no checks. The A2A cases that fail:

     6  need an answer that is a file, a URL or a data part
     2  need an answer that is a message, where here every run is a task
     2  ask for ContentTypeNotSupportedError and then count it as a failure (CORE-SEND-003)
     1  wants the optional Last-Modified on the card
"""

import asyncio
import json
import re
import sys
import tempfile
import uuid
from contextlib import suppress
from typing import Any

import httpx2
import uvicorn
from starlette.background import BackgroundTask
from starlette.requests import Request
from starlette.responses import StreamingResponse
from starlette.types import Receive, Scope, Send

from runyard.testing import ScriptedModel, Turn, call, steps_taken
from tests.support.mesh import running_mesh
from tests.support.runs import apply
from tests.support.servers import free_port

ASKING = "elicitation request_state multi_round multiple_inputs tampered_state capabilities"
AGENTS = [
    *(f"test_input_required_result_{name}" for name in ASKING.split()),
    *("test_simple_text", "test_error_handling", "test_tool_with_progress", "test_elicitation", "test_tool_with_task"),
    *("test_streaming_elicitation", "test_logging_tool", "test_reconnection"),
    *("greet", "slow_compute", "failing_job", "confirm_delete", "multi_input", "tck"),
]


async def script(body: dict[str, Any]) -> Turn | str:
    said = next(each["content"] for each in reversed(body["messages"]) if each["role"] == "user")
    step, question = steps_taken(body), call("ask_user", question="Please provide your information")

    def names(pattern: str) -> bool:
        return bool(re.search(pattern, said))

    if seconds := re.search(r'"seconds": (\d+)', said):
        await asyncio.sleep(int(seconds[1]) * 1.5)
    if (names("failing_job|confirm_delete|multi_input|resubscribe") and not step) or (names("with_task") and step):
        await asyncio.sleep(4 if names("resubscribe") else 1.5)
    if names("error_handling|failing_job|reject-task"):
        return Turn(status=400)
    if names("with_progress") and step < 2:
        return call("sleep", seconds=0)
    if names("multiple_inputs|multi_input") and not step:
        return Turn(calls=[*question.calls, ("ask_user", {"question": "Go on?"})])
    if names("elicitation|input_required|confirm_delete|with_task") and step < 1 + names("multi_round"):
        return question
    if re.search("tck-input-required|TCK history message", heard := body["messages"][-1]["content"]):
        return question
    if greeted := re.search(r'greet {"name": "(.*?)"', said):
        return f"Hello, {greeted[1]}!"
    return "Generated text content" if names("artifact-text") else f"I heard: {heard}"


def adapted(body: bytes) -> bytes:
    with suppress(ValueError, LookupError, TypeError, AttributeError):
        values = json.loads(body)
        params, unique = values.get("params", values), uuid.uuid4().hex
        for response in [values.get("result", {}), *params.get("inputResponses", {}).values()]:
            if "content" in response:
                response["content"] = {"answer": json.dumps(response["content"])}
        if values.get("method") == "tools/call":
            params["arguments"] = {"input": f"{params['name']} {json.dumps(params.get('arguments'))} {unique}"}
        elif "message" in params:
            # The A2A suite names a fixture in the message's id, and gives different messages the same one.
            message = params["message"]
            message["parts"][0]["text"] += "" if "taskId" in message else f" {message['messageId']}"
            message["messageId"] += unique
        return json.dumps(values).encode()
    return body


async def main(command: list[str]) -> int:
    async def proxy(scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        headers = [(name, value) for name, value in request.headers.raw if name != b"content-length"]
        headers.append((b"authorization", f"Bearer {member.key}".encode()))
        url, body = f"{mesh.http}{request.url.path}?{request.url.query}", adapted(await request.body())
        reply = await http.send(http.build_request(request.method, url, headers=headers, content=body), stream=True)
        closing = BackgroundTask(reply.aclose)
        await StreamingResponse(reply.aiter_raw(), reply.status_code, reply.headers, None, closing)(
            scope, receive, send
        )

    with tempfile.TemporaryDirectory() as folder:
        async with (
            ScriptedModel(script) as model,
            running_mesh(data_dir=folder, model_retries=0, **model.settings) as mesh,
            httpx2.AsyncClient(timeout=None) as http,
        ):
            member, port = await mesh.user("judge"), free_port()
            for name in AGENTS:
                await apply(mesh, name=name, tools=["ask_user", "sleep"])
            await member.run("The first run loads the model's SDK, and some checks allow only 600 ms.")
            config = uvicorn.Config(proxy, port=port, interface="asgi3", lifespan="off", log_level="error")
            server = uvicorn.Server(config)
            serving = asyncio.create_task(server.serve())
            arguments = [each.replace("{url}", f"http://127.0.0.1:{port}") for each in command]
            code = await (await asyncio.create_subprocess_exec(*arguments)).wait()
            server.should_exit = server.force_exit = True
            await serving
            return code


if __name__ == "__main__":
    sys.exit(asyncio.run(main(sys.argv[1:])))
