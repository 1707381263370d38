"""One agent's dealings with its model: what it opens with, and each request."""

import asyncio
from collections.abc import Mapping, Sequence
from copy import deepcopy
from datetime import UTC, datetime

from runyard.ext import Reply, RunFailed
from runyard.ext.turns import references_only, user_says
from runyard.ext.writes import told
from runyard.kit import attachments
from runyard.kit.messages import BYTES_PER_TOKEN, copy_into
from runyard.kit.retry import patiently
from runyard.orchestrator.engine.fold import Place
from runyard.orchestrator.engine.waits import owner_of
from runyard.orchestrator.steps import replay, rereading
from runyard.orchestrator.steps.base import Means, open_step
from runyard.orchestrator.steps.context import ContextStep
from runyard.orchestrator.steps.cuts import SOME_ROOM, STANDING, SUMMARY
from runyard.orchestrator.steps.history import History, load_history, load_writes
from runyard.orchestrator.steps.member import steered
from runyard.orchestrator.steps.model import ModelStep
from runyard.orchestrator.steps.tool import ToolStep
from runyard.orchestrator.steps.twins import Asking
from runyard.orchestrator.steps.wait import SteeringStep
from runyard.orchestrator.steps.window import Window, room_for, summary_note, with_notes
from runyard.orchestrator.strategies import BUILTIN, RELAYS
from runyard.v1.agent_pb2 import Agent
from runyard.v1.message_pb2 import EFFECT_READ, SPEAKER_USER, Message, Part, Reference, ToolCall, ToolDefinition
from runyard.v1.router_pb2 import GenerateRequest
from runyard.v1.run_pb2 import RunEvent, ToolFinished, ToolStarted

SAY_SOMETHING = "Your last reply was empty. Give your answer as text."
BUILTIN_NAMES = {strategy.name for strategy in BUILTIN.strategies}


