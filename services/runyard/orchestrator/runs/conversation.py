"""Gives a run's messages to the memory service, once, however the run ends."""

import asyncio
import logging
from collections.abc import Callable, Sequence

from sqlalchemy import Connection, Executable, bindparam, delete, select

from runyard.ext.citations import place_of
from runyard.kit.errors import InvalidArgument, Outage, ResourceExhausted, RunyardError
from runyard.kit.identity import Caller
from runyard.kit.node import Node
from runyard.kit.retry import patiently
from runyard.kit.sql import Record, upsert
from runyard.orchestrator.engine.tables import pending_turns
from runyard.v1.access_pb2 import ROLE_MEMBER
from runyard.v1.log_pb2 import LogEntry, RunSpec
from runyard.v1.memory_pb2 import AppendTurnRequest, Turn
from runyard.v1.message_pb2 import SPEAKER_ASSISTANT, SPEAKER_TOOL, SPEAKER_USER, Message, Part, ToolResult
from runyard.v1.run_pb2 import RUN_STATE_SUCCEEDED, Run

log = logging.getLogger(__name__)

# After this a run finishes anyway, and its turn waits in a table.
PATIENCE_SECONDS = 5

_OWED = select(pending_turns).order_by(pending_turns.c.turn)
_OWED_IN_CONVERSATION = _OWED.where(
    *(column == bindparam(column.name) for column in pending_turns.c["tenant", "user_id", "conversation_id"])
)


def _transcript(spec: RunSpec, entries: Sequence[LogEntry], output: str) -> list[Message]:
    """The input, then what the root agent said and called. Members and asides work behind the scenes."""
    opening = [Part(attachment=attachment) for attachment in spec.request.attachments]
    opening += [Part(text=spec.request.input)] if spec.request.input else []
    messages = [Message(speaker=SPEAKER_USER, parts=opening)]
    own_tools, last_said = set(spec.agents[spec.root].tools), ""
    turns: list[tuple[Message, dict[str, ToolResult]]] = []
    for entry in entries:
        event = entry.event
        if entry.scope:
            continue
        if event.HasField("model_finished") and not event.model_finished.aside:
            turns.append((entry.messages[0], {}))
            last_said = event.model_finished.text
        elif event.HasField("tool_finished") and turns:
            done = event.tool_finished
            result = ToolResult(call_id=done.tool_call_id, tool=done.tool, result=done.result, is_error=done.is_error)
            turns[-1][1].setdefault(done.tool_call_id, result)
    for reply, results in turns:
        parts = list(reply.parts)
        calls = [part.tool_call for part in parts if part.HasField("tool_call")]
        kept = [call for call in calls if call.id in results or call.tool in own_tools]
        if len(kept) < len(calls):
            # The strategy answered the others itself. Thinking is valid only beside all that it led to.
            parts = [part for part in parts if part.text] + [Part(tool_call=call) for call in kept]
        if parts:
            messages.append(Message(speaker=SPEAKER_ASSISTANT, parts=parts))
        if answers := [Part(tool_result=results[call.id]) for call in kept if call.id in results]:
            messages.append(Message(speaker=SPEAKER_TOOL, parts=answers))
    if output and output != last_said:
        messages.append(Message(speaker=SPEAKER_ASSISTANT, parts=[Part(text=output)]))
    return messages


async def append_turn(
    node: Node, row: Record, spec: RunSpec, entries: Sequence[LogEntry], run: Run
) -> Callable[[Connection], object] | None:
    """If the memory service is down, gives the write that keeps the turn, to commit with the run's end."""
    messages = _transcript(spec, entries, run.output)
    turn = Turn(run_id=run.id, messages=messages, usage=run.usage, duration=run.active_time, activity=run.activity)
    turn.sources.extend(map(place_of, run.citations))
    options = spec.request.options
    remember = spec.agents[spec.root].context.use_memory and run.state == RUN_STATE_SUCCEEDED
    request = AppendTurnRequest(
        conversation_id=row.conversation_id,
        turn=turn,
        remember=remember and not (options.hold_writes or run.replay_of),
        redact_pii=options.redact_pii,
    )
    try:
        # An exchange that is remembered may first have to load the embedding model.
        async with asyncio.timeout(PATIENCE_SECONDS * (12 if remember else 1)):
            if row.turn > 1:
                await deliver_earlier_turns(node, row)
            await patiently(lambda: _send(node, row, request))
    except TimeoutError:
        values = {name: getattr(row, name) for name in ("tenant", "user_id", "conversation_id", "turn")}
        values |= {"run_id": row.id, "request": request.SerializeToString()}
        return lambda connection: connection.execute(upsert(pending_turns).on_conflict_do_nothing(), values)
    return None


async def _send(node: Node, row: Record, request: AppendTurnRequest) -> None:
    try:
        await node.peers.call(
            Caller(row.tenant, row.user_id, ROLE_MEMBER, row.user_id), node.peers.memory.AppendTurn, request
        )
    except (InvalidArgument, ResourceExhausted) as error:
        log.error("a run's turn can never be stored: %s", error.message, extra={"run": request.turn.run_id})
    except RunyardError as error:
        raise Outage("PEER_UNAVAILABLE", error.message) from error


async def _deliver(node: Node, owed: Executable, parameters: dict[str, str] | None = None) -> None:
    for turn in await node.database.fetch(owed, parameters):
        await _send(node, turn, AppendTurnRequest.FromString(turn.request))
        await node.database.execute(delete(pending_turns).where(pending_turns.c.run_id == turn.run_id))


async def deliver_earlier_turns(node: Node, row: Record) -> None:
    """A conversation must be whole before a run reads it or adds to it."""
    names = {"tenant": row.tenant, "user_id": row.user_id, "conversation_id": row.conversation_id}
    await patiently(lambda: _deliver(node, _OWED_IN_CONVERSATION, names))


async def deliver_owed_turns(node: Node) -> None:
    await _deliver(node, _OWED.limit(200))
