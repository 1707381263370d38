"""The run context that a strategy gets. A member is the same thing under a longer key prefix."""

import logging
from collections.abc import Awaitable, Callable, Coroutine, Mapping, Sequence
from datetime import datetime
from functools import cached_property
from typing import Any, TypeVar

from runyard.ext import Reply, RunFailed, Strategy, ToolContext
from runyard.ext.output import perform
from runyard.ext.text import clean, dump_json
from runyard.ext.writes import canonical
from runyard.kit.errors import RunyardError
from runyard.kit.telemetry import Tracer
from runyard.orchestrator.engine.fold import Place
from runyard.orchestrator.steps import rereading
from runyard.orchestrator.steps.base import Means, RunStep, open_step
from runyard.orchestrator.steps.call import not_run
from runyard.orchestrator.steps.context import ContextStep
from runyard.orchestrator.steps.finding import AgentTools
from runyard.orchestrator.steps.member import MemberStep
from runyard.orchestrator.steps.model import ModelStep
from runyard.orchestrator.steps.notes import NoteStep
from runyard.orchestrator.steps.prompts import Prompts
from runyard.orchestrator.steps.summaries import CompactionStep
from runyard.orchestrator.steps.tool import ToolStep
from runyard.orchestrator.steps.wait import SteeringStep, WaitStep
from runyard.orchestrator.steps.waits import approval, event, question, timer
from runyard.orchestrator.steps.waits.kind import Kind
from runyard.v1 import message_pb2 as common
from runyard.v1 import run_pb2 as pb
from runyard.v1.agent_pb2 import Agent, ContextOptions
from runyard.v1.message_pb2 import Hit, Message, Reference, ToolCall, ToolDefinition, ToolResult, Write

log = logging.getLogger(__name__)

T = TypeVar("T")
S = TypeVar("S", bound=RunStep)
NO_STEP_LEFT = "The call did not run, because the agent has no model step left in which to hear its result (max_steps)."

# By the first word of what was asked.
STEP_KINDS: Mapping[str, type[RunStep]] = {
    "context": ContextStep,
    "retrieve": ContextStep,
    "model": ModelStep,
    "compact": CompactionStep,
    "tool": ToolStep,
    "member": MemberStep,
    "ask": WaitStep,
    "wait": WaitStep,
    "steering": SteeringStep,
    "record": NoteStep,
    "remember": NoteStep,
    "emit": NoteStep,
}


