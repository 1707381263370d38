"""One agent's dealings with its model: what it opens with, and each request."""

import asyncio
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime

from runyard.ext import Reply, RunFailed
from runyard.ext.turns import references_only
from runyard.ext.writes import told
from runyard.kit.messages import BYTES_PER_TOKEN
from runyard.orchestrator.engine.fold import Place
from runyard.orchestrator.steps import replay, rereading
from runyard.orchestrator.steps.base import Means, open_step
from runyard.orchestrator.steps.context import ContextStep
from runyard.orchestrator.steps.cuts import SOME_ROOM, SUMMARY
from runyard.orchestrator.steps.history import History, load_history, load_writes
from runyard.orchestrator.steps.model import ModelStep
from runyard.orchestrator.steps.tool import ToolStep
from runyard.orchestrator.steps.window import Window, room_for, summary_note, with_notes
from runyard.v1.agent_pb2 import Agent
from runyard.v1.message_pb2 import EFFECT_READ, SPEAKER_USER, Message, Part, Reference, ToolDefinition
from runyard.v1.router_pb2 import GenerateRequest
from runyard.v1.run_pb2 import RunEvent, ToolFinished, ToolStarted

SAY_SOMETHING = "Your last reply was empty. Give your answer as text."


class Prompts:
    def __init__(
        self, means: Means, agent: Agent, input: str, prefix: str, tools: Mapping[str, ToolDefinition]
    ) -> None:
        self._means, self._agent, self._input, self._prefix, self._tools = means, agent, input, prefix, tools
        self._window = Window(means, agent, holds_conversation=not prefix)
        self._context: list[Message] = []
        self._assembling = asyncio.Lock()

    def _place(self, key: str, asked: str) -> Place:
        return Place(self._prefix + key, self._prefix, self._agent.name, asked)

    async def context(self) -> list[Message]:
        async with self._assembling:
            self._context = self._context or await self._assemble()
        return list(self._context)

    async def _assemble(self) -> list[Message]:
        means, options = self._means, self._agent.context
        step = await open_step(means, ContextStep, self._place(replay.CONTEXT_KEY, "context"))
        if not step.entry:
            await step.assemble(options, options.query or self._input, await self._history())
        assert step.entry
        *messages, retrieved = step.entry.messages
        history_length = step.entry.event.context_assembled.history_messages
        # Apart from the agent's input, which stays just what its caller gave it.
        if untold := told(write for write in step.entry.writes if not write.tool_call_id):
            note = Reference(label="writes", source="earlier in this conversation", text=untold)
            messages.insert(history_length, references_only([note]))
        parts = [part for part in retrieved.parts if part.reference.label != SUMMARY]
        parts += [Part(attachment=attachment) for attachment in means.spec.request.attachments]
        messages.append(Message(speaker=SPEAKER_USER, parts=parts + [Part(text=self._input)] * bool(self._input)))
        # At the front it stays the same from turn to turn, so the provider's cache holds.
        for summary in (part.reference.text for part in retrieved.parts if part.reference.label == SUMMARY):
            messages[0] = with_notes(messages[0], [summary_note(summary)])
        self._window.open_with(messages, history_length, step.entry)
        return messages

    async def _history(self) -> History:
        if self._prefix:
            return await load_writes(self._means, self._head())
        if self._means.spec.recording:
            return replay.recorded_history(self._means)
        return await load_history(self._means, self._agent, self._head(tools=list(self._tools.values())))

    def _head(self, instructions: str = "", tools: Sequence[ToolDefinition] = (), schema: str = "") -> GenerateRequest:
        agent = self._agent
        return GenerateRequest(
            models=agent.model,
            instructions="\n\n".join(filter(None, [agent.instructions, instructions, _date(self._means)])),
            tools=tools,
            output_schema_json=schema,
            settings=agent.model_settings,
            agent=agent.name,
            redact_pii=self._means.options.redact_pii,
        )

    async def reply(
        self,
        key: str,
        messages: Sequence[Message],
        tools: Sequence[ToolDefinition],
        instructions: str,
        schema: str,
        aside: bool,
    ) -> Reply:
        for attempt, added in ((key, ""), (f"{key}/@again", SAY_SOMETHING)):
            step = await open_step(self._means, ModelStep, self._place(attempt, "model"))
            if step.finished:
                self._window.resume(step.place.key, messages)
            elif self._prefix and self._means.run.fold.unheard:
                raise RunFailed("STEERED", "it was stopped, because the user sent a new message")
            else:
                head = self._head(f"{instructions}\n\n{added}".strip(), tools, schema)
                request = await self._window.request(step.place.key, head, messages)
                await step.generate(request, aside)
                self._window.measure(request, step.reply().usage.input_tokens)
            reply = step.reply()
            if aside or reply.tool_calls or reply.text.strip():
                return reply
        raise RunFailed("EMPTY_REPLY", f"{reply.model} gave an empty reply, and another when it was asked again")

    async def reread(self, step: ToolStep) -> None:
        """Answers a call of `read_result`."""
        if not step.finished:
            step.finish(replay.recorded_result(self._means, step.call) or await self._reread(step))

    async def _reread(self, step: ToolStep) -> ToolFinished:
        means, call = self._means, step.call
        started = ToolStarted(tool=call.tool, arguments_json=call.arguments_json, call_id=step.key, effect=EFFECT_READ)
        if not step.started:
            step.record(step.entry(RunEvent(tool_started=started)))
        room = await room_for(means, self._head(tools=list(self._tools.values()))) or SOME_ROOM
        with_conversation = not self._prefix and bool(self._agent.context.history_window)
        most_bytes = room.for_summary * BYTES_PER_TOKEN
        return await rereading.answer(means, call.arguments_json, self._window.left, with_conversation, most_bytes)


def _date(means: Means) -> str:
    """The day alone, since instructions that change void the provider's cache. A replay has its first run's."""
    replayed = means.spec.replayed_time.ToDatetime(UTC) if means.spec.HasField("replayed_time") else None
    today = (replayed or datetime.now(UTC)).date()
    began = (replayed or means.run.log.entries[0].event.time.ToDatetime(UTC)).date()
    said = f"Today is {today:%A}, {today} (UTC)."
    return said if began >= today else f"{said} You began this task on {began:%A}, {began}."
