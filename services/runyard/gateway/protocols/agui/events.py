"""A run's changes as AG-UI's events. Ids come from the log, so a client that comes back is sent only what it lacks."""

import time
from collections.abc import AsyncGenerator, Iterator, Sequence
from contextlib import aclosing
from typing import Any

from ag_ui import core as ui
from google.protobuf.json_format import MessageToDict

from runyard.client import RunView, changes
from runyard.client.view import for_somebody
from runyard.ext.text import dump_json, parse_json
from runyard.gateway.errors import failure_of
from runyard.gateway.link import HttpLink
from runyard.gateway.outcomes import shape_of_wait
from runyard.gateway.protocols import notices, progress, sse
from runyard.kit.errors import RunyardError
from runyard.kit.ids import derived_id, new_id
from runyard.kit.messages import add_usage
from runyard.v1 import run_pb2 as pb
from runyard.v1.message_pb2 import WAIT_KIND_APPROVAL, WAIT_KIND_CALLER_TOOL, WAIT_KIND_QUESTION, Usage

APPROVAL_SCHEMA = {
    "type": "object",
    "properties": {"approved": {"type": "boolean"}, "editedArgs": {"type": "object"}, "note": {"type": "string"}},
    "required": ["approved"],
}
Events = Iterator[ui.BaseEvent]


def _frame(event: ui.BaseEvent) -> str:
    event.timestamp = time.time_ns() // 10**6
    return sse.frame(event.model_dump_json(by_alias=True))


def _arguments(text: str) -> str:
    """A model's own may be broken, and clients parse them."""
    try:
        return dump_json(parse_json(text))
    except ValueError:
        return "{}"


