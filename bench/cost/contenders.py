"""How each contender is installed, started and called."""

import asyncio
import functools
import json
import os
import subprocess
import sys
import time
import uuid
from contextlib import asynccontextmanager, contextmanager

import aiohttp
import grpc
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2, trace_service_pb2_grpc

from bench.cost.environments import PEERS, python_for
from bench.cost.load import drive
from bench.cost.rig import Contender, runyard, spawned
from runyard.v1.orchestrator_pb2 import WaitRunRequest
from runyard.v1.run_pb2 import CreateRunRequest
from tests.support.servers import ROOT, free_port, wait_for_port

NO_TELEMETRY = {
    "AGNO_TELEMETRY": "false",
    "LANGSMITH_TRACING": "false",
    "OTEL_SDK_DISABLED": "true",
    "DO_NOT_TRACK": "1",
}


@contextmanager
def peer_process(rig, python, *arguments, env=None, **options):
    """Runs in a folder of its own, and shows the end of its log if anything fails."""
    folder = rig.new_folder()
    provider = {"OPENAI_BASE_URL": f"{rig.provider}/v1", "OPENAI_API_KEY": "none"}
    env = os.environ | NO_TELEMETRY | provider | {"PYTHONPATH": str(ROOT)} | (env or {})
    with (folder / "log").open("w") as log:
        options = {"stdout": log, "stderr": log, "cwd": folder, "env": env, "text": True} | options
        try:
            with spawned(python, "-m", *arguments, **options) as process:
                yield process
        except Exception as error:
            error.add_note((folder / "log").read_text()[-4000:])
            raise


class Library(Contender):
    def __init__(self, process, stores):
        super().__init__([process.pid], stores)
        self._process = process

    async def drive(self, **order):
        print(json.dumps(order), file=self._process.stdin, flush=True)
        return json.loads(await asyncio.to_thread(self._process.stdout.readline))


@asynccontextmanager
async def library(rig, python, module, stores=(), env=None):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with peer_process(rig, python, f"bench.cost.peers.{module}", env=env, **pipes) as process:
        assert await asyncio.to_thread(process.stdout.readline) == "ready\n"
        yield Library(process, stores)


def bare(rig):
    return library(rig, sys.executable, "bare")


def langgraph(rig):
    env = {"DATABASE_URL": rig.postgres.new_database()}
    return library(rig, python_for("langgraph"), "langgraph_loop", [rig.postgres.pid], env)


@asynccontextmanager
async def web_server(rig, python, app, stream, stores, env):
    port, env = free_port(), env | {"DATABASE_URL": rig.postgres.new_database()}
    started = time.perf_counter()
    with peer_process(rig, python, "uvicorn", app, "--port", str(port), "--no-access-log", env=env) as process:
        await asyncio.to_thread(wait_for_port, port, process, 180)
        async with aiohttp.ClientSession(f"http://127.0.0.1:{port}", raise_for_status=True) as http:
            (await http.get("/health")).release()
            yield Contender([process.pid], stores, time.perf_counter() - started, functools.partial(stream, http))


async def server_events(request):
    async with request as response:
        async for line in response.content:
            field, _, value = line.decode().partition(":")
            if field == "event":
                name = value.strip()
            elif field == "data":
                yield name, json.loads(value)


def agno(rig, durable=False):
    async def stream(http, text):
        form = {"message": text, "stream": "true", "background": json.dumps(durable), "session_id": str(uuid.uuid4())}
        async for name, data in server_events(http.post("/agents/bench/runs", data=form)):
            if name == "RunContent":
                yield data.get("content")

    env = {"DURABLE": "yes" if durable else ""}
    return web_server(rig, python_for("agno"), "bench.cost.peers.agno_app:app", stream, [rig.postgres.pid], env)


def aegra(rig):
    async def stream(http, text):
        thread = (await (await http.post("/threads", json={})).json())["thread_id"]
        run = {"assistant_id": "bench", "stream_mode": ["messages-tuple"]}
        run["input"] = {"messages": [{"role": "user", "content": text}]}
        async for name, data in server_events(http.post(f"/threads/{thread}/runs/stream", json=run)):
            if name == "messages" and data[0]["type"] == "AIMessageChunk":
                yield data[0]["content"]

    rig.redis.flush()
    env = {"AEGRA_CONFIG": str(PEERS / "aegra.json"), "REDIS_BROKER_ENABLED": "true", "REDIS_URL": rig.redis.url}
    stores = [rig.postgres.pid, rig.redis.process.pid]
    return web_server(rig, python_for("aegra"), "aegra_api.main:app", stream, stores, env)


@asynccontextmanager
async def runyard_waited(rig):
    """Through gRPC, for a caller who wants only the answer."""

    async def whole(text):
        calls = mesh.next_user().orchestrator
        run = await calls.CreateRun(CreateRunRequest(agent="bench", input=text))
        yield (await calls.WaitRun(WaitRunRequest(id=run.id))).output

    async with runyard(rig) as mesh:
        mesh.drive = functools.partial(drive, whole)
        yield mesh


@asynccontextmanager
async def runyard_chat(rig, streamed):
    async def complete(text):
        # Equal requests of one end user would share a run.
        body = {"model": "bench", "messages": [{"role": "user", "content": text}], "user": str(uuid.uuid4())}
        headers = {"authorization": f"Bearer {mesh.next_user().key}"}
        async with http.post("/v1/chat/completions", json=body | {"stream": streamed}, headers=headers) as response:
            if not streamed:
                yield (await response.json())["choices"][0]["message"]["content"]
            async for line in response.content:
                if line.startswith(b"data: {"):
                    yield json.loads(line[6:])["choices"][0]["delta"].get("content")

    async with runyard(rig) as mesh, aiohttp.ClientSession(mesh.server.http, raise_for_status=True) as http:
        mesh.drive = functools.partial(drive, complete)
        yield mesh


class SpanSink(trace_service_pb2_grpc.TraceServiceServicer):
    exports = 0

    async def Export(self, request, context):
        self.exports += 1
        return trace_service_pb2.ExportTraceServiceResponse()


@asynccontextmanager
async def runyard_traced(rig):
    sink, server = SpanSink(), grpc.aio.server()
    trace_service_pb2_grpc.add_TraceServiceServicer_to_server(sink, server)
    endpoint = f"http://127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    await server.start()
    # With the usual five seconds between exports, a workload's spans would be charged to the next.
    env = {"OTEL_EXPORTER_OTLP_TRACES_ENDPOINT": endpoint, "OTEL_BSP_SCHEDULE_DELAY": "200"}
    try:
        async with runyard(rig, env=env | {"OTEL_TRACES_SAMPLER": "always_on"}) as contender:
            yield contender
        assert sink.exports, "no span was exported"
    finally:
        await server.stop(None)


CONTENDERS = {
    "bare": ("Bare openai SDK loop", bare),
    "runyard": ("Runyard, embedded", runyard),
    "runyard-traced": ("Runyard, embedded, traced", runyard_traced),
    "runyard-waited": ("Runyard, embedded, not streamed", runyard_waited),
    "runyard-chat": ("Runyard, chat completions", functools.partial(runyard_chat, streamed=True)),
    "runyard-chat-whole": ("Runyard, chat completions, not streamed", functools.partial(runyard_chat, streamed=False)),
    "runyard-cluster": ("Runyard, cluster", functools.partial(runyard, cluster=True)),
    "agno": ("Agno", agno),
    "agno-durable": ("Agno, durable queue", functools.partial(agno, durable=True)),
    "aegra": ("Aegra with Redis", aegra),
    "langgraph": ("LangGraph, as a library", langgraph),
}
