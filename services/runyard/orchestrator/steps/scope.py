"""The run context that a strategy gets. A member is the same thing under a longer key prefix."""

import logging
from collections.abc import Coroutine, Mapping, Sequence
from functools import cached_property
from typing import Any, TypeVar

from runyard.ext import MemberFailed, Reply, RunFailed, Strategy
from runyard.ext.citations import place_of, with_sources_named
from runyard.ext.text import clean
from runyard.kit.errors import RunyardError
from runyard.kit.ids import derived_id
from runyard.orchestrator.runs.pinning import check_input
from runyard.orchestrator.runs.summary import citations_of
from runyard.orchestrator.steps import replay
from runyard.orchestrator.steps.asking import cards_of, decision_on, request_approval
from runyard.orchestrator.steps.context import Assembly
from runyard.orchestrator.steps.model import ModelStep
from runyard.orchestrator.steps.state import LiveRun, Step
from runyard.orchestrator.steps.tool import ToolStep
from runyard.orchestrator.strategies import perform
from runyard.v1 import message_pb2 as common
from runyard.v1 import run_pb2 as pb
from runyard.v1.agent_pb2 import Agent, ContextOptions
from runyard.v1.memory_pb2 import SaveMemoryRequest
from runyard.v1.message_pb2 import Hit, Message, Part, Reference, ToolCall, ToolDefinition, ToolResult
from runyard.v1.router_pb2 import GenerateRequest

log = logging.getLogger(__name__)

T = TypeVar("T")
MAX_MEMORY_LENGTH = 16_000