class Projection:
    def __init__(self, link: HttpLink, given: ui.RunAgentInput, base_url: str) -> None:
        self._link, self._base_url = link, base_url
        self._ids: dict[str, Any] = {"thread_id": given.thread_id, "run_id": given.run_id}
        assistant = [message for message in given.messages if isinstance(message, ui.AssistantMessage)]
        # What the client has already.
        self._texts = {message.id: message.content or "" for message in assistant}
        self._calls = {call.id for message in assistant for call in message.tool_calls or []}
        # Calls whose results it has, or gives itself.
        self._settled = {message.tool_call_id for message in given.messages if isinstance(message, ui.ToolMessage)}
        self._step_of: dict[str, str] = {}
        self._view, self._usage = RunView(), Usage()
        self._steps: list[str] = []
        self._message = ""

    def error_frame(self, error: RunyardError) -> str:
        return _frame(ui.RunErrorEvent(message=failure_of(error).message, code=error.reason))

    async def frames(self, runs: Sequence[tuple[pb.Run, int]]) -> AsyncGenerator[str, None]:
        """Each run from after a sequence number. There are two if the request answers one and brings a new message."""
        yield _frame(ui.RunStartedEvent(**self._ids, protocol_version="1.0"))
        waits: Sequence[pb.Wait] = ()
        for run, after in runs:
            self._view = RunView(run)
            async with aclosing(self._link.follow(self._view)) as stream:
                async for change in stream:
                    if isinstance(change, changes.AtRest):
                        waits = for_somebody(change.waits)
                        break
                    if isinstance(change, changes.Logged) and change.event.HasField("wait"):
                        self._note(change.event.step, change.event.wait)
                    if self._view.sequence > after:
                        for event in self._project(change):
                            yield _frame(event)
            if waits:
                break
        for event in self._conclude(waits):
            yield _frame(event)

    def _note(self, step: str, wait: pb.Wait) -> None:
        self._step_of[wait.id] = step
        if wait.kind == WAIT_KIND_CALLER_TOOL:
            self._settled.add(self._id("call", step))

    def _id(self, prefix: str, step: str) -> str:
        return derived_id(prefix, self._view.run.id, step)

    def _project(self, change: changes.Change) -> Events:
        match change:
            case changes.StepStarted(step=step) | changes.MemberStarted(step=step):
                self._steps.append(step)
                yield ui.StepStartedEvent(step_name=step, metadata={"agent": change.agent})
            case changes.Delayed(delay=delay):
                yield ui.CustomEvent(name="runyard.delayed", value=MessageToDict(delay))
            case changes.MemberFinished(step=step):
                yield from self._finish(step)
            case changes.StepFinished(step=step, reply=reply):
                add_usage(self._usage, reply.usage if reply else Usage())
                if change.agent == self._view.run.agent and reply and not reply.aside:
                    yield from self._complete(step, reply.text)
                    yield from self._end_message()
                yield from self._finish(step)
            case changes.TextAppended(is_answer=True, step=""):
                yield from self._end_message()
                if self._id("msg", "") in self._texts:
                    yield from self._complete("", change.text)
                else:
                    yield from self._say(self._id("msg", ""), change.text)
            case changes.TextAppended(is_answer=True, step=step) if self._id("msg", step) not in self._texts:
                yield from self._say(self._id("msg", step), change.text)
            case changes.TextRestarted(is_answer=True, step=step) if self._message or change.cause == "output":
                yield from self._say(self._message or new_id("msg"), notices.RESTARTED)
            case changes.CallStarted(step=step) if self._id("call", step) not in self._settled:
                yield from self._call(self._id("call", step), change.tool, change.arguments_json)
            case changes.CallFinished(step=step) if self._id("call", step) not in self._settled:
                yield ui.ToolCallResultEvent(
                    message_id=self._id("result", step),
                    tool_call_id=self._id("call", step),
                    content=change.outcome.result,
                    role="tool",
                )

    def _complete(self, step: str, text: str) -> Events:
        """Mends a message that the client has from a stream that broke."""
        message_id = self._id("msg", step)
        if (had := self._texts.get(message_id)) is None or had.strip().endswith(text.strip()):
            return
        mended = self._id("msg", f"{step}/@mended")
        if not self._texts.get(mended, "").strip().endswith(text.strip()):
            yield from self._say(new_id("msg") if mended in self._texts else mended, notices.RESTARTED.lstrip() + text)

    def _say(self, message_id: str, text: str) -> Events:
        if self._message != message_id:
            yield from self._end_message()
            self._message = message_id
            yield ui.TextMessageStartEvent(message_id=message_id, role="assistant")
        yield ui.TextMessageContentEvent(message_id=message_id, delta=text)

    def _end_message(self) -> Events:
        if self._message:
            yield ui.TextMessageEndEvent(message_id=self._message)
            self._message = ""

    def _finish(self, step: str) -> Events:
        if step in self._steps:
            self._steps.remove(step)
            yield ui.StepFinishedEvent(step_name=step)

    def _call(self, call_id: str, tool: str, arguments: str) -> Events:
        if call_id not in self._calls:
            self._calls.add(call_id)
            yield ui.ToolCallStartEvent(tool_call_id=call_id, tool_call_name=tool)
            yield ui.ToolCallArgsEvent(tool_call_id=call_id, delta=_arguments(arguments))
            yield ui.ToolCallEndEvent(tool_call_id=call_id)

    def _conclude(self, waits: Sequence[pb.Wait]) -> Events:
        run, pending, interrupts = self._view.run, [], []
        yield from self._end_message()
        for step in reversed(list(self._steps)):
            yield from self._finish(step)
        for wait in waits:
            if wait.kind == WAIT_KIND_CALLER_TOOL:
                pending.append(wait.id)
                yield from self._call(wait.id, wait.name, wait.arguments_json)
                continue
            interrupts.append(interrupt := self._interrupt(wait))
            if wait.kind == WAIT_KIND_APPROVAL and wait.name and wait.id in self._step_of:
                interrupt.reason, interrupt.tool_call_id = "tool_call", self._id("call", self._step_of[wait.id])
                yield from self._call(interrupt.tool_call_id, wait.name, wait.arguments_json)
        usage = [ui.TokenUsage(input_tokens=self._usage.input_tokens, output_tokens=self._usage.output_tokens)]
        about: dict[str, Any] = {"usage": usage, "metadata": {"runyard": {"runId": run.id}}}
        if run.state == pb.RUN_STATE_FAILED:
            yield ui.RunErrorEvent(message=" ".join(progress.caveats(run)), code=run.error.reason, **about)
        elif run.state == pb.RUN_STATE_CANCELLED:
            yield ui.RunFinishedEvent(**self._ids, outcome=ui.RunFinishedCancelledOutcome(), **about)
        elif interrupts:
            yield ui.RunFinishedEvent(
                **self._ids, outcome=ui.RunFinishedInterruptOutcome(interrupts=interrupts), **about
            )
        else:
            outcome = ui.RunFinishedSuccessOutcome(pending_tool_call_ids=pending or None)
            yield ui.RunFinishedEvent(**self._ids, outcome=outcome, result=run.output or None, **about)

    def _interrupt(self, wait: pb.Wait) -> ui.Interrupt:
        shape = shape_of_wait(wait)
        reason = {WAIT_KIND_APPROVAL: "confirmation", WAIT_KIND_QUESTION: "input_required"}.get(wait.kind)
        about = {"wait": shape.model_dump(by_alias=True, exclude_none=True)}
        return ui.Interrupt(
            id=wait.id,
            reason=reason or f"runyard:{shape.kind}",
            message=wait.prompt if wait.kind == WAIT_KIND_QUESTION else notices.describe(wait),
            response_schema=APPROVAL_SCHEMA if wait.kind == WAIT_KIND_APPROVAL else shape.answer_schema,
            expires_at=shape.expires_at,
            metadata={"runyard": about | {"console": notices.run_link(self._base_url, wait.run_id)}},
        )
