"""Runs that each make two writes, followed by a caller who reconnects and a person who decides.

A fifth each are plain, pay through a member that then fails, wait in every other way, are steered, or read so much
between their writes that the first leaves the window.
"""

import asyncio
import itertools
import json
import re
from collections import defaultdict

import grpc

from runyard.v1 import orchestrator_pb2 as api
from runyard.v1 import run_pb2
from tests.support.long_tasks import facts_in, page, summarising
from tests.support.provider import Turn, call
from tests.support.runs import has_no_gaps, kind, of_kind

PASSING = (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.DEADLINE_EXCEEDED, grpc.StatusCode.CANCELLED)
# A watcher of a frozen replica hears nothing, so it tries another after this long.
QUIET_SECONDS = 3
PLAIN, THROUGH_A_MEMBER, WAITING, STEERED, COMPACTED = KINDS = range(5)
WINDOW_TOKENS, PAGES, PAGE_BYTES = 8000, 4, 7000
WAITS = [
    ("ask_user", {"question": "Which colour?"}),
    ("locate", {}),
    ("wait_for_event", {"name": "shipped"}),
    ("sleep", {"seconds": 1}),
]
AGENTS = [
    {"name": "clerk", "instructions": "You are the clerk.", "tools": ["pay"]},
    {
        "name": "shop",
        "tools": ["pay", "refund", "read", "calculator", "ask_user", "wait_for_event", "sleep"],
        "members": ["clerk"],
        "limits": {"max_steps": 20},
    },
]


class World:
    """The model and the tool endpoint. The endpoint's own count is the judge."""

    def __init__(self):
        self.writes = defaultdict(list)
        self.provider_status = 200

    def model(self, body):
        return summarising(self._decide)(body) if self.provider_status == 200 else Turn(status=self.provider_status)

    def _decide(self, body):
        """Asks for the very same write again whenever its request does not show that write's receipt."""
        seen = json.dumps(body["messages"])
        number = int(re.search(r"Order (\d+)", seen)[1])
        order, is_clerk = {"run": number}, "You are the clerk." in seen
        if "Receipt for pay" not in seen:
            if number % len(KINDS) == THROUGH_A_MEMBER and not is_clerk:
                return call("clerk", input=f"Order {number}")
            return Turn(["Paying", " now."], [("pay", order)] * 2 + [("calculator", {"expression": "1+1"})], pace=0.15)
        if is_clerk:
            return Turn("No more.", finish="content_filter")
        if number % len(KINDS) == WAITING and "Which colour?" not in seen:
            return Turn(calls=WAITS)
        if number % len(KINDS) == COMPACTED and (
            unread := [n for n in range(PAGES) if f"FACT-{n}c" not in facts_in(body)]
        ):
            return call("read", page=unread[0])
        if "Receipt for refund" not in seen:
            return Turn(["Refunding", " now."], [("refund", order)], pace=0.15)
        given = sorted(re.findall(r"<\w+ \d+>", seen))
        return Turn(["Run", " ", str(number), " is", " done.", *given], pace=0.15)

    async def endpoint(self, request):
        if request.path == "/read":
            return page(request.json["page"], PAGE_BYTES)
        number, tool = request.json["run"], request.path[1:]
        self.writes[number, tool].append((request.headers["idempotency-key"], request.json))
        await asyncio.sleep(0.05 + number % 7 * 0.08)
        return f"Receipt for {tool}"


class Follower:
    def __init__(self, number, replicas, world):
        self.number, self._world = number, world
        self._replicas = itertools.islice(itertools.cycle(replicas), number % len(replicas), None)
        self.events, self.final_log = [], []
        self.reruns = defaultdict(int)
        self.needed_person = False
        self._given = []

    async def _insist(self, method, request):
        while True:
            try:
                return await getattr(next(self._replicas).stubs.orchestrator, method)(request, timeout=QUIET_SECONDS)
            except grpc.aio.AioRpcError as error:
                if error.code() not in PASSING:
                    raise
                await asyncio.sleep(0.1)

    async def follow(self):
        request = run_pb2.CreateRunRequest(agent="shop", input=f"Order {self.number}", request_id=str(self.number))
        request.caller_tools.add(name="locate")
        run = await self._insist("CreateRun", request)
        while not (self.events and kind(self.events[-1]) == "run_finished"):
            cursor = api.WatchRunRequest(id=run.id, after_sequence=self.events[-1].sequence if self.events else 0)
            try:
                async for event in next(self._replicas).stubs.orchestrator.WatchRun(cursor, timeout=QUIET_SECONDS):
                    if event.sequence:
                        self.events.append(event)
                    if event.HasField("wait") and not event.wait.end:
                        await self._attend(event.wait)
            except grpc.aio.AioRpcError as error:
                if error.code() not in PASSING:
                    raise
            await asyncio.sleep(0.1)

    def _gift(self, name):
        """Each must reach the model just once."""
        self._given.append(f"<{name} {self.number}>")
        return self._given[-1]

    async def _attend(self, wait):
        if wait.name == "refund" and self.number % len(KINDS) == STEERED and not self._given:
            request = api.SteerRunRequest(id=wait.run_id, input=self._gift("message"), request_id=wait.id)
            await self._insist("SteerRun", request)
        elif wait.HasField("approval"):
            await self._decide(wait.approval)
        elif wait.name == "shipped":
            data = json.dumps(self._gift("event"))
            request = api.SendEventRequest(run_id=wait.run_id, name=wait.name, data_json=data, request_id=wait.id)
            await self._insist("SendEvent", request)
        elif wait.name != "sleep":
            answer = json.dumps(self._gift(wait.name))
            await self._insist("AnswerWait", api.AnswerWaitRequest(id=wait.id, answer_json=answer, request_id=wait.id))

    async def _decide(self, card):
        request = api.DecideApprovalRequest(id=card.id, decision=run_pb2.DECISION_APPROVE, request_id=card.id)
        if card.kind == run_pb2.APPROVAL_KIND_UNKNOWN_OUTCOME:
            # Some leave it at first, so that the model asks again. Then the person looks at the receiving system.
            if self.number % 3 == 0 and not self.needed_person:
                request.decision = run_pb2.DECISION_SKIP
            elif self._world.writes[self.number, card.tool]:
                request.decision, request.note = run_pb2.DECISION_ALREADY_DONE, f"Receipt for {card.tool}"
            else:
                self.reruns[card.tool] += 1
            self.needed_person = True
        await self._insist("DecideApproval", request)

    async def read_again(self):
        if self.events:
            self.final_log = list(
                (await self._insist("ExportRun", api.ExportRunRequest(id=self.events[0].run_id))).events
            )

    @property
    def lost(self):
        """It never gave its answer, or an answer, event or message to it was lost or used twice."""
        expected = f"Run {self.number} is done.{''.join(sorted(self._given))}"
        return not self.events or self.events[-1].run_finished.run.output != expected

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
