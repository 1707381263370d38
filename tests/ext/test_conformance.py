"""pydantic-ai's own suite for durable engines, on a real mesh."""

from importlib.util import find_spec
from typing import ClassVar

import pytest
from pydantic_ai import ModelRequest, ModelResponse, UserError
from pydantic_ai.durable_exec.conformance import DurableEngineSuite, EngineRun, Support

from runyard.ext import Extension, ExtensionError
from runyard.ext.pydantic_ai import durable
from runyard.ext.pydantic_ai.durability import RunyardDurability
from runyard.testing.crashes import Crash, crashes
from tests.support.provider import Turn
from tests.support.runs import all_events, create, decide, kind, watch

# The suite's capabilities have these operations, which change nothing.
OPERATIONS = {"in_unit": "in_unit.act", "conformance_echo": "conformance_echo.echo"}


def served(agent, prompt):
    """The suite's model, as a script for the provider that the router calls."""

    def answer(body):
        spoken = sum(message["role"] == "assistant" for message in body["messages"])
        response = agent.model.function([ModelRequest.user_text_prompt(prompt), *[ModelResponse([])] * spoken], None)
        return Turn(response.text or "", [(part.tool_name, part.args) for part in response.tool_calls])

    return answer


class Engine:
    name = "Runyard"
    durability = RunyardDurability

    def __init__(self, start_mesh, provider, to_come):
        self._start_mesh, self._provider, self._to_come = start_mesh, provider, to_come

    async def run(self, agent, prompt):
        ids = {capability.id for capability in agent.root_capability.capabilities}
        try:
            bundle = durable(agent, effects={name: "read" for owner, name in OPERATIONS.items() if owner in ids})
        except ExtensionError as error:
            return EngineRun("", UserError(str(error)))
        self._provider.script = served(agent, prompt)
        extensions = [Extension("suite", agents=[bundle])]
        self._mesh = await self._start_mesh(**self._provider.settings, extensions=extensions)
        self._request = {"input": prompt, "agent": agent.name}
        run, self._ends = await self._drive("first")
        return run

    async def recover(self, run, *, after=None):
        """A run that has ended cannot be resumed, so a twin of it crashes once it has recorded as much."""
        name, asked = f"after {after}", len(self._provider.requests)
        self._to_come[name] = Crash(self._ends[(after or len(self._ends)) - 1], stored=True)
        recovered, _ = await self._drive(name, takeovers=1)
        assert len(self._provider.requests) - asked == sum(unit.isdigit() for unit in run.units)
        return recovered

    async def _drive(self, conversation, takeovers=0):
        run = await create(self._mesh, conversation_id=conversation, **self._request)
        async for event in watch(self._mesh, run):
            if kind(event) == "approval_requested":
                await decide(self._mesh, event.approval_requested.approval)
        run, events = event.run_finished.run, await all_events(self._mesh, run)
        assert run.takeovers == takeovers
        ends = [event for event in events if kind(event) in ("model_finished", "tool_finished", "progress")]
        output = RuntimeError(run.error.message) if run.error.reason else run.output
        return EngineRun(run.id, output, [event.step for event in ends]), [event.sequence for event in ends]


# The suite without its mark for anyio's runner, since all tests here share pytest-asyncio's loop.
Suite = type("Suite", (), {k: v for k, v in vars(DurableEngineSuite).items() if k != "pytestmark" and k[:2] != "__"})


class TestRunyard(Suite):
    # That case cannot be built without fastmcp, which Runyard has no other use for.
    cases: ClassVar = {name: calls for name, calls in Suite.cases.items() if name != "MCP" or find_spec("fastmcp")}
    support: ClassVar = {
        "MCP": Support("refused", "MCP servers go in the configuration, where each tool has its effect", match="MCP"),
        "ModelFallback": Support(
            "refused", "The router fails over, among the models in `model`", match="ModelFallback"
        ),
    }

    @pytest.fixture
    def engine(self, start_mesh, provider):
        with crashes({}) as to_come:
            yield Engine(start_mesh, provider, to_come)