class Scope:
    """Implements `runyard.ext.RunContext`."""

    def __init__(
        self, run: LiveRun, strategies: Mapping[str, Strategy], agent: Agent, input: str, prefix: str = ""
    ) -> None:
        self._run, self._strategies, self._prefix = run, strategies, prefix
        self.agent, self.input = agent, input
        self.max_steps = agent.limits.max_steps
        self._model_steps = 0
        self._history: Sequence[Message] = ()
        self._opening: Message | None = None

    async def perform(self) -> str:
        """Runs the agent. Whatever goes wrong comes out as RunFailed."""
        agent = self.agent
        attributes = {"gen_ai.operation.name": "invoke_agent", "gen_ai.agent.name": agent.name}
        attributes |= {"gen_ai.conversation.id": self._run.row.conversation_id, "runyard.run.id": self._run.row.id}
        with self._run.node.tracer.span(f"invoke_agent {agent.name}", attributes):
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
                message = (
                    f"the strategy {agent.strategy!r} raised {type(error).__name__}; the server's log has the cause"
                )
                raise RunFailed("STRATEGY_ERROR", message) from error

    @cached_property
    def members(self) -> Mapping[str, Agent]:
        agents = (self._run.spec.agents[name] for name in (*self.agent.members, self.agent.coordinator) if name)
        return {agent.name: agent for agent in agents}

    @cached_property
    def tool_definitions(self) -> Sequence[ToolDefinition]:
        pinned = {tool.name: tool for tool in self._run.spec.tools}
        return [pinned[name] for name in self.agent.tools]

    @property
    def citations(self) -> Sequence[Hit]:
        return list(citations_of(self._run.log.entries).values())

    async def _step(self, key: str, asked: str) -> Step:
        return await self._run.open_step(self._prefix + key, self._prefix, self.agent.name, asked)

    async def context(self) -> list[Message]:
        if self._opening is None:
            options, step = self.agent.context, await self._step(replay.CONTEXT_KEY, "context")
            summarise = None if self._prefix else self._summarise
            entry = await Assembly(self._run, step).gather(options, options.query or self.input, summarise)
            *self._history, retrieved = entry.messages
            attachments = [Part(attachment=attachment) for attachment in self._run.spec.request.attachments]
            text = [Part(text=self.input)] if self.input else []
            self._opening = Message(speaker=common.SPEAKER_USER, parts=[*retrieved.parts, *attachments, *text])
        return [*self._history, self._opening]

    def _request(self, instructions: str, messages: Sequence[Message]) -> GenerateRequest:
        agent = self.agent
        return GenerateRequest(
            models=agent.model,
            instructions=instructions,
            messages=messages,
            settings=agent.model_settings,
            agent=agent.name,
            redact_pii=self._run.options.redact_pii,
        )

    async def _summarise(self, key: str, instructions: str, prompt: Message) -> Reply:
        step = await self._step(key, "model")
        return await ModelStep(self._run, step, self._request(instructions, [prompt]), aside=True).reply()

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
        if self._model_steps >= self.max_steps:
            raise RunFailed("STEP_LIMIT", f"{self.agent.name} used its {self.max_steps} model steps (max_steps)")
        self._model_steps += 1
        request = self._request("\n\n".join(filter(None, [self.agent.instructions, instructions])), messages)
        for message in request.messages:
            for part in message.parts if message.speaker == common.SPEAKER_TOOL else ():
                if shown := part.tool_result.numbered:
                    part.tool_result.result, part.tool_result.numbered = shown, ""
        request.tools.extend(tools)
        request.output_schema_json = output_schema_json
        if self._history and messages and messages[0] is self._history[0]:
            request.history_length = len(self._history)
        return await ModelStep(self._run, await self._step(key, "model"), request, aside).reply()

    async def tools(self, key: str, calls: Sequence[ToolCall], *, reason: str = "") -> list[ToolResult]:
        run, limit = self._run, self._run.spec.limits.max_tool_calls
        steps = [await self._step(f"{key}/tool/{index}", f"tool {call.tool}") for index, call in enumerate(calls)]
        if run.count("tool", steps) > limit:
            await run.fail("TOOL_CALL_LIMIT", f"the run would make more than {limit} tool calls (max_tool_calls)")
        pending = [ToolStep(run, step, self.agent, call, reason) for step, call in zip(steps, calls, strict=True)]
        if run.options.serial_tools:
            return [await step.result(self.tool_definitions) for step in pending]
        return await run.gather(*(step.result(self.tool_definitions) for step in pending))

    async def retrieve(self, key: str, query: str, collections: Sequence[str] = ()) -> list[Reference]:
        options = ContextOptions(collections=collections or self.agent.context.collections or ["*"])
        entry = await Assembly(self._run, await self._step(key, "retrieve")).gather(options, clean(query))
        return [part.reference for part in entry.messages[-1].parts]

    async def member(self, key: str, name: str, input: str) -> str:
        if name not in self.members:
            raise RunFailed("UNKNOWN_MEMBER", f"{self.agent.name} has no member {name!r}")
        agent, input = self.members[name], clean(input)
        step = await self._run.open_step(self._prefix + key, self._prefix, name, f"member {name}")
        limit = self._run.node.settings.limits.member_calls
        if self._run.count("member", [step]) > limit:
            await self._run.fail(
                "MEMBER_LIMIT", f"the run would call members more than {limit} times (limits.member_calls)"
            )
        if recorded := step.recorded("member_finished"):
            finished = recorded[0].event.member_finished
        else:
            if not step.recorded("member_started"):
                step.append(member_started=pb.MemberStarted(input=input))
            try:
                check_input(agent, input, self._run.node.settings.limits)
                scope = Scope(self._run, self._strategies, agent, input, f"{step.key}/")
                finished = pb.MemberFinished(output=await scope.perform())
            except (RunFailed, RunyardError) as failure:
                finished = pb.MemberFinished(error=common.Error(reason=failure.reason, message=clean(failure.message)))
            step.append(member_finished=finished)
        if finished.HasField("error"):
            raise MemberFailed(finished.error.reason, f"{name} failed: {finished.error.message}")
        return finished.output

    async def ask(self, key: str, question: str) -> pb.Approval:
        run, step = self._run, await self._step(key, "ask")
        if run.options.hold_writes:
            answer = replay.recorded_answer(run, step.key)
            if answer.decision == pb.DECISION_REJECT:
                await run.fail("REJECTED", "the recorded run was rejected at this question")
            return answer
        card = pb.Approval(kind=pb.APPROVAL_KIND_BEFORE_CALL, reason=clean(question), approver=common.APPROVER_OWNER)
        return await decision_on(run, step, (cards_of(step) or [request_approval(run, step, card)])[0])

    async def remember(self, key: str, text: str) -> None:
        run, step = self._run, await self._step(key, "remember")
        if text and not run.options.hold_writes and not step.recorded("progress"):
            text = with_sources_named(clean(text), list(map(place_of, self.citations)))
            request = SaveMemoryRequest(text=text[:MAX_MEMORY_LENGTH], redact_pii=run.options.redact_pii)
            request.request_id = derived_id("step", run.row.id, step.key)
            await run.call(run.node.peers.memory.SaveMemory, request)
            step.append(progress=pb.Progress(text="Saved to memory."))

    def emit(self, key: str, event: pb.Plan | pb.Progress | pb.Artifact) -> None:
        kind = event.DESCRIPTOR.name.lower()
        step = Step(self._run.log, f"{self._prefix}{key}/@{kind}", self._prefix, self.agent.name, "emit")
        if not step.recorded(kind):
            step.append(None, None, **{kind: event})

    async def gather(self, *branches: Coroutine[Any, Any, T]) -> list[T]:
        return await self._run.gather(*branches)
