"""Whoever starts a run, watches it, answers it and gets in its way. Each tries again until it has a clear answer."""

import asyncio
import json
from collections import defaultdict
from contextlib import aclosing

from runyard.kit.errors import FailedPrecondition, Outage, ResourceExhausted
from runyard.kit.identity import Caller
from runyard.v1 import orchestrator_pb2 as api
from runyard.v1 import run_pb2 as pb
from runyard.v1.access_pb2 import ROLE_MEMBER

STEPS = {
    "shop": [
        "pay",
        "pay",
        "refund",
        "refund",
        "sync",
        "clerk",
        "pay+pay",
        "pay+look",
        "pay+refund",
        "clerk+refund",
        "clerk+porter",
    ],
    "desk": ["ask_user", "locate", "wait_for_event", "sleep", "pay+ask_user", "refund+sleep", "refund+wait_for_event"],
}
LIMITS = 12 * [{}] + [
    {"max_steps": 2},
    {"max_tool_calls": 1},
    {"max_total_tokens": 1500},
    {"max_total_tokens": 3000},
    {"timeout": {"seconds": 1}},
]


class Follower:
    def __init__(self, kernel, peers, outside, number, order):
        """Runs of one order share a conversation, and so must not repeat each other's writes."""
        self._kernel, self._peers, self._outside, dice = kernel, peers, outside, kernel.dice
        self.number, self.order, self.run_id = number, order, None
        self.caller = Caller("default", f"user{order}", ROLE_MEMBER, f"user{order}")
        agent = dice.choice(["shop", "shop", "desk"])
        self.plan = dice.choices(STEPS[agent], k=1 + kernel.chance(0.15))
        self.request = pb.CreateRunRequest(
            agent=agent,
            input=f"Run {number} of order {order}: {' '.join(self.plan)}",
            conversation_id=f"order{order}",
            request_id=f"run{number}",
            options={"limits": dice.choice(LIMITS), "context": dice.choice([{}, {}, {"history_window": 2}])},
            caller_tools=[{"name": "locate"}] * ("locate" in self.plan),
        )
        # What it does unasked, by the sequence of the event that sets it off.
        meddling = [(self._cancel, 0.12), (self._steer, 0.2), (self._steer, 0.05), (self._send_event, 0.05)]
        self._meddling = {dice.randrange(12): action for action, share in meddling if kernel.chance(share)}
        self.events, self._text = [], defaultdict(str)
        # What Runyard said that it took, and what it refused.
        self.messages, self.sent_events, self.refused, self.answers = [], [], [], defaultdict(list)
        # The tools of the cards that it has tried to approve, before a call and after an unknown outcome.
        self.approved, self.reruns = set(), {}
        self.may_be_cancelled = False

    async def follow(self):
        self._kernel.note(f"{self.request.input} {self.request.options.limits}".replace("\n", " "))
        async with asyncio.TaskGroup() as self._tasks:
            if self._kernel.chance(0.15):
                self._kernel.count("race: CreateRun twice")
                self._tasks.create_task(self._create())
            await self._create()
            self._meddle(0)
            while not (self.events and self.events[-1].HasField("run_finished")):
                try:
                    await self._watch()
                except Outage:
                    await asyncio.sleep(0.3)

    async def _insist(self, method, request):
        """Gives the reply, or None if it is refused as too late."""
        while True:
            try:
                return await self._peers.call(self.caller, getattr(self._peers.orchestrator, method), request)
            except FailedPrecondition as refusal:
                return self._kernel.count(f"path: refused with {refusal.reason}")
            except ResourceExhausted as refusal:
                self._kernel.count(f"path: refused with {refusal.reason}")
                await asyncio.sleep(refusal.retry_after)
            except Outage:
                await asyncio.sleep(0.3)

    async def _create(self):
        run = await self._insist("CreateRun", self.request)
        self._kernel.check(self.run_id in (None, run.id), "a request makes one run", run.id)
        self.run_id = run.id

    async def _watch(self):
        request = api.WatchRunRequest(id=self.run_id, after_sequence=len(self.events))
        self._text.clear()
        async with aclosing(self._peers.stream(self.caller, self._peers.orchestrator.WatchRun, request)) as events:
            async for event in events:
                self._see_text(event)
                if event.sequence:
                    self.events.append(event)
                    self._meddle(event.sequence)
                if event.HasField("wait") and not event.wait.end:
                    if twice := self._kernel.chance(0.2):
                        self._kernel.count("race: two answers to a wait")
                    for _ in range(1 + twice):
                        self._soon(self._attend(event.wait))

    def _see_text(self, event):
        shown, promise = self._text[event.step], "live text adds up to the answer"
        if event.HasField("text_delta"):
            self._kernel.check(event.text_delta.offset == len(shown), promise, f"{shown!r}, then {event.text_delta}")
            self._text[event.step] += event.text_delta.text
        elif event.HasField("model_finished"):
            self._kernel.check(shown in ("", event.model_finished.text), promise, shown)
        elif event.HasField("text_discarded"):
            del self._text[event.step]

    def _meddle(self, sequence):
        if action := self._meddling.pop(sequence, None):
            self._soon(action())

    def _soon(self, action):
        """Often so soon that it meets the run as it parks or ends."""

        async def after(seconds):
            await asyncio.sleep(seconds)
            await action

        self._tasks.create_task(after(self._kernel.dice.choice([0, 0.01, 0.1, 1]) * self._kernel.dice.random()))

    def _gift(self):
        return f"<gift {next(self._kernel.serials)}>"

    async def _cancel(self):
        self._kernel.count("race: cancel")
        self.may_be_cancelled = True
        await self._insist("CancelRun", api.CancelRunRequest(id=self.run_id))

    async def _steer(self):
        self._kernel.count("race: steer", gift := self._gift())
        taken = await self._insist("SteerRun", api.SteerRunRequest(id=self.run_id, input=gift, request_id=gift))
        (self.refused if taken is None else self.messages).append(gift)

    async def _send_event(self):
        gift = self._gift()
        request = api.SendEventRequest(run_id=self.run_id, name="shipped", data_json=json.dumps(gift), request_id=gift)
        (self.refused if await self._insist("SendEvent", request) is None else self.sent_events).append(gift)

    async def _attend(self, wait):
        gift = self._gift()
        if wait.HasField("approval"):
            request = api.DecideApprovalRequest(id=wait.id, decision=self._decision(wait.approval), request_id=gift)
            done = request.decision == pb.DECISION_ALREADY_DONE
            request.note = f"{gift} Receipt for {wait.name}" if done else gift
            taken = await self._insist("DecideApproval", request)
        elif wait.name in ("ask_user", "locate"):
            request = api.AnswerWaitRequest(id=wait.id, answer_json=json.dumps(gift), request_id=gift)
            taken = await self._insist("AnswerWait", request)
        else:
            return await self._send_event() if wait.name == "shipped" and self._kernel.chance(0.8) else None
        return (self.refused if taken is None else self.answers[wait.id]).append(gift)

    def _decision(self, card):
        unknown = card.kind == pb.APPROVAL_KIND_UNKNOWN_OUTCOME
        if self._kernel.chance(0.3 if unknown else 0.1):
            return pb.DECISION_SKIP
        if self._kernel.chance(0.05):
            self.may_be_cancelled = True
            return pb.DECISION_REJECT
        if unknown and self._outside.effects[self.order, card.tool] and self._kernel.chance(0.8):
            return pb.DECISION_ALREADY_DONE
        self.approved.add(card.tool)
        if unknown:
            self.reruns[card.id] = card.tool
        return pb.DECISION_APPROVE
