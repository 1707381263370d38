"""One whole run for each strategy, scripted so that any model call may be asked for twice.

Each scenario calls the write tool `refund` exactly once, with an approval. In the teams it is two members deep.
"""

import json
import re
from dataclasses import dataclass, field

from runyard.v1.agent_pb2 import Agent
from runyard.v1.agents_pb2 import ApplyRequest
from tests.support.provider import Turn, call, steps_taken
from tests.support.runs import answer, cancel, decide, results_in, send_event, steer


def agent(name, **fields):
    """Its instructions say who it is, so that a script can tell."""
    return Agent(name=name, instructions=f"You are <{name}>.", **fields)


def text_of(message):
    content = message.get("content") or ""
    return content if isinstance(content, str) else "\n".join(part.get("text", "") for part in content)


def speaker(body):
    found = re.search(r"You are <(.+?)>", text_of(body["messages"][0]))
    return found[1] if found else ""


def last_said(body):
    return text_of(body["messages"][-1])


def by_agent(**parts):
    """A script from each agent's turns, or from a function of the request. The last turn repeats."""

    def script(body):
        turns = parts.get(speaker(body), parts.get("others"))
        turn = turns[min(steps_taken(body), len(turns) - 1)] if isinstance(turns, list) else turns
        return turn(body) if callable(turn) else turn

    return script


def make_plan(*steps):
    return call("make_plan", steps=list(steps))


def step(id, uses="", after=(), **arguments):
    return {"id": id, "description": f"Do {id}.", "uses": uses, "arguments": arguments, "after": list(after)}


async def approve(mesh, run, wait):
    await decide(mesh, wait)


@dataclass
class Scenario:
    # The last one is the one to run.
    agents: list
    script: object
    # Or the reason for which it has none.
    output: str
    writes: int = 1
    # What the caller does about each wait.
    attend: object = approve
    request: dict = field(default_factory=dict)

    @property
    def agent(self):
        return self.agents[-1].name

    @property
    def apply(self):
        return ApplyRequest(agents=self.agents)


REFUND = call("refund", "It is owed.", amount=42)
SUM = call("calculator", expression="6*7")
TOOLS = ["calculator", "refund"]
PLAN = make_plan(
    step("sum", "calculator", expression="6*7"), step("word"), step("pay", "refund", ["word"], note="{{sum}}")
)
DESK = [agent("clerk", tools=["refund"]), agent("desk", strategy="sequential", members=["clerk"]), agent("writer")]
STAFF = {"clerk": [REFUND, "refunded"], "writer": lambda body: f"wrote({last_said(body)})"}


def planner(body):
    if "Do only this step" in last_said(body):
        return "a word"
    return "planned" if steps_taken(body) else PLAN


def team(strategy, output, parts=(), **fields):
    agents = [*DESK, agent(f"{strategy}-team", strategy=strategy, **fields)]
    return Scenario(agents, by_agent(**STAFF, **dict(parts)), output)