class Scope:
    """Implements `runyard.ext.RunContext`."""

    def __init__(
        self,
        means: Means,
        strategies: Mapping[str, Strategy],
        tracer: Tracer,
        agent: Agent,
        input: str,
        prefix: str = "",
    ) -> None:
        self._means, self._run, self._strategies, self._tracer = means, means.run, strategies, tracer
        self.agent, self.input, self._prefix = agent, input, prefix
        self.max_steps = self.steps_left = agent.limits.max_steps
        self._prompts = Prompts(means, agent, input, prefix, self._tools.known)

    async def perform(self) -> str:
        """Runs the agent. Whatever goes wrong comes out as RunFailed."""
        agent, row = self.agent, self._run.row
        attributes = {"gen_ai.operation.name": "invoke_agent", "gen_ai.agent.name": agent.name}
        attributes |= {"gen_ai.conversation.id": row.conversation_id, "runyard.run.id": row.id}
        with self._tracer.span(f"invoke_agent {agent.name}", attributes):
            if agent.strategy not in self._strategies:
                raise RunFailed("UNKNOWN_STRATEGY", f"the strategy {agent.strategy!r} is no longer installed")
            try:
                return clean(await perform(self, self._strategies[agent.strategy]))
            except RunFailed:
                raise
            except RunyardError as error:
                raise RunFailed(error.reason, error.message) from error
            except Exception as error:
                log.exception("strategy %s failed", agent.strategy)
                raised = f"the strategy {agent.strategy!r} raised {type(error).__name__}"
                raise RunFailed("STRATEGY_ERROR", f"{raised}; the server's log has the cause") from error
            finally:
                del self._tools  # It points back here, and that cycle would keep all the run's results in memory.

    @cached_property
    def members(self) -> Mapping[str, Agent]:
        agents = (self._means.spec.agents[name] for name in (*self.agent.members, self.agent.coordinator) if name)
        return {agent.name: agent for agent in agents}

    @cached_property
    def _tools(self) -> AgentTools:
        callers = () if self._prefix else self._means.spec.request.caller_tools
        return AgentTools(self._means, [*self.agent.tools, *(tool.name for tool in callers)], self.record)

    @property
    def tool_definitions(self) -> Sequence[ToolDefinition]:
        return self._tools.offered

    @property
    def citations(self) -> Sequence[Hit]:
        return self._means.totals.citations.hits

    @property
    def caller(self) -> ToolContext:
        row, variables = self._run.row, dict(self._means.spec.request.vars)
        user = self._means.caller.reader.user
        return ToolContext(tenant=row.tenant, user=user, run_id=row.id, call_id="", vars=variables)

    def writes(self, key: str) -> Sequence[Write]:
        return self._means.totals.writes_under(self._prefix + key)

    async def _step(self, kind: type[S], key: str, asked: str, agent: str = "") -> S:
        place = Place(self._prefix + key, self._prefix, agent or self.agent.name, asked)
        return await open_step(self._means, kind, place)

    async def context(self) -> list[Message]:
        return await self._prompts.context()

    async def model(
        self,
        key: str,
        messages: Sequence[Message],
        *,
        tools: Sequence[ToolDefinition] = (),
        instructions: str = "",
        output_schema_json: str = "",
        aside: bool = False,
    ) -> Reply:
        if not self.steps_left:
            raise RunFailed("STEP_LIMIT", f"{self.agent.name} used its {self.max_steps} model steps (max_steps)")
        self.steps_left -= 1
        return await self._prompts.reply(key, messages, tools, instructions, output_schema_json, aside)

    async def tools(
        self,
        key: str,
        calls: Sequence[ToolCall],
        *,
        reason: str = "",
        vars: Mapping[str, str] | None = None,
        for_model: bool = False,
    ) -> list[ToolResult]:
        counted, limit = self._means.totals.tool_steps, self._means.spec.limits.max_tool_calls
        steps = [await self._tool_step(f"{key}/tool/{index}", call) for index, call in enumerate(calls)]
        for step in steps:
            step.vars.update(vars or {})
        counted.update(step.place.key for step in steps)
        if len(counted) > limit:
            await self._run.fail("TOOL_CALL_LIMIT", f"the run would make more than {limit} tool calls (max_tool_calls)")
        await self._tools.load(key, calls)
        if self._means.options.serial_tools:
            for step in steps:
                await self._make(step, reason, for_model)
        else:
            await self._run.branches.gather(*(self._make(step, reason, for_model) for step in steps))
        return [step.result() for step in steps]

    async def _make(self, step: ToolStep, reason: str, for_model: bool) -> None:
        call, known = step.call, self._tools.known
        tool, asking = known.get(call.tool), self._prompts.asking(call, for_model)
        if self._tools.is_search(call):
            await self._tools.search(step.place.key.removeprefix(self._prefix), step)
        elif call.tool == rereading.TOOL.name and tool in (None, rereading.TOOL):
            await self._prompts.reread(step)
        elif asking and tool and (tool.effect != common.EFFECT_READ or tool.waits) and not self._can_hear(step):
            step.finish(not_run(NO_STEP_LEFT))
        else:
            await step.make(known, self.agent, reason, asking)

    def _can_hear(self, step: ToolStep) -> bool:
        """A call that the log already holds is seen to its end in any case."""
        return bool(self.steps_left or step.sequence)

    async def _tool_step(self, key: str, call: ToolCall) -> ToolStep:
        step = await self._step(ToolStep, key, f"tool {call.tool}")
        if step.call.tool and canonical(step.call.arguments_json) != canonical(call.arguments_json):
            message = f"step {step.place.key!r} was recorded with other arguments for {call.tool} than it now has"
            await self._run.fail("STEP_MISMATCH", message)
        step.call = call
        return step

    async def retrieve(self, key: str, query: str, collections: Sequence[str] = ()) -> list[Reference]:
        options = ContextOptions(collections=collections or self.agent.context.collections or ["*"])
        if not (step := await self._step(ContextStep, key, "retrieve")).entry:
            await step.assemble(options, clean(query))
        assert step.entry
        return [part.reference for part in step.entry.messages[-1].parts]

    async def member(self, key: str, name: str, input: str) -> str:
        if name not in self.members:
            raise RunFailed("UNKNOWN_MEMBER", f"{self.agent.name} has no member {name!r}")
        step, agent, input = await self._step(MemberStep, key, f"member {name}", name), self.members[name], clean(input)
        counted, limit = self._means.totals.member_steps, self._means.limits.member_calls
        counted.add(step.place.key)
        if len(counted) > limit:
            message = f"the run would call members more than {limit} times (limits.member_calls)"
            await self._run.fail("MEMBER_LIMIT", message)
        scope = Scope(self._means, self._strategies, self._tracer, agent, input, f"{step.place.key}/")
        return await step.output(agent, input, scope.perform)

    async def steering(self, key: str) -> list[Message]:
        return await self._prompts.steering(key)

    async def ask(self, key: str, question: str) -> pb.Approval:
        card = pb.Approval(kind=pb.APPROVAL_KIND_BEFORE_CALL, reason=clean(question), approver=common.APPROVER_OWNER)
        wait = approval.wait_for(card, self._run.row, self.agent.name, self._means.limits)
        return (await (await self._step(WaitStep, key, "ask")).closing(wait)).approval

    async def ask_user(self, key: str, prompt: str, options: Sequence[str] = ()) -> pb.Wait:
        return await self._wait(key, question.KIND, question=prompt, options=list(options))

    async def sleep(self, key: str, until: float | datetime) -> pb.Wait:
        when = {"until": until.isoformat()} if isinstance(until, datetime) else {"seconds": until}
        return await self._wait(key, timer.KIND, **when)

    async def wait_for_event(self, key: str, name: str, timeout_seconds: float | None = None) -> pb.Wait:
        return await self._wait(key, event.KIND, name=name, timeout_seconds=timeout_seconds)

    async def _wait(self, key: str, kind: Kind, **arguments: object) -> pb.Wait:
        """The wait that the kind's tool would open, with no tool call around it."""
        assert kind.tool
        step, limits = await self._step(WaitStep, key, f"wait {kind.tool.name}"), self._means.limits
        given = dump_json({name: value for name, value in arguments.items() if value is not None})
        try:
            if (prepared := kind.prepare(kind.tool, given, limits)).error:
                raise ValueError(prepared.error)
            wait = kind.wait_for_call(kind.tool, prepared.arguments_json, limits)
        except ValueError as error:
            raise RunFailed("BAD_WAIT", f"step {key!r}: {error}") from None
        return await step.closing(wait)

    async def record(self, key: str, work: Callable[[], Awaitable[str]]) -> str:
        return await (await self._step(NoteStep, key, "record")).value(work)

    async def remember(self, key: str, text: str) -> None:
        await (await self._step(NoteStep, key, "remember")).remember(text)

    def emit(self, key: str, event: pb.Plan | pb.Progress | pb.Artifact) -> None:
        place = Place(f"{self._prefix}{key}/@{event.DESCRIPTOR.name.lower()}", self._prefix, self.agent.name, "emit")
        if self._run.is_new(place):
            NoteStep(self._means, place).emit(event)

    async def gather(self, *branches: Coroutine[Any, Any, T]) -> list[T]:
        return await self._run.branches.gather(*branches)