class Prompts:
    def __init__(
        self, means: Means, agent: Agent, input: str, prefix: str, tools: Mapping[str, ToolDefinition]
    ) -> None:
        self._means, self._agent, self._input, self._prefix, self._tools = means, agent, input, prefix, tools
        # What a caller supplies for one run is no part of the conversation, so no summary of it may be.
        supplied = means.spec.request.history or means.spec.request.instructions
        self._window = Window(means, agent, holds_conversation=not (prefix or supplied))
        self._context: list[Message] = []
        self._context_sequence = 0
        self._assembling = asyncio.Lock()
        # Sequences in the log: of its model's latest reply, and of the reply that made each call, by id and tool.
        self._reply_sequence = 0
        self._call_sequences: dict[tuple[str, str], int] = {}
        # The keys of the model steps for which the strategy takes the user's messages.
        self._listening: set[str] = set()
        # Messages that came after the strategy had asked, each with what they follow. The strategy never holds them.
        self._late: list[tuple[list[Message], list[Message]]] = []

    def _place(self, key: str, asked: str) -> Place:
        return Place(self._prefix + key, self._prefix, self._agent.name, asked)

    async def context(self) -> list[Message]:
        async with self._assembling:
            self._context = self._context or await self._assemble()
        return list(self._context)

    async def _assemble(self) -> list[Message]:
        means, options, (opening, *following) = self._means, self._agent.context, self._task()
        step = await open_step(means, ContextStep, self._place(replay.CONTEXT_KEY, "context"))
        if not step.entry:
            asked = "\n".join(part.text for part in opening.parts if part.text)
            await step.assemble(options, options.query or asked, await self._history())
        assert step.entry
        self._context_sequence = step.sequence
        *messages, retrieved = step.entry.messages
        history_length = step.entry.event.context_assembled.history_messages
        # Writes that no shown turn holds get a message of their own, so the input stays just what the caller gave.
        if untold := told(write for write in step.entry.writes if not write.tool_call_id):
            note = Reference(label="writes", source="earlier in this conversation", text=untold)
            messages.insert(history_length, references_only([note]))
        references = [part.reference for part in retrieved.parts]
        messages += [with_notes(opening, [each for each in references if each.label != SUMMARY]), *following]
        spec = means.spec
        # A relay's members answer the caller themselves, so the caller's instructions are for them.
        if spec.request.instructions and (not self._prefix or spec.agents[spec.root].strategy in RELAYS):
            messages.insert(0, user_says(STANDING + spec.request.instructions))
            history_length += 1
        # At the front it stays the same from turn to turn, so the provider's cache holds.
        for summary in (each.text for each in references if each.label == SUMMARY):
            messages[0] = with_notes(messages[0], [summary_note(summary)])
        if self._agent.strategy not in BUILTIN_NAMES and attachments.attached_to(messages):
            messages = deepcopy(messages)  # An extension's strategy may read them. The log's own stay references.
            attached = attachments.attached_to(messages)
            await patiently(lambda: attachments.load(means.database, owner_of(means.run.row), attached))
        self._window.open_with(messages, history_length, step.entry)
        return messages

    def _task(self) -> Sequence[Message]:
        """The input. A caller that gives none goes on from the last of the user's messages in its own history."""
        request = self._means.spec.request
        parts = [Part(attachment=attachment) for attachment in request.attachments]
        parts += [Part(text=self._input)] * bool(self._input)
        asked = [position for position, message in enumerate(request.history) if message.speaker == SPEAKER_USER]
        if parts or self._prefix or not request.history:
            return [Message(speaker=SPEAKER_USER, parts=parts)]
        return request.history[asked[-1] :] if asked else [Message(speaker=SPEAKER_USER), *request.history]

    async def _history(self) -> History:
        means, given = self._means, self._means.spec.request.history
        if self._prefix:
            return await load_writes(means, self._head())
        if means.spec.recording:
            return replay.recorded_history(means)
        if not given:
            return await load_history(means, self._agent, self._head(tools=list(self._tools.values())))
        history = await load_writes(means, self._head())
        if self._agent.context.history_window:
            in_task = 0 if self._input or means.spec.request.attachments else len(self._task())
            history.messages = given[: max(0, len(given) - in_task)]
        return history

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
        listening, messages = key in self._listening, list(messages)
        for before, late in self._late:
            if messages[: len(before)] == before:
                messages[len(before) : len(before)] = late
        for attempt, added in ((key, ""), (f"{key}/@again", SAY_SOMETHING)):
            step, request = await open_step(self._means, ModelStep, self._place(attempt, "model")), None
            if step.finished:
                self._window.resume(step.place.key, messages)
            else:
                self._make_way()
                head = self._head(f"{instructions}\n\n{added}".strip(), tools, schema)
                request = await self._window.request(step.place.key, head, messages)
                self._make_way()
            # A summary takes a while, and the user may have written meanwhile.
            if late := await self._hear(f"{attempt}/@late", new=not step.finished) if listening else []:
                self._late.append((messages, late))
                messages = messages + late
            if request is not None:
                copy_into(request.messages, late)
                await step.generate(request, aside)
                self._window.measure(request, step.reply().usage.input_tokens)
            reply, self._reply_sequence = step.reply(), step.sequence
            self._call_sequences.update({(call.id, call.tool): step.sequence for call in reply.tool_calls})
            if aside or reply.tool_calls or reply.text.strip():
                return reply
        raise RunFailed("EMPTY_REPLY", f"{reply.model} gave an empty reply, and another when it was asked again")

    def asking(self, call: ToolCall, for_model: bool) -> Asking | None:
        """None for a call that is the strategy's own."""
        sequence = self._reply_sequence if for_model else self._call_sequences.get((call.id, call.tool))
        return Asking(self._context_sequence, sequence) if sequence else None

    def _make_way(self) -> None:
        if self._prefix and self._means.run.fold.unheard:
            raise steered()

    async def steering(self, key: str) -> list[Message]:
        if self._prefix:
            return []
        self._listening.add(key)
        return await self._hear(f"{key}/@steering", new=True)

    async def _hear(self, key: str, *, new: bool) -> list[Message]:
        """The user's messages that the log holds under this key. If it holds none, with `new` it takes them up."""
        step = await open_step(self._means, SteeringStep, self._place(key, "steering"))
        if new:
            step.take_up()
        return step.heard()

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
