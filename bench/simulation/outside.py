"""What the runs act on: a model, and the endpoint behind the tools. Their own counts are the judge."""

import asyncio
import json
import re
from collections import Counter, defaultdict
from functools import partial

from runyard.ext import Extension, Fault, OutcomeUnknown, Provider, ProviderError, Tool, ToolError
from runyard.kit.tokens import estimate_input
from runyard.v1 import router_pb2 as router
from runyard.v1.message_pb2 import SPEAKER_ASSISTANT

TOOLS = {
    "look": {"effect": "read"},
    "sync": {"effect": "idempotent", "approval": "none"},
    "pay": {"approval": "none"},
    "ship": {"approval": "none"},
    "refund": {"approval": "owner"},
}
WAITS = {
    "ask_user": {"question": "Which colour?"},
    "locate": {},
    "wait_for_event": {"name": "shipped", "timeout_seconds": 2},
    "sleep": {"seconds": 0.5},
}
# Each ships the order.
MEMBERS = ["clerk", "porter"]
_SHORT = {"model_settings": {"max_output_tokens": 64}}
AGENTS = [
    {"name": "clerk", "tools": ["ship"], **_SHORT},
    {"name": "porter", "tools": ["ship"], **_SHORT},
    {"name": "shop", "tools": ["look", "sync", "pay", "refund"], "members": MEMBERS, **_SHORT},
    {"name": "desk", "tools": ["pay", "refund", "ask_user", "wait_for_event", "sleep"], **_SHORT},
]
# A run's input, such as "Run 1 of order 0: pay+look refund", lists the calls of each of its model steps.
PLAN = re.compile(r"Run (\d+) of order (\d+): ([\w+ ]*)")
REPLY = re.compile(r"Reply \d+")
# An answer, an event or a message. Each must reach the model just once.
GIFT = re.compile(r"<gift \d+>")


def write_of(call):
    return "ship" if call in MEMBERS else call


class Outside:
    def __init__(self, kernel, judge):
        self._kernel, self._judge, self.cluster = kernel, judge, None
        # The idempotency key of each write that took effect, by order and tool.
        self.effects, self.tokens_used, self._replies = defaultdict(list), Counter(), 0
        tools = [
            Tool(name=name, description="", input_schema={}, run=partial(self._endpoint, name), **policy)
            for name, policy in TOOLS.items()
        ]
        self.extension = Extension("simulated", tools, providers=[Provider("scripted", lambda _: self, free=True)])

    async def _endpoint(self, tool, arguments, call):
        kernel, mishap = self._kernel, partial(self.cluster.mishap, who=self._kernel.running, least=0.04)
        if mishap("endpoint refuses"):
            raise ToolError("Not now.")
        if mishap("endpoint breaks before it acts"):
            raise OutcomeUnknown("The connection broke.")
        kernel.note(f"ENDPOINT {tool} {arguments} {call.call_id}")
        if tool != "look":
            self.effects[arguments["order"], tool].append(call.call_id)
            self._judge.write_arrived(arguments["order"], tool, call)
        # A write in flight is the moment that matters most.
        for _ in range(3):
            self.cluster.moment(kernel.running, self.cluster.any_orchestrator())
        await asyncio.sleep(kernel.dice.choice([0.01, 0.1, 0.5]))
        if mishap("endpoint's reply is lost"):
            raise OutcomeUnknown("The connection broke.")
        return f"Receipt for {tool}"

    async def generate(self, call):
        """Follows the plan, and asks for a write again whenever the request does not show that write's receipt."""
        kernel, messages = self._kernel, call.request.messages
        if self.cluster.is_down("provider"):
            raise ProviderError(kernel.dice.choice([Fault.UNAVAILABLE, Fault.RATE_LIMITED]), "Try later.")
        if not call.request.tools:
            await asyncio.sleep(0.03)
            return router.Completion(
                message={"speaker": SPEAKER_ASSISTANT, "parts": [{"text": "A forgetful summary."}]}
            )
        parts = [part for message in messages for part in message.parts]
        texts = [part.text or part.tool_result.result for part in parts]
        start = max(index for index, text in enumerate(texts) if PLAN.match(text))
        run, order, plan = PLAN.match(texts[start]).groups()
        self._judge.model_asked(int(run), texts)
        seen, heard = " ".join(texts), {part.tool_result.tool for part in parts[start:]}

        def wanted(tool):
            return tool not in heard if tool in WAITS else f"Receipt for {write_of(tool)}" not in seen

        calls = next(filter(None, (list(filter(wanted, step.split("+"))) for step in plan.split())), [])
        self._replies += 1
        completion = router.Completion(message={"speaker": SPEAKER_ASSISTANT, "parts": [{"text": ""}]})
        # Well under Runyard's estimate, which is what a broken call is charged.
        call.usage.input_tokens = estimate_input(call.request) // 2
        self.tokens_used[int(run)] += call.usage.input_tokens
        for piece in ("Reply ", str(self._replies)):
            call.write(piece)
            completion.message.parts[0].text += piece
            call.usage.output_tokens += 1
            self.tokens_used[int(run)] += 1
            self.cluster.moment(kernel.running, self.cluster.any_orchestrator())
            await asyncio.sleep(0.03)
            if self.cluster.mishap("model's stream breaks", kernel.running):
                raise ProviderError(Fault.UNAVAILABLE, "The stream broke.")
        for index, tool in enumerate(calls):
            arguments = WAITS.get(tool, {"order": int(order)})
            arguments = {"input": f"Run {run} of order {order}: ship"} if tool in MEMBERS else arguments
            made = {"id": f"call_{self._replies}_{index}", "tool": tool, "arguments_json": json.dumps(arguments)}
            completion.message.parts.add(tool_call=made)
        if plan == "ship" and not calls and kernel.chance(0.5):
            completion.stop_reason = router.STOP_REASON_REFUSAL  # A member that fails after its write.
        return completion

    async def close(self):
        pass