SCENARIOS = {
    "single": Scenario(
        [agent("once", strategy="single", output_schema_json=json.dumps({"type": "object"}))],
        lambda body: "{}" if "cannot be used" in last_said(body) else "not JSON",
        "{}",
        writes=0,
    ),
    "tool_loop": Scenario([agent("looper", tools=TOOLS)], by_agent(looper=[SUM, REFUND, "looped"]), "looped"),
    "plan": Scenario([agent("planner", strategy="plan", tools=TOOLS)], planner, "planned"),
    "auto": Scenario([agent("chooser", strategy="auto", tools=TOOLS)], planner, "planned"),
    "research": Scenario(
        [agent("scholar", strategy="research", tools=TOOLS)],
        by_agent(scholar=[SUM, Turn("", [*REFUND.calls, ("note_finding", {"finding": "It is 42."})]), "the report"]),
        "the report",
    ),
    "sequential": team("sequential", "wrote(refunded)", members=["desk", "writer"]),
    "parallel": team("parallel", "## desk\n\nrefunded\n\n## writer\n\nwrote(hi)", members=["desk", "writer"]),
    "hierarchical": team(
        "hierarchical",
        "led",
        {"others": [Turn("", [("desk", {"input": "pay"}), ("writer", {"input": "a"})]), call("writer"), "led"]},
        members=["desk", "writer"],
    ),
    "graph": team(
        "graph",
        "wrote(refunded 42)",
        tools=["calculator"],
        graph={
            "nodes": [
                {"id": "check", "approval": "Go on?"},
                {"id": "pay", "member": "desk"},
                {"id": "sum", "tool": "calculator", "input": "{'expression': '6*7'}"},
                {"id": "write", "member": "writer", "input": "outputs.pay + ' ' + outputs.sum"},
            ],
            "edges": [
                {"from": "check", "to": "pay"},
                {"from": "check", "to": "sum"},
                {"from": "pay", "to": "write"},
                {"from": "sum", "to": "write", "when": "int(output) > 40"},
            ],
        },
    ),
}


async def attend_to_all(mesh, run, wait):
    if wait.HasField("approval"):
        await decide(mesh, wait, arguments_json='{"amount": 7}')
    elif wait.name == "paid":
        for number in (1, 2):
            await send_event(mesh, run, "paid", number, request_id=str(number))
    elif wait.name != "sleep":
        await answer(mesh, wait, f"answer to {wait.name}")


def what_was_heard(body):
    return " | ".join(result for result in results_in(body) if "sleep" not in result)


async def pay_and_then(mesh, run, wait, end):
    await (decide(mesh, wait) if "42" in wait.arguments_json else end(mesh, run, wait))


def ended_by(end, output):
    """The first write is approved, and the second meets the end."""
    script = by_agent(clerk=[REFUND, call("refund", amount=1)])
    return Scenario(DESK[:2], script, output, attend=lambda *arguments: pay_and_then(*arguments, end))


PAID = call("wait_for_event", name="paid")
WAITS = [
    Turn(calls=[("ask_user", {"question": "Which?"}), ("locate", {})]),
    Turn(calls=[*PAID.calls, ("sleep", {"seconds": 0.3})]),
    PAID,
    REFUND,
    what_was_heard,
]
# Runs that wait in other ways than for an approval, are steered, fail or are cancelled.
ENDINGS = {
    "waiting": Scenario(
        [agent("patient", tools=["ask_user", "sleep", "wait_for_event", "refund"])],
        by_agent(patient=WAITS),
        " | ".join(
            [
                "answer to ask_user",
                "answer to locate",
                *(f'{{"event":"paid","timed_out":false,"data":{number}}}' for number in (1, 2)),
                'A person changed the arguments to {"amount":7} and approved that.\n\ndone',
            ]
        ),
        attend=attend_to_all,
        request={"caller_tools": [{"name": "locate"}]},
    ),
    "steered": Scenario(
        [DESK[0], agent("boss", members=["clerk"])],
        by_agent(
            boss=lambda body: (
                f"told {str(body).count('Stop.')}" if "Stop." in str(body) else call("clerk", input="pay")
            ),
            clerk=[REFUND, call("refund", amount=1)],
        ),
        "told 1",
        attend=lambda *arguments: pay_and_then(*arguments, lambda mesh, run, _: steer(mesh, run, "Stop.")),
    ),
    "failing": Scenario(DESK[:2], by_agent(clerk=[REFUND, Turn("No.", finish="content_filter")]), "MODEL_REFUSED"),
    "at a limit": Scenario(
        [agent("hasty", tools=["refund"], limits={"max_steps": 2})], by_agent(hasty=[REFUND]), "STEP_LIMIT"
    ),
    "rejected": ended_by(lambda mesh, _, wait: decide(mesh, wait, "REJECT"), "REJECTED"),
    "cancelled": ended_by(lambda mesh, run, _: cancel(mesh, run), "CANCELLED"),
}
