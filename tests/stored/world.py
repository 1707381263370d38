"""A model and a shop that hold runs at every kind of step, and count what is asked of them."""

import asyncio
import json
import re
from collections import Counter
from contextlib import asynccontextmanager

from runyard.v1 import agents_pb2
from tests.support.embeddings import ScriptedEmbeddings
from tests.support.endpoint import Reply, ToolEndpoint
from tests.support.provider import ScriptedProvider, Turn, call, steps_taken

EMAIL = "ann@example.com"
HOOK_SECRET = "an example secret, long enough"
TOOLS = ["pay", "refund"]
GRAPH = {
    "nodes": [
        {"id": "before", "tool": "pay", "input": "{'order': 'graph'}"},
        {"id": "ask", "approval": "Go on?"},
        {"id": "after", "tool": "pay", "input": "{'order': 'graph, again'}"},
    ],
    "edges": [{"from": "before", "to": "ask"}, {"from": "ask", "to": "after"}],
}
SETUP = agents_pb2.ApplyRequest(
    agents=[
        {"name": "clerk", "instructions": "You are the clerk.", "tools": TOOLS},
        {"name": "team", "strategy": "sequential", "members": ["clerk"]},
        {"name": "planner", "strategy": "plan", "tools": TOOLS},
        {"name": "flow", "strategy": "graph", "tools": TOOLS, "graph": GRAPH},
    ],
    triggers=[{"name": "hook", "agent": "clerk", "input": "Case: plain.", "webhook": {"secret": HOOK_SECRET}}],
)


class World:
    """An input says `Case: NAME.` Most cases first pay, and then stop at the step that they are named for."""

    def __init__(self):
        self.go, self.memory_is_down = asyncio.Event(), asyncio.Event()
        self.asked, self.writes, self.last_request = Counter(), Counter(), {}

    def model(self, body):
        text, step = json.dumps(body["messages"]), steps_taken(body)
        case = re.findall(r"Case: ([\w ]+)\.", text)[-1]
        self.asked[case, step] += 1
        self.last_request[case] = text
        pay, refund, done = call("pay", order=case), call("refund", order=f"{case}, again"), f"Done: {case}"
        match case:
            case "model call":
                turns = [pay, Turn(done, hold=self.go)]
            case "approval" | "member" | "attachment":
                turns = [pay, refund, done]
            case "redacted":
                turns = [pay, call("refund", order=re.search(r"\[EMAIL_\w+]", text)[0]), done]
            case "plan":
                steps = [
                    {"id": "a", "description": "Pay.", "uses": "pay", "arguments": {"order": case}},
                    {"id": "b", "description": "Refund.", "uses": "refund", "after": ["a"]},
                ]
                steps[1]["arguments"] = {"order": "plan, again"}
                turns = [call("make_plan", steps=steps), done]
            case "plain":
                turns = [done]
            case "pending turn":
                turns = [pay, Turn(done, hold=self.memory_is_down)]
            case _:
                turns = [pay, done]
        return turns[min(step, len(turns) - 1)]

    def shop(self, request):
        order = request.json["order"]
        self.writes[order] += 1
        return Reply(
            f"Receipt for {order}", hold=self.go if order in ("write", "ending") else None, sever=order == "unknown"
        )


@asynccontextmanager
async def open_world():
    world = World()
    async with (
        ScriptedProvider(world.model) as provider,
        ToolEndpoint(world.shop) as shop,
        ScriptedEmbeddings() as embeddings,
    ):
        world.settings = embeddings.settings(**provider.settings) | {
            "tools": {"http": [shop.tool("pay", approval="none"), shop.tool("refund")]},
            "auth": {"admin_key": "root key", "mesh_secret": "mesh secret"},
            "lease_seconds": 3,
        }
        yield world
