"""Runs that each make two writes, followed by a caller who reconnects and a person who decides."""

import asyncio
import itertools
import json
from collections import defaultdict

import grpc

from runyard.v1 import orchestrator_pb2 as api
from runyard.v1 import run_pb2
from tests.support.provider import Turn, steps_taken
from tests.support.runs import has_no_gaps, kind, of_kind

PASSING = (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.DEADLINE_EXCEEDED, grpc.StatusCode.CANCELLED)
# A watcher of a frozen replica hears nothing, so it tries another after this long.
QUIET_SECONDS = 3


class World:
    """The model and the tool endpoint. The endpoint's own count is the judge."""

    def __init__(self):
        self._nonces = itertools.count()
        self.writes = defaultdict(list)

    def model(self, body):
        """Never gives the same arguments twice, so a step that is repeated or forked shows at the endpoint."""
        number = int(body["messages"][0]["content"])
        arguments = {"run": number, "nonce": next(self._nonces)}
        return [
            Turn(["Paying", " now."], [("pay", arguments), ("calculator", {"expression": "1+1"})], pace=0.15),
            Turn(["Refunding", " now."], [("refund", arguments)], pace=0.15),
            Turn(["Run", " ", str(number), " is", " done."], pace=0.15),
        ][steps_taken(body)]

    async def endpoint(self, request):
        self.writes[request.json["run"], request.path[1:]].append((request.headers["idempotency-key"], request.json))
        await asyncio.sleep(0.05 + request.json["nonce"] % 7 * 0.08)
        return "done"


class Follower:
    def __init__(self, number, replicas, world):
        self.number, self._world = number, world
        self._replicas = itertools.islice(itertools.cycle(replicas), number % len(replicas), None)
        self.events, self.final_log = [], []
        self.reruns = defaultdict(int)
        self.needed_person = False

    async def _insist(self, method, request):
        while True:
            try:
                return await getattr(next(self._replicas).stubs.orchestrator, method)(request, timeout=QUIET_SECONDS)
            except grpc.aio.AioRpcError as error:
                if error.code() not in PASSING:
                    raise
                await asyncio.sleep(0.1)

    async def follow(self):
        request = run_pb2.CreateRunRequest(agent="shop", input=str(self.number), request_id=str(self.number))
        run = await self._insist("CreateRun", request)
        while not (self.events and kind(self.events[-1]) == "run_finished"):
            cursor = api.WatchRunRequest(id=run.id, after_sequence=self.events[-1].sequence if self.events else 0)
            try:
                async for event in next(self._replicas).stubs.orchestrator.WatchRun(cursor, timeout=QUIET_SECONDS):
                    if event.sequence:
                        self.events.append(event)
                    if kind(event) == "approval_requested":
                        await self._decide(event.approval_requested.approval)
            except grpc.aio.AioRpcError as error:
                if error.code() not in PASSING:
                    raise
            await asyncio.sleep(0.1)

    async def _decide(self, card):
        decision = run_pb2.DECISION_APPROVE
        if card.kind == run_pb2.APPROVAL_KIND_UNKNOWN_OUTCOME:
            # The person looks at the receiving system.
            self.needed_person = True
            if self._world.writes[self.number, card.tool]:
                decision = run_pb2.DECISION_ALREADY_DONE
            else:
                self.reruns[card.tool] += 1
        await self._insist(
            "DecideApproval", api.DecideApprovalRequest(id=card.id, decision=decision, request_id=card.id)
        )

    async def read_again(self):
        if self.events:
            self.final_log = list(
                (await self._insist("ExportRun", api.ExportRunRequest(id=self.events[0].run_id))).events
            )

    @property
    def lost(self):
        return not self.events or self.events[-1].run_finished.run.output != f"Run {self.number} is done."

    @property
    def broken_stream(self):
        """It had a gap or a repeat, or the log later said something else."""
        return not has_no_gaps(self.events) or self.events != self.final_log

    @property
    def bad_writes(self):
        """Writes that were repeated unasked, never made, or made with other arguments or keys than the log shows."""
        shown = {
            started.tool: (started.call_id, json.loads(started.arguments_json))
            for started in of_kind(self.final_log, "tool_started")
        }
        received = {tool: self._world.writes[self.number, tool] for tool in ("pay", "refund")}
        return sum(
            not 1 <= len(writes) <= 1 + self.reruns[tool] or any(write != shown.get(tool) for write in writes)
            for tool, writes in received.items()
        )

    def takeover_seconds(self, silences):
        """From the fault that silenced each owner. With no such fault, from the owner's last event."""
        for before, event in itertools.pairwise(self.events):
            if event.run_resumed.takeover and not event.run_resumed.handed_over:
                last_heard, resumed = (each.time.ToNanoseconds() / 1e9 for each in (before, event))
                yield resumed - next((moment for moment in silences if last_heard <= moment <= resumed), last_heard)
