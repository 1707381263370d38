"""How each contender is installed, started and called."""

import asyncio
import functools
import json
import os
import subprocess
import sys
from contextlib import asynccontextmanager, contextmanager

import grpc
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2, trace_service_pb2_grpc

from bench.cost.rig import Contender, runyard, spawned
from tests.support.servers import ROOT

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
    "runyard-cluster": ("Runyard, cluster", functools.partial(runyard, cluster=True)),
}
